"""Calls between two workers, and a backward pass through one: Tandem and PyTorch's RPC."""

import re
import statistics
import sys
from collections import defaultdict

import workbench
from workbench import Run, Target

CASES = {"empty call": 4, "16 MiB argument": 1, "backward step": 4}  # With their goals.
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


def compare(run: Run) -> list[Target]:
    launch = workbench.build("//tools/launch")
    script = workbench.pytorch("pytorch_rpc.py")
    theirs: dict[str, workbench.Command] = {
        " ".join(flags) or "default": [launch, "--", *script, *flags] for flags in PYTORCH_FLAGS
    }
    commands = {"Tandem": [workbench.build("//tools/rpc_bench")], **theirs}
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    for played in range(run.rounds):
        print(f"measuring RPC, round {played + 1} of {run.rounds}", file=sys.stderr)
        for name in workbench.in_turn(list(commands), played):
            output = workbench.run(commands[name], ENVIRONMENT)
            for case in CASES:
                found = re.search(f"{case}: ([0-9.]+) us", output)
                if not found:
                    raise workbench.CompareError(f"{name} gave no time for the {case}:\n{output}")
                times[name, case].append(float(found[1]))

    rows = [["case", "Tandem", "PyTorch", "its best setting", "ratio"]]
    targets = []
    for case, goal in CASES.items():
        ours = statistics.median(times["Tandem", case])
        best, setting = min((statistics.median(times[name, case]), name) for name in theirs)
        rows.append([case, f"{ours:,.1f}", f"{best:,.1f}", setting, f"{best / ours:.2f}x"])
        targets.append(Target(f"RPC: {case}", "PyTorch", best / ours, goal))
    workbench.print_table("Microseconds for RPC between two workers on one host", rows)
    return targets
