"""Records what PyTorch computes, for the tests that compare Tandem with it.

It writes autograd/testing/from_pytorch.safetensors, and the models, tokens and losses in testdata.
Run it from the repository's root, with PyTorch and Transformers installed.
"""

import json
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch.nn import functional
from transformers import GPT2Config, GPT2LMHeadModel

TESTDATA = Path("tests/training/testdata")

# The job of tests/training/gpt2_test.cc, with the sequences of all ranks as one batch.
STEPS, BATCH, CONTEXT, LEARNING_RATE = 8, 6, 12, 0.01


def attention(*operands: torch.Tensor) -> torch.Tensor:
    by_head = [x.unflatten(-1, (2, -1)).transpose(1, 2) for x in operands]
    attended = functional.scaled_dot_product_attention(*by_head, is_causal=True)
    return attended.transpose(1, 2).flatten(2)


def record_layers(tensors: dict[str, torch.Tensor]) -> None:
    """Adds NAME/xI, NAME/y and their gradients NAME/dxI and NAME/dy, for each operation."""
    labels = torch.tensor([[4, 0, 2], [1, 4, 3]])
    x, row = (2, 3, 19), (19,)
    cases: dict[str, tuple[Callable[..., torch.Tensor], list[tuple[int, ...]]]] = {
        "Linear": (functional.linear, [x, (5, 19), (5,)]),
        "LayerNorm": (lambda x, w, b: functional.layer_norm(x, row, w, b), [x, row, row]),
        "RmsNorm": (lambda x, w: functional.rms_norm(x, row, w, 1e-6), [x, row]),
        "Gelu": (functional.gelu, [x]),
        "GeluTanh": (lambda x: functional.gelu(x, approximate="tanh"), [x]),
        "Silu": (functional.silu, [x]),
        "SwiGlu": (lambda gate, x: functional.silu(gate) * x, [x, x]),
        "CausalAttention": (attention, [(2, 5, 6)] * 3),
        "Embedding": (lambda table: functional.embedding(labels, table), [(5, 19)]),
        "CrossEntropy": (
            lambda x: functional.cross_entropy(x.flatten(0, 1), labels.flatten(), ignore_index=1),
            [x],
        ),
        "LinearCrossEntropy": (
            lambda x, w: functional.cross_entropy(
                (x @ w.T).flatten(0, 1), labels.flatten(), ignore_index=1
            ),
            [x, (5, 19)],
        ),
    }
    for name, (function, shapes) in cases.items():
        inputs = [(2 * torch.randn(shape)).requires_grad_() for shape in shapes]
        result = function(*inputs)
        gradient = torch.randn(result.shape)
        result.backward(gradient)
        tensors[f"{name}/y"], tensors[f"{name}/dy"] = result.detach().contiguous(), gradient
        for i, operand in enumerate(inputs):
            tensors[f"{name}/x{i}"], tensors[f"{name}/dx{i}"] = operand.detach(), operand.grad


def record_adamw(tensors: dict[str, torch.Tensor]) -> None:
    """Adds three steps of AdamW with clipping, on two weights of which one is in a group."""
    weights = [torch.randn(37, requires_grad=True) for _ in range(2)]
    optimizer = torch.optim.AdamW(
        [{"params": weights[:1]}, {"params": weights[1:], "lr": 0.05, "weight_decay": 0.5}], lr=0.1
    )
    gradients = torch.randn(3, 2, 37) * torch.tensor([1, 0.01, 5]).view(3, 1, 1)
    tensors["AdamW/before"], tensors["AdamW/gradients"] = torch.stack(weights).detach(), gradients
    norms = []
    for of_step in gradients.clone():
        weights[0].grad, weights[1].grad = of_step
        norms.append(torch.nn.utils.clip_grad_norm_(weights, 2))
        optimizer.step()
    tensors["AdamW/after"] = torch.stack(weights).detach()
    tensors["AdamW/norms"] = torch.stack(norms)


def record_model(
    name: str, tokens: torch.Tensor, dtype: torch.dtype, clip: float, **options: object
) -> list[float]:
    """Saves a random model as `dtype`, and returns its losses as it is trained in float32."""
    config = GPT2Config(
        vocab_size=50,
        n_positions=16,
        n_embd=12,
        n_head=2,
        n_layer=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    config.update(options)
    model = GPT2LMHeadModel(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn(parameter.shape)
    model.to(dtype).save_pretrained(TESTDATA / name)
    (TESTDATA / name / "generation_config.json").unlink()
    optimizer = torch.optim.AdamW(model.float().parameters(), lr=LEARNING_RATE)
    losses = []
    for batch in tokens.unfold(0, CONTEXT + 1, CONTEXT).split(BATCH):
        logits = model(batch[:, :-1]).logits
        loss = functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> None:
    torch.manual_seed(0)
    tensors: dict[str, torch.Tensor] = {}
    record_layers(tensors)
    record_adamw(tensors)
    save_file(tensors, "autograd/testing/from_pytorch.safetensors")

    # Each token is a little more than the last, which a model can learn.
    tokens = torch.randint(1, 4, (STEPS * BATCH * CONTEXT + 1,)).cumsum(0) % 50
    (TESTDATA / "tokens.bin").write_bytes(struct.pack(f"<{len(tokens)}H", *tokens.tolist()))
    unusual: dict[str, Any] = {
        "activation_function": "gelu",
        "n_inner": 20,
        "layer_norm_epsilon": 0.01,
        "scale_attn_by_inverse_layer_idx": True,
        "tie_word_embeddings": False,
    }
    losses = {
        "usual": record_model("usual", tokens, torch.float32, float("inf")),
        "unusual": record_model("unusual", tokens, torch.float16, 0.5, **unusual),
    }
    (TESTDATA / "losses.json").write_text(json.dumps(losses, indent=2) + "\n")


if __name__ == "__main__":
    main()
