"""The group `store`: Tandem's TCP store beside libtorch's TCPStore."""

import statistics
import sys
from collections import defaultdict

from measuring import programs
from measuring.context import RunContext, alternate_order
from measuring.results import GoalResult, format_number, print_table

# For each case of //c10d/store:store_benchmark: its title, and how many times as fast as libtorch
# Tandem aims to be.
CASES = {
    "Get": ("store get", 1.3),
    "GetOnBusyCores": ("store get, on busy cores", 1),
    "ConnectAndPassBarrier": ("1,000 clients through a barrier", 1.3),
}

# The environment that chooses each of libtorch's two servers.
SERVERS = {"libuv": {"USE_LIBUV": "1"}, "older server": {"USE_LIBUV": "0"}}


def compare(context: RunContext) -> list[GoalResult]:
    """Times each case in Tandem and with each of libtorch's servers, and prints the medians."""
    libtorch = programs.compile_with_libtorch("store.cc", context.scratch)
    candidates = [("Tandem", programs.build("//c10d/store:store_benchmark"), dict[str, str]())]
    candidates += [(name, libtorch, variables) for name, variables in SERVERS.items()]
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    for round_index in range(context.rounds):
        print(f"measuring stores, round {round_index + 1} of {context.rounds}", file=sys.stderr)
        for case in CASES:
            for name, program, variables in alternate_order(candidates, round_index):
                result = context.benchmark(program, f"^{case}/", variables)
                times[name, case].append(result["real_time"] / 1000)

    # Estimate the hardware's limits. A get is one round trip. Each of the barrier's 1,000 clients
    # needs three: to connect, for the handshake, and to pass the barrier.
    round_trip = 2 * programs.loopback_microseconds(64)
    limits = dict.fromkeys(CASES, round_trip) | {"ConnectAndPassBarrier": 1000 * 3 * round_trip / 2}
    rows = [["case", "limit", "libtorch", "its best setting", "Tandem", "ratio"]]
    goal_results = []
    for case, (title, goal) in CASES.items():
        ours = statistics.median(times["Tandem", case])
        theirs, setting = min((statistics.median(times[name, case]), name) for name in SERVERS)
        cells = [format_number(time) for time in (limits[case], theirs, ours)]
        rows.append([title, *cells[:2], setting, cells[2], f"{theirs / ours:.2f}x"])
        goal_results.append(GoalResult(title, "libtorch", theirs / ours, goal))
    print_table("The TCP store, in microseconds", rows)
    return goal_results
