"""Operations of a process group: Tandem, Open MPI, MPICH, and PyTorch on Gloo."""

from collections import Counter
from statistics import geometric_mean

import chart
import workbench
from mpi import MPICH, OPEN_MPI
from race import LIMIT, Contestant, Operation, Outcome, race
from workbench import Run, Target

KIB, MIB = 1 << 10, 1 << 20
ALLREDUCE_SIZES = [8, 4 * KIB, 64 * KIB, MIB, 16 * MIB, 64 * MIB]
OTHERS = ["broadcast", "allgather", "reducescatter", "alltoall", "send"]
MPIS = [OPEN_MPI, MPICH]
PINNED = "Tandem, pinned"
POOLED = "Tandem, group memory"


def tandem(operation: Operation, product: str = "Tandem", *flags: str) -> Contestant:
    command: workbench.Command = [
        workbench.build("//tools/collective_bench"),
        *(f"--collective={operation.name}", f"--sizes={operation.size}"),
        *(f"--ranks={operation.ranks}", f"--report={operation.report}"),
        *(f"--probe={operation.probe}", *flags),
    ]
    return Contestant(product, "", command)


def race_the_mpis(run: Run, operation: Operation, *more: Contestant) -> list[Outcome]:
    bare = workbench.build("//tools/peers:core_to_core")
    limit = Contestant(LIMIT, "", [bare, str(operation.size), operation.report, operation.probe])
    peers = [contestant for mpi in MPIS for contestant in mpi.contestants(operation)]
    return race(operation, [tandem(operation), *more, *peers, limit], run.rounds)


def faster_mpi(outcome: Outcome) -> str:
    return min((mpi.name for mpi in MPIS), key=outcome.microseconds.__getitem__)


def ratio(outcome: Outcome, product: str = "Tandem") -> float:
    return outcome.microseconds[faster_mpi(outcome)] / outcome.microseconds[product]


def worst_ratio(outcomes: list[Outcome], product: str = "Tandem") -> float:
    """A case counts with the placement that suits Tandem least."""
    return min(ratio(outcome, product) for outcome in outcomes)


def draw_chart(by_size: dict[int, list[Outcome]]) -> str:
    """Keeps to the placement that the most sizes were measured in."""
    outcomes = [(size, outcome) for size, each in by_size.items() for outcome in each]
    [(placement, _)] = Counter(outcome.placement for _, outcome in outcomes).most_common(1)
    lines = {
        name: {
            size: outcome.microseconds[name]
            for size, outcome in outcomes
            if outcome.placement == placement and name in outcome.microseconds
        }
        for name in ("Tandem", POOLED, *(mpi.name for mpi in MPIS), LIMIT)
    }
    return chart.draw(f"Allreduce of float32 on 2 ranks ({placement})", lines)


def print_races(title: str, races: dict[str, list[Outcome]], products: list[str]) -> None:
    names = [mpi.name for mpi in MPIS]
    ours = [cell for product in products for cell in (product, "ratio")]
    rows = [["case", "placement", "share", LIMIT, *names, "the faster's setting", *ours]]
    for label, outcomes in races.items():
        for outcome in outcomes:
            times = outcome.microseconds
            row = [
                label,
                f"{outcome.placement}, {outcome.round_trip:.0f} ns",
                f"{outcome.share:.0%}",
            ]
            row += [workbench.figure(times[n]) if n in times else "" for n in (LIMIT, *names)]
            row.append(outcome.settings[faster_mpi(outcome)])
            for product in products:
                row += [workbench.figure(times[product]), f"{ratio(outcome, product):.2f}x"]
            rows.append(row)
    workbench.print_table(f"{title}, in microseconds; ratios to the faster MPI", rows)


def compare_allreduce(run: Run) -> list[Target]:
    races = {}
    for size in ALLREDUCE_SIZES:
        operation = Operation("allreduce", size, run.scratch)
        pooled = tandem(operation, POOLED, "--group_memory")
        races[str(operation)] = race_the_mpis(run, operation, pooled)
    print_races("Allreduce of float32 on 2 ranks", races, ["Tandem", POOLED])

    by_size = dict(zip(ALLREDUCE_SIZES, races.values(), strict=True))
    if run.chart:
        run.chart.write_text(draw_chart(by_size))
    ordinary = [worst_ratio(outcomes) for outcomes in by_size.values()]
    pooled_ratios = [
        worst_ratio(each, POOLED) for size, each in by_size.items() if size >= 64 * KIB
    ]
    peer = "the faster MPI"
    return [
        Target("allreduce, 8 B to 64 MiB: geometric mean", peer, geometric_mean(ordinary), 1.6),
        Target("the same, at its worst size", peer, min(ordinary), 1),
        Target(
            "in the group's memory, from 64 KiB: geometric mean",
            peer,
            geometric_mean(pooled_ratios),
            2.3,
        ),
    ]


