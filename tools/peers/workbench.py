"""Builds, installs and runs the programs that are compared, and prints results."""

import json
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
RUN_TIMEOUT_SECONDS = 600

Command = Sequence[str | Path]


class CompareError(Exception):
    """A failure whose message is all that the user needs."""


def run(command: Command, environment: Mapping[str, str] | None = None, quiet: bool = True) -> str:
    """Returns a command's standard output. A quiet one shows its errors only if it fails."""
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env={**os.environ, **(environment or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE if quiet else None,
        text=True,
    ) as process:
        try:
            output, errors = process.communicate(timeout=RUN_TIMEOUT_SECONDS if quiet else None)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGTERM)  # So that a launcher stops its ranks.
            output, errors = process.communicate()
            errors += "\nIt did not end in time."
    if process.returncode != 0:
        raise CompareError(f"{' '.join(map(str, command))} failed:\n{output}{errors or ''}")
    return output


def run_for_report(
    command: Command, report: Path, environment: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """Runs a command that writes JSON to `report`, and returns that."""
    report.unlink(missing_ok=True)
    run(command, environment)
    result: dict[str, Any] = json.loads(report.read_text())
    return result


def build(label: str) -> Path:
    """Builds a program, and returns its path."""
    bazel = ROOT / "tools/bazel"
    run([bazel, "build", "--show_result=0", "--ui_event_filters=-info", label], quiet=False)
    return (ROOT / run([bazel, "cquery", "--output=files", label]).strip()).resolve()


def install(*packages: str) -> Path:
    """Returns a folder that holds the given conda-forge packages."""
    script = 'source tools/setup.sh && conda_prefix "$@"'
    return Path(run(["bash", "-c", script, "install", *packages], quiet=False).strip())


def print_table(title: str, rows: Sequence[Sequence[str]]) -> None:
    """Prints Markdown. The first row is the header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(f"{title}:\n")
    for row in [rows[0], ["-" * width for width in widths], *rows[1:]]:
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |")
    print(flush=True)
