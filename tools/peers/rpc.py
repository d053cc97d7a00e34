"""Calls between two workers, and a backward pass through one: Tandem and PyTorch's RPC."""

import re
import statistics
import sys
from collections import defaultdict
from pathlib import Path

import workbench

CASES = ("empty call", "16 MiB argument", "backward step")
PYTORCH_FLAGS = [
    [],
    ["--threads=2"],
    ["--transport=uv"],
    ["--transport=uv", "--threads=2"],
    ["--transport=uv", "--channel=basic"],
]
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "TP_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    # Keep freed tensors in the heap, instead of faulting them in again at each call.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}


def compare(rounds: int, _scratch: Path) -> None:
    launch = workbench.build("//tools/launch")
    python = workbench.install("pytorch-cpu=2.14.1") / "bin/python"
    script = workbench.ROOT / "tools/peers/pytorch_rpc.py"
    theirs: dict[str, workbench.Command] = {
        " ".join(flags) or "default": [launch, "--", python, script, *flags]
        for flags in PYTORCH_FLAGS
    }
    commands = {"Tandem": [workbench.build("//tools/rpc_bench")], **theirs}
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    for played in range(rounds):
        print(f"measuring RPC, round {played + 1} of {rounds}", file=sys.stderr)
        for name in list(commands)[:: -1 if played % 2 else 1]:
            output = workbench.run(commands[name], ENVIRONMENT)
            for case in CASES:
                found = re.search(f"{case}: ([0-9.]+) us", output)
                if not found:
                    raise workbench.CompareError(f"{name} gave no time for the {case}:\n{output}")
                times[name, case].append(float(found[1]))

    rows = [["case", "Tandem", "PyTorch", "its best setting", "ratio"]]
    for case in CASES:
        ours = statistics.median(times["Tandem", case])
        best, setting = min((statistics.median(times[name, case]), name) for name in theirs)
        rows.append([case, f"{ours:,.1f}", f"{best:,.1f}", setting, f"{best / ours:.2f}x"])
    workbench.print_table("Microseconds for RPC between two workers on one host", rows)
