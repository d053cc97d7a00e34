"""The group `gpt2`: fine-tuning distilgpt2 on two ranks, in Tandem and in Transformers with DDP."""

import statistics
import sys
from dataclasses import dataclass, field
from pathlib import Path

from measuring import programs
from measuring.context import RunContext, alternate_order
from measuring.results import GoalResult, print_table

TRANSFORMERS = "transformers==5.27.1"

# The text: licences that every Debian system has.
TEXTS = [Path("/usr/share/common-licenses", name) for name in ("GPL-3", "GFDL-1.3", "LGPL-2.1")]
TEXTS += [Path("/usr/share/common-licenses", name) for name in ("MPL-2.0", "Apache-2.0")]

JOB = ["--batch=4", "--context=128", "--learning_rate=5e-5"]
STEPS = 6
WARM_UP_STEPS = 2  # These are not timed.
CHECKED_STEPS = 20  # In the first round, the candidates whose losses are compared make this many.
MAX_LOSS_ERROR = 1e-3


@dataclass
class Candidate:
    """One product at one setting: the command that trains with it, and its results so far."""

    product: str
    setting: str
    command: programs.Command
    environment: dict[str, str] = field(default_factory=dict)
    checks_losses: bool = True
    step_seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)  # Of the longest run.
    peak_bytes: int = 0

    def run_once(self, report: Path, steps: int) -> None:
        """Trains once. Raises CompareError if Tandem's replicas differ, or it called a backing."""
        command = [*self.command, f"--steps={steps}", f"--report={report}"]
        result = programs.run_for_report(command, report, self.environment)
        if not result.get("replicas_identical", True) or any(result.get("backing_calls", [])[1:]):
            raise programs.CompareError(f"{self.product} did not train as it should: {result}")
        self.step_seconds += result["step_seconds"][WARM_UP_STEPS:]
        self.losses = max(self.losses, result["losses"], key=len)
        self.peak_bytes = max(self.peak_bytes, result["peak_rss_bytes"])

    def median(self) -> float:
        return statistics.median(self.step_seconds)


def check_saved_model(
    context: RunContext, ours: programs.Command, theirs: programs.Command
) -> float:
    """Saves a model from Tandem, and returns by how much the two products' losses on it differ."""
    tuned, report = context.scratch / "tuned", context.scratch / "report.json"
    programs.run([*ours, "--steps=2", f"--output={tuned}"])
    flags = [f"--model={tuned}", "--steps=1", f"--report={report}"]
    losses = [programs.run_for_report([*c, *flags], report)["losses"][0] for c in (ours, theirs)]
    return float(abs(losses[0] - losses[1]))


def compare(context: RunContext) -> list[GoalResult]:
    """Compares the losses, the time of a step and the peak memory."""
    environment = context.scratch / "transformers"
    programs.run([programs.ROOT / "tools/pytorch_env", environment, TRANSFORMERS], quiet=False)
    python, text, tokens = (
        context.scratch / name for name in ("transformers/bin/python", "text", "ids")
    )
    text.write_text("".join(path.read_text() for path in TEXTS))
    prepare: programs.Command = [
        python,
        "examples/gpt2/prepare.py",
        "--text",
        text,
        "--tokens",
        tokens,
    ]
    job = [f"--model={programs.run(prepare, quiet=False).strip()}", f"--tokens={tokens}", *JOB]

    tandem = programs.on_two_cores([programs.build("//examples/gpt2"), *job, "--sample=0"])
    launch: programs.Command = [programs.build("//tools/launch"), "--", python, "-B"]
    pytorch = programs.on_two_cores(
        [*launch, "tools/peers/pytorch/gpt2_rank.py", *job, "--batch-scheduling", "--pin"]
    )
    loopback = {"GLOO_SOCKET_IFNAME": "lo"}
    tuned = loopback | programs.KEPT_HEAP_ON_HUGE_PAGES
    ours = [
        Candidate("Tandem", "default", tandem),
        Candidate("Tandem", "--shard", [*tandem, "--shard"]),
    ]
    theirs = [Candidate("PyTorch DDP", "a kept heap", pytorch, tuned)]
    if not context.is_quick:
        theirs.append(Candidate("PyTorch DDP", "the default heap", pytorch, loopback, False))
    products = programs.on_two_cores([programs.build("//tools/peers:matrix_products"), "gpt2"])

    limits: list[float] = []
    for round_index in range(context.rounds):
        print(f"measuring GPT-2, round {round_index + 1} of {context.rounds}", file=sys.stderr)
        for candidate in alternate_order([*ours, *theirs], round_index):
            is_long = candidate.checks_losses and round_index == 0 and not context.is_quick
            candidate.run_once(context.scratch / "report.json", CHECKED_STEPS if is_long else STEPS)
            if candidate in ours:  # Beside Tandem's runs, since the machine's speed may drift.
                limits += map(float, programs.run(products, {"OMP_NUM_THREADS": "1"}).split()[1:])

    fastest = min(candidate.median() for candidate in theirs)
    least_bytes = min(candidate.peak_bytes for candidate in theirs)
    rows = [
        ["", "setting", "median", "fastest", "speed", "MB a rank", "memory", "error in the losses"]
    ]
    errors = [check_saved_model(context, tandem, pytorch)]
    for candidate in ours + theirs:
        pairs = zip(candidate.losses, theirs[0].losses, strict=False)
        errors.append(max(abs(a - b) for a, b in pairs))
        rows.append(
            [
                candidate.product,
                candidate.setting,
                f"{candidate.median():.2f}",
                f"{min(candidate.step_seconds):.2f}",
                f"{fastest / candidate.median():.2f}x",
                f"{candidate.peak_bytes / 1e6:,.0f}",
                f"{candidate.peak_bytes / least_bytes:.3f}x",
                f"{errors[-1]:.1e}" if candidate in ours else "",
            ]
        )
    limit = statistics.median(limits)
    rows.append(
        [
            "the matrix products",
            "",
            f"{limit:.2f}",
            f"{min(limits):.2f}",
            f"{fastest / limit:.2f}x",
            "",
            "",
            "",
        ]
    )
    print_table("Seconds for a step of distilgpt2 on 2 ranks", rows)
    print(f"On a model that Tandem saved, the two losses differ by {errors[0]:.1e}.\n")
    if not all(error <= MAX_LOSS_ERROR for error in errors):
        raise programs.CompareError(f"the losses differ by more than {MAX_LOSS_ERROR}")
    replicated, sharded = ours
    return [
        GoalResult("a step of distilgpt2", "PyTorch DDP", fastest / replicated.median(), 1.3),
        GoalResult("the same", "its matrix products alone", limit / replicated.median(), 1 / 1.15),
        GoalResult(
            "a rank's memory, inverted", "PyTorch DDP", least_bytes / replicated.peak_bytes, 1 / 0.7
        ),
        GoalResult("the same, sharded", "PyTorch DDP", least_bytes / sharded.peak_bytes, 1 / 0.5),
    ]
