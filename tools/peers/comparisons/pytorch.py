"""The group `pytorch`: the same Python programs on the backend "tandem" and on Gloo.

Gloo is tried at several settings, and its best one counts. Tandem runs at its defaults.
"""

import contextlib
import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from measuring import programs
from measuring.context import RunContext, alternate_order
from measuring.results import GoalResult, format_bytes, format_number, print_table

from comparisons import train

# Each size of allreduce, with its goal on one host and over TCP.
ALLREDUCE_GOALS = {4 << 10: (15, 5), 1 << 20: (3, 1.3), 16 << 20: (2.5, 1.2)}

# Tandem's columns: the value of TANDEM_BACKEND, and the further flags of the rank's script.
SHM, TCP, GROUP_MEMORY = "Tandem", "Tandem on tcp", "in group memory"
NO_PEER = "with no peer"  # What the program would take if its communication were free.
TANDEM_SETTINGS = {
    SHM: ("", []),
    TCP: ("tcp", []),
    GROUP_MEMORY: ("", ["--group-memory"]),
    NO_PEER: ("", ["--groups-of-one"]),
}


class Case(NamedTuple):
    """One row of the table."""

    name: str
    script: list[str]  # A script of tools/peers/pytorch, and its arguments.
    read_times: Callable[[dict[str, Any]], list[float]]  # Checks a report, and returns its times.
    goals: dict[str, float | None]  # The columns to measure, each with its goal if it has one.


def read_epochs(report: dict[str, Any]) -> list[float]:
    if (
        report["test_accuracy"] < train.MIN_ACCURACY
        or report["replicas_identical"] != report["averages_gradients"]
    ):
        raise programs.CompareError(f"the model did not train: {report}")
    return [seconds * 1e6 for seconds in report["epoch_seconds"]]


def all_cases() -> list[Case]:
    """Returns the cases. Their times are all in microseconds."""
    first_tokens: list[list[int]] = []

    def read_steps(report: dict[str, Any]) -> list[float]:
        first_tokens.append(report["tokens"])
        if report["tokens"] != first_tokens[0]:
            raise programs.CompareError("two runs decoded different tokens")
        return list(report["microseconds"])

    def read_samples(report: dict[str, Any]) -> list[float]:
        return [sample[0] for samples in report.values() for sample in samples]

    return [
        *(
            Case(
                f"allreduce, {format_bytes(size)}",
                ["allreduce_rank.py", str(size), "--through-python"],
                read_samples,
                {SHM: on_one_host, TCP: over_tcp, GROUP_MEMORY: None},
            )
            for size, (on_one_host, over_tcp) in ALLREDUCE_GOALS.items()
        ),
        Case(
            "a DDP epoch",
            ["train_rank.py"],
            read_epochs,
            {SHM: 1.3, TCP: None, GROUP_MEMORY: None, NO_PEER: None},
        ),
        Case(
            "a tensor-parallel decoding step", ["decode_rank.py"], read_steps, {SHM: 1.5, TCP: None}
        ),
        Case(
            "the same, with DTensor",
            ["decode_rank.py", "--dtensor"],
            read_steps,
            {SHM: None, TCP: None},
        ),
    ]


def rank_command(python: Path, script: list[str], report: Path) -> programs.Command:
    return [
        python,
        programs.ROOT / "tools/peers/pytorch" / script[0],
        *script[1:],
        f"--report={report}",
    ]


def measure(context: RunContext, python: Path, case: Case) -> dict[str, float]:
    """Returns the median time of each of the case's columns, and of each setting of Gloo."""
    settings = {" ".join(flags) or "default": ("", flags) for flags in train.PYTORCH_FLAGS}
    for column in case.goals:
        transport, flags = TANDEM_SETTINGS[column]
        settings[column] = (transport, ["--backend=tandem", *flags])
    report = context.scratch / "report.json"
    command = [programs.build("//tools/launch"), "--", *rank_command(python, case.script, report)]
    times: dict[str, list[float]] = defaultdict(list)
    print(f"measuring {case.name}", file=sys.stderr)
    for round_index in range(context.rounds):
        for name, (transport, flags) in alternate_order(list(settings.items()), round_index):
            environment = train.PYTORCH_ENVIRONMENT | {"TANDEM_BACKEND": transport}
            result = programs.run_for_report([*command, *flags], report, environment)
            times[name] += case.read_times(result)
    return {name: statistics.median(values) for name, values in times.items()}


def time_to_error(context: RunContext, python: Path, fault: str, transport: str) -> float:
    """Returns the most milliseconds that a fault took to raise an error which names its rank."""
    report = context.scratch / "report.json"
    rank = rank_command(python, ["failure_rank.py", fault, "--backend=tandem"], report)
    launch: programs.Command = [programs.build("//tools/launch"), "--ranks=3", "--keep_going", "--"]
    times = []
    for _ in range(context.rounds):
        report.unlink(missing_ok=True)
        with contextlib.suppress(programs.CompareError):  # The launcher reports the killed rank.
            programs.run([*launch, *rank], {"TANDEM_BACKEND": transport})
        result = json.loads(report.read_text())
        if "rank 1" not in result["error"]:
            raise programs.CompareError(f"the error does not name rank 1: {result['error']}")
        times.append(float(result["milliseconds"]))
    return max(times)


def compare(context: RunContext) -> list[GoalResult]:
    """Builds the PyTorch package from the checkout, and times each case."""
    environment = context.scratch / "pytorch"
    install: programs.Command = [programs.ROOT / "tools/pytorch_env", environment]
    programs.run([*install, "--no-build-isolation", programs.ROOT], quiet=False)
    python = environment / "bin/python"

    rows = [["case", "Gloo", "its best setting"]]
    rows[0] += [title for column in TANDEM_SETTINGS for title in (column, "ratio")]
    goal_results = []
    for case in all_cases():
        if context.is_quick and not any(case.goals.values()):
            continue
        medians = measure(context, python, case)
        gloo, setting = min(
            (time, name) for name, time in medians.items() if name not in case.goals
        )
        rows.append([case.name, format_number(gloo), setting])
        for column in TANDEM_SETTINGS:
            ours = medians.get(column)
            rows[-1] += [format_number(ours), f"{gloo / ours:.2f}x"] if ours else ["", ""]
        for column, goal in case.goals.items():
            if goal:
                name = f"from Python: {case.name}{', over TCP' * (column == TCP)}"
                goal_results.append(
                    GoalResult(name, "PyTorch on Gloo", gloo / medians[column], goal)
                )
    print_table("Microseconds on 2 ranks, from Python", rows)

    rows = [["fault", "shm", "tcp"]]
    for fault in "mismatch", "kill":
        times = [time_to_error(context, python, fault, transport) for transport in rows[0][1:]]
        rows.append([fault, *map(format_number, times)])
    print_table("The most milliseconds from a fault to its error in Python", rows)
    return goal_results
