"""One rank of PyTorch's allreduce on Gloo, timed as tools/collective_bench/method.h says."""

import argparse
import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

TIME_USE_FROM_BYTES = 64 << 10


def measure(size: int) -> list[float]:
    values = torch.arange(size // 4, dtype=torch.float32) % 1021
    tensor = values + 1024 * dist.get_rank()
    dist.all_reduce(tensor)
    if not torch.equal(tensor, 2 * values + 1024):
        raise SystemExit("the sum is wrong")

    # The group's own method spares it the checks that all_reduce makes in Python.
    allreduce = dist.group.WORLD.allreduce
    times_use = size >= TIME_USE_FROM_BYTES
    calls = 1 if times_use else 200
    lines = tensor[::16]
    times = torch.zeros(32 if times_use else 12, dtype=torch.float64)
    for sample in range(len(times)):
        tensor.fill_(1 if times_use else 0)
        dist.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            allreduce([tensor]).wait()
        if times_use:
            lines.sum()
        times[sample] = (time.perf_counter() - start) / calls * 1e6
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return list(times.tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bytes", type=int)
    parser.add_argument("report", type=Path)
    parser.add_argument("--batch-scheduling", action="store_true")
    parser.add_argument("--pin", action="store_true")
    flags = parser.parse_args()
    if flags.batch_scheduling:
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if flags.pin:
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[int(os.environ["RANK"]) % len(cores)]})
    dist.init_process_group("gloo")
    samples = [[microseconds, 0, 0] for microseconds in measure(flags.bytes)]
    if dist.get_rank() == 0:
        flags.report.write_text(json.dumps({flags.bytes: samples}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
