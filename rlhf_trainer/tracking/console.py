"""What a run shows while it trains: a live display on a terminal, and one line a step anywhere else."""

import sys
from collections.abc import Sequence

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn
from rich.text import Text

from rlhf_trainer.tracking import eval_names
from rlhf_trainer.tracking.text import number, printable, shorten
from rlhf_trainer.tracking.typical import typical_rows
from rlhf_trainer.types import Metrics, Trajectory

_HEADLINE = {
    "critic/score/mean": "score",
    "kl/sequence": "kl",
    "actor/entropy": "entropy",
    "response_length/mean": "length",
    "train/loss": "loss",
    "train/accuracy": "accuracy",
    "train/margin": "margin",
    "perf/throughput": "tokens/s",
    "timing_s/step": "s/step",
}
_SHOWN_PROMPTS = 4
_UNLIMITED_WIDTH = 10_000


def make_console() -> Console:
    """Reads no markup or emoji codes, and off a terminal never squeezes a table."""
    width = None if sys.stdout.isatty() else _UNLIMITED_WIDTH
    return Console(markup=False, emoji=False, highlight=False, width=width)


def literal(text: str, style: str = "", *, keep: str = "") -> Text:
    encoding = sys.stdout.encoding or "utf-8"
    return Text(printable(text, keep=keep).encode(encoding, "backslashreplace").decode(encoding), style)


def evaluation_summary(metrics: Metrics) -> list[str]:
    """A line for all sets together, and one for each where there are several."""
    names, scopes = eval_names.headline(metrics), eval_names.scopes(metrics)
    lines = []
    for scope in scopes if any(name.startswith("eval/") for name in metrics) else ():
        figures = [
            f"{name.removesuffix('/mean')} {eval_names.with_error(metrics, f'{scope}/{name}')}"
            for name in names
            if f"{scope}/{name}" in metrics
        ]
        if len(sources := eval_names.source_means(metrics)) > 1:
            own = [name for name in sources if f"{scope}/{name}" in metrics]
            figures += [f"{name[len('reward/') : -len('/mean')]} {number(metrics[f'{scope}/{name}'])}" for name in own]
        if unscored := metrics.get(f"{scope}/unscored"):
            figures.append(f"unscored {number(unscored)}")
        lines.append(printable("  ".join([scope.ljust(max(map(len, scopes))), *figures])))
    return lines


class Display:
    def __init__(self, total_steps: int, done_steps: int) -> None:
        self._console = make_console()
        self._total_steps = total_steps
        self._headline = ""
        self._progress = Progress(
            "step",
            MofNCompleteColumn(),
            BarColumn(),
            TimeElapsedColumn(),
            "elapsed,",
            TimeRemainingColumn(),
            "left",
            console=self._console,
            speed_estimate_period=3600,  # the default of 30 s is shorter than many steps
        )
        self._task = self._progress.add_task("", total=total_steps, completed=done_steps)
        self._live = Live(
            console=self._console,
            get_renderable=lambda: Group(self._progress, Text(self._headline)),
            refresh_per_second=2,
            redirect_stderr=sys.stderr.isatty(),
        )

    def step(self, step: int, metrics: Metrics) -> None:
        headline = [f"{label} {number(metrics[name])}" for name, label in _HEADLINE.items() if name in metrics]
        evaluation = evaluation_summary(metrics)
        prefix = f"step {step:{len(str(self._total_steps))}}/{self._total_steps}"
        self._headline = "  ".join(headline)
        self._progress.update(self._task, completed=step)
        if evaluation or not self._live.is_started:  # evaluations stay on the screen
            self.note("\n  ".join(["  ".join([prefix, *headline]), *evaluation]))

    def open(self) -> None:
        if sys.stdout.isatty() and self._console.is_interactive:
            self._live.start()

    def close(self) -> None:
        self._live.stop()

    def note(self, text: str, style: str = "") -> None:
        self._console.print(literal(text, style, keep="\n"), soft_wrap=True)

    def show(self, renderable: RenderableType) -> None:
        self._console.print(renderable)

    def show_samples(self, before: Sequence[Trajectory], after: Sequence[Trajectory]) -> None:
        """A few responses from each end of the run, side by side where both ends saw the same prompts."""
        rows = typical_rows(before, after, _SHOWN_PROMPTS)
        scored = any(sample.score is not None for row in rows for sample in row.values())
        ends = "both before and after training" if before else "after training"
        rule = f"Typical samples, chosen so that their scores rank in the middle on average, {ends}:"
        self.note(f"\n{rule}" if scored else "\nThe first samples, since there are no scores to choose by:")
        for row in rows:
            self.note("")
            self._sample_line("prompt", _prompt_text(row.get("after") or row["before"]), "bold")
            for label, sample in row.items():
                self._sample_line(f"{label:6} {number(sample.score):>8}", sample.text, "")
        self.note("")

    def _sample_line(self, label: str, text: str, style: str) -> None:
        self._console.print(
            Text.assemble((f"{label:15} | ", "dim"), literal(shorten(text, 400), style)), soft_wrap=True
        )


def _prompt_text(sample: Trajectory) -> str:
    content = sample.prompt.content
    if isinstance(content, str):
        return content
    begun = content[-1]["role"] == "assistant"  # such a turn says little without the question before it
    return " ".join(str(message.get("content", "")) for message in content[-1 - begun :])
