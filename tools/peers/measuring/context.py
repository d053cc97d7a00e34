"""What every comparison group is given, and the order in which it runs its candidates.

A candidate is one product, Tandem or a peer, at one setting. A round measures each candidate once.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from measuring.programs import CompareError, run_for_report

T = TypeVar("T")


@dataclass
class RunContext:
    """The settings of one run of tools/compare."""

    rounds: int  # How many times each candidate is measured.
    is_quick: bool  # Whether groups leave out their slowest cases.
    scratch: Path  # A temporary folder for reports and compiled peers.
    chart: Path | None  # Where to write the chart of allreduce's latency, if anywhere.
    scale_chart: Path | None  # Where to write the chart of cost by ranks, if anywhere.

    def benchmark(
        self, program: Path, case: str, environment: Mapping[str, str] | None = None, *flags: str
    ) -> dict[str, Any]:
        """Runs one case of a Google Benchmark program, and returns its entry in the JSON report.

        `case` is a regular expression that must match only that case.
        """
        report = self.scratch / "report.json"
        command = [str(program), f"--benchmark_filter={case}", f"--benchmark_out={report}", *flags]
        result: dict[str, Any] = run_for_report(command, report, environment)["benchmarks"][0]
        if result.get("error_occurred"):
            raise CompareError(f"{program.name}: {result['error_message']}")
        return result


def alternate_order(candidates: Sequence[T], round_index: int) -> Sequence[T]:
    """Returns the candidates in the order for one round.

    Every other round is reversed, so that a drift in the machine's speed favours none of them.
    """
    return candidates[:: -1 if round_index % 2 else 1]
