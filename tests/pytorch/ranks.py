"""Runs a function as the ranks of a job, each in a real process, for the parent to assert on.

The ranks are forked from a server that has imported PyTorch already, so a job starts in a fraction
of a second. The parent hosts the store, which also holds the latches that order a test's steps.
"""

import dataclasses
import multiprocessing
import os
import pickle
import signal
import traceback
from datetime import timedelta

import tandem.torch  # noqa: F401
import torch
import torch.distributed as dist

# Long enough that only a hang reaches it.
PATIENCE = timedelta(seconds=120)

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["ranks", "programs"])


@dataclasses.dataclass
class Rank:
    """The first argument of a rank's function."""

    index: int
    size: int
    store: dist.Store

    def join(self, backend="tandem", name="job", timeout=PATIENCE):
        store = dist.PrefixStore(name, self.store)
        dist.init_process_group(
            backend, store=store, rank=self.index, world_size=self.size, timeout=timeout
        )

    def open(self, latch):
        self.store.set(f"latch/{latch}", "")

    def wait_for(self, latch):
        # The group uses the same client, which a wait would keep to itself.
        self.store.clone().wait([f"latch/{latch}"])


def error_of(function, *arguments, **keywords):
    """Returns the type and the first line of what the call raises, or None."""
    try:
        function(*arguments, **keywords)
    except BaseException as error:
        return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    return None


def _rank_main(index, size, port, backend, environment, function, arguments, pipe):
    os.environ.update(environment)
    torch.set_num_threads(1)
    rank = Rank(index, size, dist.TCPStore("127.0.0.1", port, timeout=PATIENCE))
    try:
        if backend:
            rank.join(backend)
        result = function(rank, *arguments)
        # Plain pickling copies tensors. That of multiprocessing would need this process to live on.
        pipe.send_bytes(pickle.dumps((True, result)))
    except BaseException:
        pipe.send_bytes(pickle.dumps((False, traceback.format_exc())))


class Job:
    """Starts `function(rank, *arguments)` in `size` processes, which have joined a group of
    `backend` unless that is None. `transport` is the value of TANDEM_BACKEND."""

    def __init__(self, size, function, *arguments, backend="tandem", transport="", **environment):
        self._store = dist.TCPStore(
            "127.0.0.1", 0, is_master=True, wait_for_workers=False, timeout=PATIENCE
        )
        environment |= {"TANDEM_BACKEND": transport, "GLOO_SOCKET_IFNAME": "lo"}
        self._ranks = []
        for index in range(size):
            receiver, sender = _CONTEXT.Pipe(duplex=False)
            job = (size, self._store.port, backend, environment, function, arguments)
            process = _CONTEXT.Process(target=_rank_main, args=(index, *job, sender))
            process.start()
            sender.close()
            self._ranks.append((process, receiver))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process, receiver in self._ranks:
            process.kill()
            process.join()
            receiver.close()

    def open(self, latch):
        self._store.set(f"latch/{latch}", "")

    def wait_for(self, latch):
        self._store.wait([f"latch/{latch}"])

    def send_signal(self, index, number=signal.SIGKILL):
        os.kill(self._ranks[index][0].pid, number)

    def result(self, index):
        """Returns what a rank's function returned, once the rank has exited cleanly."""
        process, receiver = self._ranks[index]
        assert receiver.poll(PATIENCE.total_seconds()), f"rank {index} hangs"
        returned, result = pickle.loads(receiver.recv_bytes())
        assert returned, f"rank {index} raised:\n{result}"
        process.join(PATIENCE.total_seconds())
        assert process.exitcode == 0
        return result


def run_ranks(size, function, *arguments, **options):
    """Runs a Job to its end, and returns the ranks' results."""
    with Job(size, function, *arguments, **options) as job:
        return [job.result(index) for index in range(size)]
