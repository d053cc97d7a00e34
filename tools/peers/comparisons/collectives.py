"""The groups that time the operations of a process group.

`allreduce`, `collectives` and `crowded` compare Tandem with MPI libraries, `gloo` compares it with
PyTorch on Gloo, and `bfloat16` compares two of Tandem's element types.
"""

import itertools
from collections import Counter
from statistics import geometric_mean

from measuring import chart, programs
from measuring.collective_timing import (
    LIMIT,
    Candidate,
    Operation,
    PlacementResult,
    time_candidates,
)
from measuring.context import RunContext
from measuring.results import GoalResult, format_bytes, format_number, print_table
from mpi.libraries import MPICH, OPEN_MPI

KIB, MIB = 1 << 10, 1 << 20
ALLREDUCE_SIZES = [8, 4 * KIB, 64 * KIB, MIB, 16 * MIB, 64 * MIB]
OTHER_OPERATIONS = [
    "broadcast",
    "reduce",
    "allgather",
    "gather",
    "scatter",
    "reducescatter",
    "alltoall",
    "send",
]
MPIS = [OPEN_MPI, MPICH]

# The product names of Tandem with each rank confined to one core, and with its tensors taken from
# the group's allocator.
PINNED = "Tandem, pinned"
GROUP_MEMORY = "Tandem, group memory"


def tandem_candidate(operation: Operation, product: str = "Tandem", *flags: str) -> Candidate:
    """Returns a candidate that times `operation` with //tools/collective_bench and `flags`."""
    command: programs.Command = [
        programs.build("//tools/collective_bench"),
        *(f"--collective={operation.name}", f"--sizes={operation.size}"),
        *(f"--ranks={operation.ranks}", f"--report={operation.report}"),
        *(f"--probe={operation.probe}", *flags),
        *([f"--samples={operation.samples}"] if operation.samples else []),
    ]
    return Candidate(product, "", command)


def allreduce_sizes(context: RunContext) -> list[int]:
    """Returns the sizes at which to time allreduce."""
    return [size for size in ALLREDUCE_SIZES if size <= MIB or not context.is_quick]


def describe_sizes(sizes: list[int]) -> str:
    return f"{format_bytes(sizes[0])} to {format_bytes(sizes[-1])}"


def time_beside_mpis(
    context: RunContext, operation: Operation, *more: Candidate
) -> list[PlacementResult]:
    """Times `operation` in Tandem, in `more`, in each MPI setting and at the hardware's limit."""
    limit_program = programs.build("//tools/peers:core_to_core")
    limit = Candidate(
        LIMIT, "", [limit_program, str(operation.size), operation.report, operation.probe]
    )
    peers = [candidate for mpi in MPIS for candidate in mpi.candidates(operation)]
    return time_candidates(
        operation, [tandem_candidate(operation), *more, *peers, limit], context.rounds
    )


def faster_mpi(result: PlacementResult) -> str:
    """Returns the name of the MPI library with the lower time."""
    return min((mpi.name for mpi in MPIS), key=result.microseconds.__getitem__)


def speedup(result: PlacementResult, product: str = "Tandem") -> float:
    """Returns how many times as fast as the faster MPI `product` is."""
    return result.microseconds[faster_mpi(result)] / result.microseconds[product]


def worst_speedup(results: list[PlacementResult], product: str = "Tandem") -> float:
    """Returns the speedup in the placement that suits `product` least, which is what counts."""
    return min(speedup(result, product) for result in results)


def draw_chart(by_size: dict[int, list[PlacementResult]]) -> str:
    """Returns allreduce's latency as SVG, for the placement in which most sizes were measured."""
    results = [(size, result) for size, each in by_size.items() for result in each]
    [(placement, _)] = Counter(result.placement for _, result in results).most_common(1)
    lines = {
        name: {
            size: result.microseconds[name]
            for size, result in results
            if result.placement == placement and name in result.microseconds
        }
        for name in ("Tandem", GROUP_MEMORY, *(mpi.name for mpi in MPIS), LIMIT)
    }
    title = f"Allreduce of float32 on 2 ranks ({placement}): microseconds by size; lower is better"
    return chart.draw(title, lines, format_bytes)


