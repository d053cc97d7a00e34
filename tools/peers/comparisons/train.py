"""The group `train`: an epoch of Fashion-MNIST on two ranks, in Tandem and in PyTorch's DDP."""

import statistics
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from measuring import programs
from measuring.context import RunContext, alternate_order
from measuring.results import GoalResult, print_table

# The settings that PyTorch is tried at, as flags of pytorch/train_rank.py.
PYTORCH_FLAGS = [[], ["--batch-scheduling"], ["--batch-scheduling", "--pin"]]
PYTORCH_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    # Keep freed gradients in the heap, instead of faulting them in again at each step.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}

# The test accuracy that shows that a timed run really trained. Both libraries reach far more.
MIN_ACCURACY = 0.75


@dataclass
class Candidate:
    """One product at one setting: the command that trains with it, and its timings so far."""

    product: str
    setting: str
    command: programs.Command
    environment: dict[str, str] = field(default_factory=dict)
    averages_gradients: bool = True  # If so, the replicas must end up identical.
    epoch_seconds: list[float] = field(default_factory=list)
    last_report: dict[str, Any] = field(default_factory=dict)

    def run_once(self, report: Path) -> None:
        """Trains once, and records the time of each epoch.

        Raises CompareError if the model did not train, or if Tandem's allocator still called its
        backing in the last epoch.
        """
        result = programs.run_for_report(
            [*self.command, f"--report={report}"], report, self.environment
        )
        if (
            result["test_accuracy"] < MIN_ACCURACY
            or result["replicas_identical"] != self.averages_gradients
        ):
            raise programs.CompareError(f"{self.product} did not train: {result}")
        if result.get("backing_calls"):
            raise programs.CompareError(f"{self.product}'s last epoch called a backing: {result}")
        self.epoch_seconds += result["epoch_seconds"]
        self.last_report = result

    def median(self) -> float:
        return statistics.median(self.epoch_seconds)


def compare(context: RunContext) -> list[GoalResult]:
    """Times Tandem beside DDP, PyTorch with no communication, and the matrix products alone."""
    ours = Candidate("Tandem", "default", [programs.build("//examples/train")])
    launch = programs.build("//tools/launch")
    command: programs.Command = [launch, "--", *programs.pytorch_command("train_rank.py")]
    theirs = [
        Candidate(
            "PyTorch DDP", " ".join(flags) or "default", [*command, *flags], PYTORCH_ENVIRONMENT
        )
        for flags in PYTORCH_FLAGS
    ]
    # What PyTorch would take if its communication were free.
    no_averaging = Candidate(
        "PyTorch alone",
        "no averaging",
        [*command, "--pin", "--alone"],
        PYTORCH_ENVIRONMENT,
        averages_gradients=False,
    )
    matrix_products = programs.build("//tools/peers:matrix_products")
    limits: list[float] = []
    for round_index in range(context.rounds):
        print(f"measuring training, round {round_index + 1} of {context.rounds}", file=sys.stderr)
        for candidate in alternate_order([ours, *theirs, no_averaging], round_index):
            candidate.run_once(context.scratch / "report.json")
        limits += map(
            float, programs.run([matrix_products, "mlp"], {"OMP_NUM_THREADS": "1"}).split()
        )

    theirs.sort(key=Candidate.median)
    rows = [["", "setting", "median", "fastest", "speed", "test accuracy", "MiB a rank"]]
    rows += [
        [
            candidate.product,
            candidate.setting,
            f"{candidate.median():.3f}",
            f"{min(candidate.epoch_seconds):.3f}",
            f"{theirs[0].median() / candidate.median():.2f}x",
            f"{candidate.last_report['test_accuracy']:.1%}",
            f"{candidate.last_report['peak_rss_bytes'] / 2**20:.0f}",
        ]
        for candidate in [ours, *theirs, no_averaging]
    ]
    limit = statistics.median(limits)
    speed = f"{theirs[0].median() / limit:.2f}x"
    rows.append(["the matrix products", "", f"{limit:.3f}", f"{min(limits):.3f}", speed, "", ""])
    print_table("Seconds for an epoch of Fashion-MNIST on 2 ranks; speed to DDP's best", rows)
    return [
        GoalResult("a training epoch", "PyTorch DDP", theirs[0].median() / ours.median(), 2),
        GoalResult(
            "the same", "PyTorch with no averaging", no_averaging.median() / ours.median(), 1
        ),
        GoalResult("the same", "its matrix products alone", limit / ours.median(), 1 / 1.3),
    ]
