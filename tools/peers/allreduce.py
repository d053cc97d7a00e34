"""Two-rank float32 allreduce: Tandem, Open MPI and MPICH."""

import statistics
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import workbench

SIZES = {
    "8 B": 8,
    "4 KiB": 4 << 10,
    "64 KiB": 64 << 10,
    "1 MiB": 1 << 20,
    "16 MiB": 16 << 20,
    "64 MiB": 64 << 20,
}

# Cores that share a cache have a round trip within this factor of the shortest.
NEAR_FACTOR = 2.5

# A placement of the cores is reported only if every contestant has this many samples in it.
MIN_SAMPLES = 8


@dataclass
class Mpi:
    name: str
    package: str
    launch_flags: list[str]
    environment: Mapping[str, str]  # Keeps it on this host.
    settings: Mapping[str, Mapping[str, str]]

    def prepare(self, scratch: Path) -> workbench.Command:
        """Installs it and compiles the benchmark. Returns the command that launches that."""
        prefix = workbench.install(self.package)
        program = scratch / self.package
        if not (scratch / "tandem").exists():
            (scratch / "tandem").symlink_to(workbench.ROOT)  # The include prefix.
        workbench.run(
            [
                "g++",
                "-std=c++20",
                "-O2",
                f"-I{scratch}",
                f"-I{prefix}/include",
                "tools/peers/mpi_allreduce.cc",
            ]
            + [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lmpi", "-o", str(program)]
        )
        return [prefix / "bin/mpiexec", *self.launch_flags, "-n", "2", program]


def open_mpi_algorithm(number: int) -> dict[str, str]:
    return {
        "OMPI_MCA_coll_tuned_use_dynamic_rules": "1",
        "OMPI_MCA_coll_tuned_allreduce_algorithm": str(number),
    }


MPIS = [
    Mpi(
        "Open MPI",
        "openmpi=5.0.11",
        ["--allow-run-as-root", "--bind-to", "core"],
        {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm"},
        {
            "default": {},
            "ring": open_mpi_algorithm(4),
            "segmented ring": open_mpi_algorithm(5),
            "two copies": {"OMPI_MCA_smsc": "^cma"},
        },
    ),
    Mpi(
        "MPICH",
        "mpich=5.0.2",
        ["-hosts", "127.0.0.1", "-bind-to", "core"],
        {"UCX_TLS": "self,sm"},
        {
            "default": {},
            "release-gather": {"MPIR_CVAR_ALLREDUCE_POSIX_INTRA_ALGORITHM": "release_gather"},
        },
    ),
]


@dataclass
class Sample:
    microseconds: float
    round_trip_before: float
    round_trip_after: float


@dataclass
class Contestant:
    """One product at one setting."""

    product: str
    setting: str
    command: workbench.Command
    environment: Mapping[str, str] = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)


def like_with_like(contestants: list[Contestant]) -> list[list[list[Sample]]]:
    """For each placement of the cores that all have enough samples in, each contestant's."""
    trips = sorted(sample.round_trip_before for c in contestants for sample in c.samples)
    boundary = NEAR_FACTOR * trips[len(trips) // 100]
    placements = [
        [
            [
                s
                for s in c.samples
                if (s.round_trip_before < boundary) == (s.round_trip_after < boundary) == near
            ]
            for c in contestants
        ]
        for near in (True, False)
    ]
    return [groups for groups in placements if min(map(len, groups)) >= MIN_SAMPLES]


def rows_for(
    label: str, contestants: list[Contestant], groups: list[list[Sample]]
) -> tuple[list[str], list[str]]:
    """Returns a row of times, and one of the MPIs' settings that gave them."""
    best: dict[str, tuple[float, str]] = {}
    for contestant, samples in zip(contestants, groups, strict=True):
        standing = (statistics.median(s.microseconds for s in samples), contestant.setting)
        best[contestant.product] = min(standing, best.get(contestant.product, standing))
    peer_times = [best[mpi.name][0] for mpi in MPIS]
    round_trip = statistics.median(s.round_trip_before for samples in groups for s in samples)
    case = [label, f"{round_trip:.0f} ns"]
    times = [*case, *(f"{time:.2f}" for time in peer_times)]
    for time, _ in best["Tandem"], best["pooled"]:
        times += [f"{time:.2f}", f"{min(peer_times) / time:.2f}x"]
    return times, [*case, *(best[mpi.name][1] for mpi in MPIS)]


def compare(rounds: int, scratch: Path) -> None:
    report = scratch / "report.json"
    probe = scratch / "probe"
    bench = workbench.build("//tools/collective_bench")
    launches = [mpi.prepare(scratch) for mpi in MPIS]

    names = [mpi.name for mpi in MPIS]
    times = [["size", "round trip", *names, "Tandem", "ratio", "in group memory", "ratio"]]
    settings = [["size", "round trip", *names]]
    for label, size in SIZES.items():
        print(f"measuring allreduce of {label}", file=sys.stderr)
        ours: workbench.Command = [
            bench,
            f"--sizes={size}",
            f"--report={report}",
            f"--probe={probe}",
        ]
        contestants = [
            Contestant("Tandem", "", ours),
            Contestant("pooled", "", [*ours, "--group_memory"]),
        ]
        contestants += [
            Contestant(
                mpi.name,
                f"{setting}, {buffers}",
                [*launch, buffers, str(size), report, probe],
                {**mpi.environment, **variables},
            )
            for mpi, launch in zip(MPIS, launches, strict=True)
            for setting, variables in mpi.settings.items()
            for buffers in ("in-place", "separate")
        ]
        # Extra rounds are played only while no placement has enough samples.
        for played in range(1, 4 * rounds + 1):
            for contestant in contestants if played % 2 else reversed(contestants):
                probe.unlink(missing_ok=True)
                result = workbench.run_for_report(
                    contestant.command, report, contestant.environment
                )
                contestant.samples += [Sample(*values) for values in result[str(size)]]
            if played >= rounds and (placements := like_with_like(contestants)):
                break
        else:
            raise workbench.CompareError(f"{label}: the cores never stayed in one place for long")
        for groups in placements:
            time_row, setting_row = rows_for(label, contestants, groups)
            times.append(time_row)
            settings.append(setting_row)

    workbench.print_table(
        "Allreduce of float32 on 2 ranks, in microseconds; ratios to the faster MPI", times
    )
    workbench.print_table("Each MPI's best setting", settings)
