"""The group `idle`: the processor time that a process group uses while it has nothing to do.

No peer is measured. The goal is at most 1% of a core for each rank, and 0.1% for a whole idle
group on the tcp backend.
"""

from measuring import programs
from measuring.context import RunContext
from measuring.results import GoalResult, print_table

# The title of each case of //c10d:group_benchmark, by its name.
CASES = {"IdleGroup": "both ranks idle", "WaitingRank": "one waiting for the other"}

# In the order of the benchmark's argument.
BACKENDS = ["shm", "gloo"]


def tcp_load(case: str) -> float:
    """Returns the percentage of a core that two processes on the tcp backend take together.

    That backend has a 2 s timer, which the benchmark's half second could miss.
    """
    program = programs.build("//tools/peers:idle_group")
    flags = ["--waiting"] if case == "WaitingRank" else []
    return sum(programs.figures_of_ranks([program, *flags], 2, "tcp", "percent of a core"))


def compare(context: RunContext) -> list[GoalResult]:
    """Measures each case on each backend, and prints the load of the two ranks together."""
    program = programs.build("//c10d:group_benchmark")
    rows = [["case", *BACKENDS, "tcp"]]
    on_tcp = {case: tcp_load(case) for case in CASES}
    heaviest = 0.0
    for case, title in CASES.items():
        loads = [
            context.benchmark(program, f"^{case}/{index}/")["percent_of_a_core"]
            for index in range(len(BACKENDS))
        ]
        loads.append(on_tcp[case])
        heaviest = max(heaviest, *loads)
        rows.append([title, *(f"{load:.3f}%" for load in loads)])
    print_table("The share of a core that two ranks take together", rows)
    return [
        GoalResult("an idle or waiting rank, at its worst", "1% of a core", 2 / heaviest, 1),
        GoalResult("an idle group on tcp", "0.1% of a core", 0.1 / on_tcp["IdleGroup"], 1),
    ]