def print_mpi_table(
    title: str, results_by_case: dict[str, list[PlacementResult]], products: list[str]
) -> None:
    """Prints a row for each case and placement, with Tandem's `products` beside the MPIs."""
    names = [mpi.name for mpi in MPIS]
    ours = [cell for product in products for cell in (product, "ratio")]
    rows = [["case", "placement", "share", LIMIT, *names, "the faster's setting", *ours]]
    for label, results in results_by_case.items():
        for result in results:
            times = result.microseconds
            row = [
                label,
                f"{result.placement}, {result.round_trip:.0f} ns",
                f"{result.share:.0%}",
            ]
            row += [format_number(times[n]) if n in times else "" for n in (LIMIT, *names)]
            row.append(result.settings[faster_mpi(result)])
            for product in products:
                row += (
                    [format_number(times[product]), f"{speedup(result, product):.2f}x"]
                    if product in times
                    else ["", ""]
                )
            rows.append(row)
    print_table(f"{title}, in microseconds; ratios to the faster MPI", rows)


def compare_allreduce(context: RunContext) -> list[GoalResult]:
    """Times allreduce at each size, on ordinary tensors and on those in the group's memory."""
    results_by_case = {}
    sizes = allreduce_sizes(context)
    for size in sizes:
        operation = Operation("allreduce", size, context.scratch)
        in_group_memory = tandem_candidate(operation, GROUP_MEMORY, "--group_memory")
        results_by_case[str(operation)] = time_beside_mpis(context, operation, in_group_memory)
    print_mpi_table("Allreduce of float32 on 2 ranks", results_by_case, ["Tandem", GROUP_MEMORY])

    by_size = dict(zip(sizes, results_by_case.values(), strict=True))
    if context.chart:
        context.chart.write_text(draw_chart(by_size))
    ratios = {label: worst_speedup(results) for label, results in results_by_case.items()}
    return mean_and_worst(f"allreduce, {describe_sizes(sizes)}", ratios, 1.8, 1.1)


def mean_and_worst(
    title: str, ratios: dict[str, float], mean_goal: float, worst_goal: float
) -> list[GoalResult]:
    """Returns the summary's two rows for the speedups `ratios`, which are by case."""
    worst = min(ratios, key=ratios.__getitem__)
    peer = "the faster MPI"
    return [
        GoalResult(f"{title}: geometric mean", peer, geometric_mean(ratios.values()), mean_goal),
        GoalResult(f"the worst of them ({worst})", peer, ratios[worst], worst_goal),
    ]


def compare_others(context: RunContext) -> list[GoalResult]:
    """Times a barrier, and each of OTHER_OPERATIONS at 4 KiB and 1 MiB, beside the MPIs.

    At 1 MiB it also times them and allreduce in the group's memory.
    """
    operations = [Operation("barrier", 0, context.scratch)]
    operations += [
        Operation(name, size, context.scratch)
        for name in OTHER_OPERATIONS
        for size in (4 * KIB, MIB)
    ]
    operations.append(Operation("allreduce", MIB, context.scratch))
    results_by_case = {}
    ordinary, in_group_memory = {}, {}
    for operation in operations:
        label = str(operation)
        is_large = operation.size == MIB
        more = [tandem_candidate(operation, GROUP_MEMORY, "--group_memory")] if is_large else []
        results = results_by_case[label] = time_beside_mpis(context, operation, *more)
        if operation.name != "allreduce":
            ordinary[label] = worst_speedup(results)
        if is_large:
            in_group_memory[label] = worst_speedup(results, GROUP_MEMORY)
    print_mpi_table("Other operations on 2 ranks", results_by_case, ["Tandem", GROUP_MEMORY])
    return [
        *mean_and_worst("barrier and the other operations", ordinary, 1.4, 1),
        *mean_and_worst("every operation in group memory, 1 MiB", in_group_memory, 2.5, 1.7),
    ]


