"""What a group takes while it has nothing to do. It has no peer, only a goal."""

import workbench
from workbench import Run, Target

CASES = {"IdleGroup": "both ranks idle", "WaitingRank": "one waiting for the other"}
BACKENDS = ["shm", "gloo"]


def compare(run: Run) -> list[Target]:
    program = workbench.build("//c10d:group_benchmark")
    rows = [["case", *BACKENDS]]
    heaviest = 0.0
    for case, title in CASES.items():
        loads = [
            run.benchmark(program, f"^{case}/{index}/")["percent_of_a_core"]
            for index in range(len(BACKENDS))
        ]
        heaviest = max(heaviest, *loads)
        rows.append([title, *(f"{load:.2f}%" for load in loads)])
    workbench.print_table("The share of a core that two ranks take together", rows)
    return [Target("an idle or waiting rank, at its worst", "1% of a core", 2 / heaviest, 1)]
