import tandem.torch  # noqa: F401
import torch
import torch.distributed as dist

dist.init_process_group("tandem")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
print(f"the sum is {total}")
