"""The MPI libraries, and the settings at which each is tried."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import workbench
from race import Contestant, Operation

Variables = Mapping[str, str]


@dataclass(frozen=True)
class Setting:
    name: str
    variables: Variables
    operations: tuple[str, ...] = ()  # That it bears on; all, if there are none.


@cache
def prepare(package: str, scratch: Path) -> tuple[Path, Path]:
    """Installs an MPI and compiles the benchmark. Returns the launcher and that."""
    prefix = workbench.install(package)
    flags = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lmpi"]
    program = workbench.compile_peer("mpi_collective.cc", scratch / package, flags)
    return prefix / "bin/mpiexec", program


@dataclass
class Mpi:
    name: str
    package: str
    launches: Mapping[str, list[str]]  # The launcher's flags, by how it places ranks.
    environment: Variables  # Keeps it on this host.
    settings: list[Setting]

    def contestants(self, operation: Operation) -> list[Contestant]:
        launcher, program = prepare(self.package, operation.scratch)
        placements = ["bound"] if operation.ranks == 2 else ["sharing", "sharing, bound"]
        layouts = ["in-place", "separate"] if operation.name == "allreduce" else ["separate"]
        return [
            Contestant(
                self.name,
                ", ".join([setting.name, *([layout] if len(layouts) > 1 else [])]),
                [
                    launcher,
                    *self.launches[placement],
                    *("-n", str(operation.ranks), program),
                    *(operation.name, layout, str(operation.size)),
                    *(operation.report, operation.probe),
                ],
                {**self.environment, **setting.variables},
            )
            for setting in self.settings
            if operation.name in setting.operations or not setting.operations
            for layout in layouts
            for placement in placements
        ]


def open_mpi_allreduce(name: str, number: int) -> Setting:
    variables = {
        "OMPI_MCA_coll_tuned_use_dynamic_rules": "1",
        "OMPI_MCA_coll_tuned_allreduce_algorithm": str(number),
    }
    return Setting(name, variables, ("allreduce",))


OPEN_MPI = Mpi(
    "Open MPI",
    "openmpi=5.0.11",
    {
        "bound": ["--allow-run-as-root", "--bind-to", "core"],
        "sharing": ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"],
        "sharing, bound": [
            "--allow-run-as-root",
            "--oversubscribe",
            "--bind-to",
            "core:overload-allowed",
        ],
    },
    {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm"},
    [
        Setting("default", {}),
        Setting("two copies", {"OMPI_MCA_smsc": "^cma", "OMPI_MCA_btl_sm_eager_limit": "16384"}),
        open_mpi_allreduce("ring", 4),
        open_mpi_allreduce("segmented ring", 5),
    ],
)

MPICH = Mpi(
    "MPICH",
    "mpich=5.0.2",
    {"bound": ["-hosts", "127.0.0.1", "-bind-to", "core"]},
    {"UCX_TLS": "self,sm"},
    [
        Setting("default", {}),
        Setting(
            "release-gather",
            {
                f"MPIR_CVAR_{name}_POSIX_INTRA_ALGORITHM": "release_gather"
                for name in ("ALLREDUCE", "BCAST", "BARRIER")
            },
            ("allreduce", "broadcast", "barrier"),
        ),
    ],
)
