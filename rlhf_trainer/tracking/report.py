"""One HTML page for one or more runs. It has no script and loads nothing."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from importlib.resources import files
from itertools import zip_longest
from typing import Any

from jinja2 import Environment, StrictUndefined, Template
from markupsafe import Markup

from rlhf_trainer.config import yamltext
from rlhf_trainer.config.schema import Config
from rlhf_trainer.errors import UsageError
from rlhf_trainer.tracking import eval_names
from rlhf_trainer.tracking.charts import Curve, Point, line_chart, run_colour
from rlhf_trainer.tracking.eval_files import first_of_each_set
from rlhf_trainer.tracking.folder import RolloutLine, RunFolder
from rlhf_trainer.tracking.health import Health
from rlhf_trainer.tracking.text import duration, number, printable, shorten
from rlhf_trainer.tracking.tokens import token_texts
from rlhf_trainer.tracking.trace import PAIR_NUMBERS

_MAIN_CURVES = {
    "critic/score/mean": "Score",
    "kl/sequence": "KL from the reference, nats",
    "actor/entropy": "Entropy, nats a token",
    "response_length/mean": "Response length, tokens",
    "critic/vf_explained_var": "Critic's explained variance",
    "train/loss": "Loss",
    "train/accuracy": "Accuracy",
    "train/margin": "Margin",
    "actor/grad_norm": "Gradient norm",
    "actor/pg_clipfrac": "Clipped ratios, share of tokens",
    "perf/throughput": "Throughput, tokens a second for each device",
}
_HELD_OUT = {
    "critic/score/mean": "eval/score/mean",
    "kl/sequence": "eval/kl/sequence",
    "train/loss": "eval/loss",
    "train/accuracy": "eval/accuracy",
}
_SAMPLES = 6
_HELD_OUT_PROMPTS = 4  # of each set
_LINES_READ = 64  # a rollout file can run to gigabytes


@dataclass(frozen=True)
class _Rollout:
    step: int
    lines: list[RolloutLine]
    scale: float  # the advantage that gets the full colour


@dataclass(frozen=True)
class _SetSamples:
    title: str
    steps: list[int]
    rows: list[tuple[RolloutLine | None, ...]]  # for each prompt, its sample at each of the steps


class _Run:
    def __init__(self, folder: RunFolder, name: str, colour: str) -> None:
        self.folder, self.name, self.colour = folder, name, colour
        self.rows = folder.read_metrics()
        self.series: dict[str, list[Point]] = {}
        for row in self.rows:
            for metric, value in row.items():
                self.series.setdefault(metric, []).append((row["step"], value))
        self.config: Config | None = None
        # Without a config that this version reads, the curves and samples are still worth showing.
        with suppress(UsageError, ValueError):
            self.config = Config.model_validate(yamltext.read_file(folder.config).data)

    def total(self, metric: str) -> float:
        return sum(value for _, value in self.series.get(metric, ()))

    def curve(self, metric: str, label: str = "") -> Curve:
        held_out = metric.startswith("eval/")
        errors = dict(self.series.get(eval_names.error_name(metric), ())) if held_out else {}
        return Curve(self.name + label, self.series[metric], self.colour, held_out, errors)

    def change(self, metric: str) -> str:
        """From its first evaluation to its last."""
        rows = [row for row in self.rows if metric in row]
        return " → ".join(eval_names.with_error(row, metric) for row in rows[:1] + rows[1:][-1:])

    def stages(self) -> list[tuple[str, float]]:
        """Seconds in each stage over the whole run, longest first."""
        names = [name for name in self.series if name.startswith("timing_s/") and name != "timing_s/step"]
        return sorted(((name.removeprefix("timing_s/"), self.total(name)) for name in names), key=lambda s: -s[1])

    def warnings(self) -> list[tuple[float, str]]:
        if self.config is None:
            return []
        health = Health(self.config)
        return [(row["step"], text) for row in self.rows for text in health.observe(row)]

    def rollouts(self) -> Iterator[_Rollout]:
        """A few samples of the first and of the last file, at most two of a group."""
        steps = self.folder.rollout_steps()
        for step in sorted({*steps[:1], *steps[-1:]}):
            lines = self.folder.read_rollout(step, _LINES_READ)
            groups = [line.get("group", i) for i, line in enumerate(lines)]
            shown = [line for i, line in enumerate(lines) if groups[:i].count(groups[i]) < 2][:_SAMPLES]
            sizes = [abs(advantage) for line in shown for advantage in line.get("advantages") or () if advantage]
            yield _Rollout(step, shown, max(sizes, default=0.0))

    def held_out_samples(self) -> Iterator[_SetSamples]:
        """Of the first and of the last evaluation. A resumed run may have changed its sets in between."""
        steps = self.folder.rollout_steps(held_out=True)
        paths = {step: self.folder.rollout_file(step, held_out=True) for step in steps[:1] + steps[-1:]}
        found = {step: first_of_each_set(path, _HELD_OUT_PROMPTS) for step, path in paths.items()}
        for title in dict.fromkeys(title for sets in found.values() for title in sets):
            own = {step: sets[title] for step, sets in found.items() if title in sets}
            yield _SetSamples(title, list(own), list(zip_longest(*own.values())))


def report_page(folders: Sequence[RunFolder]) -> str:
    runs = _load(folders)
    main = [_chart(runs, title, metric) for metric, title in _MAIN_CURVES.items()]
    main.insert(2, _score_against_kl(runs))
    names = dict.fromkeys(name for run in runs for name in run.series)
    figures = eval_names.headline(names) + eval_names.source_means(names)
    evaluation = {
        scope: [f"{scope}/{name}" for name in figures if f"{scope}/{name}" in names]
        for scope in eval_names.scopes(names)
    }
    errors = (eval_names.error_name(name) for name in names if name.startswith("eval/"))
    others = sorted(set(names).difference(["step"], _MAIN_CURVES, errors, *evaluation.values()))
    families: dict[str, list[str]] = {}
    for metric in others:
        families.setdefault(metric.split("/")[0], []).append(_chart(runs, metric, metric))
    return _template().render(
        runs=runs,
        headline={metric: title for metric, title in _MAIN_CURVES.items() if any(metric in r.series for r in runs)},
        charts=[Markup(chart) for chart in main if chart],
        families={family: Markup("".join(charts)) for family, charts in families.items()},
        figures=figures,
        evaluation={
            scope: Markup("".join(_chart(runs, metric, metric) for metric in metrics))
            for scope, metrics in evaluation.items()
            if metrics
        },
        settings=_settings(runs),
    )


def curve_svg(folders: Sequence[RunFolder], metric: str) -> str:
    """One metric's chart as a file of its own."""
    runs = _load(folders)
    known = sorted({name for run in runs for name in run.series})
    if metric not in known:
        close = get_close_matches(metric, known, n=3)
        remedy = f"Did you mean {' or '.join(close)}?" if close else "The names are the keys of metrics.jsonl."
        raise UsageError(f"No run has logged {metric}. {remedy}")
    return _chart(runs, _MAIN_CURVES.get(metric, metric), metric, legend=True)


