"""The result that a comparison returns, and the formatting of the tables that it prints."""

from collections.abc import Sequence
from typing import NamedTuple


class GoalResult(NamedTuple):
    """One row of the summary: Tandem's measured speed in one case, and its goal.

    `speed` and `goal` are both multiples of the speed of `against`, which is usually a peer. Above
    1, Tandem is the faster.
    """

    case: str
    against: str
    speed: float
    goal: float


def format_bytes(size: int) -> str:
    """Formats a size in whole MiB, KiB or bytes, rounding down."""
    for shift, unit in (20, "MiB"), (10, "KiB"):
        if size >> shift:
            return f"{size >> shift} {unit}"
    return f"{size} B"


def format_number(value: float) -> str:
    """Formats `value` with three significant digits, or as a whole number from 100 up."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def print_table(title: str, rows: Sequence[Sequence[str]]) -> None:
    """Prints `title` and a Markdown table. The first row is the header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(f"{title}:\n")
    for row in [rows[0], ["-" * width for width in widths], *rows[1:]]:
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |")
    print(flush=True)
