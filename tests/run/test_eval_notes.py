"""A run, and the command `eval`, say where an evaluation's figures could mislead."""

import json
from contextlib import closing

import pytest

from rlhf_trainer.cli import main
from rlhf_trainer.config.loader import load_config
from rlhf_trainer.parallel.mesh import Mesh
from rlhf_trainer.run.inputs import Inputs

SETS = {"a": ["after one comes", "after two comes after three comes"], "b": ["after six comes"]}
SMALL = ["debug", "data.eval=[a.jsonl, b.jsonl]", "rollout.max_new_tokens=2"]
TWO = "reward.sources=[{builtin: length, where: {set: a}}, {builtin: regex, pattern: '.*'}]"
TURNS = ["rollout.environment=tests.rollout.test_episodes:Counting", "rollout.max_turn_tokens=2"]
JUDGE = "judge: 'http://127.0.0.1:9/v1', judge_model: m, prompt_template: '{response}'"  # it is never called


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for title, prompts in SETS.items():
        rows = [json.dumps({"prompt": prompt, "set": title, "label": "two"}) for prompt in prompts]
        (tmp_path / f"{title}.jsonl").write_text("\n".join(rows))


@pytest.fixture
def printed(capsys, caplog):
    def run(command, *overrides):
        with pytest.raises(SystemExit) as stopped:
            main([command, *SMALL, *overrides])
        output = "".join(capsys.readouterr()) + caplog.text
        assert stopped.value.code == 0, output
        return output

    return run


@pytest.mark.parametrize(
    ("settings", "note", "remedy"),
    [
        (["data.eval={path: a.jsonl, weight: 3}"], "a weight in data.eval has no effect", "data.eval=[a.jsonl]"),
        ([TWO], "the weighted sum of 'length', 'regex' is 1 or more", "eval.pass_source=regex"),
        ([f"reward.sources=[{{{JUDGE}}}]"], "may give any number", "reward.sources.0.verdicts={good: 1, bad: 0}"),
        (["eval={temperature: 0, samples_per_prompt: 4}"], "every pass@k is pass@1", "eval.temperature=0.5"),
        (["reference.sync_every=1"], "kl.reward_coef has no effect", "reference.sync_every=2"),
        (TURNS, "max_turn_tokens has no effect", "rollout.max_turn_tokens=1"),
        (TURNS, "limits a whole episode to 2 tokens", "eval.max_new_tokens=3"),
    ],
)
def test_a_note_at_the_start_goes_with_its_cause(settings, note, remedy):
    for overrides, is_given in ((settings, True), ([*settings, remedy], False)):
        with closing(Inputs(load_config(SMALL[0], [*SMALL[1:], *overrides]), Mesh())) as inputs:
            assert (note in "\n".join(inputs.notes)) == is_given


@pytest.mark.parametrize("command", ["train", "eval"])
def test_a_set_that_counts_in_no_pass_rate_is_named_once(printed, command):
    output = printed(command, TWO, "eval.pass_source=length", "steps=1")
    assert output.count("eval.pass_source rated no sample of the set") == 1 and "of the set b, so" in output


def test_eval_names_the_rows_and_sets_that_it_drops(printed):
    output = printed("eval", "data.max_prompt_tokens=4")
    assert "data.eval: 1 row" in output and "a.jsonl" in output
    assert "no sample of the set" not in output


def test_eval_names_a_where_that_takes_no_row(printed):
    output = printed("eval", "reward.sources=[{builtin: length, where: {sett: a}}]")
    assert "reward.sources.0.where takes none of these rows" in output
    assert "no sample of the set a has a score" in output
