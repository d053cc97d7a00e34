"""One rank of `tools/compare creation`, for PyTorch on Gloo.

Like tools/peers/probes/create_group.cc, it prints "ready" and then reads port numbers from its
standard input. For each one it creates a group with the store on that port, destroys the group, and
prints the time at which creation finished, in seconds of the monotonic clock. With --no-wait, the
store's host does not wait for its client to connect.
"""

import os
import socket
import sys
import time

import torch.distributed as dist


def main() -> None:
    rank = int(os.environ["RANK"])
    print("ready", flush=True)
    for line in sys.stdin:
        port = int(line)
        # Open the store's socket here, because PyTorch would listen on every address.
        listener = socket.create_server(("127.0.0.1", port)).detach() if rank == 0 else None
        store = dist.TCPStore(
            "127.0.0.1",
            port,
            2,
            rank == 0,
            wait_for_workers="--no-wait" not in sys.argv,
            master_listen_fd=listener,
        )
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        created = time.monotonic()
        dist.barrier()
        dist.destroy_process_group()
        del store
        print(created, flush=True)


if __name__ == "__main__":
    main()
