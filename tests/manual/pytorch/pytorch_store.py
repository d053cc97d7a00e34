"""Runs PyTorch's TCPStore client against Tandem's server, and the reverse.

Usage: pytorch_store.py STORE_SERVER STORE_CLIENT, the paths of Tandem's two programs.
"""

import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch.distributed as dist

AMPLE = timedelta(seconds=30)  # A timeout that only a hang should reach.


def use_tandems_server(program: str) -> None:
    """Starts Tandem's store server, tests it with PyTorch's client, and expects a clean exit."""
    with subprocess.Popen([program, "--port=0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            make_every_call(int(server.stdout.readline().rsplit(":")[-1]))
        finally:
            server.terminate()
    assert server.returncode == 0


def restart_tandems_server(program: str) -> None:
    """Checks that a PyTorch client's writes reach another across kill -9 of a journaled server."""
    port = 0
    with tempfile.TemporaryDirectory() as folder:
        for use in (make_every_call, find_earlier_writes):
            command = [program, f"--port={port}", f"--journal={folder}/journal"]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
                try:
                    assert server.stdout is not None
                    port = int(server.stdout.readline().rsplit(":")[-1])
                    use(port)
                finally:
                    server.kill()


def find_earlier_writes(port: int) -> None:
    """Checks that the server on `port` holds what make_every_call has left."""
    store = dist.TCPStore("127.0.0.1", port, timeout=AMPLE)
    assert sorted(store.list_keys()) == ["a", "b", "end", "key"]
    assert store.get("key") == b"ab" and len(store.get("b")) == 8 << 20
    assert store.add("end", 1) == 3
    assert store.queue_pop("queue") == b"second" and store.queue_len("queue") == 0


def make_every_call(port: int) -> None:
    """Checks each operation of PyTorch's TCPStore client against the server on `port`."""
    store, other = (dist.TCPStore("127.0.0.1", port, timeout=AMPLE) for _ in range(2))
    store.set("key", "a")
    store.append("key", "b")
    assert store.get("key") == b"ab"
    assert store.add("count", -3) == -3
    assert store.compare_set("count", "-3", "done") == b"done"
    assert store.compare_set("missing", "expected", "desired") == b"expected"
    assert store.delete_key("count") and not store.check(["count"])
    store.multi_set(["a", "b"], ["", "x" * (8 << 20)])
    assert [len(value) for value in store.multi_get(["a", "b"])] == [0, 8 << 20]
    assert sorted(store.list_keys()) == ["a", "b", "key"] and store.num_keys() == 3
    try:
        store.wait(["never"], timedelta(milliseconds=20))
        raise AssertionError("a wait did not time out")
    except dist.DistStoreError:
        pass
    with ThreadPoolExecutor() as threads:
        popped = threads.submit(other.queue_pop, "queue")
        store.queue_push("queue", "first")
        store.queue_push("queue", "second")
        assert popped.result() == b"first" and store.queue_len("queue") == 1
        passed = threads.submit(other.barrier, "end", 2)
        store.barrier("end", 2)
        passed.result()


def serve_tandems_client(program: str) -> None:
    """Hosts PyTorch's server for `program`, which is store_client.cc, and acts as its peer."""
    # PyTorch would otherwise listen on every address.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    with subprocess.Popen([program, f"--port={port}"]) as client:
        store = dist.TCPStore("127.0.0.1", port, 2, True, AMPLE, master_listen_fd=listener.detach())
        store.set("from pytorch", "hello")
        # The barrier adds a key, so wait until the client has counted the keys and used its queue.
        # With a wait for the queue itself, PyTorch's barrier often returns before the client's.
        store.wait(["ready"])
        store.barrier("end", 2)
        assert store.get("from tandem") == b"hello" and store.queue_pop("queue") == b"second"
    assert client.returncode == 0


if __name__ == "__main__":
    use_tandems_server(sys.argv[1])
    restart_tandems_server(sys.argv[1])
    serve_tandems_client(sys.argv[2])