def compare_others(run: Run) -> list[Target]:
    operations = [Operation("barrier", 0, run.scratch)]
    operations += [Operation(name, size, run.scratch) for name in OTHERS for size in (4 * KIB, MIB)]
    races = {str(operation): race_the_mpis(run, operation) for operation in operations}
    print_races("Other operations on 2 ranks", races, ["Tandem"])
    ratios = {label: worst_ratio(outcomes) for label, outcomes in races.items()}
    worst = min(ratios, key=ratios.__getitem__)
    return [
        Target(
            "the other operations: geometric mean",
            "the faster MPI",
            geometric_mean(ratios.values()),
            1.3,
        ),
        Target(f"the worst of them ({worst})", "the faster MPI", ratios[worst], 1),
    ]


def compare_crowded(run: Run) -> list[Target]:
    rows = [["case", OPEN_MPI.name, "its best setting", "Tandem", "ratio"]]
    ratios = []
    for ranks, size in ((ranks, size) for ranks in (4, 8) for size in (4 * KIB, MIB)):
        operation = Operation("allreduce", size, run.scratch, ranks, probes=False)
        contestants = [tandem(operation), *OPEN_MPI.contestants(operation)]
        for contestant in contestants:
            contestant.command = workbench.on_two_cores(contestant.command)
            contestant.environment = {**contestant.environment, "OMPI_MCA_mpi_yield_when_idle": "1"}
        outcome = race(operation, contestants, run.rounds)[0]
        theirs, ours = outcome.microseconds[OPEN_MPI.name], outcome.microseconds["Tandem"]
        ratios.append(theirs / ours)
        setting = outcome.settings[OPEN_MPI.name]
        rows.append(
            [
                str(operation),
                workbench.figure(theirs),
                setting,
                workbench.figure(ours),
                f"{ratios[-1]:.2f}x",
            ]
        )
    workbench.print_table("More ranks than the two cores, in microseconds", rows)
    return [Target("allreduce on 4 and 8 ranks, at its worst", OPEN_MPI.name, min(ratios), 1)]


def compare_bfloat16(run: Run) -> list[Target]:
    operation = Operation("allreduce", MIB, run.scratch)
    contestants = [tandem(operation, "float32"), tandem(operation, "bfloat16", "--bfloat16")]
    rows = [["placement", "float32", "bfloat16"]]
    speeds = []
    for outcome in race(operation, contestants, run.rounds):
        times = [outcome.microseconds[name] for name in rows[0][1:]]
        rows.append([outcome.placement, *map(workbench.figure, times)])
        speeds.append(times[0] / times[1])
    workbench.print_table("Tandem's allreduce of 1 MiB, in microseconds", rows)
    return [Target("bfloat16 allreduce, 1 MiB", "our float32", min(speeds), 1 / 1.5)]


def compare_gloo(run: Run) -> list[Target]:
    launch: workbench.Command = [workbench.build("//tools/launch"), "--"]
    pytorch = [*launch, *workbench.pytorch("pytorch_allreduce.py")]
    # Gloo's thread then shares a core with its rank, which can cost milliseconds.
    pin = ["bash", "-c", 'cores=("$1" "$2"); exec taskset -c "${cores[RANK]}" "${@:3}"', "pin"]
    pin += workbench.two_cores()
    rows = [["case", LIMIT, "PyTorch", "its best setting", "Tandem", "ratio", PINNED]]
    targets = []
    for size, goal in (4 * KIB, 1.5), (16 * MIB, 1):
        operation = Operation("allreduce", size, run.scratch, probes=False)
        free = tandem(operation, "Tandem", "--backend=gloo")
        contestants = [free, Contestant(PINNED, "", [*launch, *pin, *free.command])]
        contestants += [
            Contestant(
                "PyTorch",
                " ".join(flags) or "default",
                [*pytorch, str(size), operation.report, *flags],
                {"GLOO_SOCKET_IFNAME": "lo"},
            )
            for flags in ([], ["--batch-scheduling"], ["--batch-scheduling", "--pin"])
        ]
        outcome = race(operation, contestants, run.rounds)[0]
        theirs, ours = outcome.microseconds["PyTorch"], outcome.microseconds["Tandem"]
        times = [workbench.figure(time) for time in (workbench.loopback(size), theirs, ours)]
        rows.append(
            [
                str(operation),
                *times[:2],
                outcome.settings["PyTorch"],
                times[2],
                f"{theirs / ours:.2f}x",
                workbench.figure(outcome.microseconds[PINNED]),
            ]
        )
        targets.append(Target(f"gloo {operation}", "PyTorch on Gloo", theirs / ours, goal))
    workbench.print_table("The gloo backend on 2 ranks, in microseconds", rows)
    return targets
