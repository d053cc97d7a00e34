"""Creating a group of two, from the later rank's start: Tandem and PyTorch on Gloo."""

import os
import socket
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack

import workbench
from workbench import Run, Target

HEAD_START_SECONDS = 0.05
REPEATS = 3
IMPATIENT = "PyTorch, no wait_for_workers"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def read_line(rank: subprocess.Popen[str]) -> str:
    assert rank.stdout
    while (line := rank.stdout.readline()).startswith("["):  # Gloo's own messages.
        pass
    if not line:
        raise workbench.CompareError(f"{rank.args!r} failed")
    return str(line)


def measure(command: workbench.Command, variables: dict[str, str], first: int) -> list[float]:
    """Returns milliseconds, with the rank `first` starting first. Rank 0 hosts the store."""
    common = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    common |= workbench.NO_NAME_SERVER
    with ExitStack() as stack:
        ranks = []
        for index in first, 1 - first:
            environment = {**os.environ, **common, **variables, "RANK": str(index)}
            pipe = subprocess.PIPE
            rank = subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, text=True)
            ranks.append(stack.enter_context(rank))
            stack.callback(rank.kill)
        for rank in ranks:
            read_line(rank)
        times = []
        for _ in range(REPEATS):
            port = free_port()
            print(port, file=ranks[0].stdin, flush=True)
            time.sleep(HEAD_START_SECONDS)
            start = time.monotonic()
            print(port, file=ranks[1].stdin, flush=True)
            times.append(1000 * (max(float(read_line(rank)) for rank in ranks) - start))
        return times


def compare(run: Run) -> list[Target]:
    ours = [workbench.build("//tools/peers:create_group")]
    contestants: list[tuple[str, workbench.Command, dict[str, str]]] = [
        ("PyTorch", workbench.pytorch("pytorch_create.py"), {}),
        (IMPATIENT, [*workbench.pytorch("pytorch_create.py"), "--no-wait"], {}),
        ("Tandem", ours, {}),
        ("Tandem on gloo", ours, {"TANDEM_BACKEND": "gloo"}),
    ]
    times: dict[tuple[str, int], list[float]] = defaultdict(list)
    for played in range(run.rounds):
        print(f"measuring creation, round {played + 1} of {run.rounds}", file=sys.stderr)
        for name, command, variables in workbench.in_turn(contestants, played):
            for first in 0, 1:
                times[name, first] += measure(command, variables, first)

    medians = {key: statistics.median(values) for key, values in times.items()}
    rows = [["", "the store's host first", "the other first"]]
    rows += [
        [name, *(workbench.figure(medians[name, first]) for first in (0, 1))]
        for name, *_ in contestants
    ]
    workbench.print_table("Milliseconds to create a group of two", rows)
    theirs = min(medians["PyTorch", 0], medians[IMPATIENT, 0])
    return [
        Target(
            f"creating a group in the slower order: {name}",
            "PyTorch, server first",
            theirs / max(medians[name, 0], medians[name, 1]),
            1,
        )
        for name in ("Tandem", "Tandem on gloo")
    ]
