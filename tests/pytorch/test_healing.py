"""A job from init_job regroups and grows, and examples/pytorch/healing.py trains through that."""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import weakref
from datetime import timedelta
from unittest import mock

import healing
import pytest
import tandem.torch
import torch
import torch.distributed as dist
from ranks import PATIENCE, Job, error_of, run_ranks
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook


def set_launchers_variables(rank, size):
    """Makes the first `size` processes the ranks of a job, and the others join it."""
    os.environ.update(
        RANK=str(rank.index),
        WORLD_SIZE=str(size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(rank.store.port),
        TORCHELASTIC_USE_AGENT_STORE="True",
        TANDEM_JOIN="1" if rank.index >= size else "",
    )


def init_job(rank, size, timeout=PATIENCE):
    set_launchers_variables(rank, size)
    tandem.torch.init_job(timeout)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def lost_in(function, *arguments, **keywords):
    with pytest.raises(dist.DistBackendError) as raised:
        function(*arguments, **keywords)
    return tandem.torch.lost_ranks(raised.value)


def position():
    """Returns what this rank knows of the default group, and the size that a subgroup sums to."""
    ones = torch.ones(1)
    dist.all_reduce(ones, group=dist.new_group())
    dist.barrier()
    numbers = dist.get_rank(), dist.get_world_size(), ones.item()
    return *numbers, tandem.torch.epoch(), tandem.torch.initial_size(), tandem.torch.parent_ranks()


def lose_rank_one_and_admit_another(rank):
    if rank.index == 3:
        rank.wait_for("regrouped")
        init_job(rank, 3)
        return [position()]
    init_job(rank, 3)
    pair = dist.new_group([0, 2])
    # Rank 1 lives until the others have no more use for it.
    if rank.index == 1:
        rank.wait_for("0 is ready")
        rank.wait_for("2 is ready")
        die()
    rank.open(f"{rank.index} is ready")
    # Rank 2 waits in a subgroup that has lost nobody, until rank 0 regroups.
    lost = lost_in(dist.barrier, group=pair if rank.index == 2 else None)
    tandem.torch.regroup()
    seen = [lost, tandem.torch.grow(), position()]
    rank.open("regrouped")
    while not tandem.torch.grow():
        pass
    return [*seen, position()]


@pytest.mark.parametrize("transport", ["shm", pytest.param("tcp", marks=pytest.mark.long)])
def test_survivors_regroup_and_admit_a_process(transport):
    with Job(4, lose_rank_one_and_admit_another, backend=None, transport=transport) as job:
        assert job.result(0) == [[1], False, (0, 2, 2, 1, 3, [0, 2]), (0, 3, 3, 2, 3, [0, 1, -1])]
        assert job.result(2) == [[0], False, (1, 2, 2, 1, 3, [0, 2]), (1, 3, 3, 2, 3, [0, 1, -1])]
        assert job.result(3) == [(2, 3, 3, 2, 3, [])]


def make_a_subgroup_without_the_others(rank):
    """Rank 1 dies and rank 2 regroups, while rank 0 waits for them in new_group."""
    init_job(rank, 3)
    if rank.index == 1:
        rank.wait_for("0 is ready")
        rank.wait_for("2 is ready")
        die()
    rank.open(f"{rank.index} is ready")
    lost = lost_in(dist.new_group if rank.index == 0 else dist.barrier)
    tandem.torch.regroup()
    return lost, position()


def test_new_group_notices_a_lost_rank():
    with Job(3, make_a_subgroup_without_the_others, backend=None) as job:
        assert job.result(0) == ([1], (0, 2, 2, 1, 3, [0, 2]))


def refuse_arguments(rank):
    init_job(rank, 2)
    subgroup = dist.new_group()
    errors = [error_of(tandem.torch.regroup, min_size=0), error_of(dist.barrier, group=subgroup)]
    errors.append(error_of(tandem.torch.grow, patience=5 if rank.index == 1 else timedelta.max))
    if rank.index == 0:
        rank.open("failed")
    rank.wait_for("failed")
    return errors


def test_a_refused_regroup_harms_no_group_and_a_refused_grow_tells_the_peers():
    for regroup, barrier, grow in run_ranks(2, refuse_arguments, backend=None):
        assert "min_size must be a whole number of at least 1, not 0" in regroup
        assert barrier is None
        assert "patience must be a timedelta of at least a millisecond, not 5" in grow


def join_without_init_job(rank):
    os.environ["TANDEM_JOIN"] = "1"
    return error_of(rank.join)


def test_a_replacement_that_cannot_join_says_so_at_once():
    assert "call tandem.torch.init_job()" in run_ranks(1, join_without_init_job, backend=None)[0]


def regroup_repeatedly(rank):
    init_job(rank, 2)
    usage = []
    for epoch in range(8):
        position()
        # The keys are counted while neither rank is changing them.
        keys = rank.store.num_keys()
        hook = sys.excepthook.__closure__[sys.excepthook.__code__.co_freevars.index("old_hook")]
        open_now = [len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")]
        usage.append((keys, *open_now, hook.cell_contents is sys.__excepthook__))
        error_of(dist.barrier)  # The other rank may have begun to regroup.
        tandem.torch.regroup()
        assert tandem.torch.epoch() == epoch + 1
    return usage


def test_epochs_leave_nothing_behind():
    for usage in run_ranks(2, regroup_repeatedly, backend=None):
        keys, descriptors, threads, has_one_hook = zip(*usage[1:], strict=True)
        assert len(set(keys)) == 1
        # A thread that has ended may still be listed, and the store's client keeps spare sockets.
        for counts in (descriptors, threads):
            assert counts[-1] - counts[0] < len(counts) - 1
        assert all(has_one_hook)


@contextlib.contextmanager
def store_server(port, journal):
    """Runs a store server, yields its port, and kills it."""
    command = [os.environ["TANDEM_STORE_SERVER"], f"--port={port}", f"--journal={journal}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield int(re.findall(r"\d+", server.stdout.readline())[-1])
        finally:
            server.kill()


def regroup_across_a_restart(rank, port):
    set_launchers_variables(rank, 2)
    os.environ["MASTER_PORT"] = str(port)
    tandem.torch.init_job(PATIENCE)
    rank.open(f"{rank.index} is ready")
    rank.wait_for("the store is down")
    assert not tandem.torch.grow()
    error_of(dist.barrier)  # The other rank may have begun to regroup.
    rank.open(f"{rank.index} regroups")
    tandem.torch.regroup()
    return position()


@pytest.mark.long
def test_regrouping_waits_for_a_store_that_restarts(tmp_path):
    with contextlib.ExitStack() as stack:
        with store_server(0, tmp_path / "journal") as port:
            job = stack.enter_context(Job(2, regroup_across_a_restart, port, backend=None))
            job.wait_for("0 is ready")
            job.wait_for("1 is ready")
        job.open("the store is down")
        job.wait_for("0 regroups")
        with store_server(port, tmp_path / "journal"):
            assert [job.result(index) for index in (0, 1)] == [
                (index, 2, 2, 1, 2, [0, 1]) for index in (0, 1)
            ]


def use_the_store(rank):
    init_job(rank, 2)
    ones = torch.ones(1)
    dist.all_reduce(ones, group=dist.new_group(backend="gloo"))
    store = dist.distributed_c10d._get_default_store()
    missing = error_of(store.wait, ["missing"], timedelta(milliseconds=5))
    dist.barrier()
    return ones.item(), store.check(["missing"]), missing.partition(":")[0]


def test_other_backends_meet_on_the_jobs_store():
    assert run_ranks(2, use_the_store, backend=None) == [(2, False, "DistStoreError")] * 2


def misuse(rank):
    errors = [error_of(tandem.torch.regroup)]
    rank.join()
    errors += [error_of(tandem.torch.grow), error_of(tandem.torch.init_job)]
    dist.destroy_process_group()
    init_job(rank, 1)
    errors += [
        error_of(tandem.torch.grow, max_size=0),
        error_of(tandem.torch.regroup, patience=timedelta(0)),
    ]
    dist.group.WORLD.abort()
    lost = lost_in(dist.barrier)
    return lost, [*errors, error_of(tandem.torch.regroup, min_size=2)]


def test_misuse_names_its_cause():
    ((lost, errors),) = run_ranks(1, misuse, backend=None)
    assert lost == []
    causes = ["init_job()", "init_job()", "exists already", "max_size", "patience", "at least 2"]
    for error, cause in zip(errors, causes, strict=True):
        assert error.startswith("DistBackendError: tandem: ") and cause in error


def wait_to_join(rank):
    timed_out = error_of(init_job, rank, 0, timedelta(milliseconds=20))
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    return timed_out, error_of(init_job, rank, 0, PATIENCE * 10)


def test_a_joiners_wait_ends_at_its_timeout_or_ctrl_c():
    ((timed_out, interrupted),) = run_ranks(1, wait_to_join, backend=None)
    assert "admitted this process within 20ms" in timed_out
    assert interrupted == "KeyboardInterrupt: "


def train_with_faults(rank, size, has_faults):
    """Runs the example. With faults, these follow one another:

    1. Rank 0 dies after step 3, which rank 1 does not apply, although rank 2 does.
    2. Rank 2's state goes to rank 1, and process 3 joins.
    3. Process 3 dies in place of receiving the state, and process 4 joins.
    """
    set_launchers_variables(rank, size)
    real_step, real_broadcast = healing.train_step, dist.broadcast_object_list
    wrappers = weakref.WeakSet()

    def train_step(state, ddp):
        wrappers.add(ddp)
        assert len(wrappers) == 1, "the hooks of an earlier DDP are still on the model"
        is_fatal = has_faults and (state.step, tandem.torch.epoch()) == (3, 0)
        if is_fatal and rank.index == 1:
            # The step ends with the error that the allreduce would have had.
            with mock.patch.object(state.optimizer, "step", fail_after_rank_zero):
                real_step(state, ddp)
        real_step(state, ddp)
        if is_fatal:
            rank.open(f"{rank.index} is ready")
        if is_fatal and rank.index == 0:
            rank.wait_for("1 is ready")
            rank.wait_for("2 is ready")
            die()

    def fail_after_rank_zero():
        rank.open("1 is ready")
        dist.recv(torch.ones(1), 0)

    def broadcast(*arguments, **keywords):
        if rank.index == 3:
            rank.open("3 has joined")
            die()
        real_broadcast(*arguments, **keywords)

    healing.train_step, dist.broadcast_object_list = train_step, broadcast
    if rank.index >= size:
        rank.wait_for("1 is ready" if rank.index == 3 else "3 has joined")
    state = healing.train(argparse.Namespace(steps=8, kill_at=None, wait=True))
    return torch.nn.utils.parameters_to_vector(state.model.parameters()).detach()


def test_the_example_ends_with_equal_replicas_and_misses_no_step():
    with Job(5, train_with_faults, 3, True, backend=None) as job:
        (undisturbed,) = run_ranks(1, train_with_faults, 1, False, backend=None)
        replicas = [job.result(index) for index in (1, 2, 4)]
    assert all(torch.equal(replica, replicas[0]) for replica in replicas)
    torch.testing.assert_close(replicas[0], undisturbed)


def train_with_a_hook(rank):
    def wrap(*arguments, **keywords):
        ddp = torch.nn.parallel.DistributedDataParallel(*arguments, **keywords)
        ddp.register_comm_hook(None, allreduce_hook)
        return ddp

    set_launchers_variables(rank, 2)
    healing.DistributedDataParallel = wrap
    return healing.train(argparse.Namespace(steps=4, kill_at=2, wait=False)).step


def test_the_example_heals_though_a_hook_changes_the_errors_type():
    with Job(2, train_with_a_hook, backend=None) as job:
        assert job.result(1) == 4


@pytest.mark.long
def test_the_example_heals_under_the_launcher():
    launcher = [os.environ["TANDEM_LAUNCHER"], "--ranks=3", "--replace=1", "--"]
    example = [sys.executable, healing.__file__, "--kill_at=20", "--wait"]
    output = subprocess.check_output(launcher + example, text=True, timeout=PATIENCE.seconds)
    assert "step 20: rank 2 of 3" in output
    sums = re.findall(r"after 50 steps the parameters sum to (\S+)", output)
    assert len(sums) == 3 and len(set(sums)) == 1
