"""Failures reach Python as errors that name their cause, and no process aborts or hangs at exit."""

import functools
import mmap
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from datetime import timedelta

import programs
import pytest
import torch
import torch.distributed as dist
from ranks import PATIENCE, Job, error_of, run_ranks
from torch.nn.parallel import DistributedDataParallel

TRANSPORTS = pytest.mark.parametrize("transport", ["shm", "tcp"])
SHORT = timedelta(milliseconds=50)


def assert_names(error, *words):
    assert error.startswith("DistBackendError: tandem: "), error
    for word in words:
        assert word in error


def sum_of_ones(group=None):
    ones = torch.ones(1)
    dist.all_reduce(ones, group=group)
    return ones.item()


def disagree_and_start_again(rank):
    error = error_of(dist.all_reduce, torch.ones(5 if rank.index == 1 else 4))
    later = error_of(dist.barrier)
    in_new_group = sum_of_ones(dist.new_group())
    dist.destroy_process_group()
    rank.join()
    return error, later, in_new_group, sum_of_ones()


@TRANSPORTS
def test_a_mismatch_names_the_rank_and_a_new_group_works(transport):
    for error, later, *sums in run_ranks(3, disagree_and_start_again, transport=transport):
        assert_names(error, "AllReduce", "count", "5 on rank 1")
        assert_names(later, "the group has failed", "5 on rank 1")
        assert sums == [3, 3]


def disagree_in_a_subgroup(rank):
    subgroup = dist.new_group([1, 2, 3])
    if rank.index > 0:
        return error_of(dist.all_reduce, torch.ones(5 if rank.index == 3 else 4), group=subgroup)


def test_a_subgroups_error_gives_the_global_rank():
    for error in run_ranks(4, disagree_in_a_subgroup)[1:]:
        assert_names(error, "5 on rank 2", "the global ranks at fault are [3]")


def fail_to_pack_the_first_of_two(rank):
    # The first tensor is strided, and so is packed into a buffer, for which it is too large.
    with tempfile.TemporaryFile() as file:
        file.truncate(1 << 40)
        too_large = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)[::2]
    return error_of(lambda: dist.group.WORLD.allreduce_coalesced([too_large, torch.ones(1)]).wait())


def test_a_coalesced_call_reports_the_error_of_any_part():
    for error in run_ranks(2, fail_to_pack_the_first_of_two):
        assert_names(error, "cannot pack")


def lose_rank_one(rank, step):
    model = DistributedDataParallel(programs.new_model())
    if rank.index == 1:
        rank.open("idle")
        rank.wait_for("never")
    steps = {
        "call": sum_of_ones,
        "future": lambda: dist.barrier(async_op=True).get_future().wait(),
        "backward": lambda: programs.train(model),
    }
    error = error_of(steps[step])
    dist.destroy_process_group()
    rank.index, rank.size = rank.index // 2, 2
    rank.join(name="survivors")
    return error, sum_of_ones()


@TRANSPORTS
@pytest.mark.parametrize("step", ["call", "future", "backward"])
def test_a_killed_rank_is_named_and_the_survivors_go_on(step, transport):
    with Job(3, lose_rank_one, step, transport=transport) as job:
        job.wait_for("idle")
        job.send_signal(1)
        for error, total in (job.result(0), job.result(2)):
            assert_names(error, "rank 1 (", "pid")
            assert total == 2


def refuse(rank):
    one, sparse = torch.ones(1), torch.ones(2).to_sparse()
    return [
        error_of(dist.all_reduce, one, dist.ReduceOp.BAND),
        error_of(dist.all_reduce, one.expand(3)),
        error_of(dist.all_reduce, one.to(torch.float8_e5m2)),
        error_of(dist.all_reduce, sparse, dist.ReduceOp.MAX),
        error_of(dist.all_reduce, torch.ones(2 + rank.index).to_sparse()),
        error_of(dist.all_gather, [one.clone()], one),
        error_of(dist.all_gather_into_tensor, torch.ones(3), one),
        error_of(dist.all_to_all_single, torch.ones(2), torch.ones(2), [1, 1], [3, -1]),
        error_of(dist.all_to_all_single, torch.ones(3, 2), torch.ones(3, 2)),
        error_of(dist.group.WORLD.allreduce, [one, one]),
        error_of(dist.group.WORLD.send, [one], 7, 0),
    ], sum_of_ones()


