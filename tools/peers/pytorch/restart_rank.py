"""One rank of a torchrun job that loses a rank, as //examples/resilient_train does.

Rank 1 kills itself just after a checkpoint, so that the restart has no steps to make again. After
the restart, rank 0 writes the time from the kill to the end of its first step to
FOLDER/report.json. FOLDER is the only argument.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from train_rank import BATCH_SIZE, load, make_model

KILL_STEP = 200


def main() -> None:
    folder = Path(sys.argv[1])
    restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    images, labels = load("train")
    # torchrun keeps its store across a restart, so each try needs keys of its own.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(str(restarts), store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, fused=True)
    if restarts > 0:
        checkpoint = torch.load(folder / "checkpoint")
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
    parallel = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

    for step in range(KILL_STEP if restarts > 0 else 0, KILL_STEP + 1):
        if step == KILL_STEP and restarts == 0:
            if rank == 0:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save(state, folder / "checkpoint")
            dist.barrier()
            if rank == 1:
                (folder / "killed_at").write_text(repr(time.monotonic()))
                os.kill(os.getpid(), signal.SIGKILL)
        batch = torch.randint(len(labels), (BATCH_SIZE,))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(parallel(images[batch]), labels[batch]).backward()
        optimizer.step()

    if rank == 0:
        seconds = time.monotonic() - float((folder / "killed_at").read_text())
        (folder / "report.json").write_text(json.dumps({"recovery_seconds": seconds}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
