"""The group `idle`: the processor time that a process group uses while it has nothing to do.

No peer is measured. The goal is at most 1% of a core for each rank.
"""

from measuring import programs
from measuring.context import RunContext
from measuring.results import GoalResult, print_table

# The title of each case of //c10d:group_benchmark, by its name.
CASES = {"IdleGroup": "both ranks idle", "WaitingRank": "one waiting for the other"}

# In the order of the benchmark's argument.
BACKENDS = ["shm", "gloo"]


def compare(context: RunContext) -> list[GoalResult]:
    """Measures each case on each backend, and prints the load of the two ranks together."""
    program = programs.build("//c10d:group_benchmark")
    rows = [["case", *BACKENDS]]
    heaviest = 0.0
    for case, title in CASES.items():
        loads = [
            context.benchmark(program, f"^{case}/{index}/")["percent_of_a_core"]
            for index in range(len(BACKENDS))
        ]
        heaviest = max(heaviest, *loads)
        rows.append([title, *(f"{load:.2f}%" for load in loads)])
    print_table("The share of a core that two ranks take together", rows)
    return [GoalResult("an idle or waiting rank, at its worst", "1% of a core", 2 / heaviest, 1)]
