"""Open MPI restricted to loopback TCP, and the search for its best settings.

Open MPI has two messaging layers ("pml") that can use TCP: its own ob1, and UCX. Their settings
have too many combinations to time them all in every round. So short runs first choose one thing at
a time, and the best combinations that they find become the candidates.
"""

import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from measuring import programs
from measuring.collective_timing import Candidate, Operation

from mpi.libraries import OPEN_MPI, Setting, Variables, install_and_compile

# How many of the search's best combinations become candidates. A short run can misjudge which of
# two is the faster.
FINALISTS = 2

# The search's runs take this many times fewer samples than the candidates' runs.
SEARCH_DIVISOR = 3

# From this size up, the settings of the heap and of buffer sizes are tried too.
BUFFER_SETTINGS_FROM_BYTES = 4 << 10

# Only collective components that send messages, which leaves out sm, han and ucc.
COMMON = {"OMPI_MCA_coll": "basic,libnbc,self,tuned"}

# Open MPI allocates temporary buffers in each call. With this, their pages stay mapped.
KEPT_HEAP = Setting("kept heap", {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 32)})

# These two change the command line, and so have no variables.
SEPARATE = Setting("separate", {})
UNBOUND = Setting("unbound", {})


def algorithm(collective: str, name: str, number: int, segment_bytes: int = 0) -> Setting:
    """Returns the setting that forces an algorithm, by the names and numbers of ompi_info."""
    prefix = f"OMPI_MCA_coll_tuned_{collective}_algorithm"
    variables = {prefix: str(number), f"{prefix}_segmentsize": str(segment_bytes)}
    return Setting(name, {"OMPI_MCA_coll_tuned_use_dynamic_rules": "1", **variables})


# The algorithms to try besides the default, by the operation's name.
ALGORITHMS = {
    "allreduce": [
        algorithm("allreduce", "recursive doubling", 3),
        algorithm("allreduce", "ring", 4),
        algorithm("allreduce", "ring of 256 KiB segments", 5, 256 << 10),
        algorithm("allreduce", "ring of 1 MiB segments", 5, 1 << 20),
        algorithm("allreduce", "Rabenseifner", 6),
    ],
    "broadcast": [algorithm("bcast", "linear", 1)],
    "allgather": [algorithm("allgather", "two processes", 6)],
    "reducescatter": [
        algorithm("reduce_scatter_block", "recursive halving", 3),
        algorithm("reduce_scatter_block", "butterfly", 4),
    ],
    "alltoall": [algorithm("alltoall", "two processes", 5)],
}


@dataclass
class Layer:
    """One of Open MPI's messaging layers, over loopback TCP."""

    pml: str
    environment: Variables
    limits: list[Setting]  # Alternative sizes for eager messages and for buffers.
    # The search's result by operation, best first, so that groups can share it.
    found: dict[str, list[list[Setting]]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """The product name in the tables."""
        return f"Open MPI, {self.pml}"

    def candidate(self, operation: Operation, settings: Sequence[Setting] = ()) -> Candidate:
        """Returns the candidate that times `operation` with all of `settings`."""
        launcher, program = install_and_compile(OPEN_MPI.package, operation.scratch)
        in_place = operation.name == "allreduce" and SEPARATE not in settings
        command: programs.Command = [
            *(launcher, "--allow-run-as-root", "-n", str(operation.ranks)),
            *("--bind-to", "none" if UNBOUND in settings else "core"),
            *(program, operation.name, "in-place" if in_place else "separate"),
            *(str(operation.size), operation.report, operation.probe, str(operation.samples)),
        ]
        environment = {**COMMON, "OMPI_MCA_pml": self.pml, **self.environment}
        for setting in settings:
            environment.update(setting.variables)
        name = ", ".join(setting.name for setting in settings) or "default"
        return Candidate(self.name, name, command, environment)

    def candidates(self, operation: Operation) -> list[Candidate]:
        """Returns a candidate for each of the best combinations of settings for `operation`."""
        if str(operation) not in self.found:
            self.found[str(operation)] = self.search(operation)
        return [self.candidate(operation, each) for each in self.found[str(operation)][:FINALISTS]]

    def search(self, operation: Operation) -> list[list[Setting]]:
        """Returns the combinations that it tried, fastest first.

        It tries the alternatives of each choice on top of the best combination so far.
        """
        print(f"tuning {self.name} for {operation}", file=sys.stderr)
        short = replace(operation, samples=max(3, operation.samples // SEARCH_DIVISOR))
        choices = [ALGORITHMS.get(operation.name, [])]
        if operation.size >= BUFFER_SETTINGS_FROM_BYTES:
            choices = [[KEPT_HEAP], *choices, self.limits]
        if operation.name == "allreduce":
            choices += [[SEPARATE], [UNBOUND]]

        def timed(settings: list[Setting]) -> tuple[float, list[Setting]]:
            candidate = self.candidate(short, settings)
            candidate.collect_samples(short)
            return statistics.median(each.microseconds for each in candidate.samples), settings

        tried = [timed([])]
        for alternatives in choices:
            best = tried[0][1]
            tried += [timed([*best, setting]) for setting in alternatives]
            tried.sort(key=lambda entry: entry[0])
        return [settings for _, settings in tried]

    def check_selected(self, operation: Operation) -> None:
        """Runs `operation` once, and raises CompareError unless Open MPI chose this layer."""
        candidate = self.candidate(operation)
        log = programs.run(
            ["bash", "-c", '"$@" 2>&1', "merged", *candidate.command],
            {**candidate.environment, "OMPI_MCA_pml_base_verbose": "10"},
        )
        if f"component {self.pml} selected" not in log:
            raise programs.CompareError(f"Open MPI did not select pml {self.pml}:\n{log}")


def ob1_limits(name: str, size: int) -> Setting:
    """Returns the setting with which ob1 sends up to `size` bytes without asking first."""
    limits = ("eager_limit", "rndv_eager_limit", "max_send_size")
    return Setting(name, {f"OMPI_MCA_btl_tcp_{limit}": str(size) for limit in limits})


def ucx_segments(name: str, size: str, **more: str) -> Setting:
    """Returns the setting with which UCX copies through buffers of `size`."""
    return Setting(name, {"UCX_TCP_TX_SEG_SIZE": size, "UCX_TCP_RX_SEG_SIZE": size, **more})


OB1 = Layer(
    "ob1",
    {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"},
    [ob1_limits("eager to 320 KiB", 320 << 10), ob1_limits("eager to 2 MiB", 2 << 20)],
)

UCX = Layer(
    "ucx",
    {
        "UCX_TLS": "tcp,self",
        "UCX_NET_DEVICES": "lo",
        # By default Open MPI declines UCX unless it finds RDMA hardware.
        "OMPI_MCA_pml_ucx_tls": "any",
        "OMPI_MCA_pml_ucx_devices": "any",
        "OMPI_MCA_btl": "self",
    },
    [
        ucx_segments("1 MiB UCX segments", "1M"),
        ucx_segments("eager in 256 KiB UCX segments", "256K", UCX_RNDV_THRESH="inf"),
    ],
)
