"""One rank that decodes tokens with a small transformer, whose weights are split over the ranks.

Each layer splits its attention heads and its feed-forward units, and so needs two allreduces for
each token. Rank 0 writes each step's microseconds and the tokens to --report, as JSON.
"""

import json
import time

import rank_setup
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

LAYERS = 6
WIDTH = 256
HEAD_WIDTH = 32
VOCABULARY = 1024
STEPS = 128


class Layer(nn.Module):  # type: ignore[misc]
    """One layer, with a key-value cache for the heads that this rank has."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_in = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.attention_out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)
        heads = WIDTH // HEAD_WIDTH // dist.get_world_size()
        self.cache = torch.zeros(2, 1, heads, STEPS, HEAD_WIDTH)
        self.calls_all_reduce = False

    def split_by_hand(self) -> None:
        """Keeps this rank's part of each weight, as inference engines do."""
        for linear, dim in (
            (self.attention_in, 0),
            (self.attention_out, 1),
            (self.up, 0),
            (self.down, 1),
        ):
            part = linear.weight.chunk(dist.get_world_size(), dim)[dist.get_rank()]
            linear.weight = nn.Parameter(part.contiguous())
        self.calls_all_reduce = True

    def split_with_dtensor(self) -> None:
        """Splits the weights in the same way, and leaves the allreduces to DTensor."""
        plan = {
            "attention_in": ColwiseParallel(),
            "attention_out": RowwiseParallel(),
            "up": ColwiseParallel(),
            "down": RowwiseParallel(),
        }
        parallelize_module(self, init_device_mesh("cpu", (dist.get_world_size(),)), plan)

    def summed(self, partial: torch.Tensor) -> torch.Tensor:
        if self.calls_all_reduce:
            dist.all_reduce(partial)
        return partial

    def forward(self, x: torch.Tensor, step: int) -> torch.Tensor:
        projected = self.attention_in(nn.functional.rms_norm(x, [WIDTH]))
        query, key, value = projected.view(1, -1, 3, 1, HEAD_WIDTH).unbind(2)
        self.cache[0, :, :, step : step + 1] = key
        self.cache[1, :, :, step : step + 1] = value
        keys, values = self.cache[:, :, :, : step + 1]
        attended = nn.functional.scaled_dot_product_attention(query, keys, values)
        x = x + self.summed(self.attention_out(attended.reshape(1, -1)))
        hidden = nn.functional.gelu(self.up(nn.functional.rms_norm(x, [WIDTH])))
        return x + self.summed(self.down(hidden))


def decode(layers: list[Layer], embedding: torch.Tensor) -> tuple[list[float], list[int]]:
    """Decodes greedily, and returns the microseconds of each step and the tokens."""
    microseconds, tokens = [], [0]
    for step in range(STEPS):
        start = time.perf_counter()
        x = embedding[0, tokens[-1]][None]
        for layer in layers:
            x = layer(x, step)
        tokens.append(int((x @ embedding[1].T).argmax()))
        microseconds.append((time.perf_counter() - start) * 1e6)
    return microseconds, tokens


def main() -> None:
    parser = rank_setup.new_parser(__doc__)
    parser.add_argument("--dtensor", action="store_true", help="split with parallelize_module")
    flags = parser.parse_args()
    rank_setup.join_group(flags)
    torch.manual_seed(0)
    embedding = torch.randn(2, VOCABULARY, WIDTH)  # For the input, and for the output.
    layers = [Layer() for _ in range(LAYERS)]
    with torch.no_grad():
        for layer in layers:
            layer.split_with_dtensor() if flags.dtensor else layer.split_by_hand()
        decode(layers, embedding)  # To warm up.
        microseconds, tokens = decode(layers, embedding)
    if dist.get_rank() == 0:
        flags.report.write_text(json.dumps({"microseconds": microseconds, "tokens": tokens}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
