"""The cost of one node of a chain of one-element tensors: Tandem and libtorch."""

import statistics
import sys
from collections import defaultdict
from pathlib import Path

import workbench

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


def build_libtorch_benchmark(scratch: Path) -> Path:
    prefix = workbench.install("pytorch-cpu=2.14.1")
    program = scratch / "libtorch_chain"
    # The system's Google Benchmark comes first, so that both programs use the same one.
    workbench.run(
        [
            *("g++", "-std=c++20", "-O2", "-DNDEBUG", "-I.", f"-idirafter{prefix}/include"),
            *("tools/peers/libtorch_chain.cc", "-o", program, "-lbenchmark"),
            *(prefix / f"lib/{name}" for name in ("libtorch_cpu.so", "libc10.so")),
            *(f"-Wl,-rpath,{prefix}/lib", "-Wl,--allow-shlib-undefined"),
        ]
    )
    return program


def compare(rounds: int, scratch: Path) -> None:
    programs = [
        ("Tandem", workbench.build("//autograd:chain_benchmark")),
        ("libtorch", build_libtorch_benchmark(scratch)),
    ]
    nanoseconds: dict[tuple[str, str, str, int], list[float]] = defaultdict(list)
    report = scratch / "report.json"
    for played in range(rounds):
        print(f"measuring engines, round {played + 1} of {rounds}", file=sys.stderr)
        for case, length, heap in ((c, n, h) for c in CASES for n in LENGTHS for h in HEAPS):
            for name, program in programs[:: -1 if played % 2 else 1]:
                command: workbench.Command = [
                    program,
                    f"--benchmark_filter=^{case}/{length}/",
                    "--benchmark_min_time=0.2",
                    "--benchmark_min_warmup_time=0.01",
                    f"--benchmark_out={report}",
                ]
                variables = {"OMP_NUM_THREADS": "1", **HEAPS[heap]}
                result = workbench.run_for_report(command, report, variables)["benchmarks"][0]
                if result.get("error_occurred"):
                    raise workbench.CompareError(f"{name}: {result['error_message']}")
                nanoseconds[name, heap, case, length].append(result["real_time"] / length)

    rows = [["case", "nodes", "Tandem", "with a kept heap", "libtorch, at its best", "ratios"]]
    for case, title in CASES.items():
        for length in LENGTHS:
            ours, theirs = (
                [statistics.median(nanoseconds[name, heap, case, length]) for heap in HEAPS]
                for name, _ in programs
            )
            ratios = ", ".join(f"{min(theirs) / time:.1f}x" for time in ours)
            times = [f"{time:,.0f}" for time in (*ours, min(theirs))]
            rows.append([title, f"{length:,}", *times, ratios])
    workbench.print_table("Nanoseconds for each node of a chain", rows)
