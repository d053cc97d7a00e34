"""One rank that trains the model of //examples/train in PyTorch, tuned for speed.

Rank 0 writes the epochs' times, the test accuracy and its peak memory to --report, as JSON.
"""

import gzip
import importlib
import json
import resource
import time
from itertools import pairwise
from pathlib import Path

import rank_setup
import torch
import torch.distributed as dist

# The data set, the widths of the layers and the schedule are those of //examples/train.
DATA = Path("/usr/share/datasets/fashion-mnist")
WIDTHS = [784, 256, 128, 10]
BATCH_SIZE = 64
EPOCHS = 3


def load(stem: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the images and labels of the "train" or "t10k" set.

    All images are converted to floats here, which spends memory to save time in each step.
    """

    def read(name: str, header_bytes: int) -> torch.Tensor:
        content = bytearray(gzip.decompress((DATA / f"{stem}-{name}-ubyte.gz").read_bytes()))
        return torch.frombuffer(content, dtype=torch.uint8, offset=header_bytes)

    return read("images-idx3", 16).view(-1, WIDTHS[0]).float().div_(255), read(
        "labels-idx1", 8
    ).long()


def make_model() -> torch.nn.Module:
    """Returns a multilayer perceptron of WIDTHS, with a ReLU after every layer but the last."""
    layers = []
    for inputs, outputs in pairwise(WIDTHS):
        linear = torch.nn.Linear(inputs, outputs)
        torch.nn.init.kaiming_normal_(linear.weight)
        torch.nn.init.zeros_(linear.bias)
        layers += [linear, torch.nn.ReLU(inplace=True)]
    return torch.nn.Sequential(*layers[:-1])


def train(model: torch.nn.Module, alone: bool, group: dist.ProcessGroup | None) -> list[float]:
    """Trains `model`, and returns the seconds that each epoch took.

    The ranks average their gradients over `group`, which by default has them all. With `alone`,
    they do not use DDP.
    """
    images, labels = load("train")
    parallel = (
        model
        if alone
        else torch.nn.parallel.DistributedDataParallel(
            model,
            process_group=group,
            gradient_as_bucket_view=True,
            static_graph=True,
            broadcast_buffers=False,
        )
    )
    optimizer = torch.optim.SGD(parallel.parameters(), lr=0.1, fused=True)
    ranks = dist.get_world_size()
    steps = len(labels) // (BATCH_SIZE * ranks)
    epoch_seconds = []
    for _ in range(EPOCHS):
        dist.barrier()
        start = time.perf_counter()
        order = torch.randperm(len(labels))[: steps * ranks * BATCH_SIZE]
        for batch in order.view(steps, ranks, BATCH_SIZE)[:, dist.get_rank()]:
            logits = parallel(images.index_select(0, batch))
            torch.nn.functional.cross_entropy(logits, labels.index_select(0, batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
        epoch_seconds.append(time.perf_counter() - start)
    return epoch_seconds


def main() -> None:
    parser = rank_setup.new_parser(__doc__)
    parser.add_argument("--group-memory", action="store_true", help="for the buckets, on Tandem")
    parser.add_argument("--alone", action="store_true", help="do not average the gradients")
    parser.add_argument("--groups-of-one", action="store_true", help="use DDP, but with no peer")
    flags = parser.parse_args()
    rank_setup.join_group(flags)
    if flags.group_memory:
        importlib.import_module("tandem.torch").use_group_memory_for_ddp()
    torch.manual_seed(0)
    model = make_model()
    epoch_seconds = train(
        model, flags.alone, dist.new_subgroups(1)[0] if flags.groups_of_one else None
    )
    peak_rss_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    with torch.no_grad():
        images, labels = load("t10k")
        accuracy = (model(images).argmax(1) == labels).float().mean().item()
        own = torch.nn.utils.parameters_to_vector(model.parameters())
        of_last_rank = own.clone()
        dist.broadcast(of_last_rank, dist.get_world_size() - 1)
    if dist.get_rank() == 0:
        report = {
            "epoch_seconds": epoch_seconds,
            "test_accuracy": accuracy,
            "averages_gradients": not (flags.alone or flags.groups_of_one),
            "replicas_identical": torch.equal(own, of_last_rank),
            "peak_rss_bytes": peak_rss_bytes,
        }
        flags.report.write_text(json.dumps(report))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