def test_bad_arguments_on_all_ranks_leave_the_group_usable():
    wanted = [
        "bit-and is not defined for float32",
        "AllReduce",
        "can be copied, but not reduced",
        "sparse tensor can only be summed",
        "rank 0 has the shape [2] with 1 sparse dimensions, and rank 1 has [3]",
        "takes 2 tensors, one for each rank, and has 1",
        "must have 2 times the elements",
        "split sizes [3, -1] do not divide a tensor of 2 rows",
        "split sizes [1, 1] do not divide a tensor of 3 rows",
        "takes 1 tensor, and has 2",
        "7 is not a rank",
    ]
    for errors, total in run_ranks(2, refuse):
        for error, words in zip(errors, wanted, strict=True):
            assert_names(error, words)
        assert total == 2


def refuse_on_rank_one(rank):
    if rank.index == 1:
        error_of(dist.all_reduce, torch.ones(1).to(torch.float8_e5m2))
    return error_of(sum_of_ones)


def test_a_call_that_one_rank_refuses_does_not_pair_with_its_next():
    for error in run_ranks(2, refuse_on_rank_one):
        assert_names(error, "refused", "rank 1")


def barrier_with_a_timeout_in_its_options():
    options = dist.distributed_c10d.BarrierOptions()
    options.timeout = SHORT
    dist.group.WORLD.barrier(options).wait()


def barrier_after_set_timeout():
    dist.group.WORLD._get_backend(torch.device("cpu")).set_timeout(SHORT)
    dist.barrier()


def monitored_barrier(wait_all_ranks=False):
    dist.group.WORLD.monitored_barrier(timeout=SHORT, wait_all_ranks=wait_all_ranks)


def monitored_barrier_for_all():
    monitored_barrier(wait_all_ranks=True)


def call_alone(rank, function):
    return error_of(function) if rank.index == 0 else rank.wait_for("never")


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (barrier_with_a_timeout_in_its_options, " timeout "),
        (barrier_after_set_timeout, " timeout "),
        (monitored_barrier, "Rank 1 failed to pass monitoredBarrier"),
        (monitored_barrier_for_all, "Ranks 1, 2 failed to pass monitoredBarrier"),
    ],
)
def test_a_timeout_names_the_missing_ranks(function, words):
    with Job(3, call_alone, function) as job:
        assert_names(job.result(0), words, "gave up after 50ms", "rank 1", "rank 2")


def give_up_on_a_wait(rank):
    if rank.index == 1:
        rank.wait_for("gave up")
        return sum_of_ones()
    ones = torch.ones(1)
    work = dist.all_reduce(ones, async_op=True)
    error = error_of(work.wait, SHORT)
    rank.open("gave up")
    work.wait()
    return error, ones.item()


def test_a_wait_that_times_out_cancels_nothing():
    (error, total), _ = run_ranks(2, give_up_on_a_wait)
    assert_names(error, "timed out after 50 ms")
    assert total == 2


def abort_on_rank_one(rank):
    if rank.index == 1:
        return dist.distributed_c10d._abort_process_group()
    return error_of(sum_of_ones)


@TRANSPORTS
def test_an_abort_reaches_the_other_ranks(transport):
    assert_names(run_ranks(2, abort_on_rank_one, transport=transport)[0], "rank 1", "aborted")


def use_after_destruction(rank):
    world = dist.group.WORLD
    dist.destroy_process_group()
    return error_of(world.allreduce, torch.ones(1))


def test_a_destroyed_group_says_so():
    assert_names(run_ranks(2, use_after_destruction)[0], "was destroyed")


def block(rank, where):
    """Blocks rank 0 in the call that `where` names, and interrupts it with a timer's signal."""
    if where == "creation":
        call = functools.partial(rank.join, timeout=PATIENCE * 10)
    else:
        rank.join(timeout=PATIENCE * 10)
        model = DistributedDataParallel(programs.new_model())
        loss = model(programs.batch(0)).sum()
        call = loss.backward if where == "backward" else dist.barrier
    if rank.index == 1:
        rank.wait_for("never")
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    # Only the interrupt can end the call before the test gives up.
    return error_of(call)


