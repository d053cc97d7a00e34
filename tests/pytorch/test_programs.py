"""Real programs give Gloo's results when only the backend's name changes."""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import programs
import pytest
import tandem.torch
import torch
from ranks import PATIENCE, run_ranks
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

LAUNCHERS = {
    "torchrun": ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"],
    "spawn": [],
}


@functools.cache
def results_of_all(launcher, backend, transport=""):
    """Runs every program on two ranks, and returns each rank's results by name."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *LAUNCHERS[launcher], programs.__file__, backend, folder]
        subprocess.run(
            command + ["--spawn=2"] * (launcher == "spawn"),
            env=os.environ | {"TANDEM_BACKEND": transport, "GLOO_SOCKET_IFNAME": "lo"},
            check=True,
            timeout=PATIENCE.total_seconds() * 2,
        )
        return [torch.load(f"{folder}/rank{rank}.pt") for rank in range(2)]


# With two ranks a sum has one possible order, so the results are equal to the bit.
@pytest.mark.parametrize("name", programs.PROGRAMS)
@pytest.mark.parametrize(
    ("launcher", "transport"),
    [
        ("torchrun", "shm"),
        ("spawn", "tcp"),
        pytest.param("torchrun", "tcp", marks=pytest.mark.long),
        pytest.param("spawn", "shm", marks=pytest.mark.long),
    ],
)
def test_two_ranks_give_gloos_results(launcher, transport, name):
    ours = [results[name] for results in results_of_all(launcher, "tandem", transport)]
    gloos = [results[name] for results in results_of_all("torchrun", "gloo")]
    torch.testing.assert_close(ours, gloos, rtol=0, atol=0)


def run_program(rank, name, folder):
    return programs.PROGRAMS[name](Path(folder))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name == "tensor_parallel_on_a_2d_mesh" else pytest.mark.long)
        for name in programs.PROGRAMS
    ],
)
def test_four_ranks_give_gloos_results(name, tmp_path):
    gloos = run_ranks(4, run_program, name, tmp_path / "gloo", backend="gloo")
    # Sums are rounded in another order, which half precision makes visible.
    tolerance = 1e-4 if name == "ddp_fp16_hook" else 1e-5
    for transport in ("shm", "tcp"):
        ours = run_ranks(4, run_program, name, tmp_path / transport, transport=transport)
        torch.testing.assert_close(ours, gloos, rtol=tolerance, atol=tolerance)


def one_bucket_at_a_time(state, bucket):
    future = powerSGD_hook.powerSGD_hook(state, bucket)
    future.wait()
    return future


def power_sgd_over_many_buckets(rank, waits, extra_steps):
    hook = one_bucket_at_a_time if waits else powerSGD_hook.powerSGD_hook
    return programs.train_with_power_sgd(bucket_cap_mb=0.001, hook=hook, extra_steps=extra_steps)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("extra_steps", [0, 8], ids=["even inputs", "join"])
def test_collectives_from_a_hooks_callbacks_keep_their_order(extra_steps, transport):
    ours = run_ranks(2, power_sgd_over_many_buckets, False, extra_steps, transport=transport)
    gloos = run_ranks(2, power_sgd_over_many_buckets, True, extra_steps, backend="gloo")
    torch.testing.assert_close(ours, gloos, rtol=0, atol=0)


def is_shared_memory(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return "memfd:" in line
    return False


def train_in_group_memory(rank, is_wanted):
    if is_wanted:
        tandem.torch.use_group_memory_for_ddp()
    model = programs.new_model()
    programs.train(DistributedDataParallel(model, gradient_as_bucket_view=True))
    sharded = programs.new_sharded_model()
    sharded[0].set_allocate_memory_from_process_group_for_comm(is_wanted)
    programs.train(sharded)
    return (
        is_shared_memory(model[0].weight.grad),
        programs.weights(model),
        programs.weights(sharded),
    )


def test_ddp_and_fsdp_can_use_group_memory():
    plain = run_ranks(2, train_in_group_memory, False)
    shared = run_ranks(2, train_in_group_memory, True)
    assert [result[0] for result in plain + shared] == [False, False, True, True]
    torch.testing.assert_close(shared[1][1:], plain[1][1:], rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["cpu:tandem", "cpu:tandem,cuda:gloo"])
def test_the_backend_can_be_named_for_the_cpu_alone(backend, tmp_path):
    ours = run_ranks(2, run_program, "ddp", tmp_path, backend=backend)
    torch.testing.assert_close(ours, run_ranks(2, run_program, "ddp", tmp_path), rtol=0, atol=0)


def train_in_debug_mode(rank):
    torch.distributed.set_debug_level(torch.distributed.DebugLevel.DETAIL)
    rank.join()
    return tandem.torch.transport(), programs.ddp(None)


def test_ddp_works_in_pytorchs_debug_mode(tmp_path):
    (transport, weights), _ = run_ranks(2, train_in_debug_mode, backend=None)
    assert transport == "shm"
    torch.testing.assert_close(weights, run_ranks(2, run_program, "ddp", tmp_path)[0])
