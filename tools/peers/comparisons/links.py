"""The group `links`: large collectives between simulated hosts whose links carry 1 Gbit/s.

Over loopback the processor is the limit, which hides how many bytes an algorithm sends. Here the
links are the limit. links/on_hosts.sh makes the hosts.
"""

import statistics
import sys

from measuring import programs
from measuring.collective_timing import MIN_SAMPLES, Operation, time_candidates
from measuring.context import RunContext
from measuring.results import GoalResult, format_number, print_table

from comparisons.collectives import MIB, tandem_candidate

FOLDER = programs.ROOT / "tools/peers/links"
LINK_BITS_PER_SECOND = 10**9
RANKS = 4
TENSOR_BYTES = 16 * MIB


def on_hosts(hosts: int, ranks_per_host: int, command: programs.Command) -> programs.Command:
    """Returns a command that runs `command` as each rank of a job on simulated hosts."""
    shape = map(str, (LINK_BITS_PER_SECOND, hosts, ranks_per_host))
    return [FOLDER / "on_hosts.sh", *shape, *command]


def time_backends(context: RunContext, name: str, hosts: int, backends: list[str]) -> list[float]:
    """Returns each backend's microseconds for the operation `name`. The default backend is ""."""
    # The size of an allgather or a reduce-scatter is that of one rank's part.
    size = TENSOR_BYTES if name == "allreduce" else TENSOR_BYTES // RANKS
    operation = Operation(name, size, context.scratch, RANKS, probes=False, samples=MIN_SAMPLES)
    candidates = [tandem_candidate(operation, backend) for backend in backends]
    for candidate in candidates:
        candidate.command = on_hosts(hosts, RANKS // hosts, candidate.command)
        candidate.environment = {"TANDEM_BACKEND": candidate.product}
    times = time_candidates(operation, candidates, context.rounds)[0].microseconds
    return [times[backend] for backend in backends]


def compare_with_link(context: RunContext) -> GoalResult:
    """Measures how much of the link's rate a bare stream gets, and how much an allreduce does."""
    command = on_hosts(2, 1, [sys.executable, FOLDER / "stream_rank.py"])
    stream = statistics.median(float(programs.run(command)) for _ in range(context.rounds))
    [microseconds] = time_backends(context, "allreduce", RANKS, [""])
    # Bus bandwidth counts the fewest bytes that each rank of an allreduce must send.
    bus = 2 * (RANKS - 1) / RANKS * TENSOR_BYTES / (microseconds / 1e6)
    link = LINK_BITS_PER_SECOND / 8
    case = f"allreduce, 16 MiB, {RANKS} hosts: bus bandwidth"
    rows = [["case", "milliseconds", "MB/s", "share of the link's rate"]]
    for name, time, rate in (
        ("one bare TCP stream, 16 MiB", TENSOR_BYTES / stream * 1e3, stream),
        (case, microseconds / 1e3, bus),
    ):
        rows.append([name, format_number(time), f"{rate / 1e6:.1f}", f"{rate / link:.1%}"])
    print_table("Simulated hosts of one rank, with links of 1 Gbit/s", rows)
    return GoalResult(case, "the link's rate", bus / link, 0.9)


def compare_hybrid(context: RunContext) -> list[GoalResult]:
    """Times the hybrid backend beside the tcp backend, on two hosts of two ranks."""
    rows = [["case", "tcp", "hybrid", "ratio"]]
    goal_results = []
    for name in "allreduce", "allgather", "reducescatter":
        flat, hybrid = time_backends(context, name, 2, ["tcp", "hybrid"])
        case = f"{name}, 16 MiB in all"
        times = (format_number(time / 1e3) for time in (flat, hybrid))
        rows.append([case, *times, f"{flat / hybrid:.2f}x"])
        goal_results.append(GoalResult(f"hybrid {case}", "flat tcp", flat / hybrid, 1.3))
    print_table("Two simulated hosts of two ranks, with links of 1 Gbit/s, in milliseconds", rows)
    return goal_results


def compare(context: RunContext) -> list[GoalResult]:
    """Runs both comparisons."""
    return [compare_with_link(context), *compare_hybrid(context)]
