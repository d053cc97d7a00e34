"""Times one operation by several contestants, comparing only samples taken in like conditions."""

import statistics
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import workbench

# Where a hypervisor may put two virtual cores, and the nanoseconds below which a cache line's round
# trip then stays. A longer one means that a rank was not running.
PLACEMENTS = {"one core": 85, "shared cache": 250, "separate caches": 1500}
UNPROBED = "any"

# A placement is reported only if every contestant has this many samples in it.
MIN_SAMPLES = 8

# Rounds that may be added for the contestants that have too few.
MAX_EXTRA_ROUNDS = 40

# The product that is no rival, and so cannot keep a placement from being reported.
LIMIT = "limit"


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


def placement_of(round_trip: float) -> str | None:
    return next((name for name, end in PLACEMENTS.items() if 0 < round_trip < end), None)


@dataclass
class Sample:
    microseconds: float
    round_trip: float
    placement: str | None  # None if the cores moved meanwhile, or the probe was disturbed.


@dataclass
class Contestant:
    """One product at one setting."""

    product: str
    setting: str
    command: workbench.Command
    environment: Mapping[str, str] = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)

    def play(self, operation: Operation) -> None:
        (operation.scratch / "probe").unlink(missing_ok=True)
        result = workbench.run_for_report(self.command, operation.report, self.environment)
        for microseconds, before, after in result[str(operation.size)]:
            placement = (
                placement_of(before) if placement_of(before) == placement_of(after) else None
            )
            self.samples.append(
                Sample(microseconds, before, placement if operation.probes else UNPROBED)
            )

    def samples_in(self, placement: str) -> list[Sample]:
        return [sample for sample in self.samples if sample.placement == placement]

    def lacks(self, placement: str) -> bool:
        return len(self.samples_in(placement)) < MIN_SAMPLES


@dataclass
class Outcome:
    """Each product's median at its best setting, for one placement of the cores."""

    placement: str
    round_trip: float
    share: float  # Of the first contestant's samples.
    microseconds: dict[str, float]
    settings: dict[str, str]


def outcome_of(contestants: list[Contestant], placement: str) -> Outcome:
    best: dict[str, tuple[float, str]] = {}
    for contestant in contestants:
        if not contestant.lacks(placement):
            median = statistics.median(s.microseconds for s in contestant.samples_in(placement))
            standing = (median, contestant.setting)
            best[contestant.product] = min(standing, best.get(contestant.product, standing))
    ours = contestants[0].samples_in(placement)
    return Outcome(
        placement,
        statistics.median(sample.round_trip for sample in ours),
        len(ours) / len(contestants[0].samples),
        {product: time for product, (time, _) in best.items()},
        {product: setting for product, (_, setting) in best.items()},
    )


def race(operation: Operation, contestants: list[Contestant], rounds: int) -> list[Outcome]:
    """Returns an outcome for each placement that all were seen in.

    The first contestant is Tandem, and its commonest placement always has the first outcome. So
    most of its samples cannot go unreported.
    """
    print(f"measuring {operation}", file=sys.stderr)
    for played in range(rounds):
        for contestant in workbench.in_turn(contestants, played):
            contestant.play(operation)
    ours = contestants[0]
    rivals = [contestant for contestant in contestants if contestant.product != LIMIT]
    for _ in range(MAX_EXTRA_ROUNDS):
        counts = Counter(sample.placement for sample in ours.samples)
        seen = [placement for placement, _ in counts.most_common() if placement]
        complete = [each for each in seen if not any(rival.lacks(each) for rival in rivals)]
        if complete and complete[0] == seen[0]:
            return [outcome_of(contestants, placement) for placement in complete]
        # Tandem plays too, since the host may have stopped using that placement.
        for contestant in [ours, *(r for r in rivals[1:] if seen and r.lacks(seen[0]))]:
            contestant.play(operation)
    raise workbench.CompareError(f"{operation}: the cores never stayed in one place for long")
