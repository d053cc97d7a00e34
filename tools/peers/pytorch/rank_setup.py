"""The flags that every measured PyTorch rank takes, and the joining of its process group."""

import argparse
import importlib
import os
from pathlib import Path

import torch.distributed as dist


def new_parser(description: str | None) -> argparse.ArgumentParser:
    """Returns a parser with the flags that `join_group` reads, and --report."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--report", type=Path, required=True, help="rank 0 writes JSON here")
    parser.add_argument("--backend", choices=["gloo", "tandem"], default="gloo")
    parser.add_argument("--pin", action="store_true", help="keep each rank on one core")
    parser.add_argument(
        "--batch-scheduling",
        action="store_true",
        help="keep Gloo's threads from preempting the rank",
    )
    return parser


def join_group(flags: argparse.Namespace) -> None:
    """Applies the scheduling flags to this process, and makes the default process group."""
    if flags.pin:
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[int(os.environ["RANK"]) % len(cores)]})
    if flags.batch_scheduling:
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if flags.backend == "tandem":
        importlib.import_module("tandem.torch")
    dist.init_process_group(flags.backend)
