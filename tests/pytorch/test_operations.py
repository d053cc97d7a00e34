"""Each operation gives the right values, for every form of tensor that PyTorch can pass."""

import gc
import threading
import weakref

import pytest
import tandem.torch
import torch
import torch.distributed as dist
from ranks import PATIENCE, error_of, run_ranks
from torch.distributed import ReduceOp

SIZE = 3
CASES = []


def case(function):
    """Adds a function that returns, on one rank, what it got and what it should have."""
    CASES.append(function)
    return function


def values(rank, *shape, dtype=torch.float32):
    """Returns small whole numbers, which differ by rank and which every type holds exactly."""
    count = torch.Size(shape).numel()
    return ((torch.arange(count) * (rank + 1) + rank) % 5 + 1).reshape(shape).to(dtype)


def everyones(*shape, dtype=torch.float32):
    return [values(rank, *shape, dtype=dtype) for rank in range(SIZE)]


def premul_sum(factor):
    return torch._C._distributed_c10d._make_nccl_premul_sum(factor)


@case
def all_reduce_of_each_type_and_reduction(rank):
    a, b, c = everyones(70, dtype=torch.int64)
    arithmetic = {
        ReduceOp.SUM: a + b + c,
        ReduceOp.PRODUCT: a * b * c,
        ReduceOp.MIN: a.minimum(b).minimum(c),
        ReduceOp.MAX: a.maximum(b).maximum(c),
    }
    bitwise = {ReduceOp.BAND: a & b & c, ReduceOp.BOR: a | b | c, ReduceOp.BXOR: a ^ b ^ c}
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    integers = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, torch.uint32]
    got, wanted = [], []
    for dtype in floats + integers:
        average = {ReduceOp.AVG: (a + b + c).double() / 3}
        for op, result in (arithmetic | average | (bitwise if dtype in integers else {})).items():
            got.append(values(rank, 70, dtype=dtype))
            dist.all_reduce(got[-1], op)
            wanted.append(result.to(dtype))
    return [each.double() for each in got], [each.double() for each in wanted]


@case
def strided_empty_and_scalar_tensors(rank):
    matrix, empty, scalar = values(rank, 4, 3), torch.empty(0, 2), torch.tensor(rank)
    # The ranks hold the same elements in different layouts.
    square = values(rank, 3, 3) if rank else values(rank, 3, 3).t().contiguous().t()
    for tensor in (matrix[:, 0], empty, scalar, square):
        dist.all_reduce(tensor)
    wanted = values(rank, 4, 3)
    wanted[:, 0] = sum(everyones(4, 3))[:, 0]
    return (matrix, empty, scalar, square), (wanted, empty, torch.tensor(3), sum(everyones(3, 3)))


@case
def large_tensors_in_ordinary_and_group_memory(rank):
    tensors = [
        values(rank, 700, 1000),
        tandem.torch.empty(700, 1000).copy_(values(rank, 700, 1000)),
    ]
    for tensor in tensors:
        dist.all_reduce(tensor)
    return tensors, [sum(everyones(700, 1000))] * 2


@case
def premultiplied_sums(rank):
    total = sum(everyones(SIZE, 2))
    everywhere, at_root, source = (values(rank, SIZE, 2) for _ in range(3))
    dist.all_reduce(everywhere, premul_sum(0.5))
    dist.reduce(at_root, 1, premul_sum(torch.tensor([2.0])))
    flat, listed = torch.empty(1, 2), torch.empty(2)
    dist.reduce_scatter_tensor(flat, source, premul_sum(4.0))
    dist.reduce_scatter(listed, list(source), premul_sum(4.0))
    own = values(rank, SIZE, 2)
    wanted = (total / 2, total * 2 if rank == 1 else own, total[rank] * 4, total[rank] * 4, own)
    return (everywhere, at_root, flat[0], listed, source), wanted


@case
def copies_of_any_element_type(rank):
    got, wanted = [], []
    for dtype in (torch.float8_e4m3fn, torch.complex64, torch.complex128, torch.bool, torch.uint64):
        sent, whole = values(rank, 2, dtype=dtype), torch.empty(SIZE * 2, dtype=dtype)
        dist.all_gather_into_tensor(whole, sent)
        dist.broadcast(sent, 2)
        got += [whole, sent]
        wanted += [torch.cat(everyones(2)).to(dtype), values(2, 2, dtype=dtype)]
    return [each.view(torch.uint8) for each in got], [each.view(torch.uint8) for each in wanted]


@case
def complex_sums(rank):
    whole, part = values(rank, SIZE) * (1 + 2j), torch.empty(1, dtype=torch.complex64)
    dist.reduce_scatter_tensor(part, whole)
    dist.all_reduce(whole)
    total = sum(everyones(SIZE)) * (1 + 2j)
    return (whole, part[0]), (total, total[rank])


