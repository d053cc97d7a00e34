"""Measures Tandem beside its peers, each at its best setting, in alternating rounds."""

import argparse
import sys
import tempfile
from pathlib import Path

import allocator
import allreduce
import engine
import rpc
import train
from workbench import CompareError

GROUPS = {
    "train": train.compare,
    "allreduce": allreduce.compare,
    "allocator": allocator.compare,
    "engine": engine.compare,
    "rpc": rpc.compare,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/compare", description=__doc__)
    parser.add_argument(
        "groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)}; all by default"
    )
    parser.add_argument("--rounds", type=int, default=3, help="rounds of each case (default 3)")
    flags = parser.parse_args()
    for group in flags.groups:
        if group not in GROUPS:
            parser.error(f"there is no group {group!r}; the choices are: {', '.join(GROUPS)}")
    if flags.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {flags.rounds}")

    try:
        with tempfile.TemporaryDirectory(prefix="tandem-compare-") as scratch:
            for group in flags.groups or GROUPS:
                GROUPS[group](flags.rounds, Path(scratch))
    except CompareError as error:
        print(f"compare: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("compare: interrupted", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
