"""One rank that does the job of //examples/gpt2 with Transformers and DDP, tuned for speed.

Rank 0 writes each step's loss and time, and the ranks' peak memory, to --report as JSON.
"""

import json
import resource
import time
from pathlib import Path

import rank_setup
import torch
import torch.distributed as dist
from transformers import GPT2LMHeadModel


def main() -> None:
    parser = rank_setup.new_parser(__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--tokens", type=Path, required=True)
    for name in "steps", "batch", "context":
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--learning_rate", type=float, required=True)
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    flags = parser.parse_args()
    rank_setup.join_group(flags)
    rank, ranks = dist.get_rank(), dist.get_world_size()

    # The activation is the same function as the model's own "gelu_new", in one fused kernel.
    model = GPT2LMHeadModel.from_pretrained(
        flags.model, activation_function="gelu_pytorch_tanh", attn_implementation="sdpa"
    )
    model.eval()  # Turns dropout off.
    # The loaded weights are views of a mapped file. Copies let go of its other pages.
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    parallel = torch.nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, static_graph=True, broadcast_buffers=False
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=flags.learning_rate, fused=True)

    def loss_of(batch: torch.Tensor) -> torch.Tensor:
        logits = parallel(batch[:, :-1], use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())

    compute_loss = torch.compile(loss_of) if flags.compile else loss_of
    tokens = torch.frombuffer(bytearray(flags.tokens.read_bytes()), dtype=torch.uint16).long()
    sequences = tokens.unfold(0, flags.context + 1, flags.context)
    losses, step_seconds = [], []
    for step in range(flags.steps):
        start = time.perf_counter()
        first = (step * ranks + rank) * flags.batch
        loss = compute_loss(sequences[first : first + flags.batch].contiguous())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach()
        dist.all_reduce(total)
        losses.append(total.item() / ranks)
        step_seconds.append(time.perf_counter() - start)

    peak = torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if rank == 0:
        report = {"losses": losses, "step_seconds": step_seconds, "peak_rss_bytes": peak.item()}
        flags.report.write_text(json.dumps(report))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
