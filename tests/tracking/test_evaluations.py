"""How the console, `trace` and the report show an evaluation."""

import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from rlhf_trainer.cli import report, trace
from rlhf_trainer.errors import UsageError
from rlhf_trainer.tracking.console import evaluation_summary
from rlhf_trainer.tracking.eval_files import first_of_each_set
from tests.tracking.samples import eval_line, evaluated, log_steps, save_evaluation
from tests.tracking.test_report import drawn, read_page

TITLES = ("sums", "score", "hard ones")  # eval/score/mean is no metric of the set called score


@pytest.fixture
def folder(tmp_path, capsys):
    log_steps(tmp_path, range(3), metrics=lambda step: evaluated(step, TITLES))
    for step in (0, 2):
        keys = [(title, group, n) for title in TITLES for group in range(30) for n in range(3)]
        save_evaluation(tmp_path, step, [eval_line(*key, step) for key in keys])
    capsys.readouterr()
    return tmp_path


def test_the_console_has_a_line_for_each_set():
    assert evaluation_summary(evaluated(0, TITLES[1:]) | {"eval/score/unscored": 2}) == [
        "eval            score 0.1 ± 0.05  pass@1 0.2 ± 0.04  pass@16 0.5 ± 0.03",
        "eval/score      score 1.1 ± 0.05  pass@1 0.2 ± 0.04  pass@16 0.5 ± 0.03  unscored 2",
        "eval/hard ones  score 2.1 ± 0.05  pass@1 0.2 ± 0.04  pass@16 0.5 ± 0.03",
    ]


def test_a_lone_set_is_shown_once():
    figures = {"loss": 0.6931, "accuracy": 0.5, "margin": 0.1}
    metrics = {f"{scope}/{name}": value for scope in ("eval", "eval/pairs") for name, value in figures.items()}
    assert evaluation_summary(metrics) == ["eval  loss 0.693  accuracy 0.5"]


def test_several_sources_are_shown_apart():
    metrics = {"eval/score/mean": 1.25, "eval/reward/format/mean": 1.0, "eval/reward/right/mean": 0.25}
    assert evaluation_summary(metrics) == ["eval  score 1.25  format 1  right 0.25"]


@pytest.mark.parametrize(
    ("options", "heading", "title", "response"),
    [
        ({"held_out": True, "sample": 94}, "step 2, sample 94 of 0 to 269", "score", "score 1.1 at 2"),
        (
            {"title": "hard ones", "step": 0, "sample": 5},
            "step 0, sample 5 of 0 to 89",
            "hard ones",
            "hard ones 1.2 at 0",
        ),
    ],
)
def test_trace_shows_the_chosen_sample_and_its_sources(folder, capsys, options, heading, title, response):
    trace.command(folder, **options)
    shown = capsys.readouterr().out.splitlines()
    assert shown[:2] == [f"Evaluation of {heading}", f"set: {title}"]
    assert {f"response: {response}", "reward format: 1.0000", "reward answer: -0.2500"} <= set(shown)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"held_out": True, "step": 1}, "Choose --step from 0, 2, or train with eval.every=1"),
        ({"title": "sum"}, "no set 'sum'. Choose --set from sums, score, hard ones"),
        ({"title": "sums", "sample": 90}, "sums has no sample 90. Choose --sample from 0 to 89"),
        ({"step": 0}, "Add --eval"),
    ],
)
def test_bad_requests_of_trace(folder, options, message):
    with pytest.raises(UsageError, match=message):
        trace.command(folder, **options)


def test_the_report_has_each_sets_figures_curves_and_samples(folder):
    report.command([folder])
    page = read_page(folder / "report.html")
    charts = [attributes["aria-label"] for tag, attributes in page.elements if tag == "svg"]
    for scope in ("eval", *(f"eval/{title}" for title in TITLES)):
        for name in ("score/mean", "pass@1", "pass@4", "pass@16", "reward/format/mean"):
            assert charts.count(f"{scope}/{name}") == 1
    assert not [chart for chart in charts if "stderr" in chart]
    assert "hard ones3.1 ± 0.05 → 3.3 ± 0.05" in page.words()
    shown = re.findall(r"question (\D+ \d+)|Step \d (\D+ [\d.]+ at \d)", page.words())
    assert ["".join(each) for each in shown] == [
        f"{title} {group}{end}" for title in TITLES for group in range(4) for end in ("", ".0 at 0", ".0 at 2")
    ]


def test_sets_and_prompts_that_changed_on_a_resume_are_not_paired(folder):
    save_evaluation(folder, 2, [eval_line("sums", 7, 0, 2), eval_line("new", 0, 0, 2)])
    report.command([folder])
    words = read_page(folder / "report.html").words()
    for expected in ("Step 0question sums 0 sums 0.0", "Step 2question sums 7 sums 7.0", "new 0.0 at 2"):
        assert expected in words


def test_a_curves_bars_reach_one_standard_error(folder):
    report.command([folder], curve="eval/sums/score/mean")
    svg = (folder / "curve.svg").read_text(encoding="utf-8")
    bars = re.findall(r"M(\S+) ([\d.]+)V([\d.]+)", ElementTree.fromstring(svg).find("{*}path[@class]").get("d"))
    ends = " ".join(f"{x},{y}" for x, *both in bars for y in both)
    (points,) = drawn(re.sub('points=".*?"', f'points="{ends}"', svg))
    assert points == [pytest.approx((s, 1.1 + s / 10 + side), abs=2e-3) for s in range(3) for side in (-0.05, 0.05)]


@pytest.mark.parametrize("sizes", [(1,), (1, 1, 1), (2000, 1, 3, 2000)])
def test_every_set_is_found_without_parsing_the_whole_file(tmp_path, monkeypatch, sizes):
    sets = {f"set {n}": [eval_line(f"set {n}", group, 0, 0) for group in range(size)] for n, size in enumerate(sizes)}
    path = save_evaluation(tmp_path, 0, [line for lines in sets.values() for line in lines])
    parsed, loads = [], json.loads
    monkeypatch.setattr(json, "loads", lambda text: parsed.append(text) or loads(text))
    assert first_of_each_set(path, 2) == {title: lines[:2] for title, lines in sets.items()}
    assert len(parsed) < 30 * len(sizes)


@pytest.mark.parametrize("content", ['{"title": "su', '{"prompt": "a"}\n'])
def test_a_damaged_file_is_named(folder, content):
    (folder / "evals/step_000002.jsonl").write_text(content)
    with pytest.raises(UsageError, match=r"Cannot read .*evals/step_000002"):
        report.command([folder])


def test_a_folder_of_the_released_version(tmp_path, capsys):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored/format_1/run", tmp_path / "run")
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 0, "eval/score/mean": 0.25, "eval/pass@1": 0.125}\n')
    report.command([folder])
    words = read_page(folder / "report.html").words()
    assert "All held-out prompts0.25 0.125" in words and "five one after" in words
    trace.command(folder, step=1)
    assert "response: five one after" in capsys.readouterr().out
    with pytest.raises(UsageError, match=r"no saved evaluations.*data\.eval"):
        trace.command(folder, held_out=True)
