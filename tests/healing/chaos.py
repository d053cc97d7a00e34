"""Runs jobs of real processes through seeded faults, under the real launcher and store server.

A job has 1 to 3 hosts, each with 1 to 3 ranks of worker.cc, and some jobs are sharded. Faults come
in bursts, in which one follows another within milliseconds. A seed fixes the faults and their
delays, but not how they interleave with the job. One host keeps its oldest rank and its links, so
that the job's state always survives.

Every job must end at full size, with the right weights after each step, no two groups at work at
once, and no process that crashed.
"""

import argparse
import itertools
import os
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path

from cluster import BIN, CheckFailed, Host, Job, await_condition, check, make_hosts, send_signal

# Longer than the worker's timeout for an operation, and the time that a vote then waits for a rank.
LONG_SECONDS = 2.5

# Undoes a fault, after the number of seconds that comes with it.
Undo = tuple[float, Callable[[], None]]


class Run:
    """The faults of one seed, and the checks of its job."""

    def __init__(self, job: Job, hosts: list[Host], rng: random.Random, size: int) -> None:
        self.job = job
        self.hosts = hosts
        self.rng = rng
        self.size = size
        self.safe_host = rng.choice(hosts)
        self.safe_pid = 0

    def events(self, kind: str) -> list[list[str]]:
        """Returns the fields of each of the workers' lines of `kind`."""
        path = self.job.folder / "events"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [line.split()[1:] for line in lines if line.startswith(kind)]

    def duration(self) -> float:
        """Returns how long a fault lasts."""
        return LONG_SECONDS if self.rng.random() < 0.15 else self.rng.random() * 0.2

    def victims(self) -> list[int]:
        """Returns the ranks that may be hit, oldest first."""
        pids = itertools.chain.from_iterable(map(self.job.ranks_on, self.hosts))
        return sorted(pid for pid in pids if pid != self.safe_pid)

    def inject(self, fault: str) -> Undo | None:
        """Injects `fault`, and returns how to undo it if it does not end by itself."""
        pids = self.victims()
        if fault == "hang":
            # Nothing can tell a process that hangs before it has joined from one that is slow.
            members = {int(fields[0]) for fields in self.events("group")}
            pids = [pid for pid in pids if pid in members]
        index, seconds = self.rng.random(), self.duration()
        others = [host for host in self.hosts if host is not self.safe_host]
        host = others[int(index * len(others))] if others else None
        if fault == "store" and self.job.store.poll() is None:
            self.job.kill_store()
            return seconds, self.job.start_store
        if fault in ("kill", "kill newest") and pids:
            send_signal(pids[int(index * len(pids)) if fault == "kill" else -1], signal.SIGKILL)
        if fault in ("stop", "hang") and pids:
            pid = pids[int(index * len(pids))]
            send_signal(pid, signal.SIGSTOP)
            if fault == "stop":
                return seconds, lambda: send_signal(pid, signal.SIGCONT)
        if fault == "lose host" and host in self.job.launchers:
            self.job.kill_launcher(host)
            return seconds / 10, lambda: self.job.launch(host)
        if fault.startswith("cut") and host:
            host.cut_from_all() if fault == "cut all" else host.cut_from_peers()
            return seconds, host.reconnect
        return None

    def burst(self, counts: Counter[str]) -> None:
        """Injects one to three faults in quick succession, and returns once all are undone."""
        faults = ["kill", "kill", "kill newest", "stop", "hang", "store"]
        if len(self.hosts) > 1:
            faults += ["lose host", "cut all", "cut peers"]
        undos = []
        for _ in range(self.rng.randint(1, 3)):
            time.sleep(self.rng.random() * 0.1 / 2 ** self.rng.randrange(7))
            fault = self.rng.choice(faults)
            counts[fault] += 1
            if undo := self.inject(fault):
                undos.append((time.monotonic() + undo[0], undo[1]))
        for due, action in sorted(undos, key=lambda undo: undo[0]):
            time.sleep(max(due - time.monotonic(), 0))
            action()

    def execute(self, counts: Counter[str], is_sharded: bool) -> None:
        for host in self.hosts:
            self.job.launch(host)
        # A sharded job has its first checkpoint by then.
        await_condition(lambda: self.events("step"), "the first step")
        self.safe_pid = self.job.ranks_on(self.safe_host)[0]
        for _ in range(self.rng.randint(1, 2)):
            self.burst(counts)
        # A rank that was killed just now may still count as a member, but can make no more steps.
        steps = len(self.events("step"))
        await_condition(lambda: len(self.events("step")) > steps + 1, "a step after the faults")
        (self.job.folder / "stop").touch()
        self.job.await_success()
        self.check_events(is_sharded)
        counts["epochs"] += int(self.events("done")[0][1])

    def check_events(self, is_sharded: bool) -> None:
        check(not self.events("wrong"), f"wrong weights: {self.events('wrong')[:1]}")
        crash = re.search(r"killed by SIG(?!KILL)\w+", self.job.output())
        check(not crash, f"a rank was {crash and crash[0]}")
        done = [tuple(fields[1:]) for fields in self.events("done")]
        check(len(done) == self.size and len(set(done)) == 1, f"these have finished: {done}")

        ranks = defaultdict(list)
        starts = defaultdict(set)
        for _, epoch, rank, size, step in (map(int, line) for line in self.events("group")):
            ranks[epoch].append(rank)
            starts[epoch].add((size, step))
        for epoch, members in ranks.items():
            is_one_group = len(set(members)) == len(members) and len(starts[epoch]) == 1
            check(is_one_group, f"epoch {epoch} has two groups")
        # A group that went on after a later one had started would get ahead of that one's start.
        first_steps = {epoch: min(start)[1] for epoch, start in starts.items()}
        for _, epoch, step in (map(int, line) for line in self.events("step")):
            later = [first for other, first in first_steps.items() if other > epoch]
            check(is_sharded or step <= min(later, default=step), f"epoch {epoch} has split off")


def run_seed(seed: int, all_hosts: list[Host], counts: Counter[str]) -> bool:
    """Runs the job of `seed`, and returns whether it did all that it must."""
    rng = random.Random(seed)
    nodes, ranks = rng.choice([(1, 2), (1, 3), (2, 1), (2, 2), (3, 1), (3, 2)])
    is_sharded = rng.random() < 0.2
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        flags = [f"--nodes={nodes}", f"--ranks={ranks}", "--replace=100"]
        # No host is cut off for this long, so no launcher may give the job up for lost.
        flags.append("--heartbeat_timeout=15s")
        worker = [str(BIN / "tests/healing/worker"), f"--folder={folder}", f"--shard={is_sharded}"]
        with Job(Path(folder), flags, worker) as job:
            run = Run(job, all_hosts[:nodes], rng, nodes * ranks)
            try:
                run.execute(counts, is_sharded)
            except CheckFailed as error:
                groups = "\n".join(map(" ".join, run.events("group")))
                print(f"seed {seed}: {error}\n{job.output()}{groups}", flush=True)
                return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10, help="how many jobs to run")
    parser.add_argument("--first_seed", type=int, default=0)
    flags = parser.parse_args()
    os.environ["TANDEM_HOST_TIMEOUT"] = "2"
    hosts = make_hosts(3)
    counts: Counter[str] = Counter()
    seeds = range(flags.first_seed, flags.first_seed + flags.seeds)
    failures = sum(not run_seed(seed, hosts, counts) for seed in seeds)
    print(f"{len(seeds)} jobs from seed {seeds.start}, of which {failures} failed: {dict(counts)}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
