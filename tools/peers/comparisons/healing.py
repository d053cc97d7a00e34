"""The group `healing`: the time from the kill of one of three ranks until training goes on.

Tandem runs //examples/resilient_train. PyTorch trains the same model under torchrun, which restarts
every rank from a checkpoint. Its next step is thus also its first at full size.
"""

import statistics
import sys

from measuring import programs
from measuring.context import RunContext, alternate_order
from measuring.results import GoalResult, format_number, print_table

# In seconds: to the next step, and to full size.
GOALS = (0.3, 2.0)
MILESTONES = ("the next step", "full size")


def time_tandem(context: RunContext, backend: str) -> tuple[float, float]:
    """Runs the example, and returns its time to each of MILESTONES."""
    path = context.scratch / "report.json"
    program = programs.build("//examples/resilient_train")
    command = programs.on_two_cores([program, f"--backend={backend}", f"--report={path}"])
    report = programs.run_for_report(command, path)
    if report["final_ranks"] != 3:
        raise programs.CompareError("resilient_train did not end at full size")
    return report["recovery_seconds"], report["full_size_seconds"]


def time_torchrun(context: RunContext) -> tuple[float, float]:
    """Runs PyTorch with one restart, and returns its time to each of MILESTONES."""
    python, script = programs.pytorch_command("restart_rank.py")
    # By default torchrun looks at its workers only every 0.1 s.
    flags = ["--standalone", "--nproc-per-node=3", "--max-restarts=1", "--monitor-interval=0.01"]
    command = [python, "-m", "torch.distributed.run", *flags, script, context.scratch]
    report = programs.run_for_report(
        programs.on_two_cores(command),
        context.scratch / "report.json",
        {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
    )
    return report["recovery_seconds"], report["recovery_seconds"]


def compare(context: RunContext) -> list[GoalResult]:
    """Prints each candidate's median and longest times. The goals are for the longest on shm."""
    candidates = {
        "Tandem": lambda: time_tandem(context, "shm"),
        "Tandem on tcp": lambda: time_tandem(context, "tcp"),
        "torchrun": lambda: time_torchrun(context),
    }
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in candidates}
    for round_index in range(context.rounds):
        print(f"measuring healing, round {round_index + 1} of {context.rounds}", file=sys.stderr)
        for name in alternate_order(list(candidates), round_index):
            times[name].append(candidates[name]())

    rows = [["", *(f"{milestone}: median, longest" for milestone in MILESTONES)]]
    for name, rounds in times.items():
        cells = [
            f"{format_number(statistics.median(each))}, {format_number(max(each))}"
            for each in zip(*rounds, strict=True)
        ]
        rows.append([name, *cells])
    print_table("Seconds from the kill of one of three ranks", rows)
    return [
        GoalResult(f"from a kill to {milestone}", f"{goal:g} s", goal / max(each), 1)
        for milestone, goal, each in zip(
            MILESTONES, GOALS, zip(*times["Tandem"], strict=True), strict=True
        )
    ]
