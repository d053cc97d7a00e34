"""Tandem for PyTorch. Importing this module registers the torch.distributed backend "tandem":

    import tandem.torch
    torch.distributed.init_process_group("tandem")

docs/guides/pytorch.md, in Tandem's repository, is the guide.
"""

import ctypes
import os
from collections.abc import Sequence

import torch
import torch.distributed as dist

from tandem.torch import _version_check  # noqa: F401  It must come before the extension.

# isort: split
from tandem.torch import _backend, _native
from tandem.torch._job import epoch, grow, init_job, initial_size, lost_ranks, parent_ranks, regroup

__all__ = [
    "cuda_memory_stats",
    "empty",
    "epoch",
    "grow",
    "init_job",
    "initial_size",
    "lost_ranks",
    "parent_ranks",
    "register",
    "regroup",
    "transport",
    "use_cuda_allocator",
    "use_group_memory_for_ddp",
]


def register() -> None:
    """Registers the backend "tandem". Importing this module calls it."""
    dist.Backend.register_backend("tandem", _backend.create, extended_api=True, devices=["cpu"])


def transport(group: dist.ProcessGroup | None = None) -> str:
    """Returns how `group` moves its data: "shm", "tcp", "hybrid" or "ucx"."""
    return _native.transport(_backend.cpu_backend(group))


def empty(
    *size: int | Sequence[int],
    dtype: torch.dtype | None = None,
    group: dist.ProcessGroup | None = None,
) -> torch.Tensor:
    """Works like torch.empty, in the memory on which the collectives of `group` are fastest.

    On one host that is shared memory, which the other ranks reduce in place. The tensor is an
    ordinary one otherwise, and may outlive the group. Its storage cannot grow.
    """
    # A tensor with no memory lets PyTorch check the arguments, and count the elements.
    layout = torch.empty(*size, dtype=dtype, device="meta")
    elements = _native.allocate(_backend.cpu_backend(group), layout.numel(), layout.dtype)
    return elements.resize_(layout.shape)


def use_group_memory_for_ddp() -> None:
    """Makes each DistributedDataParallel that is created later keep its buckets in group memory.

    PyTorch has one switch for this, which applies to the NCCL backend too.
    """
    os.environ["DDP_DISABLE_COMM_MEM"] = "0"


def use_cuda_allocator() -> None:
    """Replaces PyTorch's CUDA caching allocator with Tandem's. Call it before any use of CUDA."""
    if not torch.backends.cuda.is_built():
        raise RuntimeError(f"PyTorch {torch.__version__} was built without CUDA")
    hooks = ctypes.CDLL(_native.__file__)

    def address(name: str) -> int | None:
        return ctypes.cast(getattr(hooks, name), ctypes.c_void_p).value

    pluggable = torch.cuda.memory.CUDAPluggableAllocator(
        _native.__file__, "TandemCudaAllocate", "TandemCudaFree"
    )
    # Without this hook Tensor.record_stream would do nothing, and memory would be reused too soon.
    pluggable.allocator().set_record_stream_fn(address("TandemCudaRecordStream"))
    pluggable.allocator().set_reset_fn(address("TandemCudaEmptyCache"))
    torch.cuda.memory.change_current_allocator(pluggable)


def cuda_memory_stats(device: int = 0) -> dict[str, int]:
    """Returns the counters of Tandem's allocator on a GPU, which torch.cuda.memory_stats cannot.

    The keys are live_bytes, peak_live_bytes, reserved_bytes, peak_reserved_bytes and backing_calls.
    """
    return _native.cuda_memory_stats(device)


register()
