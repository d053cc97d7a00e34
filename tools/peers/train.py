"""An epoch of Fashion-MNIST on two ranks: Tandem and PyTorch's DistributedDataParallel."""

import statistics
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import workbench
from workbench import Run, Target

PYTORCH_FLAGS = [[], ["--batch-scheduling"], ["--batch-scheduling", "--pin"]]
PYTORCH_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    # Keep freed gradients in the heap, instead of faulting them in again at each step.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}

# Far below what either reaches; it shows that the timed runs really trained.
MIN_ACCURACY = 0.75


@dataclass
class Contestant:
    """One product at one setting."""

    product: str
    setting: str
    command: workbench.Command
    environment: dict[str, str] = field(default_factory=dict)
    averages: bool = True
    epoch_seconds: list[float] = field(default_factory=list)
    last_report: dict[str, Any] = field(default_factory=dict)

    def run(self, report: Path) -> None:
        result = workbench.run_for_report(
            [*self.command, f"--report={report}"], report, self.environment
        )
        if result["test_accuracy"] < MIN_ACCURACY or result["replicas_identical"] != self.averages:
            raise workbench.CompareError(f"{self.product} did not train: {result}")
        if result.get("backing_calls"):
            raise workbench.CompareError(f"{self.product}'s last epoch called a backing: {result}")
        self.epoch_seconds += result["epoch_seconds"]
        self.last_report = result

    def median(self) -> float:
        return statistics.median(self.epoch_seconds)


def compare(run: Run) -> list[Target]:
    ours = Contestant("Tandem", "default", [workbench.build("//examples/train")])
    launch = workbench.build("//tools/launch")
    command: workbench.Command = [launch, "--", *workbench.pytorch("pytorch_train.py")]
    theirs = [
        Contestant(
            "PyTorch DDP", " ".join(flags) or "default", [*command, *flags], PYTORCH_ENVIRONMENT
        )
        for flags in PYTORCH_FLAGS
    ]
    # What PyTorch would take if its communication were free.
    floor = Contestant(
        "PyTorch alone",
        "no averaging",
        [*command, "--pin", "--alone"],
        PYTORCH_ENVIRONMENT,
        averages=False,
    )
    products = workbench.build("//tools/peers:matrix_products")
    limits: list[float] = []
    for played in range(run.rounds):
        print(f"measuring training, round {played + 1} of {run.rounds}", file=sys.stderr)
        for contestant in workbench.in_turn([ours, *theirs, floor], played):
            contestant.run(run.scratch / "report.json")
        limits += map(float, workbench.run([products], {"OMP_NUM_THREADS": "1"}).split())

    theirs.sort(key=Contestant.median)
    rows = [["", "setting", "median", "fastest", "speed", "test accuracy", "MiB a rank"]]
    rows += [
        [
            contestant.product,
            contestant.setting,
            f"{contestant.median():.3f}",
            f"{min(contestant.epoch_seconds):.3f}",
            f"{theirs[0].median() / contestant.median():.2f}x",
            f"{contestant.last_report['test_accuracy']:.1%}",
            f"{contestant.last_report['peak_rss_bytes'] / 2**20:.0f}",
        ]
        for contestant in [ours, *theirs, floor]
    ]
    limit = statistics.median(limits)
    speed = f"{theirs[0].median() / limit:.2f}x"
    rows.append(["the matrix products", "", f"{limit:.3f}", f"{min(limits):.3f}", speed, "", ""])
    workbench.print_table(
        "Seconds for an epoch of Fashion-MNIST on 2 ranks; speed to DDP's best", rows
    )
    return [
        Target("a training epoch", "PyTorch DDP", theirs[0].median() / ours.median(), 2),
        Target("the same", "PyTorch with no averaging", floor.median() / ours.median(), 1),
        Target("the same", "its matrix products alone", limit / ours.median(), 1 / 1.3),
    ]