def _load(folders: Sequence[RunFolder]) -> list[_Run]:
    names = [folder.path.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = [str(folder.path) for folder in folders]
    return [_Run(folder, names[i], run_colour(i)) for i, folder in enumerate(folders)]


def _chart(runs: Sequence[_Run], title: str, metric: str, *, legend: bool = False) -> str:
    held_out = _HELD_OUT.get(metric, "")
    curves = [run.curve(metric) for run in runs if metric in run.series]
    curves += [run.curve(held_out, ", evaluation") for run in runs if held_out in run.series]
    return line_chart(title, curves, legend=legend) if curves else ""


def _score_against_kl(runs: Sequence[_Run]) -> str:
    curves = []
    for run in runs:
        for kl, score in (("kl/sequence", "critic/score/mean"), ("eval/kl/sequence", "eval/score/mean")):
            if points := [(row[kl], row[score]) for row in run.rows if kl in row and score in row]:
                curves.append(Curve(run.name, points, run.colour, held_out=kl.startswith("eval/")))
    return line_chart("Score against KL", curves, x_label="KL from the reference, nats") if curves else ""


def _settings(runs: Sequence[_Run]) -> dict[str, list[Any]]:
    """Each key's value in each run; of several runs, only the keys that differ."""
    flat = [dict(_flatten(run.config.model_dump(mode="json"))) if run.config else {} for run in runs]
    table = {key: [values.get(key) for values in flat] for values in flat for key in values}
    if len(runs) == 1:
        return {key: values for key, values in table.items() if values != [None]}
    return {key: values for key, values in table.items() if values.count(values[0]) < len(runs) and key != "output_dir"}


def _flatten(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _flatten(inner, f"{path}.{key}" if path else key)
    else:
        yield path, value


def _as_text(value: Any) -> Any:
    """Every expression of the template passes through here before it is escaped."""
    return value if isinstance(value, Markup) else printable(str(value), keep="\n\t")


@cache
def _template() -> Template:
    environment = Environment(
        autoescape=True, finalize=_as_text, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(number=number, duration=duration, shorten=shorten, token_texts=token_texts)
    source = (files(__package__) / "report.html.jinja").read_text(encoding="utf-8")
    return environment.from_string(source, globals={"pair_numbers": PAIR_NUMBERS})
