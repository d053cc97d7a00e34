"""Allocating and freeing host memory: Tandem and libtorch's CPU allocator."""

import statistics
import sys
from collections import defaultdict
from pathlib import Path

import workbench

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


def build_libtorch_benchmark(scratch: Path) -> Path:
    prefix = workbench.install("pytorch-cpu=2.14.1")
    program = scratch / "libtorch_allocator"
    # The system's Google Benchmark comes first, so that both programs use the same one.
    workbench.run(
        [
            *("g++", "-std=c++20", "-O2", "-DNDEBUG", "-I.", f"-idirafter{prefix}/include"),
            *("tools/peers/libtorch_allocator.cc", "-o", program, "-lbenchmark"),
            *(prefix / "lib/libc10.so", f"-Wl,-rpath,{prefix}/lib", "-Wl,--allow-shlib-undefined"),
        ]
    )
    return program


def compare(rounds: int, scratch: Path) -> None:
    libtorch = build_libtorch_benchmark(scratch)
    contestants: list[tuple[str, Path, dict[str, str]]] = [
        ("Tandem", workbench.build("//allocator:allocator_benchmark"), {}),
        *((setting, libtorch, variables) for setting, variables in LIBTORCH_SETTINGS.items()),
    ]
    nanoseconds: dict[tuple[str, str], list[float]] = defaultdict(list)
    report = scratch / "report.json"
    for played in range(rounds):
        print(f"measuring allocators, round {played + 1} of {rounds}", file=sys.stderr)
        for case in CASES:
            for name, program, variables in contestants[:: -1 if played % 2 else 1]:
                command: workbench.Command = [
                    program,
                    f"--benchmark_filter=^{case}$",
                    f"--benchmark_out={report}",
                ]
                result = workbench.run_for_report(command, report, variables)
                nanoseconds[name, case].append(result["benchmarks"][0]["real_time"])

    rows = [["case", "Tandem", "libtorch", "its best setting", "ratio"]]
    for case, title in CASES.items():
        ours = statistics.median(nanoseconds["Tandem", case])
        theirs, setting = min(
            (statistics.median(nanoseconds[name, case]), name) for name in LIBTORCH_SETTINGS
        )
        rows.append([title, f"{ours:,.1f}", f"{theirs:,.1f}", setting, f"{theirs / ours:.2f}x"])
    workbench.print_table("Nanoseconds to allocate and free host memory", rows)
