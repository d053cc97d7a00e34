"""Runs //examples/resilient_train on three hosts, and takes from it a rank, a host and its store.

It must end at full size, with identical replicas and the accuracy of a run that loses nothing.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from cluster import BIN, CheckFailed, Host, Job, check, make_hosts, send_signal

# The faults are over well before the last step.
TRAIN = [str(BIN / "examples/resilient_train/resilient_train"), "--steps=3000", "--kill_rank=-1"]
FULL_SIZE = "a group of 3 trains"

# Sums are rounded differently while ranks are missing, which moves the accuracy a little.
MAX_ACCURACY_DIFFERENCE = 0.01


def disturb(job: Job, hosts: list[Host]) -> None:
    """Starts the job on the first three `hosts`, and injects each fault once it is at full size."""
    for host in hosts[:3]:
        job.launch(host)
    seen = job.await_output(FULL_SIZE)

    send_signal(job.ranks_on(hosts[0])[0], signal.SIGKILL)
    seen = job.await_output(FULL_SIZE, seen)

    # A host that loses power closes no connection.
    hosts[1].cut_from_all()
    job.kill_launcher(hosts[1])
    seen = job.await_output("is down or cut off", seen)
    job.launch(hosts[3])
    seen = job.await_output(FULL_SIZE, seen)

    # A rank dies while the store is down, so that the job needs the store as it comes back.
    job.kill_store()
    send_signal(job.ranks_on(hosts[2])[0], signal.SIGKILL)
    seen = job.await_output("on host3 was killed by SIGKILL", seen)
    job.start_store()
    job.await_output(FULL_SIZE, seen)
    job.await_success()


def main() -> None:
    os.environ["TANDEM_HOST_TIMEOUT"] = "2"
    hosts = make_hosts(4)
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.json")
        subprocess.run([*TRAIN, f"--report={report}"], check=True, stdout=subprocess.DEVNULL)
        undisturbed = json.loads(report.read_text())["test_accuracy"]
        report.unlink()
        flags = ["--nodes=3", "--ranks=1", "--replace=1"]
        with Job(Path(scratch), flags, [*TRAIN, f"--report={report}"]) as job:
            try:
                disturb(job, hosts)
            finally:
                print(job.output())
            check("first failure: rank" in job.output(), "there is no summary")
        results = json.loads(report.read_text())
    print(f"{results}\nundisturbed, the accuracy is {undisturbed}")
    check(results["final_ranks"] == 3, "the job did not end at full size")
    check(results["replicas_identical"], "the replicas differ")
    difference = abs(results["test_accuracy"] - undisturbed)
    check(difference <= MAX_ACCURACY_DIFFERENCE, "the accuracy differs")


if __name__ == "__main__":
    try:
        main()
    except CheckFailed as error:
        sys.exit(f"three_hosts: {error}")
