"""Times one collective in several libraries, comparing only samples taken in like conditions.

A hypervisor may put two virtual cores on one physical core, on two that share a cache, or on two
that do not, and may move them at any moment. This placement changes shared-memory timings
severalfold. So each program times a cache line's round trip around every sample
(tools/collective_bench/round_trip_probe.h), and samples are compared only within one placement.
"""

import statistics
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from measuring import programs
from measuring.context import alternate_order
from measuring.results import format_bytes

# Each placement, with the nanoseconds below which a cache line's round trip stays in it. A round
# trip longer than all of these means that a rank was not running. The nearest is one physical core,
# or on recent AMD processors two that share a cache.
PLACEMENTS = {"nearest": 85, "shared cache": 250, "separate caches": 1500}

# The placement of every sample of an operation that does not measure the round trip.
UNPROBED = "any"

# A placement is reported only if every candidate but LIMIT has this many samples in it.
MIN_SAMPLES = 8

# How many rounds may be added for the candidates that have too few samples.
MAX_EXTRA_ROUNDS = 40

# The product name of a program that measures the hardware's limit. It is shown only for reference,
# so its lack of samples does not keep a placement from being reported.
LIMIT = "limit"


@dataclass
class Operation:
    """One collective to time, at one size and number of ranks."""

    name: str  # As //tools/collective_bench calls it.
    size: int  # The bytes that go from one rank to another.
    scratch: Path
    ranks: int = 2
    probes: bool = True  # Whether the cores' placement is measured.
    samples: int = 0  # How many samples a run takes. With 0 the timing loop chooses.

    @property
    def report(self) -> Path:
        """The file to which a candidate's program writes its samples."""
        return self.scratch / "report.json"

    @property
    def probe(self) -> str:
        """The file through which two ranks time the round trip; empty if they do not."""
        return str(self.scratch / "probe") if self.probes else ""

    def __str__(self) -> str:
        size = f", {format_bytes(self.size)}" if self.size else ""
        return f"{self.name}{size}" + (f", {self.ranks} ranks" if self.ranks != 2 else "")


def placement_of(round_trip: float) -> str | None:
    """Returns the placement that a round trip in nanoseconds indicates, or None if none does."""
    return next((name for name, end in PLACEMENTS.items() if 0 < round_trip < end), None)


@dataclass
class Sample:
    """One timing of an operation."""

    microseconds: float
    round_trip: float  # Nanoseconds for a cache line, just before the timing.
    placement: str | None  # None if the cores moved meanwhile, or the probe was disturbed.


@dataclass
class Candidate:
    """One product at one setting: the command that times it, and its samples so far."""

    product: str
    setting: str
    command: programs.Command
    environment: Mapping[str, str] = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)

    def collect_samples(self, operation: Operation) -> None:
        """Runs the command once, and adds the samples from its report."""
        (operation.scratch / "probe").unlink(missing_ok=True)
        result = programs.run_for_report(self.command, operation.report, self.environment)
        for microseconds, before, after in result[str(operation.size)]:
            placement = (
                placement_of(before) if placement_of(before) == placement_of(after) else None
            )
            self.samples.append(
                Sample(microseconds, before, placement if operation.probes else UNPROBED)
            )

    def samples_in(self, placement: str) -> list[Sample]:
        return [sample for sample in self.samples if sample.placement == placement]

    def has_too_few_samples(self, placement: str) -> bool:
        return len(self.samples_in(placement)) < MIN_SAMPLES


@dataclass
class PlacementResult:
    """Each product's median time at its best setting, for one placement of the cores."""

    placement: str
    round_trip: float  # The median nanoseconds in Tandem's samples.
    share: float  # The fraction of Tandem's samples that were taken in this placement.
    microseconds: dict[str, float]  # By product.
    settings: dict[str, str]  # The name of each product's best setting.


def summarise_placement(candidates: list[Candidate], placement: str) -> PlacementResult:
    """Returns the result for `placement`, from the candidates that have enough samples in it.

    The first candidate must be Tandem.
    """
    best: dict[str, tuple[float, str]] = {}
    for candidate in candidates:
        if not candidate.has_too_few_samples(placement):
            median = statistics.median(s.microseconds for s in candidate.samples_in(placement))
            entry = (median, candidate.setting)
            best[candidate.product] = min(entry, best.get(candidate.product, entry))
    ours = candidates[0].samples_in(placement)
    return PlacementResult(
        placement,
        statistics.median(sample.round_trip for sample in ours),
        len(ours) / len(candidates[0].samples),
        {product: time for product, (time, _) in best.items()},
        {product: setting for product, (_, setting) in best.items()},
    )


def time_candidates(
    operation: Operation, candidates: list[Candidate], rounds: int
) -> list[PlacementResult]:
    """Times the candidates, and returns a result for each placement that all were measured in.

    The first candidate must be Tandem. The first result is always for Tandem's commonest placement,
    so that the bulk of its samples cannot go unreported. Rounds are added to `rounds` until every
    candidate has enough samples there; if MAX_EXTRA_ROUNDS are too few, it raises CompareError.
    """
    print(f"measuring {operation}", file=sys.stderr)
    for round_index in range(rounds):
        for candidate in alternate_order(candidates, round_index):
            candidate.collect_samples(operation)
    ours = candidates[0]
    compared = [candidate for candidate in candidates if candidate.product != LIMIT]
    for _ in range(MAX_EXTRA_ROUNDS):
        counts = Counter(sample.placement for sample in ours.samples)
        seen = [placement for placement, _ in counts.most_common() if placement]
        complete = [
            each
            for each in seen
            if not any(candidate.has_too_few_samples(each) for candidate in compared)
        ]
        if complete and complete[0] == seen[0]:
            return [summarise_placement(candidates, placement) for placement in complete]
        # Run again the candidates that have too few samples in Tandem's commonest placement. Tandem
        # runs too, since the hypervisor may have stopped using that placement.
        for candidate in [
            ours,
            *(peer for peer in compared[1:] if seen and peer.has_too_few_samples(seen[0])),
        ]:
            candidate.collect_samples(operation)
    raise programs.CompareError(f"{operation}: the cores never stayed in one place for long")
