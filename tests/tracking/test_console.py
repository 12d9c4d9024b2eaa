import io
import random
import re
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf_trainer.tracking.log import RunLog
from rlhf_trainer.tracking.text import printable
from rlhf_trainer.types import Prompt, Trajectory
from tests.tracking.samples import HOSTILE, SPELT, healthy, log_step, log_steps, make_config, sample_line

HIDE_CURSOR, SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def on_terminal(monkeypatch):
    for name in ("TTY_COMPATIBLE", "TTY_INTERACTIVE", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "400")
    monkeypatch.setattr(sys, "stdout", Terminal())
    return sys.stdout


def sample(prompt_id, text, score, content="prompt"):
    return Trajectory(0, [prompt_id], [1], [True], Prompt([prompt_id], content, {}, ""), text=text, score=score)


@given(st.text(st.characters()))
def test_printable_text_encodes_and_is_one_line_without_controls(text):
    shown = printable(text)
    assert shown.encode().decode() == shown
    assert len(shown.splitlines()) <= 1
    assert not re.search("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]", shown)


def test_printable_leaves_languages_and_emoji_alone():
    text = "é 中文\u3000می\u200cخواهم 👩\u200d🔬 \\boxed{}"
    assert printable(text) == text


def test_one_plain_line_a_step_off_a_terminal(tmp_path, capsys):
    rows = [{"eval/score/mean": 0.25}, {"critic/score/mean": 0.5, "kl/sequence": 1.2345}, {"train/loss": 2.0}]
    log_steps(tmp_path, range(3), total=10, metrics=rows.__getitem__)
    assert capsys.readouterr().out.splitlines() == [
        "step  0/10",
        "  eval  score 0.25",
        "step  1/10  score 0.5  kl 1.23",
        "step  2/10  loss 2",
    ]


def test_a_terminal_gets_a_live_display_and_its_cursor_back_after_an_error(tmp_path, monkeypatch):
    terminal = on_terminal(monkeypatch)
    log = RunLog(make_config(tmp_path), total_steps=9, resumed_step=4, debug=False)
    with pytest.raises(KeyboardInterrupt), log:
        log.step(5, healthy(5), None)
        raise KeyboardInterrupt
    shown = terminal.getvalue()
    assert "5/9" in shown and "elapsed" in shown and "entropy" in shown
    assert shown.rindex(HIDE_CURSOR) < shown.rindex(SHOW_CURSOR)
    assert sys.stdout is terminal


def test_model_text_stays_text_on_a_terminal(tmp_path, monkeypatch):
    terminal = on_terminal(monkeypatch)
    with RunLog(make_config(tmp_path), total_steps=1, resumed_step=None, debug=True) as log:
        log.note(HOSTILE)
        line = sample_line(HOSTILE, title=HOSTILE, rewards={HOSTILE: 1.0})
        log_step(log, make_config(tmp_path), 1, {}, lambda: [line])
        log.show_samples([sample(1, HOSTILE, 0.0)], [sample(1, HOSTILE, None, [{"role": "user", "content": HOSTILE}])])
    assert terminal.getvalue().count(SPELT) == 9  # the note, five in the trace and three in the samples
    assert not re.search("\x1b\\[2J|[\x9b\x00\x07\u202e\u2066\ud800]", terminal.getvalue())


def test_an_ascii_stream_takes_any_text(tmp_path, monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", stream)
    log_steps(tmp_path, [1], debug=True, lines=[sample_line(HOSTILE)])
    assert rb"\u4e2d\u6587" in stream.buffer.getvalue()


@pytest.fixture
def closing_table(tmp_path, capsys):
    def show(before, after):
        RunLog(make_config(tmp_path), total_steps=1, resumed_step=None, debug=False).show_samples(before, after)
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines() if line]

    return show


@pytest.mark.parametrize(
    ("before", "rule", "expected"),
    [
        ([sample(1, "old", 0.1, "one")], "both before and after", ["prompt | one", "before 0.1 | old"]),
        ([sample(2, "old", 0.1, "two")], "both before and after", ["prompt | two", "before 0.1 | old", "prompt | one"]),
        ([], "on average, after training", ["prompt | one"]),
    ],
)
def test_samples_are_paired_by_prompt_where_they_can_be(closing_table, before, rule, expected):
    heading, *rows = closing_table(before, [sample(1, "new", 0.5, "one")])
    assert rule in heading and rows == [*expected, "after 0.5 | new"]


def test_samples_without_scores_are_not_called_typical(closing_table):
    heading, *rows = closing_table([], [sample(1, "new", None)])
    assert "no scores" in heading and rows == ["prompt | prompt", "after - | new"]


def shown_scores(closing_table, pairs, prompt_id=lambda place: place):
    before, after = (
        [sample(prompt_id(n), "", score) for n, score in enumerate(end)] for end in zip(*pairs, strict=True)
    )
    scores = [float(row.split()[1]) for row in closing_table(before, after) if row.startswith(("before", "after"))]
    return sorted(zip(scores[::2], scores[1::2], strict=True))


@pytest.mark.parametrize("prompt_id", [lambda place: place, lambda _: 0])
def test_the_shown_prompts_are_near_the_median_at_both_ends(closing_table, prompt_id):
    draw = random.Random(0).random
    pairs = [(None, 0.84), (0.06, None), (0, 1), *((draw() ** 4, draw() ** 0.25) for _ in range(400))]
    shown = shown_scores(closing_table, pairs, prompt_id)
    assert len(set(shown)) == 4
    assert all(0.4 < before**0.25 < 0.6 and 0.4 < after**4 < 0.6 for before, after in shown)  # their quantiles


def test_the_shown_passes_are_in_proportion(closing_table):
    """The median is 0 before and 1 after, but only a few prompts went that way."""
    pairs = [(0, 1)] * 30 + [(1, 1)] * 25 + [(0, 0)] * 45
    assert shown_scores(closing_table, pairs) == [(0, 0), (0, 0), (0, 1), (1, 1)]


def test_a_begun_answer_is_shown_with_its_question(closing_table):
    chat = [{"role": role, "content": f"{role}'s"} for role in ("system", "user", "assistant")]
    assert any(row.endswith("| user's assistant's") for row in closing_table([], [sample(1, "", 1.0, chat)]))


@pytest.mark.parametrize("debug", [False, True])
def test_debug_traces_step_one_with_the_ratio(tmp_path, capsys, debug):
    log_steps(tmp_path, [1, 2], debug=debug, lines=[sample_line(new_logprobs=[-0.9, None, -0.5])])
    assert capsys.readouterr().out.count("1.1052") == debug  # exp(-0.9 + 1)
