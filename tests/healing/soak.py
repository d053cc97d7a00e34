"""Kills and replaces ranks of //examples/resilient_train many times in one job.

One rank is spared. Its descriptors, threads and memory must not grow with the kills, nor must those
of the launcher and the store, nor the store's keys.
"""

import argparse
import json
import os
import re
import signal
import statistics
import sys
import tempfile
from pathlib import Path

from cluster import BIN, CheckFailed, Job, check, make_hosts, send_signal

FULL_SIZE = "a group of 3 trains"

# The job must outlast the kills, and a replacement starts in the time of fewer steps than this.
STEPS_PER_KILL = 500

# Memory is flat if the last third of the job has at most this much more than the second.
MAX_GROWTH_KIB = 1024


def measure(job: Job, pids: dict[str, int]) -> dict[str, int]:
    """Returns each resource that must stay flat, by name."""
    usage = {"store keys": job.count_keys()}
    for name, pid in pids.items():
        status = Path(f"/proc/{pid}/status").read_text()
        fields = dict(re.findall(r"(\w+):\s+(\d+)", status))
        usage[f"{name} descriptors"] = len(os.listdir(f"/proc/{pid}/fd"))
        usage[f"{name} threads"] = int(fields["Threads"])
        usage[f"{name} KiB"] = int(fields["VmRSS"])
    return usage


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    kills = parser.parse_args().kills
    (host,) = make_hosts(1)
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.json")
        program = [
            str(BIN / "examples/resilient_train/resilient_train"),
            *(f"--steps={kills * STEPS_PER_KILL}", "--kill_rank=-1", f"--report={report}"),
        ]
        with Job(Path(scratch), ["--ranks=3", f"--replace={kills}"], program) as job:
            job.launch(host)
            seen = job.await_output(FULL_SIZE)
            pids = {
                "rank": job.ranks_on(host)[-1],
                "launcher": job.launchers[host].pid,
                "store": job.store.pid,
            }
            samples = []
            for _ in range(kills):
                oldest = next(pid for pid in job.ranks_on(host) if pid != pids["rank"])
                send_signal(oldest, signal.SIGKILL)
                seen = job.await_output(FULL_SIZE, seen)
                samples.append(measure(job, pids))
            job.launchers[host].wait()  # The steps that are left may take minutes.
            job.await_success()
        results = json.loads(report.read_text())

    print(f"{results}\nMedians for each third of the {kills} kills:")
    grown = []
    for name in samples[0]:
        first, second, last = (
            statistics.median(
                sample[name] for sample in samples[kills * i // 3 : kills * (i + 1) // 3]
            )
            for i in range(3)
        )
        print(f"{name:>22} {first:8.0f} {second:8.0f} {last:8.0f}")
        # The sample may catch a connection or a callback's thread that is about to end.
        if last > second + (MAX_GROWTH_KIB if name.endswith("KiB") else 1):
            grown.append(name)
    check(not grown, f"these have grown: {', '.join(grown)}")
    check(results["final_ranks"] == 3, "the job did not end at full size")
    check(results["replicas_identical"], "the replicas differ")


if __name__ == "__main__":
    try:
        main()
    except CheckFailed as error:
        sys.exit(f"soak: {error}")
