"""One of two workers that time the cases of //tools/rpc_bench on PyTorch's RPC.

Worker 0 calls and prints the timings, and worker 1 serves.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed.autograd as distributed
from torch.distributed import rpc

LARGE_ELEMENTS = (16 << 20) // 4
SMALL_ELEMENTS = 16
WEIGHT = torch.full([SMALL_ELEMENTS], 3.0, requires_grad=True)


def nothing() -> None:
    pass


def sample(tensor: torch.Tensor) -> float:
    """Sums one element of each 4 KiB page, so that every page is really read."""
    return float(tensor[::1024].sum())


def scale(x: torch.Tensor) -> torch.Tensor:
    return x * WEIGHT


def measure(name: str, step: Callable[[], bool]) -> None:
    """Repeats `step` for 0.25 s to warm up and then for 1 s, and prints its median duration.

    `step` returns whether its result was right.
    """
    for seconds in (0.25, 1):
        times = []
        end = time.perf_counter() + seconds
        while (start := time.perf_counter()) < end:
            if not step():
                raise SystemExit(f"{name}: a result is wrong")
            times.append(time.perf_counter() - start)
    print(f"{name}: {statistics.median(times) * 1e6:.1f} us", flush=True)


def measure_all() -> None:
    """Times each case against worker 1."""
    peer = rpc.get_worker_info("worker1")
    large = torch.ones(LARGE_ELEMENTS)
    x = torch.ones(SMALL_ELEMENTS, requires_grad=True)

    def backward_step() -> bool:
        with distributed.context() as context:
            distributed.backward(context, [rpc.rpc_sync(peer, scale, (x,)).sum()])
            return bool(distributed.get_gradients(context)[x][0] == 3)

    measure("empty call", lambda: rpc.rpc_sync(peer, nothing) is None)
    measure("16 MiB argument", lambda: rpc.rpc_sync(peer, sample, (large,)) == len(large) // 1024)
    measure("backward step", backward_step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transport", help="TensorPipe's transport; by default its own choice")
    parser.add_argument("--channel", help="TensorPipe's channel; by default its own choice")
    parser.add_argument("--threads", type=int, default=16)
    flags = parser.parse_args()
    rank = int(os.environ["RANK"])
    options = rpc.TensorPipeRpcBackendOptions(
        num_worker_threads=flags.threads,
        _transports=flags.transport and [flags.transport],
        _channels=flags.channel and [flags.channel],
    )
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2, rpc_backend_options=options)
    if rank == 0:
        measure_all()
    rpc.shutdown()


if __name__ == "__main__":
    main()
