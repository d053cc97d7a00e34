"""The group `engine`: autograd's overhead for each node, in Tandem and in libtorch.

The graph is a chain of operations on one-element tensors, so the arithmetic costs almost nothing.
"""

import statistics
import sys
from collections import defaultdict

from measuring import programs
from measuring.context import RunContext, alternate_order
from measuring.results import GoalResult, print_table

# The title of each case of //autograd:chain_benchmark, by its name.
CASES = {
    "ForwardAdd": "forward, add",
    "ForwardMultiply": "forward, multiply",
    "BackwardAdd": "backward, add",
    "BackwardMultiply": "backward, multiply",
}

# The numbers of nodes in a chain.
LENGTHS = (1_000, 1_000_000)

# The settings of malloc that both libraries are tried with. By default it returns a large graph's
# pages to the kernel after every pass; with "kept" it does not.
HEAPS: dict[str, dict[str, str]] = {
    "default": {},
    "kept": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 33)},
}


def compare(context: RunContext) -> list[GoalResult]:
    """Times each case and length with each heap, and prints the median nanoseconds for a node.

    The goals compare Tandem on the default heap with libtorch on whichever heap suits it best.
    """
    binaries = [
        ("Tandem", programs.build("//autograd:chain_benchmark")),
        ("libtorch", programs.compile_with_libtorch("chain.cc", context.scratch)),
    ]
    nanoseconds: dict[tuple[str, str, str, int], list[float]] = defaultdict(list)
    for round_index in range(context.rounds):
        print(f"measuring engines, round {round_index + 1} of {context.rounds}", file=sys.stderr)
        for case, length, heap in ((c, n, h) for c in CASES for n in LENGTHS for h in HEAPS):
            for name, program in alternate_order(binaries, round_index):
                flags = ["--benchmark_min_time=0.2", "--benchmark_min_warmup_time=0.01"]
                variables = {"OMP_NUM_THREADS": "1", **HEAPS[heap]}
                result = context.benchmark(program, f"^{case}/{length}/", variables, *flags)
                nanoseconds[name, heap, case, length].append(result["real_time"] / length)

    speeds: dict[str, list[float]] = defaultdict(list)
    rows = [["case", "nodes", "Tandem", "with a kept heap", "libtorch, at its best", "ratios"]]
    for case, title in CASES.items():
        for length in LENGTHS:
            ours, theirs = (
                [statistics.median(nanoseconds[name, heap, case, length]) for heap in HEAPS]
                for name, _ in binaries
            )
            speeds[title.split(",")[0]].append(min(theirs) / ours[0])
            ratios = ", ".join(f"{min(theirs) / time:.1f}x" for time in ours)
            times = [f"{time:,.0f}" for time in (*ours, min(theirs))]
            rows.append([title, f"{length:,}", *times, ratios])
    print_table("Nanoseconds for each node of a chain", rows)
    return [
        GoalResult(
            f"a node's {direction} step, at its worst", "libtorch", min(speeds[direction]), goal
        )
        for direction, goal in (("forward", 4), ("backward", 10))
    ]
