"""Times in PyTorch, on one thread, what autograd/benchmark/layers_benchmark.cc times in Tandem.

It prints the mean microseconds of each case as JSON.
"""

import json
import time
from collections.abc import Callable

import torch
from torch.nn import functional

FEATURES, HIDDEN = (4, 128, 768), (4, 128, 3072)


def microseconds(run: Callable[[], object]) -> float:
    """Returns the mean time of `run` over half a second, after one call to warm up."""
    run()
    calls, start = 0, time.perf_counter()
    while (seconds := time.perf_counter() - start) < 0.5:
        run()
        calls += 1
    return seconds / calls * 1e6


def layer(function: Callable[..., torch.Tensor], *shapes: tuple[int, ...]) -> float:
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    gradient = function(*inputs).detach()
    return microseconds(lambda: torch.autograd.grad(function(*inputs), inputs, gradient))


def attention(*operands: torch.Tensor) -> torch.Tensor:
    by_head = [x.unflatten(-1, (12, -1)).transpose(1, 2) for x in operands]
    return functional.scaled_dot_product_attention(*by_head, is_causal=True)


def step(rule: Callable[..., torch.optim.Optimizer]) -> float:
    weight = torch.randn(1 << 24, requires_grad=True)
    weight.grad = torch.randn(1 << 24)
    return microseconds(rule([weight], fused=True).step)


def main() -> None:
    torch.set_num_threads(1)
    labels = torch.zeros(512, dtype=torch.long)
    cases = {
        "gelu": layer(functional.gelu, HIDDEN),
        "gelu_tanh": layer(lambda x: functional.gelu(x, approximate="tanh"), HIDDEN),
        "silu": layer(functional.silu, HIDDEN),
        "swiglu": layer(lambda gate, x: functional.silu(gate) * x, HIDDEN, HIDDEN),
        "layer_norm": layer(
            lambda x, w, b: functional.layer_norm(x, [768], w, b), FEATURES, (768,), (768,)
        ),
        "rms_norm": layer(lambda x, w: functional.rms_norm(x, [768], w), FEATURES, (768,)),
        "dropout": layer(lambda x: functional.dropout(x, 0.1), FEATURES),
        "attention": layer(attention, FEATURES, FEATURES, FEATURES),
        "cross_entropy": layer(lambda x: functional.cross_entropy(x, labels), (512, 50257)),
        "adam": step(torch.optim.Adam),
        "adamw": step(torch.optim.AdamW),
    }
    print(json.dumps(cases))


if __name__ == "__main__":
    main()
