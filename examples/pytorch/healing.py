"""Trains with DistributedDataParallel through the loss and the replacement of ranks.

    tandem-launch --ranks=3 --replace=1 -- python healing.py --kill_at=20 --wait

docs/guides/pytorch.md explains it, under "Healing".
"""

import argparse
import dataclasses
import os
import signal
import time

import tandem.torch
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

BATCH_SIZE = 48
NO_STATE = -1


@dataclasses.dataclass
class State:
    """What outlives a process group."""

    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    step: int  # How many steps are applied, or NO_STATE in a process that has just joined.


def new_state() -> State:
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    return State(model, optimizer, 0 if tandem.torch.epoch() == 0 else NO_STATE)


def synchronize(state: State) -> None:
    """Brings every rank to the latest step that any has applied.

    A process that has joined is behind, and so is a survivor whose last allreduce failed although
    it succeeded on others. The state arrives in a separate buffer, and is loaded only once it is
    complete, so a broadcast that fails changes nothing.
    """
    steps = [NO_STATE] * dist.get_world_size()
    dist.all_gather_object(steps, state.step)
    latest = max(steps)
    if latest == NO_STATE:
        raise RuntimeError("every rank that had the model is lost")
    if min(steps) == latest:
        return
    parts = [state.model.state_dict(), state.optimizer.state_dict()]
    dist.broadcast_object_list(parts, src=steps.index(latest))
    if state.step < latest:
        state.model.load_state_dict(parts[0])
        state.optimizer.load_state_dict(parts[1])
        state.step = latest


def train_step(state: State, ddp: DistributedDataParallel) -> None:
    """Applies one step, or none if it raises. The batch does not depend on the group's size."""
    batch = torch.randn(BATCH_SIZE, 8, generator=torch.Generator().manual_seed(state.step))
    inputs = batch[dist.get_rank() :: dist.get_world_size()]
    errors = ddp(inputs) - inputs.sum(1, keepdim=True).sin()
    state.optimizer.zero_grad()
    # DDP averages the ranks' gradients, so this weight gives the mean over the whole batch.
    (errors.square().sum() * dist.get_world_size() / BATCH_SIZE).backward()
    state.optimizer.step()
    state.step += 1


def train_on_group(state: State, flags: argparse.Namespace) -> bool:
    """Trains on the default group. Returns True at the end, or False if the group has grown."""
    synchronize(state)
    print(f"step {state.step}: rank {dist.get_rank()} of {dist.get_world_size()}")
    # DDP's own broadcast would write straight into the parameters, which are equal already.
    ddp = DistributedDataParallel(state.model, init_sync=False)
    full_size = tandem.torch.initial_size()
    while state.step < flags.steps:
        if (state.step, dist.get_rank(), tandem.torch.epoch()) == (flags.kill_at, 0, 0):
            os.kill(os.getpid(), signal.SIGKILL)
        if flags.wait and dist.get_world_size() < full_size:
            time.sleep(0.02)
        else:
            train_step(state, ddp)
        if tandem.torch.grow(max_size=full_size):
            return False
    dist.barrier()  # No rank may exit before all have applied the last step.
    return True


def train(flags: argparse.Namespace) -> State:
    tandem.torch.init_job()
    state = new_state()
    while True:
        try:
            if train_on_group(state, flags):
                return state
        except RuntimeError as error:
            # A communication hook turns the DistBackendError into this base class of it.
            lost = tandem.torch.lost_ranks(error)
            if not lost:
                raise
            print(f"step {state.step}: lost ranks {lost}")
            tandem.torch.regroup()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--kill_at", type=int, help="the step at which the first rank 0 dies")
    parser.add_argument("--wait", action="store_true", help="pause until lost ranks are replaced")
    state = train(parser.parse_args())
    total = sum(parameter.sum().item() for parameter in state.model.parameters())
    print(f"after {state.step} steps the parameters sum to {total}")


if __name__ == "__main__":
    main()