@case
def rooted_collectives(rank):
    reduced, scattered = values(rank, 5), torch.empty(5)
    gathered = [torch.empty(5) for _ in range(SIZE)] if rank == 1 else None
    dist.reduce(reduced, 2)
    dist.gather(values(rank, 5), gathered, 1)
    dist.scatter(scattered, everyones(5) if rank == 0 else None, 0)
    wanted_reduced = sum(everyones(5)) if rank == 2 else values(rank, 5)
    wanted = (wanted_reduced, everyones(5) if rank == 1 else None, values(rank, 5))
    return (reduced, gathered, scattered), wanted


@case
def gather_into_one_tensor(rank):
    if not hasattr(dist, "gather_single"):
        return None, None
    whole = torch.zeros(SIZE * 2)
    dist.gather_single(values(rank, 2), whole if rank == 1 else None, 1)
    return whole, torch.cat(everyones(2)) * (rank == 1)


@case
def uneven_parts(rank):
    gathered, reduced = [torch.empty(peer, 2) for peer in range(SIZE)], torch.empty(rank)
    dist.all_gather(gathered, values(rank, rank, 2))
    dist.reduce_scatter(reduced, [values(rank, peer) for peer in range(SIZE)])
    wanted = [values(peer, peer, 2) for peer in range(SIZE)], sum(everyones(rank))
    return (gathered, reduced), wanted


@case
def all_to_all_in_each_form(rank):
    def rows(sender, receiver):
        return values(sender * SIZE + receiver, sender + 2 * receiver, 2)

    sent = [rows(rank, peer) for peer in range(SIZE)]
    wanted = [rows(peer, rank) for peer in range(SIZE)]
    listed, flat = [torch.empty_like(each) for each in wanted], torch.empty_like(torch.cat(wanted))
    equal = torch.empty(SIZE, 2)
    dist.all_to_all(listed, sent)
    dist.all_to_all_single(flat, torch.cat(sent), [*map(len, wanted)], [*map(len, sent)])
    dist.all_to_all_single(equal, values(rank, SIZE, 2))
    return (listed, flat, equal), (
        wanted,
        torch.cat(wanted),
        torch.stack(everyones(SIZE, 2))[:, rank],
    )


@case
def coalesced_collectives(rank):
    reduced = [values(rank, 2), values(rank, 3), values(rank, 2, dtype=torch.int32)]
    with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
        for tensor in reduced:
            dist.all_reduce(tensor)
    manager.wait()
    gathered = [[torch.empty(2), torch.empty(3)] for _ in range(SIZE)]
    dist.all_gather_coalesced(gathered, [values(rank, 2), values(rank, 3)])
    sums = [sum(everyones(2)), sum(everyones(3)), sum(everyones(2, dtype=torch.int32))]
    wanted = [[values(peer, 2), values(peer, 3)] for peer in range(SIZE)]
    return (reduced, manager.works[0].get_future().wait(), gathered), (sums, sums, wanted)


@case
def sparse_all_reduce(rank):
    def dense(peer):  # Rank 0 has no entries.
        return values(peer, 6, 2) * (torch.arange(6) < 2 * peer)[:, None]

    summed, averaged = dense(rank).to_sparse(1), dense(rank).to_sparse(2)
    future = dist.all_reduce(summed, async_op=True).get_future()
    dist.all_reduce(averaged, ReduceOp.AVG)
    total = sum(dense(peer) for peer in range(SIZE))
    got = (future.wait()[0].to_dense(), summed.to_dense(), averaged.to_dense())
    return got, (total, total, total / SIZE)


@case
def sends_and_receives(rank):
    after, before = (rank + 1) % SIZE, (rank - 1) % SIZE
    first, second = torch.empty(2), torch.empty(3, 2)[:, 0].requires_grad_()
    ring = [
        dist.P2POp(dist.irecv, second, before, tag=2),
        dist.P2POp(dist.irecv, first, before, tag=1),
        dist.P2POp(dist.isend, values(rank, 2), after, tag=1),
        dist.P2POp(dist.isend, values(rank, 3), after, tag=2),
    ]
    works = dist.batch_isend_irecv(ring)
    for work in works:
        work.wait()
    senders = []
    if rank == 0:
        for _ in range(SIZE - 1):
            message = torch.empty(1)
            senders.append((dist.recv(message), int(message)))
    else:
        dist.send(torch.tensor([float(rank)]), 0)
    wanted = (4, values(before, 2), values(before, 3), [(1, 1), (2, 2)] if rank == 0 else [])
    return (len(works), first, second.detach(), sorted(senders)), wanted


@case
def object_collectives(rank):
    gathered, shared, own = [None] * SIZE, [[rank] * 3], [None]
    dist.all_gather_object(gathered, [rank] * rank)
    dist.broadcast_object_list(shared, 2)
    dist.scatter_object_list(own, [[peer] for peer in range(SIZE)], 1)
    return (gathered, shared, own), ([[], [1], [2, 2]], [[2, 2, 2]], [[rank]])


