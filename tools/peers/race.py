"""Times one operation by several contestants, comparing only samples taken in like conditions."""

import statistics
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import workbench

# Cores that share a cache have a round trip within this factor of the shortest.
NEAR_FACTOR = 2.5

# A placement of the cores is reported only if every contestant has this many samples in it.
MIN_SAMPLES = 8


@dataclass
class Operation:
    name: str  # As //tools/collective_bench calls it.
    size: int
    scratch: Path
    ranks: int = 2
    probes: bool = True  # Whether the cores' placement is measured.

    @property
    def report(self) -> Path:
        return self.scratch / "report.json"

    @property
    def probe(self) -> str:
        return str(self.scratch / "probe") if self.probes else ""

    def __str__(self) -> str:
        size = f", {format_bytes(self.size)}" if self.size else ""
        return f"{self.name}{size}" + (f", {self.ranks} ranks" if self.ranks != 2 else "")


def format_bytes(size: int) -> str:
    for shift, unit in (20, "MiB"), (10, "KiB"):
        if size >> shift:
            return f"{size >> shift} {unit}"
    return f"{size} B"


@dataclass
class Sample:
    microseconds: float
    round_trip_before: float
    round_trip_after: float


@dataclass
class Contestant:
    """One product at one setting."""

    product: str
    setting: str
    command: workbench.Command
    environment: Mapping[str, str] = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)


@dataclass
class Outcome:
    """Each product's median at its best setting, for one placement of the cores."""

    round_trip: float
    samples: int
    microseconds: dict[str, float]
    settings: dict[str, str]


def like_with_like(contestants: list[Contestant]) -> list[list[list[Sample]]]:
    """For each placement of the cores that all have enough samples in, each contestant's."""
    trips = sorted(sample.round_trip_before for c in contestants for sample in c.samples)
    boundary = NEAR_FACTOR * trips[len(trips) // 100]
    placements = [
        [
            [
                s
                for s in c.samples
                if (s.round_trip_before < boundary) == (s.round_trip_after < boundary) == near
            ]
            for c in contestants
        ]
        for near in (True, False)
    ]
    return [groups for groups in placements if min(map(len, groups)) >= MIN_SAMPLES]


def outcome_of(contestants: list[Contestant], groups: list[list[Sample]]) -> Outcome:
    best: dict[str, tuple[float, str]] = {}
    for contestant, samples in zip(contestants, groups, strict=True):
        standing = (statistics.median(s.microseconds for s in samples), contestant.setting)
        best[contestant.product] = min(standing, best.get(contestant.product, standing))
    return Outcome(
        statistics.median(s.round_trip_before for samples in groups for s in samples),
        sum(map(len, groups)),
        {product: time for product, (time, _) in best.items()},
        {product: setting for product, (_, setting) in best.items()},
    )


def race(operation: Operation, contestants: list[Contestant], rounds: int) -> list[Outcome]:
    """Returns an outcome for each placement that was seen enough, the commonest first."""
    print(f"measuring {operation}", file=sys.stderr)
    # Extra rounds are played only while no placement has enough samples.
    for played in range(6 * rounds):
        for contestant in workbench.in_turn(contestants, played):
            (operation.scratch / "probe").unlink(missing_ok=True)
            result = workbench.run_for_report(
                contestant.command, operation.report, contestant.environment
            )
            contestant.samples += [Sample(*values) for values in result[str(operation.size)]]
        if played + 1 >= rounds and (placements := like_with_like(contestants)):
            outcomes = [outcome_of(contestants, groups) for groups in placements]
            return sorted(outcomes, key=lambda outcome: -outcome.samples)
    raise workbench.CompareError(f"{operation}: the cores never stayed in one place for long")
