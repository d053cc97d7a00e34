"""An epoch of Fashion-MNIST on two ranks: Tandem and PyTorch's DistributedDataParallel."""

import statistics
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import workbench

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
        self.epoch_seconds += result["epoch_seconds"]
        self.last_report = result

    def median(self) -> float:
        return statistics.median(self.epoch_seconds)


def compare(rounds: int, scratch: Path) -> None:
    ours = Contestant("Tandem", "default", [workbench.build("//examples/train")])
    launch = workbench.build("//tools/launch")
    script = workbench.ROOT / "tools/peers/pytorch_train.py"
    python = workbench.install("pytorch-cpu=2.14.1") / "bin/python"
    command: workbench.Command = [launch, "--", python, script]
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
    for played in range(rounds):
        print(f"measuring training, round {played + 1} of {rounds}", file=sys.stderr)
        for contestant in [ours, *theirs, floor][:: -1 if played % 2 else 1]:
            contestant.run(scratch / "report.json")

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
    workbench.print_table(
        "Seconds for an epoch of Fashion-MNIST on 2 ranks; speed to DDP's best", rows
    )
