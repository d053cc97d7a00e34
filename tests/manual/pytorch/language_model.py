"""Checks Tandem's losses and gradients against PyTorch's, on a small transformer.

It reads the lines of JSON that language_model.cc prints from standard input: one for each of two
element types on each of two devices.
"""

import json
import sys
from typing import Any

import torch
from torch.nn import functional

BATCH, LENGTH, WIDTH, HEADS, LAYERS = 3, 7, 16, 4, 2
# The largest relative error allowed for each element type.
TOLERANCES = {"float32": 1e-5, "float64": 1e-12}


def compute_loss(w: dict[str, torch.Tensor], tokens: torch.Tensor) -> torch.Tensor:
    """Returns the same loss as Loss in language_model.cc, from the weights `w`."""
    x = functional.embedding(tokens[:, :-1], w["words"]) + w["positions"]
    for layer in range(LAYERS):
        joined = functional.layer_norm(x, [WIDTH], w[f"gain{layer}"]) @ w[f"qkv{layer}"]
        q, k, v = (p.reshape(BATCH, LENGTH, HEADS, -1).transpose(1, 2) for p in joined.chunk(3, -1))
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + attended.transpose(1, 2).reshape(x.shape)
        h = x @ w[f"up{layer}"]
        parts = [functional.gelu(h), functional.silu(h) * h.sigmoid(), h.relu() - h.tanh()]
        x = x + torch.cat(parts, -1) @ w[f"down{layer}"]
    logits = x @ w["words"].T
    return (
        functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=0)
        + 1e-2 * logits.logsumexp(-1).square().mean()
        - 1e-4 * logits.log_softmax(1).sum()
    )


def check(report: dict[str, Any]) -> None:
    """Trains from the report's weights, and compares every loss and the first step's gradients."""
    dtype = getattr(torch, report["dtype"])
    tokens = torch.tensor(report["tokens"]).reshape(BATCH, LENGTH + 1)
    weights = {
        name: torch.tensor(weight["values"], dtype=dtype).reshape(weight["shape"]).requires_grad_()
        for name, weight in report["weights"].items()
    }
    adam = torch.optim.Adam(weights.values(), lr=0.01)
    loss_errors, gradient_errors = [], []
    for step, claimed in enumerate(report["losses"]):
        loss = compute_loss(weights, tokens)
        loss.backward()
        loss_errors.append(abs(claimed / loss.item() - 1))
        for name, weight in weights.items() if step == 0 else ():
            ours = torch.tensor(report["weights"][name]["gradient"], dtype=dtype)
            error = (ours - weight.grad.flatten()).abs().max() / weight.grad.abs().max()
            gradient_errors.append(error.item())
        adam.step()
        adam.zero_grad()
    print(
        f"{report['dtype']} on {report['device']}: relative errors of {max(loss_errors):.1e} in the"
        f" losses and {max(gradient_errors):.1e} in the gradients"
    )
    assert all(error < TOLERANCES[report["dtype"]] for error in loss_errors + gradient_errors)


reports = [json.loads(line) for line in sys.stdin]
assert len(reports) == 4
for each in reports:
    check(each)
