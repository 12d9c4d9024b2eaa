"""Tiny runs of the real trainer, most of them made to fail in one way."""

import random
from dataclasses import replace

import pytest

from rlhf_trainer import train
from rlhf_trainer.cli import main
from rlhf_trainer.config.loader import load_config
from rlhf_trainer.generation.scheduler import Scheduler
from tests.tracking.samples import read_lines

SMALL = "rollout.prompts_per_step=6 rollout.samples_per_prompt=4 update.minibatches=1 checkpoint.every=0"


def ones(completions):
    return [float(text.split().count("one")) for text in completions]


def length(completion_ids):
    return [float(len(ids)) for ids in completion_ids]


def constant(completions):
    return [1.0] * len(completions)


def noise(completions):
    return [random.Random(text).random() for text in completions]


@pytest.fixture
def run(tmp_path, capsys):
    """Trains the debug recipe's model, and returns the warnings that were printed."""

    def run(reward, overrides, **options):
        keys = [*SMALL.split(), "reward.sources=[]", f"output_dir={tmp_path}", *overrides.split()]
        train(load_config("debug", keys), rewards=[reward], **options)
        return [line for line in capsys.readouterr().out.splitlines() if line.startswith("Warning: ")]

    return run


@pytest.mark.parametrize(
    ("words", "reward", "overrides"),
    [
        ("KL is running away", ones, "steps=10 rollout.max_new_tokens=16 kl.reward_coef=1e-4 optimizer.lr=0.01"),
        ("Entropy is collapsing", ones, "steps=12 algorithm=grpo kl.reward_coef=0 kl.loss_coef=0 optimizer.lr=0.01"),
        ("Most responses are cut off", ones, "steps=3 rollout.max_new_tokens=1"),
        ("no variance", constant, "steps=3"),
        ("no variance", constant, "steps=3 rollout.samples_per_prompt=1"),
        ("critic explains nothing", noise, "steps=20 critic.lr=0 critic.pretrain_steps=20"),
        ("rising with length alone", length, "steps=8 algorithm=grpo rollout.max_new_tokens=32"),
    ],
)
def test_a_failing_run_gets_its_warning_once(run, words, reward, overrides):
    assert sum(words in warning for warning in run(reward, overrides)) == 1


@pytest.mark.parametrize("drift", [0.0, 0.5])
def test_only_a_drifting_sampler_gets_a_warning(run, monkeypatch, drift):
    advance = Scheduler.advance

    def drifted(self):
        return [replace(done, logprobs=[logp - drift for logp in done.logprobs]) for done in advance(self)]

    monkeypatch.setattr(Scheduler, "advance", drifted)
    warnings = run(noise, "steps=3 rollout.max_new_tokens=32")
    assert ["drifting apart" in warning for warning in warnings] == [True] * bool(drift)


def test_trace_prints_the_runs_own_numbers(run, tmp_path, capsys):
    run(noise, "steps=2")
    with pytest.raises(SystemExit, match="0"):
        main(["trace", str(tmp_path), "--step", "2", "--sample", "5"])
    header, _, *rows = [row.split() for row in capsys.readouterr().out.splitlines()[7:]]
    line = read_lines(tmp_path / "rollouts/step_000002.jsonl")[5]
    keys = {"old": "old_logprobs", "ref": "ref_logprobs", "reward": "token_rewards", "value": "values"}
    for column, key in (keys | {"adv": "advantages", "return": "returns"}).items():
        place = header.index(column) - len(header)  # from the right, since a token may have a space in it
        assert [float(row[place]) for row in rows] == pytest.approx(line[key], abs=5.1e-5)


def test_a_runs_evaluations_are_shown_by_set(tmp_path, capsys):
    rows = load_config("debug").data.train[0].path
    sets = f"data.eval=[{{path: {rows}, title: first}}, {{path: {rows}, title: second set}}]"
    keys = ["steps=1", "eval.samples_per_prompt=2", "eval.max_prompts=10", f"output_dir={tmp_path}", sets]
    train(load_config("debug", [*SMALL.split(), *keys]))
    last = read_lines(tmp_path / "metrics.jsonl")[-1]
    score = f"{last['eval/second set/score/mean']:.3g} ± {last['eval/second set/score/stderr']:.2g}"
    assert f"  eval/second set  score {score}  pass@1 " in capsys.readouterr().out
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert f"→ {score}" in page and page.count("<h4>Step 0</h4>") == 8

    with pytest.raises(SystemExit, match="0"):
        main(["trace", str(tmp_path), "--set", "second set", "--step", "0", "--sample", "3"])
    line = read_lines(tmp_path / "evals/step_000000.jsonl")[13]
    expected = {f"response: {line['response']}", f"reward counting: {line['rewards']['counting']:.4f}"}
    assert expected <= set(capsys.readouterr().out.splitlines())


def test_token_texts_keep_the_spaces_that_a_lone_token_loses(run, tmp_path):
    run(noise, "steps=1")
    whole = [line for line in read_lines(tmp_path / "rollouts/step_000001.jsonl") if len(line["response"].split()) == 3]
    assert whole
    assert ["".join(line["tokens"]).strip() for line in whole] == [line["response"].strip() for line in whole]


def test_a_preference_run_can_be_traced_and_reported(tmp_path, capsys):
    model = load_config("debug").model.model_dump()
    config = {"algorithm": "dpo", "steps": 2, "model": model, "optimizer": {"lr": 1e-3}, "output_dir": str(tmp_path)}
    train(config, dataset=[{"prompt": "after one comes", "chosen": " two", "rejected": " nine"}])
    with pytest.raises(SystemExit, match="0"):
        main(["trace", str(tmp_path)])
    margin = read_lines(tmp_path / "metrics.jsonl")[-1]["train/margin"]
    assert float(capsys.readouterr().out.rpartition("margin: ")[2]) == pytest.approx(margin, abs=1e-4)
    assert margin > 0.01
    assert "rejected_logratio" in (tmp_path / "report.html").read_text(encoding="utf-8")