@case
def subgroups(rank):
    pair, alone = dist.new_group([0, 2]), dist.new_subgroups(1)[0]
    split = dist.group.WORLD.split_group([2, 1] if rank else [0])
    tensors = [values(rank, 2) for _ in range(3)]
    if rank != 1:
        dist.all_reduce(tensors[0], group=pair)
    dist.all_reduce(tensors[1], group=alone)
    split.allreduce(tensors[2]).wait()
    if torch.__version__ >= "2.14":  # Before that, it refuses every backend but Gloo.
        dist.monitored_barrier(wait_all_ranks=True)
    a, b, c = everyones(2)
    return tensors, [b if rank == 1 else a + c, values(rank, 2), b + c if rank else a]


@case
def later_collectives_see_the_results_of_earlier_ones(rank):
    tensor, parts = values(rank, 4), [torch.empty(4) for _ in range(SIZE)]
    dist.all_reduce(tensor, async_op=True)
    dist.all_gather(parts, tensor, async_op=True)
    dist.barrier()
    return parts, [sum(everyones(4))] * SIZE


@case
def callbacks_may_wait_for_further_collectives(rank):
    def reduce_again(future):
        for _ in range(200):  # Some of these end before their future is made, and some after.
            dist.all_reduce(future.value()[0], ReduceOp.MAX, async_op=True).get_future().wait()
        return future.value()[0]

    future = dist.all_reduce(values(rank, 4), async_op=True).get_future().then(reduce_again)
    return future.wait(), sum(everyones(4))


def run_case(rank, function):
    return function(rank.index)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_values(function, transport):
    for got, wanted in run_ranks(SIZE, run_case, function, transport=transport):
        torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def name_the_backend(rank):
    return dist.get_backend(), tandem.torch.transport()


@pytest.mark.parametrize(("variable", "transport"), [("", "shm"), ("tcp", "tcp"), ("ucx", "ucx")])
def test_tandem_backend_chooses_the_transport(variable, transport):
    assert run_ranks(2, name_the_backend, transport=variable) == [("tandem", transport)] * 2


def complete_with_no_wait(rank):
    if rank.index == 1:
        rank.wait_for("issued")
        return dist.all_reduce(torch.ones(1))
    work = dist.all_reduce(torch.ones(1), async_op=True)
    called_back = threading.Event()
    work.get_future().then(lambda future: called_back.set())
    was_pending = not work.is_completed() and error_of(work.result) is not None
    rank.open("issued")
    return was_pending, called_back.wait(PATIENCE.total_seconds()), work.result()[0].item()


def test_a_future_completes_with_nobody_waiting():
    assert run_ranks(2, complete_with_no_wait)[0] == (True, True, 2)


def drop_a_pending_send(rank):
    if rank.index == 1:
        rank.wait_for("dropped")
        received = torch.empty(1 << 22)
        dist.recv(received, 0)
        return bool((received == 7).all())
    tensor, freed = torch.full((1 << 22,), 7.0), threading.Event()
    weakref.finalize(tensor.untyped_storage(), freed.set)
    dist.isend(tensor, 1)
    tensor.set_()  # The tensor lives on, with another storage.
    gc.collect()
    was_kept = not freed.is_set()
    rank.open("dropped")
    return was_kept and freed.wait(PATIENCE.total_seconds())


def test_dropped_work_keeps_its_tensors_until_it_ends():
    assert run_ranks(2, drop_a_pending_send) == [True, True]


def profile(rank):
    with torch.profiler.profile(record_shapes=True) as profiler:
        dist.all_reduce(torch.ones(2, 3))
        dist.all_gather([torch.empty(5), torch.empty(5)], torch.ones(5), async_op=True).wait()
        (dist.send if rank.index == 0 else dist.recv)(torch.ones(4), 1 - rank.index)
    events = profiler.events()
    return [(each.name, each.input_shapes) for each in events if each.name.startswith("tandem")]


def test_the_profiler_shows_operations_and_shapes():
    collectives = [("tandem:all_reduce", [[2, 3]]), ("tandem:all_gather", [[5]])]
    wanted = [[*collectives, ("tandem:send", [[4]])], [*collectives, ("tandem:recv", [[4]])]]
    assert run_ranks(2, profile) == wanted


def allocate(rank):
    kept = tandem.torch.empty((2, 3), dtype=torch.int16).fill_(4)
    shapes = [tuple(tandem.torch.empty(*size).shape) for size in ([5], [0, 2], [()])]
    gloo = dist.new_group(backend="gloo")
    errors = [
        error_of(tandem.torch.empty, -1),
        error_of(tandem.torch.empty, 1 << 50),
        error_of(tandem.torch.empty, 1, group=gloo),
    ]
    dist.destroy_process_group()
    return kept, shapes, errors


def test_empty_works_like_torch_empty():
    kept, shapes, errors = run_ranks(2, allocate)[0]
    torch.testing.assert_close(kept, torch.full((2, 3), 4, dtype=torch.int16))
    assert shapes == [(5,), (0, 2), ()]
    for error, words in zip(errors, ["negative", "out of memory", 'is "gloo"'], strict=True):
        assert words in error
