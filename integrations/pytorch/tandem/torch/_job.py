"""Lets a job regroup after the loss of a rank, and admit processes that join.

A process that joins has no rank until it is admitted, and PyTorch's groups cannot change size. So
Tandem forms each group first, and this module then makes it PyTorch's default process group.
"""

import os
import re
import sys
import warnings
from datetime import timedelta
from typing import TYPE_CHECKING

import torch.distributed as dist

from tandem.torch import _backend, _native

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Backend

_DEFAULT_TIMEOUT = timedelta(minutes=30)
_DEFAULT_PATIENCE = timedelta(seconds=30)
# Greater arguments are cut to these, which the extension can represent.
_MAX_SIZE = 2**31 - 1
_MAX_TIME = timedelta(days=36500)

# The sentence that native/backend/errors.h adds to the message of a loss.
_LOST_RANKS = re.compile(r"The group has lost ranks \[([0-9, ]+)\]")

# The value of sys.excepthook before and after the last init_process_group that this module made.
_hook_before = _hook_after = sys.excepthook


def init_job(timeout: timedelta = _DEFAULT_TIMEOUT) -> None:
    """Works like init_process_group("tandem"), for a job that can regroup and grow.

    It reads the launcher's variables. With TANDEM_JOIN=1 it waits until the running job admits
    this process with grow(). `timeout` limits that wait, and each operation.
    """
    if dist.is_initialized():
        raise dist.DistBackendError("tandem: init_job: the default process group exists already")
    if dist.get_debug_level() == dist.DebugLevel.DETAIL:
        warnings.warn(
            "tandem: this job will not heal: TORCH_DISTRIBUTED_DEBUG=DETAIL checks each call over "
            "Gloo, whose errors name no lost rank",
            stacklevel=2,
        )
    _make_default(_native.create_job(_checked_time("timeout", timeout)))


def regroup(*, patience: timedelta = _DEFAULT_PATIENCE, min_size: int = 1) -> None:
    """Replaces the default process group with one of its survivors, in their old order.

    Every survivor calls it. It waits up to `patience` for a rank that is not known to be lost, and
    fails if fewer than `min_size` go on. The old group and its subgroups are destroyed.
    """
    current = _job_backend("regroup")
    limits = _checked_time("patience", patience), _checked_size("min_size", min_size)
    # A peer that waits for this rank in a subgroup must get an error, so that it regroups too.
    for group in dist.distributed_c10d._world.pg_map:
        if group is dist.group.WORLD:
            continue
        if "cpu:tandem" in dist.get_backend_config(group):
            _native.abort(_backend.cpu_backend(group), "it began to regroup")
        group.abort()
    _make_default(_native.regroup(current, *limits))


def grow(
    *, max_size: int | None = None, patience: timedelta = _DEFAULT_PATIENCE, min_size: int = 1
) -> bool:
    """Admits waiting processes, up to `max_size` ranks in all. It is a collective.

    If none is waiting, it costs one allreduce of a byte and returns False. Otherwise it replaces
    the default process group as regroup() does, with the new ranks last, and returns True.
    `min_size` counts only the present ranks. Any error fails the group, on the peers too.
    """
    current = _job_backend("grow")
    try:
        limits = (
            _checked_time("patience", patience),
            _checked_size("min_size", min_size),
            _MAX_SIZE if max_size is None else _checked_size("max_size", max_size),
        )
    except dist.DistBackendError as error:
        _native.abort(current, str(error))  # The peers would wait for this rank.
        raise
    grown = _native.grow(current, *limits)
    if grown is not None:
        _make_default(grown)
    return grown is not None


def lost_ranks(error: BaseException) -> list[int]:
    """Returns the ranks whose loss caused `error`, numbered as in the default group of that time.

    A rank counts as lost if it died, timed out, or left the group, as by calling regroup(). For
    any other error, such as a mismatch or this rank's own abort, the list is empty.
    """
    found = _LOST_RANKS.search(str(error))
    return sorted(map(int, found[1].split(","))) if found else []


def epoch() -> int:
    """Returns the default group's number in the job: 0 at first, and higher after each change."""
    return _native.epoch(_backend.cpu_backend(None))


def initial_size() -> int:
    """Returns the size of the job's first group."""
    return _native.initial_size(_backend.cpu_backend(None))


def parent_ranks() -> list[int]:
    """Returns each rank's number in the previous default group, or -1 if it has just joined.

    The list is empty in this process's first group.
    """
    return _native.parent_ranks(_backend.cpu_backend(None))


def _checked_time(name: str, value: object) -> timedelta:
    """Returns the argument `name`, or raises an error unless it is a positive time."""
    if isinstance(value, timedelta) and value >= timedelta(milliseconds=1):
        return min(value, _MAX_TIME)
    raise dist.DistBackendError(
        f"tandem: {name} must be a timedelta of at least a millisecond, not {value!r}"
    )


def _checked_size(name: str, value: object) -> int:
    """Returns the argument `name`, or raises an error unless it is a number of ranks."""
    if isinstance(value, int) and value >= 1:
        return min(value, _MAX_SIZE)
    raise dist.DistBackendError(
        f"tandem: {name} must be a whole number of at least 1, not {value!r}"
    )


def _job_backend(caller: str) -> "Backend":
    """Returns the default group's backend, or raises an error if init_job did not start it."""
    if dist.is_initialized() and dist.get_backend() == "tandem":
        backend = _backend.cpu_backend(None)
        if _native.is_from_job(backend):
            return backend
    raise dist.DistBackendError(
        f"tandem: {caller} needs the default process group from tandem.torch.init_job(); "
        "call that in place of init_process_group"
    )


def _make_default(backend: "Backend") -> None:
    """Makes `backend` that of a new default process group. It sends no request to the store."""
    global _hook_before, _hook_after
    if dist.is_initialized():
        dist.destroy_process_group()
    # Each init_process_group wraps the hook in one that prints the rank before every line. Remove
    # the last wrapper, or a traceback would show every rank that this process has ever had.
    if sys.excepthook is _hook_after:
        sys.excepthook = _hook_before
    _hook_before = sys.excepthook
    store = _native.group_store(backend, os.environ["MASTER_ADDR"].strip().strip("[]"))
    dist.init_process_group(
        "tandem",
        store=store,
        rank=backend.rank(),
        world_size=backend.size(),
        timeout=store.timeout,
        pg_options=_backend.Existing(backend),
    )
    _hook_after = sys.excepthook
