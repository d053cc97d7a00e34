"""Builds, installs and runs the programs that are compared, and prints results."""

import json
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

ROOT = Path(__file__).resolve().parents[2]
PYTORCH = "pytorch-cpu=2.14.1"
RUN_TIMEOUT_SECONDS = 600

# libtorch asks a name server about each address that it connects to. That is not its own time.
NO_NAME_SERVER = {"RES_OPTIONS": "attempts:0"}

Command = Sequence[str | Path]
T = TypeVar("T")


class CompareError(Exception):
    """A failure whose message is all that the user needs."""


def run(command: Command, environment: Mapping[str, str] | None = None, quiet: bool = True) -> str:
    """Returns a command's standard output. A quiet one shows its errors only if it fails."""
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env={**os.environ, **(NO_NAME_SERVER if quiet else {}), **(environment or {})},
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


class Target(NamedTuple):
    """How many times as fast as a peer Tandem is, and means to be."""

    case: str
    against: str
    speed: float
    goal: float


@dataclass
class Run:
    """What all groups of one comparison share."""

    rounds: int
    scratch: Path
    chart: Path | None

    def benchmark(
        self, program: Path, case: str, environment: Mapping[str, str] | None = None, *flags: str
    ) -> dict[str, Any]:
        """Returns the result of the one Google Benchmark that the pattern `case` matches."""
        report = self.scratch / "report.json"
        command = [str(program), f"--benchmark_filter={case}", f"--benchmark_out={report}", *flags]
        result: dict[str, Any] = run_for_report(command, report, environment)["benchmarks"][0]
        if result.get("error_occurred"):
            raise CompareError(f"{program.name}: {result['error_message']}")
        return result


def in_turn(contestants: Sequence[T], played: int) -> Sequence[T]:
    """Reverses every other round, so that a drift in the machine's speed favours no one."""
    return contestants[:: -1 if played % 2 else 1]


def two_cores() -> list[str]:
    return [str(core) for core in sorted(os.sched_getaffinity(0))[:2]]


def on_two_cores(command: Command) -> Command:
    return ["taskset", "-c", ",".join(two_cores()), *command]


@cache
def build(label: str) -> Path:
    """Builds a program, and returns its path."""
    bazel = ROOT / "tools/bazel"
    flags = ["--show_result=0", "--noshow_progress", "--ui_event_filters=-info"]
    run([bazel, "build", *flags, label], quiet=False)
    return (ROOT / run([bazel, "cquery", "--output=files", label]).strip()).resolve()


@cache
def install(*packages: str) -> Path:
    """Returns a folder that holds the given conda-forge packages."""
    script = 'source tools/setup.sh && conda_prefix "$@"'
    return Path(run(["bash", "-c", script, "install", *packages], quiet=False).strip())


def pytorch(script: str) -> Command:
    """The command that runs a script of this folder with PyTorch."""
    return [install(PYTORCH) / "bin/python", ROOT / "tools/peers" / script]


def compile_peer(source: str, program: Path, flags: Command) -> Path:
    if not (prefix := program.parent / "tandem").exists():
        prefix.symlink_to(ROOT)  # The include prefix.
    common = ["g++", "-std=c++20", "-O2", "-DNDEBUG", f"-I{program.parent}"]
    run([*common, f"tools/peers/{source}", "-o", program, *flags])
    return program


def compile_with_libtorch(source: str, scratch: Path) -> Path:
    prefix = install(PYTORCH)
    # The system's Google Benchmark comes first, so that both programs use the same one.
    flags: Command = [
        *(f"-idirafter{prefix}/include", "-lbenchmark"),
        *(prefix / f"lib/{name}" for name in ("libtorch_cpu.so", "libc10.so")),
        *(f"-Wl,-rpath,{prefix}/lib", "-Wl,--allow-shlib-undefined"),
    ]
    return compile_peer(source, scratch / Path(source).stem, flags)


def loopback(size: int) -> float:
    """Microseconds for two threads to swap that many bytes over TCP, with nothing else to do."""
    return float(run([build("//tools/peers:loopback"), str(size)]))


def figure(value: float) -> str:
    """Three digits, or all those before the point."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def print_table(title: str, rows: Sequence[Sequence[str]]) -> None:
    """Prints Markdown. The first row is the header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(f"{title}:\n")
    for row in [rows[0], ["-" * width for width in widths], *rows[1:]]:
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |")
    print(flush=True)
