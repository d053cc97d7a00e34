"""One of three ranks that time how long a fault on rank 1 takes to raise an error on rank 0.

Rank 0 writes the milliseconds and the error's message to --report, as JSON.
"""

import json
import os
import signal
import time

import rank_setup
import torch
import torch.distributed as dist

# How long the other ranks have been waiting when the fault comes, so that they are asleep.
WAIT_SECONDS = 0.3


def main() -> None:
    parser = rank_setup.new_parser(__doc__)
    parser.add_argument("fault", choices=["kill", "mismatch"])
    flags = parser.parse_args()
    rank_setup.join_group(flags)
    # All ranks are on one host, and so have the same monotonic clock.
    moment = torch.tensor(time.monotonic() + WAIT_SECONDS, dtype=torch.float64)
    dist.broadcast(moment, 1)
    is_at_fault = dist.get_rank() == 1
    if is_at_fault:
        time.sleep(max(moment.item() - time.monotonic(), 0))
        if flags.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
    try:
        dist.all_reduce(torch.ones(5 if is_at_fault else 4))
    except dist.DistBackendError as error:
        milliseconds = (time.monotonic() - moment.item()) * 1000
        if dist.get_rank() == 0:
            flags.report.write_text(json.dumps({"milliseconds": milliseconds, "error": str(error)}))


if __name__ == "__main__":
    main()
