"""One rank that creates a Gloo group on each port that it reads, as create_group.cc does."""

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
        # Left to itself, its store would listen on every address.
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
