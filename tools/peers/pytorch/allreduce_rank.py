"""One of two ranks that time PyTorch's allreduce on Gloo or on Tandem.

The method and the report's format are those of tools/collective_bench/timing_loop.h.
"""

import importlib
import json
import time

import rank_setup
import torch
import torch.distributed as dist

# From this size up, each call is timed alone, with a read of its result: see kLargeInputBytes.
LARGE_INPUT_BYTES = 64 << 10


def measure(size: int, through_python: bool, in_group_memory: bool) -> list[float]:
    """Checks an allreduce of `size` bytes, and returns the slower rank's microseconds by sample."""
    values = torch.arange(size // 4, dtype=torch.float32) % 1021
    tensor = values + 1024 * dist.get_rank()
    if in_group_memory:
        tensor = importlib.import_module("tandem.torch").empty(len(tensor)).copy_(tensor)
    dist.all_reduce(tensor)
    if not torch.equal(tensor, 2 * values + 1024):
        raise SystemExit("the sum is wrong")

    # The group's own method spares PyTorch the checks that all_reduce makes in Python.
    allreduce = dist.group.WORLD.allreduce
    is_large = size >= LARGE_INPUT_BYTES
    calls = 1 if is_large else 200
    one_per_cache_line = tensor[::16]
    times = torch.zeros(32 if is_large else 12, dtype=torch.float64)
    for sample in range(len(times)):
        tensor.fill_(1 if is_large else 0)
        dist.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            dist.all_reduce(tensor) if through_python else allreduce([tensor]).wait()
        if is_large:
            one_per_cache_line.sum()
        times[sample] = (time.perf_counter() - start) / calls * 1e6
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return list(times.tolist())


def main() -> None:
    parser = rank_setup.new_parser(__doc__)
    parser.add_argument("bytes", type=int)
    parser.add_argument("--through-python", action="store_true", help="call dist.all_reduce")
    parser.add_argument("--group-memory", action="store_true", help="use tandem.torch.empty")
    flags = parser.parse_args()
    rank_setup.join_group(flags)
    times = measure(flags.bytes, flags.through_python, flags.group_memory)
    # The zeros stand for the round trips of a cache line, which this program does not measure.
    samples = [[microseconds, 0, 0] for microseconds in times]
    if dist.get_rank() == 0:
        flags.report.write_text(json.dumps({flags.bytes: samples}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
