"""The TCP store: Tandem and libtorch."""

import statistics
import sys
from collections import defaultdict

import workbench
from workbench import Run, Target

CASES = {  # With their goals.
    "Get": ("store get", 1.3),
    "GetOnBusyCores": ("store get, on busy cores", 1),
    "ConnectAndPassBarrier": ("1,000 clients through a barrier", 1.3),
}
SERVERS = {"libuv": {"USE_LIBUV": "1"}, "older server": {"USE_LIBUV": "0"}}


def compare(run: Run) -> list[Target]:
    libtorch = workbench.compile_with_libtorch("libtorch_store.cc", run.scratch)
    contestants = [("Tandem", workbench.build("//c10d/store:store_benchmark"), dict[str, str]())]
    contestants += [(name, libtorch, variables) for name, variables in SERVERS.items()]
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    for played in range(run.rounds):
        print(f"measuring stores, round {played + 1} of {run.rounds}", file=sys.stderr)
        for case in CASES:
            for name, program, variables in workbench.in_turn(contestants, played):
                result = run.benchmark(program, f"^{case}/", variables)
                times[name, case].append(result["real_time"] / 1000)

    # A get is a message each way. A client needs three of those: to connect, greet and pass.
    round_trip = 2 * workbench.loopback(64)
    limits = dict.fromkeys(CASES, round_trip) | {"ConnectAndPassBarrier": 1000 * 3 * round_trip / 2}
    rows = [["case", "limit", "libtorch", "its best setting", "Tandem", "ratio"]]
    targets = []
    for case, (title, goal) in CASES.items():
        ours = statistics.median(times["Tandem", case])
        theirs, setting = min((statistics.median(times[name, case]), name) for name in SERVERS)
        cells = [workbench.figure(time) for time in (limits[case], theirs, ours)]
        rows.append([title, *cells[:2], setting, cells[2], f"{theirs / ours:.2f}x"])
        targets.append(Target(title, "libtorch", theirs / ours, goal))
    workbench.print_table("The TCP store, in microseconds", rows)
    return targets
