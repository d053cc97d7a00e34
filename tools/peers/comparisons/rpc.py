"""The group `rpc`: calls between two workers and a distributed backward pass, beside PyTorch."""

import re
import statistics
import sys
from collections import defaultdict

from measuring import programs
from measuring.context import RunContext, alternate_order
from measuring.results import GoalResult, print_table

# The name that both programs print for each case, and how many times as fast Tandem aims to be.
CASES = {"empty call": 25, "16 MiB argument": 1, "backward step": 4}

# The settings that PyTorch is tried at, as flags of pytorch/rpc_worker.py.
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


def compare(context: RunContext) -> list[GoalResult]:
    """Runs //tools/rpc_bench and each of PyTorch's settings, and prints each case's medians."""
    launch = programs.build("//tools/launch")
    script = programs.pytorch_command("rpc_worker.py")
    theirs: dict[str, programs.Command] = {
        " ".join(flags) or "default": [launch, "--", *script, *flags] for flags in PYTORCH_FLAGS
    }
    commands = {"Tandem": [programs.build("//tools/rpc_bench")], **theirs}
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    for round_index in range(context.rounds):
        print(f"measuring RPC, round {round_index + 1} of {context.rounds}", file=sys.stderr)
        for name in alternate_order(list(commands), round_index):
            output = programs.run(commands[name], ENVIRONMENT)
            for case in CASES:
                found = re.search(f"{case}: ([0-9.]+) us", output)
                if not found:
                    raise programs.CompareError(f"{name} gave no time for the {case}:\n{output}")
                times[name, case].append(float(found[1]))

    rows = [["case", "Tandem", "PyTorch", "its best setting", "ratio"]]
    goal_results = []
    for case, goal in CASES.items():
        ours = statistics.median(times["Tandem", case])
        best, setting = min((statistics.median(times[name, case]), name) for name in theirs)
        rows.append([case, f"{ours:,.1f}", f"{best:,.1f}", setting, f"{best / ours:.2f}x"])
        goal_results.append(GoalResult(f"RPC: {case}", "PyTorch", best / ours, goal))
    print_table("Microseconds for RPC between two workers on one host", rows)
    return goal_results
