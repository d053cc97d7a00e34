"""Allocating and freeing host memory: Tandem and libtorch's CPU allocator."""

import statistics
import sys
from collections import defaultdict
from pathlib import Path

import workbench
from workbench import Run, Target

CASES = {
    "AllocateAndFree/0": "512 B, with no other live block",
    "AllocateAndFree/1000": "512 B, among 1,000",
    "AllocateAndFree/1000000": "512 B, among 1,000,000",
    "ReplaceOneOfMany/1000": "mixed sizes, among 1,000",
    "ReplaceOneOfMany/1000000": "mixed sizes, among 1,000,000",
    "AllocateTouchAndFree": "64 MiB, each page written",
}

LIBTORCH_SETTINGS: dict[str, dict[str, str]] = {
    "default": {},
    "huge pages": {"THP_MEM_ALLOC_ENABLE": "1"},
    "kept heap": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 32)},
}


def compare(run: Run) -> list[Target]:
    libtorch = workbench.compile_with_libtorch("libtorch_allocator.cc", run.scratch)
    contestants: list[tuple[str, Path, dict[str, str]]] = [
        ("Tandem", workbench.build("//allocator:allocator_benchmark"), {}),
        *((setting, libtorch, variables) for setting, variables in LIBTORCH_SETTINGS.items()),
    ]
    nanoseconds: dict[tuple[str, str], list[float]] = defaultdict(list)
    for played in range(run.rounds):
        print(f"measuring allocators, round {played + 1} of {run.rounds}", file=sys.stderr)
        for case in CASES:
            for name, program, variables in workbench.in_turn(contestants, played):
                nanoseconds[name, case].append(
                    run.benchmark(program, f"^{case}$", variables)["real_time"]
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
    workbench.print_table("Nanoseconds to allocate and free host memory", rows)
    large = ratios.pop("AllocateTouchAndFree")  # Nearly all of its time is the writes.
    return [
        Target(
            "a small cached allocation and free, at its worst", "libtorch", min(ratios.values()), 2
        ),
        Target("64 MiB, with each page written", "libtorch", large, 1),
    ]
