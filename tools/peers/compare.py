"""Measures Tandem beside its peers, each at its best setting, in alternating rounds."""

import argparse
import math
import sys
import tempfile
from pathlib import Path

import allocator
import collectives
import creation
import engine
import idle
import rpc
import store
import train
from workbench import CompareError, Run, Target, print_table

GROUPS = {
    "allreduce": collectives.compare_allreduce,
    "collectives": collectives.compare_others,
    "crowded": collectives.compare_crowded,
    "bfloat16": collectives.compare_bfloat16,
    "gloo": collectives.compare_gloo,
    "train": train.compare,
    "store": store.compare,
    "creation": creation.compare,
    "allocator": allocator.compare,
    "engine": engine.compare,
    "rpc": rpc.compare,
    "idle": idle.compare,
}


def print_summary(targets: list[Target]) -> None:
    rows = [["case", "against", "speed", "goal", "met"]]
    for case, against, speed, goal in targets:
        shown = math.floor(100 * speed) / 100  # So that a miss never reads as the goal.
        rows.append(
            [case, against, f"{shown:.2f}x", f"{goal:.2g}x", "yes" if speed >= goal else "no"]
        )
    if targets:
        print_table("Summary", rows)


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/compare", description=__doc__)
    parser.add_argument(
        "groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)}; all by default"
    )
    parser.add_argument("--rounds", type=int, default=3, help="rounds of each case (default 3)")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw allreduce's latency in")
    flags = parser.parse_args()
    groups = flags.groups or list(GROUPS)
    for group in groups:
        if group not in GROUPS:
            parser.error(f"there is no group {group!r}; the choices are: {', '.join(GROUPS)}")
    if flags.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {flags.rounds}")
    if flags.chart and "allreduce" not in groups:
        parser.error("--chart needs the group allreduce")
    if flags.chart and (flags.chart.is_dir() or not flags.chart.parent.is_dir()):
        parser.error(f"--chart: {flags.chart} is not a file in a folder that exists")

    targets: list[Target] = []
    status = 0
    with tempfile.TemporaryDirectory(prefix="tandem-compare-") as scratch:
        for group in groups:
            try:
                targets += GROUPS[group](Run(flags.rounds, Path(scratch), flags.chart))
            except (CompareError, OSError) as error:
                print(f"compare: {group}: {error}", file=sys.stderr)
                status = 1
            except KeyboardInterrupt:
                print("compare: interrupted", file=sys.stderr)
                return 130
    print_summary(targets)
    return status


if __name__ == "__main__":
    sys.exit(main())
