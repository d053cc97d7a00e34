"""The group `scale`: how the cost to one rank grows with the number of ranks.

The figures are counts and not times, so one round is enough, and they have no goal in the summary.
Most come from //tools/simulate. Only the sockets are counted in real processes.
"""

import sys

from measuring import chart, programs
from measuring.context import RunContext
from measuring.results import GoalResult, print_table

SIMULATED_RANKS = [1 << power for power in range(1, 15)]
REAL_RANKS = [1 << power for power in range(1, 8)]

# The label of each figure in the simulator's report, by its key.
SIMULATED = {
    "max_peers_per_rank": "simulated: peers, in any collective but all-to-all",
    "allreduce_messages": "simulated: messages sent in an 8 B allreduce",
    "allreduce_rounds": "simulated: rounds of an 8 B allreduce",
}
REAL = "real processes on tcp: sockets held"
ALL_PAIRS = "peers if all pairs connect: N - 1"


def count_sockets(ranks: int) -> float:
    """Returns the most sockets that any process holds in a job whose launcher hosts the store."""
    program = programs.build("//tools/peers:count_sockets")
    return max(programs.figures_of_ranks([program], ranks, "tcp", "sockets"))


def compare(context: RunContext) -> list[GoalResult]:
    """Prints the busiest rank's costs at each size of group, and draws them if asked to."""
    simulate = programs.build("//tools/simulate")
    report = context.scratch / "report.json"
    lines: dict[str, dict[int, float]] = {name: {} for name in (*SIMULATED.values(), REAL)}
    for ranks in SIMULATED_RANKS:
        print(f"measuring scale, {ranks} ranks", file=sys.stderr)
        flags = [f"--ranks={ranks}", "--faults=0", f"--report={report}"]
        figures = programs.run_for_report([simulate, *flags], report)
        for key, name in SIMULATED.items():
            lines[name][ranks] = figures[key]
        if ranks in REAL_RANKS:
            lines[REAL][ranks] = count_sockets(ranks)
    lines[ALL_PAIRS] = {ranks: ranks - 1 for ranks in SIMULATED_RANKS}

    rows = [["ranks", *lines]]
    for ranks in SIMULATED_RANKS:
        cells = (f"{line[ranks]:,.0f}" if ranks in line else "" for line in lines.values())
        rows.append([f"{ranks:,}", *cells])
    print_table("The cost to the busiest rank", rows)
    if context.scale_chart:
        title = "Cost to the busiest rank, by the number of ranks N; lower is better"
        context.scale_chart.write_text(chart.draw(title, lines, "{:,}".format))
    return []
