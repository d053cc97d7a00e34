"""Programs as PyTorch's users write them. None of them knows which backend it runs on.

Each runs inside a process group, and returns the numbers that it arrived at on this rank. As a
script, this file runs them all and saves their results: see test_programs.py.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

WIDTH = 16
PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def new_model(seed=0, layers=2):
    torch.manual_seed(seed)
    blocks = [module for _ in range(layers) for module in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
    return nn.Sequential(*blocks)


def batch(step, stream=None):
    """Returns a batch that differs by step and by `stream`, which is by default the rank."""
    stream = dist.get_rank() if stream is None else stream
    return torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(100 * stream + step))


def weights(model):
    whole = (p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters())
    return [parameter.detach().clone() for parameter in whole]


def train(model, steps=4, optimizer=None, inputs=batch):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        model(inputs(step)).square().mean().backward()
        optimizer.step()


@program
def ddp(folder):
    # The ranks start from different weights and buffers, and there are several buckets.
    model = nn.Sequential(new_model(seed=dist.get_rank(), layers=4), nn.BatchNorm1d(WIDTH))
    train(DistributedDataParallel(model, bucket_cap_mb=0.001, gradient_as_bucket_view=True))
    return weights(model)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(new_model(seed) for seed in range(3))

    def forward(self, x):
        return self.branches[dist.get_rank() % 2](x)


@program
def ddp_unused_parameters(folder):
    model = Branches()
    train(DistributedDataParallel(model, find_unused_parameters=True))
    return weights(model), [parameter.grad is None for parameter in model.parameters()]


@program
def ddp_no_sync(folder):
    model = DistributedDataParallel(new_model())
    with model.no_sync():
        model(batch(0)).sum().backward()
    local = model.module[0].weight.grad.clone()
    model(batch(1)).sum().backward()
    return local, [parameter.grad for parameter in model.parameters()]


@program
def ddp_join(folder):
    model = DistributedDataParallel(new_model())
    with model.join():
        train(model, steps=2 + 2 * dist.get_rank())
    return weights(model)


@program
def ddp_fp16_hook(folder):
    model = DistributedDataParallel(new_model(layers=4), bucket_cap_mb=0.001)
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    train(model)
    return weights(model)


def train_with_power_sgd(bucket_cap_mb, hook=powerSGD_hook.powerSGD_hook, extra_steps=0):
    model = DistributedDataParallel(new_model(layers=12), bucket_cap_mb=bucket_cap_mb)
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
    model.register_comm_hook(state, hook)
    with model.join(enable=extra_steps > 0):
        train(model, steps=8 + extra_steps * dist.get_rank())
    return weights(model)


@program
def ddp_power_sgd_hook(folder):
    return train_with_power_sgd(bucket_cap_mb=25)  # Gloo hangs with many buckets.


@program
def ddp_sparse_gradients(folder):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, WIDTH, sparse=True), new_model())
    tokens = torch.arange(3 + dist.get_rank()) * (dist.get_rank() + 1)
    train(DistributedDataParallel(model), inputs=lambda step: tokens + step)
    return weights(model), model[0].weight.grad.to_dense()


@program
def ddp_loader_with_workers(folder):
    data = TensorDataset(torch.cat([batch(step, stream=0) for step in range(8)]))
    sampler = DistributedSampler(data)
    loader = DataLoader(data, 4, sampler=sampler, num_workers=2, multiprocessing_context="fork")
    model = DistributedDataParallel(new_model())
    for epoch in range(2):
        sampler.set_epoch(epoch)
        batches = iter(loader)
        train(model, steps=len(loader), inputs=lambda step, it=batches: next(it)[0])
    return weights(model)


def new_sharded_model(seed=0, mesh=None):
    model = new_model(seed)
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


@program
def fsdp2(folder):
    model = new_sharded_model()
    train(model, optimizer=torch.optim.Adam(model.parameters()))
    return weights(model)


@program
def tensor_parallel_on_a_2d_mesh(folder):
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    model = new_model()
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    train(model, inputs=lambda step: batch(step, stream=mesh["dp"].get_local_rank()))
    return weights(model)


@program
def functional_collectives(folder):
    world, x = dist.group.WORLD, batch(0)
    results = [
        functional.all_reduce(x, "avg", world),
        functional.broadcast(x, 1, world),
        functional.all_gather_tensor(x, 0, world),
        functional.reduce_scatter_tensor(x, "sum", 0, world),
        functional.all_to_all_single(x, None, None, world),
        *functional.all_reduce_coalesced([x, x[:2] * 2], "max", world),
        *functional.all_gather_into_tensor_coalesced([x, x[:2] * 2], world),
        *functional.reduce_scatter_tensor_coalesced([x, x * 2], "sum", [0, 0], world),
    ]
    return [result + 0 for result in results]


@program
def pipeline_schedules(folder):
    rank, size, results = dist.get_rank(), dist.get_world_size(), []
    for kind in (ScheduleGPipe, Schedule1F1B):
        model, losses = new_model(seed=rank), []
        stage = PipelineStage(model, rank, size, torch.device("cpu"))
        schedule = kind(stage, n_microbatches=4, loss_fn=nn.functional.mse_loss)
        inputs = [batch(0)] if rank == 0 else []
        outputs = {"target": batch(1), "losses": losses} if rank == size - 1 else {}
        schedule.step(*inputs, **outputs)
        results += [loss.detach() for loss in losses] + [p.grad for p in model.parameters()]
    return results


@program
def zero_redundancy_optimizer(folder):
    model = DistributedDataParallel(new_model(layers=4))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    train(model, optimizer=optimizer)
    optimizer.consolidate_state_dict()
    return weights(model), optimizer.state_dict()["state"] if dist.get_rank() == 0 else {}


@program
def distributed_checkpoint(folder):
    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    model = new_sharded_model()
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer=optimizer)
    checkpoint.save(state_of(model, optimizer), checkpoint_id=folder / "saved")
    checkpoint.async_save(state_of(model, optimizer), checkpoint_id=folder / "async").result()
    results = []
    for name in ("saved", "async"):
        model = new_sharded_model(seed=1)
        optimizer = torch.optim.Adam(model.parameters())
        state = state_of(model, optimizer)
        checkpoint.load(state, checkpoint_id=folder / name)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        train(model, steps=1, optimizer=optimizer)
        results += weights(model)
    return results


@program
def accelerate(folder):
    from accelerate import Accelerator

    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    accelerator = Accelerator(cpu=True)
    model = new_model()
    loader = DataLoader(torch.cat([batch(step, stream=0) for step in range(4)]), batch_size=4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    losses = []
    for inputs in loader:
        optimizer.zero_grad()
        loss = model(inputs).square().mean()
        accelerator.backward(loss)
        optimizer.step()
        losses.append(accelerator.gather(loss.detach()))
    return isinstance(model, DistributedDataParallel), losses, weights(model)


def run_all(backend, folder, **placement):
    if backend == "tandem":
        import tandem.torch  # noqa: F401
    torch.set_num_threads(1)
    dist.init_process_group(backend, **placement)
    results = {name: function(folder) for name, function in PROGRAMS.items()}
    torch.save(results, folder / f"rank{dist.get_rank()}.pt")
    dist.destroy_process_group()


def run_all_as_spawned(rank, size, backend, folder):
    run_all(backend, folder, init_method=f"file://{folder}/store", rank=rank, world_size=size)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend")
    parser.add_argument("folder", type=Path, help="where each rank saves its results")
    parser.add_argument("--spawn", type=int, help="start this many ranks, without a launcher")
    flags = parser.parse_args()
    if flags.spawn:
        arguments = (flags.spawn, flags.backend, flags.folder)
        torch.multiprocessing.spawn(run_all_as_spawned, arguments, nprocs=flags.spawn)
    else:
        run_all(flags.backend, flags.folder)
