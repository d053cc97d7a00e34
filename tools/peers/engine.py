"""The cost of one node of a chain of one-element tensors: Tandem and libtorch."""

import statistics
import sys
from collections import defaultdict

import workbench
from workbench import Run, Target

CASES = {
    "ForwardAdd": "forward, add",
    "ForwardMultiply": "forward, multiply",
    "BackwardAdd": "backward, add",
    "BackwardMultiply": "backward, multiply",
}
LENGTHS = (1_000, 1_000_000)

# Both get each. By default the C library returns a large graph's pages after every pass.
HEAPS: dict[str, dict[str, str]] = {
    "default": {},
    "kept": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 33)},
}


def compare(run: Run) -> list[Target]:
    programs = [
        ("Tandem", workbench.build("//autograd:chain_benchmark")),
        ("libtorch", workbench.compile_with_libtorch("libtorch_chain.cc", run.scratch)),
    ]
    nanoseconds: dict[tuple[str, str, str, int], list[float]] = defaultdict(list)
    for played in range(run.rounds):
        print(f"measuring engines, round {played + 1} of {run.rounds}", file=sys.stderr)
        for case, length, heap in ((c, n, h) for c in CASES for n in LENGTHS for h in HEAPS):
            for name, program in workbench.in_turn(programs, played):
                flags = ["--benchmark_min_time=0.2", "--benchmark_min_warmup_time=0.01"]
                variables = {"OMP_NUM_THREADS": "1", **HEAPS[heap]}
                result = run.benchmark(program, f"^{case}/{length}/", variables, *flags)
                nanoseconds[name, heap, case, length].append(result["real_time"] / length)

    speeds: dict[str, list[float]] = defaultdict(list)
    rows = [["case", "nodes", "Tandem", "with a kept heap", "libtorch, at its best", "ratios"]]
    for case, title in CASES.items():
        for length in LENGTHS:
            ours, theirs = (
                [statistics.median(nanoseconds[name, heap, case, length]) for heap in HEAPS]
                for name, _ in programs
            )
            speeds[title.split(",")[0]].append(min(theirs) / ours[0])
            ratios = ", ".join(f"{min(theirs) / time:.1f}x" for time in ours)
            times = [f"{time:,.0f}" for time in (*ours, min(theirs))]
            rows.append([title, f"{length:,}", *times, ratios])
    workbench.print_table("Nanoseconds for each node of a chain", rows)
    return [
        Target(f"a node's {direction} step, at its worst", "libtorch", min(speeds[direction]), goal)
        for direction, goal in (("forward", 4), ("backward", 10))
    ]
