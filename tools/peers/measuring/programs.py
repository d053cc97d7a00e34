"""Builds, installs and runs the programs that are compared."""

import json
import os
import re
import signal
import subprocess
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

# The root of the repository.
ROOT = Path(__file__).resolve().parents[3]

# The conda-forge package that provides both PyTorch and libtorch.
PYTORCH = "pytorch-cpu=2.14.1"

# How long a measured program may run. Builds and installations have no timeout.
RUN_TIMEOUT_SECONDS = 600

# libtorch asks a name server about each address that it connects to. This environment turns that
# off, so that the name server's delay does not count against libtorch.
NO_NAME_SERVER = {"RES_OPTIONS": "attempts:0"}

# With this environment, glibc keeps all freed memory and puts it on huge pages, as Tandem's
# allocator does. PyTorch otherwise faults every large tensor in again at each step.
KEPT_HEAP_ON_HUGE_PAGES = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 36),
}

# The flags with which Bazel prints only warnings and errors.
QUIET_BUILD = ["--show_result=0", "--noshow_progress", "--ui_event_filters=-info"]

Command = Sequence[str | Path]


class CompareError(Exception):
    """A failure that is shown to the user as its message alone, with no traceback."""


def run(command: Command, environment: Mapping[str, str] | None = None, quiet: bool = True) -> str:
    """Runs `command` in the repository's root, and returns its standard output.

    `environment` is added to this process's own. Raises CompareError if the command fails.

    A `quiet` command, which is how measured programs run, has a timeout and no name server, and its
    standard error is shown only if it fails. Builds and installations pass False.
    """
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
    """Runs a command that writes JSON to the file `report`, and returns the parsed JSON."""
    report.unlink(missing_ok=True)
    run(command, environment)
    result: dict[str, Any] = json.loads(report.read_text())
    return result


def two_cores() -> list[str]:
    """Returns the numbers of the first two cores that this process may use."""
    return [str(core) for core in sorted(os.sched_getaffinity(0))[:2]]


def on_two_cores(command: Command) -> Command:
    """Returns a command that runs `command`, and all its children, on two cores only."""
    return ["taskset", "-c", ",".join(two_cores()), *command]


@cache
def build(label: str) -> Path:
    """Builds the Bazel target `label`, and returns the path of its program."""
    bazel = ROOT / "tools/bazel"
    run([bazel, "build", *QUIET_BUILD, label], quiet=False)
    return (ROOT / run([bazel, "cquery", "--output=files", label]).strip()).resolve()


@cache
def install(*packages: str) -> Path:
    """Installs conda-forge packages unless they are cached, and returns their prefix folder."""
    script = 'source tools/setup.sh && conda_prefix "$@"'
    return Path(run(["bash", "-c", script, "install", *packages], quiet=False).strip())


def pytorch_command(script: str) -> Command:
    """Returns the command that runs a script of tools/peers/pytorch, and installs PyTorch."""
    return [install(PYTORCH) / "bin/python", ROOT / "tools/peers/pytorch" / script]


def compile_peer(source: str, program: Path, flags: Command) -> Path:
    """Compiles `source`, a path under tools/peers, with g++ and `flags`. Returns `program`."""
    if not (prefix := program.parent / "tandem").exists():
        prefix.symlink_to(ROOT)  # Sources include the repository's headers as "tandem/...".
    common = ["g++", "-std=c++20", "-O2", "-DNDEBUG", f"-I{program.parent}"]
    run([*common, f"tools/peers/{source}", "-o", program, *flags])
    return program


def compile_with_libtorch(source: str, scratch: Path) -> Path:
    """Compiles a benchmark of tools/peers/libtorch into `scratch`, and returns its path."""
    prefix = install(PYTORCH)
    # The system's Google Benchmark comes first, so that both programs use the same one.
    flags: Command = [
        *(f"-idirafter{prefix}/include", "-lbenchmark"),
        *(prefix / f"lib/{name}" for name in ("libtorch_cpu.so", "libc10.so")),
        *(f"-Wl,-rpath,{prefix}/lib", "-Wl,--allow-shlib-undefined"),
    ]
    return compile_peer(f"libtorch/{source}", scratch / f"libtorch_{Path(source).stem}", flags)


def figures_of_ranks(command: Command, ranks: int, backend: str, label: str) -> list[float]:
    """Runs a job under //tools/launch, and returns what each rank prints after `label`."""
    launch: Command = [build("//tools/launch"), f"--ranks={ranks}", "--"]
    output = run([*launch, *command], {"TANDEM_BACKEND": backend})
    figures = [float(figure) for figure in re.findall(rf"{label}: ([\d.]+)", output)]
    if len(figures) != ranks:
        raise CompareError(f"{command[0]}: not every rank printed its {label}:\n{output}")
    return figures


def loopback_microseconds(size: int) -> float:
    """Returns the time for two threads to send each other `size` bytes over loopback TCP."""
    return float(run([build("//tools/peers:loopback"), str(size)]))
