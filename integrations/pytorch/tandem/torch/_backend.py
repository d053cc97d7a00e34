"""Gives PyTorch the backend of each new group, and finds a group's backend again."""

import dataclasses
import os
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from tandem.torch import _exit, _native

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Backend, _DistributedBackendOptions


@dataclasses.dataclass(frozen=True)
class Existing:
    """As `pg_options`, makes `create` return a backend whose ranks have met already."""

    backend: "Backend"


def create(group: "_DistributedBackendOptions", pg_options: object) -> "Backend":
    """The factory that PyTorch calls for each group. It ignores a program's own `pg_options`."""
    _exit.close_groups_at_exit(os.getpid())
    if isinstance(pg_options, Existing):
        return pg_options.backend
    if os.environ.get("TANDEM_JOIN") == "1" and not dist.is_initialized():
        raise dist.DistBackendError(
            "tandem: this process was started to join a running job (TANDEM_JOIN=1), which "
            "init_process_group cannot do; call tandem.torch.init_job() in its place"
        )
    return _native.create_backend(
        group.store, group.group_rank, group.group_size, group.timeout, group.global_ranks_in_group
    )


def cpu_backend(group: dist.ProcessGroup | None) -> "Backend":
    """Returns what carries the CPU tensors of `group`, or by default those of the whole job."""
    group = group or dist.distributed_c10d._get_default_group()
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is not in the group")
    backend = group._get_backend(torch.device("cpu"))
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps each backend in one that checks its calls.
    return getattr(backend, "wrapped_pg", backend)
