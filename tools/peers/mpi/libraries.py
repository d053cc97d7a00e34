"""The MPI libraries that Tandem is compared with, and the settings at which each is tried."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from measuring import programs
from measuring.collective_timing import Candidate, Operation

# Environment variables.
Variables = Mapping[str, str]

# The operations that an MPI is tried on both in place and with a separate output.
IN_PLACE = ("allreduce", "reduce")


@dataclass(frozen=True)
class Setting:
    """A way to tune an MPI library through its environment variables."""

    name: str
    variables: Variables
    operations: tuple[str, ...] = ()  # The operations to try it on. Empty means all.


@cache
def install_and_compile(package: str, scratch: Path) -> tuple[Path, Path]:
    """Installs an MPI and compiles collective.cc with it. Returns mpiexec and the program."""
    prefix = programs.install(package)
    flags = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lmpi"]
    program = programs.compile_peer("mpi/collective.cc", scratch / package, flags)
    return prefix / "bin/mpiexec", program


@dataclass
class Mpi:
    """One MPI library: how to install it, launch it and tune it."""

    name: str
    package: str  # On conda-forge.
    # The flags of mpiexec for each way to put ranks on cores. With "bound" each rank has its own
    # core, and the "sharing" ways are for more ranks than cores.
    binding_flags: Mapping[str, list[str]]
    environment: Variables  # Restricts the library to transports within this host.
    settings: list[Setting]

    def candidates(self, operation: Operation) -> list[Candidate]:
        """Returns a candidate for each setting, layout and binding that suits `operation`."""
        launcher, program = install_and_compile(self.package, operation.scratch)
        bindings = ["bound"] if operation.ranks == 2 else ["sharing", "sharing, bound"]
        layouts = ["in-place", "separate"] if operation.name in IN_PLACE else ["separate"]
        return [
            Candidate(
                self.name,
                ", ".join([setting.name, *([layout] if len(layouts) > 1 else [])]),
                [
                    launcher,
                    *self.binding_flags[binding],
                    *("-n", str(operation.ranks), program),
                    *(operation.name, layout, str(operation.size)),
                    *(operation.report, operation.probe, str(operation.samples)),
                ],
                {**self.environment, **setting.variables},
            )
            for setting in self.settings
            if operation.name in setting.operations or not setting.operations
            for layout in layouts
            for binding in bindings
        ]


def open_mpi_algorithm(name: str, operation: str, number: int) -> Setting:
    """Returns the setting that forces Open MPI's algorithm with that `number` for `operation`."""
    collective = "reduce_scatter_block" if operation == "reducescatter" else operation
    variables = {
        "OMPI_MCA_coll_tuned_use_dynamic_rules": "1",
        f"OMPI_MCA_coll_tuned_{collective}_algorithm": str(number),
    }
    return Setting(name, variables, (operation,))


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
        # Copies through shared memory, instead of reading the other process directly.
        Setting("two copies", {"OMPI_MCA_smsc": "^cma", "OMPI_MCA_btl_sm_eager_limit": "16384"}),
        open_mpi_algorithm("ring", "allreduce", 4),
        open_mpi_algorithm("segmented ring", "allreduce", 5),
        open_mpi_algorithm("recursive halving", "reducescatter", 3),
        open_mpi_algorithm("butterfly", "reducescatter", 4),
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
                for name in ("ALLREDUCE", "REDUCE", "BCAST", "BARRIER")
            },
            ("allreduce", "reduce", "broadcast", "barrier"),
        ),
    ],
)