@pytest.mark.parametrize("where", ["creation", "wait", "backward"])
def test_ctrl_c_ends_a_wait(where):
    with Job(2, block, where, backend=None) as job:
        assert job.result(0) == "KeyboardInterrupt: "


def join_alone(rank):
    return error_of(rank.join, timeout=SHORT) if rank.index == 0 else rank.wait_for("never")


def test_creation_names_the_rank_that_did_not_come():
    with Job(2, join_alone, backend=None) as job:
        assert_names(job.result(0), "cannot create the process group", "rank 1")


def end_before_the_others(rank):
    """Rank 2 ends at once, with its group open. Rank 0 is still waiting for rank 1 by then."""
    message = torch.tensor(rank.index)
    if rank.index == 0:
        work = dist.irecv(message, 1)
        rank.wait_for("rank 2 has ended")
        error_of(work.wait, SHORT * 4)  # It checks on its peers while it waits.
        rank.open("checked")
        work.wait()
    elif rank.index == 1:
        rank.wait_for("checked")
        dist.send(message, 0)
    return message.item()


def test_a_rank_that_ends_without_destroying_its_group_has_not_died():
    with Job(3, end_before_the_others) as job:
        job.result(2)
        job.open("rank 2 has ended")
        assert job.result(0) == 1


# What each script does last, after a collective that succeeded. `me` is the rank.
ENDINGS = {
    "nothing": "",
    "destroy": "dist.destroy_process_group()",
    "a failed group": "error_of(dist.all_reduce, torch.ones(me + 1))",
    "a receive that never ends": "work = dist.irecv(torch.ones(1), 1 - me)",
    "a callback that is still due": """
        future = dist.irecv(torch.ones(1), 1 - me).get_future().then(lambda future: None)
    """,
    "group memory and subgroups": """
        kept = tandem.torch.empty(1 << 20), dist.new_group()
        dist.all_reduce(kept[0], async_op=True)
    """,
    "an exit handler from before the import": "last_calls.append(dist.barrier)",
    "a child that exits": """
        if os.fork() == 0:
            sys.exit(0 if "fork" in error_of(dist.barrier) else 1)
        assert os.wait()[1] == 0
        dist.barrier()
    """,
}

SCRIPT = """
import atexit, os, sys, warnings
last_calls = []
atexit.register(lambda: [call() for call in last_calls])
import tandem.torch, torch, torch.distributed as dist

def error_of(function, *arguments):
    try:
        function(*arguments)
    except dist.DistBackendError as error:
        return str(error)

warnings.filterwarnings("ignore", ".*use of fork")
me = int(sys.argv[1])
# Rank 0 hosts the store, and passes its port on.
port = 0 if me == 0 else int(input())
store = dist.TCPStore("127.0.0.1", port, is_master=me == 0, wait_for_workers=False)
if me == 0:
    print(store.port, flush=True)
dist.init_process_group("tandem", store=store, rank=me, world_size=2)
del store
dist.all_reduce(torch.ones(1))
"""


@pytest.mark.parametrize("transport", ["shm", pytest.param("tcp", marks=pytest.mark.long)])
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_script_exits_cleanly_and_silently(ending, transport):
    def start(rank, **streams):
        return subprocess.Popen(
            [sys.executable, "-c", SCRIPT + textwrap.dedent(ENDINGS[ending]), str(rank)],
            env=os.environ | {"TANDEM_BACKEND": transport},
            stderr=subprocess.PIPE,
            text=True,
            **streams,
        )

    with start(0, stdout=subprocess.PIPE) as first, start(1, stdin=first.stdout) as second:
        try:
            statuses = [process.wait(PATIENCE.total_seconds()) for process in (first, second)]
        finally:
            first.kill()
            second.kill()
        assert (statuses, first.stderr.read(), second.stderr.read()) == ([0, 0], "", "")
