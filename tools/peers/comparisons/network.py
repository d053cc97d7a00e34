"""The groups `tcp` and `ucx`: two ranks of a network backend over loopback, beside Open MPI.

Every contestant runs the same timing loop and takes the same number of samples, except that the
earlier release has no flag for that number and takes more.
"""

import re
import sys
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean, median

from measuring import programs, release
from measuring.collective_timing import LIMIT, MIN_SAMPLES, Candidate, Operation, time_candidates
from measuring.context import RunContext
from measuring.results import GoalResult, format_number, print_table
from mpi.libraries import OPEN_MPI
from mpi.over_tcp import OB1, UCX

from comparisons.collectives import KIB, MIB, allreduce_sizes, describe_sizes, tandem_candidate

OTHER_OPERATIONS = ["broadcast", "allgather", "reducescatter", "alltoall", "send"]

# The last release in which gloo was the only backend between hosts.
GLOO_RELEASE = "878eca5"

# The product names of the extra columns of the group `ucx`.
UNTUNED = "Open MPI, untuned"
SAME_VARIABLES = "Tandem, with its UCX variables"


def over_loopback(context: RunContext, name: str, size: int) -> Operation:
    """Returns an operation on two ranks, with enough samples for a run of about 0.2 s or more."""
    # Below 64 KiB, each sample is itself 200 calls.
    samples = 30 if size < 64 * KIB else max(MIN_SAMPLES, min(300, 192 * MIB // size))
    return Operation(name, size, context.scratch, probes=False, samples=samples)


def time_tcp(context: RunContext, title: str, operations: list[Operation]) -> list[float]:
    """Prints a table of the tcp backend beside Open MPI, and returns each operation's speedup."""
    names = [OB1.name, UCX.name]
    rows = [["case", LIMIT, *names, "the faster's setting", "Tandem", "ratio"]]
    ratios = []
    for operation in operations:
        candidates = [tandem_candidate(operation, "Tandem", "--backend=tcp")]
        candidates += [*OB1.candidates(operation), *UCX.candidates(operation)]
        result = time_candidates(operation, candidates, context.rounds)[0]
        times = result.microseconds
        faster = min(names, key=times.__getitem__)
        ratios.append(times[faster] / times["Tandem"])
        # The probe sends both ways at once, so it is no limit for what goes one way at a time.
        limit = ""
        if operation.name not in ("broadcast", "send"):
            size = max(operation.size, 1)
            limit = format_number(
                median(programs.loopback_microseconds(size) for _ in range(context.rounds))
            )
        rows.append(
            [
                *(str(operation), limit, *(format_number(times[name]) for name in names)),
                *(result.settings[faster], format_number(times["Tandem"]), f"{ratios[-1]:.2f}x"),
            ]
        )
    print_table(f"{title}, in microseconds; ratios to the faster Open MPI", rows)
    return ratios


def compare_with_release(context: RunContext) -> list[GoalResult]:
    """Times a 4 KiB allreduce on tcp and on gloo, and on the gloo backend of GLOO_RELEASE."""
    operation = over_loopback(context, "allreduce", 4 * KIB)
    earlier = f"gloo at {GLOO_RELEASE}"
    candidates = [
        tandem_candidate(operation, name, f"--backend={name}") for name in ("tcp", "gloo")
    ]
    if program := release.collective_bench_at(GLOO_RELEASE):
        flags = tandem_candidate(replace(operation, samples=0), earlier, "--backend=gloo").command
        candidates.append(Candidate(earlier, "", [program, *flags[1:]]))
    else:
        print(f"compare: tcp: git's history lacks {GLOO_RELEASE}; skipping it", file=sys.stderr)
    times = time_candidates(operation, candidates, context.rounds)[0].microseconds
    rows = [["backend", "microseconds", "tcp's speed"]]
    rows += [[name, format_number(t), f"{t / times['tcp']:.2f}x"] for name, t in times.items()]
    print_table(f"Tandem's {operation}, on 2 ranks", rows)
    if not program:
        return []
    return [GoalResult(f"tcp {operation}", earlier, times[earlier] / times["tcp"], 8)]


def compare_tcp(context: RunContext) -> list[GoalResult]:
    """Times the tcp backend beside Open MPI's two layers over TCP, and beside gloo."""
    for layer in OB1, UCX:
        layer.check_selected(over_loopback(context, "barrier", 0))
    sizes = allreduce_sizes(context)
    allreduces = [over_loopback(context, "allreduce", size) for size in sizes]
    ratios = time_tcp(context, "Allreduce of float32 on 2 ranks over TCP", allreduces)
    others = [over_loopback(context, "barrier", 0)]
    other_sizes = [4 * KIB] if context.is_quick else [4 * KIB, MIB]
    others += [
        over_loopback(context, name, size) for name in OTHER_OPERATIONS for size in other_sizes
    ]
    # The barrier is shown, but has no goal.
    other_ratios = time_tcp(context, "Other operations on 2 ranks over TCP", others)[1:]
    peer = "the faster Open MPI over TCP"
    return [
        GoalResult(
            f"tcp allreduce, {describe_sizes(sizes)}: geometric mean",
            peer,
            geometric_mean(ratios),
            1.25,
        ),
        GoalResult("tcp allreduce, at its worst size", peer, min(ratios), 0.95),
        GoalResult(
            "tcp, the other operations: geometric mean", peer, geometric_mean(other_ratios), 1
        ),
        *compare_with_release(context),
    ]


def check_loads(candidate: Candidate, library: Path) -> None:
    """Runs `candidate`, and raises CompareError unless its only libucp is `library`."""
    log = programs.run(
        ["bash", "-c", '"$@" 2>&1', "merged", *candidate.command],
        {**candidate.environment, "LD_DEBUG": "libs"},
    )
    loaded = {Path(path).resolve() for path in re.findall(r"calling init: (.*/libucp\.so\S*)", log)}
    if loaded != {library}:
        found = ", ".join(map(str, loaded)) or "no libucp"
        raise programs.CompareError(f"{candidate.product} loaded {found}, instead of {library}")


def ucx_candidates(operation: Operation, libraries: Path) -> list[Candidate]:
    """Returns Tandem's two candidates and then Open MPI's, all on the UCX in `libraries`."""
    peers = [*UCX.candidates(operation), replace(UCX.candidate(operation), product=UNTUNED)]
    ours = [tandem_candidate(operation, n, "--backend=ucx") for n in ("Tandem", SAME_VARIABLES)]
    ours[1].environment = {k: v for k, v in peers[0].environment.items() if k.startswith("UCX_")}
    common = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo", "LD_LIBRARY_PATH": str(libraries)}
    return [replace(each, environment={**each.environment, **common}) for each in ours + peers]


def compare_ucx(context: RunContext) -> list[GoalResult]:
    """Times allreduce on the ucx backend beside Open MPI, both on one UCX library over TCP.

    The goal gives each the better of UCX's defaults and the same UCX variables. The table also has
    both with the defaults.
    """
    libraries = programs.install(OPEN_MPI.package) / "lib"
    library = (libraries / "libucp.so.0").resolve()
    sizes = allreduce_sizes(context)
    operations = [over_loopback(context, "allreduce", size) for size in sizes]
    UCX.check_selected(operations[0])
    ours, *_, theirs = ucx_candidates(operations[0], libraries)
    for candidate in ours, theirs:
        check_loads(candidate, library)

    rows = [["case", UNTUNED, UCX.name, "its best setting", "Tandem", SAME_VARIABLES, "ratio"]]
    ratios = {}
    for operation in operations:
        result = time_candidates(operation, ucx_candidates(operation, libraries), context.rounds)[0]
        times = result.microseconds
        best = min(UNTUNED, UCX.name, key=times.__getitem__)
        ratio = ratios[str(operation)] = times[best] / min(times["Tandem"], times[SAME_VARIABLES])
        rows.append(
            [
                *(str(operation), format_number(times[UNTUNED]), format_number(times[best])),
                *(result.settings[best], format_number(times["Tandem"])),
                *(format_number(times[SAME_VARIABLES]), f"{ratio:.2f}x"),
            ]
        )
    print_table("Allreduce of float32 on 2 ranks over UCX's TCP, in microseconds", rows)
    worst = min(ratios, key=ratios.__getitem__)
    print(f"Both loaded {library}. The worst case is {worst}, at {ratios[worst]:.2f}x.\n")
    case = f"ucx allreduce, {describe_sizes(sizes)}: geometric mean"
    return [GoalResult(case, "Open MPI on the same UCX", geometric_mean(ratios.values()), 0.9)]
