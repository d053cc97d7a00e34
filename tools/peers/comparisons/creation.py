"""The group `creation`: creating a process group of two ranks, in Tandem and in PyTorch on Gloo.

The time runs from when the later rank starts to create the group until both ranks have it.
"""

import os
import socket
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack

from measuring import programs
from measuring.context import RunContext, alternate_order
from measuring.results import GoalResult, format_number, print_table

# How long before the other rank the first one starts to create the group.
HEAD_START_SECONDS = 0.05

# How many groups each pair of processes creates.
REPEATS = 3

# The name of the candidate whose store does not wait for its clients to connect.
PYTORCH_NO_WAIT = "PyTorch, no wait_for_workers"


def free_port() -> int:
    """Returns a loopback port that was free a moment ago."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def read_line(rank: subprocess.Popen[str]) -> str:
    """Returns a rank's next line of output. Raises CompareError if its output has ended."""
    assert rank.stdout
    while (line := rank.stdout.readline()).startswith("["):  # Gloo's own messages.
        pass
    if not line:
        raise programs.CompareError(f"{rank.args!r} failed")
    return str(line)


def measure(command: programs.Command, variables: dict[str, str], first: int) -> list[float]:
    """Starts two ranks of `command`, and returns the milliseconds for each of REPEATS creations.

    The rank `first` gets a head start each time. Rank 0 hosts the store. A rank creates a group
    when it reads a port number, and answers with the time at which it had finished.
    """
    common = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    common |= programs.NO_NAME_SERVER
    with ExitStack() as stack:
        ranks = []
        for index in first, 1 - first:
            environment = {**os.environ, **common, **variables, "RANK": str(index)}
            pipe = subprocess.PIPE
            rank = subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, text=True)
            ranks.append(stack.enter_context(rank))
            stack.callback(rank.kill)
        for rank in ranks:
            read_line(rank)  # Waits for "ready", so that start-up is not timed.
        times = []
        for _ in range(REPEATS):
            port = free_port()
            print(port, file=ranks[0].stdin, flush=True)
            time.sleep(HEAD_START_SECONDS)
            start = time.monotonic()
            print(port, file=ranks[1].stdin, flush=True)
            times.append(1000 * (max(float(read_line(rank)) for rank in ranks) - start))
        return times


def compare(context: RunContext) -> list[GoalResult]:
    """Times each candidate with either rank starting first, and prints the medians.

    The goal compares Tandem's slower order with PyTorch when the store's host starts first.
    """
    ours = [programs.build("//tools/peers:create_group")]
    candidates: list[tuple[str, programs.Command, dict[str, str]]] = [
        ("PyTorch", programs.pytorch_command("create_group_rank.py"), {}),
        (PYTORCH_NO_WAIT, [*programs.pytorch_command("create_group_rank.py"), "--no-wait"], {}),
        ("Tandem", ours, {}),
        ("Tandem on tcp", ours, {"TANDEM_BACKEND": "tcp"}),
        ("Tandem on gloo", ours, {"TANDEM_BACKEND": "gloo"}),
    ]
    times: dict[tuple[str, int], list[float]] = defaultdict(list)
    for round_index in range(context.rounds):
        print(f"measuring creation, round {round_index + 1} of {context.rounds}", file=sys.stderr)
        for name, command, variables in alternate_order(candidates, round_index):
            for first in 0, 1:
                times[name, first] += measure(command, variables, first)

    medians = {key: statistics.median(values) for key, values in times.items()}
    rows = [["", "the store's host first", "the other first"]]
    rows += [
        [name, *(format_number(medians[name, first]) for first in (0, 1))]
        for name, *_ in candidates
    ]
    print_table("Milliseconds to create a group of two", rows)
    theirs = min(medians["PyTorch", 0], medians[PYTORCH_NO_WAIT, 0])
    return [
        GoalResult(
            f"creating a group in the slower order: {name}",
            "PyTorch, server first",
            theirs / max(medians[name, 0], medians[name, 1]),
            1,
        )
        for name in ("Tandem", "Tandem on tcp", "Tandem on gloo")
    ]
