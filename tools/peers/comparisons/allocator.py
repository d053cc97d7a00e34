"""The group `allocator`: allocating and freeing host memory, in Tandem and in libtorch."""

import statistics
import sys
from collections import defaultdict
from pathlib import Path

from measuring import programs
from measuring.context import RunContext, alternate_order
from measuring.results import GoalResult, print_table

# The title of each benchmark of allocator/benchmark/method.h, by its name.
CASES = {
    "AllocateAndFree/0": "512 B, with no other live block",
    "AllocateAndFree/1000": "512 B, among 1,000",
    "AllocateAndFree/1000000": "512 B, among 1,000,000",
    "ReplaceOneOfMany/1000": "mixed sizes, among 1,000",
    "ReplaceOneOfMany/1000000": "mixed sizes, among 1,000,000",
    "AllocateTouchAndFree": "64 MiB, each page written",
}

# The environments that libtorch is tried in. With "kept heap", malloc keeps freed memory instead of
# returning it to the kernel.
LIBTORCH_SETTINGS: dict[str, dict[str, str]] = {
    "default": {},
    "huge pages": {"THP_MEM_ALLOC_ENABLE": "1"},
    "kept heap": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 32)},
}


def compare(context: RunContext) -> list[GoalResult]:
    """Times each case in Tandem and at each of libtorch's settings, and prints the medians."""
    libtorch = programs.compile_with_libtorch("allocator.cc", context.scratch)
    candidates: list[tuple[str, Path, dict[str, str]]] = [
        ("Tandem", programs.build("//allocator:allocator_benchmark"), {}),
        *((setting, libtorch, variables) for setting, variables in LIBTORCH_SETTINGS.items()),
    ]
    nanoseconds: dict[tuple[str, str], list[float]] = defaultdict(list)
    for round_index in range(context.rounds):
        print(f"measuring allocators, round {round_index + 1} of {context.rounds}", file=sys.stderr)
        for case in CASES:
            for name, program, variables in alternate_order(candidates, round_index):
                nanoseconds[name, case].append(
                    context.benchmark(program, f"^{case}$", variables)["real_time"]
                )

    ratios = {}
    rows = [["case", "Tandem", "libtorch", "its best setting", "ratio"]]
    for case, title in CASES.items():
        ours = statistics.median(nanoseconds["Tandem", case])
        theirs, setting = min(
            (statistics.median(nanoseconds[name, case]), name) for name in LIBTORCH_SETTINGS
        )
        ratios[case] = theirs / ours
        rows.append([title, f"{ours:,.1f}", f"{theirs:,.1f}", setting, f"{theirs / ours:.2f}x"])
    print_table("Nanoseconds to allocate and free host memory", rows)
    # The large case has a goal of its own, since nearly all of its time is the writes.
    large = ratios.pop("AllocateTouchAndFree")
    return [
        GoalResult(
            "a small cached allocation and free, at its worst", "libtorch", min(ratios.values()), 3
        ),
        GoalResult("64 MiB, with each page written", "libtorch", large, 1),
    ]
