"""The program behind tools/compare, which measures Tandem beside its peers.

A peer here is another library that does the same job: PyTorch, libtorch, Open MPI or MPICH.
docs/reference/performance.md has the results and the method. The folders beside this file are:

    comparisons/  what each comparison group measures, and its goals
    measuring/    the code that they share: building, running, timing and printing
    pytorch/      the Python programs that measure PyTorch, on Gloo or on Tandem
    libtorch/     the C++ programs that measure libtorch
    mpi/          the C++ program that measures an MPI, and the settings to try
    links/        simulated hosts with slow links, and a bare TCP stream between them
    probes/       programs that measure the hardware's limits, and the costs of a Tandem group
"""

import argparse
import math
import sys
import tempfile
from pathlib import Path

from comparisons import (
    allocator,
    collectives,
    creation,
    engine,
    gpt2,
    healing,
    idle,
    layers,
    links,
    network,
    pytorch,
    rpc,
    scale,
    store,
    train,
)
from measuring.context import RunContext
from measuring.programs import CompareError
from measuring.results import GoalResult, print_table

DESCRIPTION = "Measures Tandem beside its peers, each at its best setting, in alternating rounds."

# The function that runs each comparison group, by the group's name on the command line. Each prints
# its own tables, and returns its rows for the summary.
GROUPS = {
    "allreduce": collectives.compare_allreduce,
    "collectives": collectives.compare_others,
    "crowded": collectives.compare_oversubscribed,
    "bfloat16": collectives.compare_bfloat16,
    "gloo": collectives.compare_gloo,
    "tcp": network.compare_tcp,
    "ucx": network.compare_ucx,
    "links": links.compare,
    "scale": scale.compare,
    "train": train.compare,
    "gpt2": gpt2.compare,
    "healing": healing.compare,
    "layers": layers.compare,
    "pytorch": pytorch.compare,
    "store": store.compare,
    "creation": creation.compare,
    "allocator": allocator.compare,
    "engine": engine.compare,
    "rpc": rpc.compare,
    "idle": idle.compare,
}


def print_summary(goal_results: list[GoalResult]) -> None:
    """Prints one row for each goal, which says whether Tandem met it."""
    rows = [["case", "against", "speed", "goal", "met"]]
    for case, against, speed, goal in goal_results:
        # Round down, so that a missed goal never looks as if it were met.
        shown = math.floor(100 * speed) / 100
        rows.append(
            [
                case,
                against,
                f"{shown:.2f}x",
                f"{round(goal, 2):g}x",
                "yes" if speed >= goal else "no",
            ]
        )
    if goal_results:
        print_table("Summary", rows)


def main() -> int:
    """Runs the chosen groups, and returns the exit code. One that fails does not stop the rest."""
    parser = argparse.ArgumentParser(prog="tools/compare", description=DESCRIPTION)
    parser.add_argument(
        "groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)}; all by default"
    )
    parser.add_argument("--rounds", type=int, help="rounds of each case (default 3)")
    parser.add_argument(
        "--quick",
        action="store_true",
        help="a rough check, under five minutes a group once all is built and installed: "
        "one round, without the slowest cases",
    )
    parser.add_argument("--chart", type=Path, help="an SVG file to draw allreduce's latency in")
    parser.add_argument("--scale_chart", type=Path, help="an SVG file to draw cost by ranks in")
    flags = parser.parse_args()
    groups = flags.groups or list(GROUPS)
    for group in groups:
        if group not in GROUPS:
            parser.error(f"there is no group {group!r}; the choices are: {', '.join(GROUPS)}")
    if flags.rounds is None:
        flags.rounds = 1 if flags.quick else 3
    if flags.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {flags.rounds}")
    for flag, path, group in (
        ("--chart", flags.chart, "allreduce"),
        ("--scale_chart", flags.scale_chart, "scale"),
    ):
        if path and group not in groups:
            parser.error(f"{flag} needs the group {group}")
        if path and (path.is_dir() or not path.parent.is_dir()):
            parser.error(f"{flag}: {path} is not a file in a folder that exists")

    goal_results: list[GoalResult] = []
    status = 0
    with tempfile.TemporaryDirectory(prefix="tandem-compare-") as scratch:
        context = RunContext(
            flags.rounds, flags.quick, Path(scratch), flags.chart, flags.scale_chart
        )
        for group in groups:
            try:
                goal_results += GROUPS[group](context)
            except (CompareError, OSError) as error:
                print(f"compare: {group}: {error}", file=sys.stderr)
                status = 1
            except KeyboardInterrupt:
                print("compare: interrupted", file=sys.stderr)
                return 130
    print_summary(goal_results)
    return status


if __name__ == "__main__":
    sys.exit(main())
