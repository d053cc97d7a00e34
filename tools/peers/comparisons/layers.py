"""The group `layers`: each fused operation and Adam on one thread, beside PyTorch's."""

import json
import statistics
from collections import defaultdict

from measuring import programs
from measuring.context import RunContext
from measuring.results import GoalResult, format_number, print_table


def compare(context: RunContext) -> list[GoalResult]:
    """Prints the table. The layers have no goals of their own."""
    report = context.scratch / "report.json"
    benchmark = [str(programs.build("//autograd:layers_benchmark")), f"--benchmark_out={report}"]
    one_thread = {"OMP_NUM_THREADS": "1"}
    ours: dict[str, list[float]] = defaultdict(list)
    theirs: dict[str, list[float]] = defaultdict(list)
    for _ in range(context.rounds):
        for case in programs.run_for_report(benchmark, report, one_thread)["benchmarks"]:
            if case.get("error_occurred"):
                raise programs.CompareError(f"{case['name']}: {case['error_message']}")
            ours[case["name"].removeprefix("Layer/")].append(case["real_time"] / 1000)
        output = programs.run(
            programs.pytorch_command("layers.py"), one_thread | programs.KEPT_HEAP_ON_HUGE_PAGES
        )
        for name, microseconds in json.loads(output).items():
            theirs[name].append(microseconds)
    rows = [["case", "Tandem", "PyTorch", "ratio"]]
    for name, times in ours.items():
        own, other = statistics.median(times), statistics.median(theirs[name])
        rows.append([name, format_number(own), format_number(other), f"{other / own:.2f}x"])
    print_table(
        "Microseconds for a layer's forward and backward steps, or an optimizer's step", rows
    )
    return []