def compare_oversubscribed(context: RunContext) -> list[GoalResult]:
    """Times three collectives on 4 and 8 ranks and two cores, beside Open MPI set to yield."""
    rows = [["case", OPEN_MPI.name, "its best setting", "Tandem", "ratio"]]
    ratios = {}
    names = ["allreduce", "allgather", "reducescatter"]
    for name, ranks, size in itertools.product(names, (4, 8), (4 * KIB, MIB)):
        operation = Operation(name, size, context.scratch, ranks, probes=False, samples=30)
        candidates = [tandem_candidate(operation), *OPEN_MPI.candidates(operation)]
        for candidate in candidates:
            candidate.command = programs.on_two_cores(candidate.command)
            candidate.environment = {**candidate.environment, "OMPI_MCA_mpi_yield_when_idle": "1"}
        result = time_candidates(operation, candidates, context.rounds)[0]
        theirs, ours = result.microseconds[OPEN_MPI.name], result.microseconds["Tandem"]
        ratios[str(operation)] = theirs / ours
        setting = result.settings[OPEN_MPI.name]
        rows.append(
            [
                str(operation),
                format_number(theirs),
                setting,
                format_number(ours),
                f"{theirs / ours:.2f}x",
            ]
        )
    print_table("More ranks than the two cores, in microseconds", rows)
    worst = min(ratios, key=ratios.__getitem__)
    return [GoalResult(f"4 and 8 ranks, at the worst ({worst})", OPEN_MPI.name, ratios[worst], 1.2)]


def compare_bfloat16(context: RunContext) -> list[GoalResult]:
    """Times Tandem's allreduce of 1 MiB as bfloat16 and as float32."""
    operation = Operation("allreduce", MIB, context.scratch)
    candidates = [
        tandem_candidate(operation, "float32"),
        tandem_candidate(operation, "bfloat16", "--bfloat16"),
    ]
    rows = [["placement", "float32", "bfloat16"]]
    speeds = []
    for result in time_candidates(operation, candidates, context.rounds):
        times = [result.microseconds[name] for name in rows[0][1:]]
        rows.append([result.placement, *map(format_number, times)])
        speeds.append(times[0] / times[1])
    print_table("Tandem's allreduce of 1 MiB, in microseconds", rows)
    return [GoalResult("bfloat16 allreduce, 1 MiB", "our float32", min(speeds), 1 / 1.5)]


def compare_gloo(context: RunContext) -> list[GoalResult]:
    """Times allreduce on Tandem's gloo backend beside PyTorch's, over loopback TCP."""
    launch: programs.Command = [programs.build("//tools/launch"), "--"]
    pytorch = [*launch, *programs.pytorch_command("allreduce_rank.py")]
    # A prefix that confines each rank to one core. Gloo's thread then shares that core with its
    # rank, which can cost milliseconds.
    pin = ["bash", "-c", 'cores=("$1" "$2"); exec taskset -c "${cores[RANK]}" "${@:3}"', "pin"]
    pin += programs.two_cores()
    rows = [["case", LIMIT, "PyTorch", "its best setting", "Tandem", "ratio", PINNED]]
    goal_results = []
    for size, goal in (4 * KIB, 1.5), (16 * MIB, 1):
        operation = Operation("allreduce", size, context.scratch, probes=False)
        unpinned = tandem_candidate(operation, "Tandem", "--backend=gloo")
        candidates = [unpinned, Candidate(PINNED, "", [*launch, *pin, *unpinned.command])]
        candidates += [
            Candidate(
                "PyTorch",
                " ".join(flags) or "default",
                [*pytorch, str(size), f"--report={operation.report}", *flags],
                {"GLOO_SOCKET_IFNAME": "lo"},
            )
            for flags in ([], ["--batch-scheduling"], ["--batch-scheduling", "--pin"])
        ]
        result = time_candidates(operation, candidates, context.rounds)[0]
        theirs, ours = result.microseconds["PyTorch"], result.microseconds["Tandem"]
        times = [
            format_number(time) for time in (programs.loopback_microseconds(size), theirs, ours)
        ]
        rows.append(
            [
                str(operation),
                *times[:2],
                result.settings["PyTorch"],
                times[2],
                f"{theirs / ours:.2f}x",
                format_number(result.microseconds[PINNED]),
            ]
        )
        goal_results.append(GoalResult(f"gloo {operation}", "PyTorch on Gloo", theirs / ours, goal))
    print_table("The gloo backend on 2 ranks, in microseconds", rows)
    return goal_results
