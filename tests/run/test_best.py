"""best/ holds the model of the best evaluation, and patience ends a run, however often it is resumed."""

import json
import shutil

import pytest
import torch

from rlhf_trainer import UsageError
from rlhf_trainer.tracking.folder import RunFolder
from tests.support import interruptions as runs
from tests.support.toy import TOY

VALUES = [1, 0, 3, 2, 3, 2, 9]  # of the evaluation after each step
SETTINGS = [
    f"data.eval={TOY / 'prompts.jsonl'}",
    "eval={every: 1, max_prompts: 1, patience: 3, max_new_tokens: 1}",
    "checkpoint.best={metric: eval/score/mean}",
    "optimizer.decay_steps=6",
    "logging.rollouts_every=0",
]


class Stop(Exception):
    pass


def train(folder, *overrides, stop_at=None, values=VALUES):
    """Each evaluation's score is replaced by its entry of `values`."""
    from rlhf_trainer.steps.orchestrator import Orchestrator

    def evaluate(trainer, step, sound=Orchestrator.evaluate):
        evaluation = sound(trainer, step)
        evaluation.metrics["eval/score/mean"] = values[step]
        if values[step] is None:
            del evaluation.metrics["eval/score/mean"]
        return evaluation

    def stop(step, _):
        if step == stop_at:
            raise Stop

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Orchestrator, "evaluate", evaluate)
        return runs.train(folder, *SETTINGS, *overrides, callbacks=[stop])


def best_step(folder):
    return json.loads((folder / "best" / "best.json").read_text())["step"]


def evaluated(folder):
    return [int(path.stem.removeprefix("step_")) for path in sorted((folder / "evals").iterdir())]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"))


def test_the_run_stops_when_patience_ends_and_keeps_the_first_of_equal_bests(unbroken, tmp_path):
    assert (best_step(unbroken), evaluated(unbroken), runs.saved_steps(unbroken)) == (2, [0, 1, 2, 3, 4, 5], [4, 5])
    assert RunFolder(unbroken).rollout_steps() == [1, 5]
    short = train(tmp_path, "steps=2", "checkpoint.best=null", "eval.patience=null")
    torch.testing.assert_close(runs.weights(unbroken / "best"), runs.weights(short / "final"), rtol=0, atol=0)


def test_both_survive_a_resume(unbroken, tmp_path, capsys):
    with pytest.raises(Stop):
        train(tmp_path, stop_at=3)
    for _ in range(2):  # the second time, it has already stopped
        runs.assert_identical(train(tmp_path), unbroken)
        assert best_step(tmp_path) == 2 and "Stopped by eval.patience" in capsys.readouterr().out
    assert best_step(train(tmp_path, "eval.patience=4")) == 6


def test_a_resume_from_before_the_best_step_loses_neither(unbroken, tmp_path):
    train(tmp_path, "steps=4", "checkpoint={every: 1, keep: 9}")
    for step in (2, 3, 4):  # as after a kill, with the last checkpoint at step 1
        (tmp_path / "checkpoints" / f"step_{step:06}").rename(tmp_path / f"lost_{step}")
    runs.assert_identical(train(tmp_path), unbroken)
    assert (best_step(tmp_path), evaluated(tmp_path)) == (2, evaluated(unbroken))


@pytest.mark.parametrize(
    "change",
    [
        "checkpoint.best.mode=min",
        "reward.sources.0.weight=0.5",
        "reward.sources.0.where={prompt: [after one comes, after two comes]}",
        pytest.param("rollout.temperature=0.5", marks=pytest.mark.slow),
    ],
)
def test_a_best_model_by_another_measure_is_kept_aside(unbroken, tmp_path, change):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    patch = ["checkpoint.allow_changes=true", "eval.patience=9", change]
    assert best_step(train(tmp_path, *patch, values=[*VALUES[:6], 2])) == 6
    assert json.loads((tmp_path / "best_1" / "best.json").read_text())["step"] == 2


def test_a_source_that_is_only_called_otherwise_keeps_the_best(unbroken, tmp_path):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    assert best_step(train(tmp_path, "eval.patience=9", "reward.sources.0.in_process=true", values=[2] * 7)) == 2


@pytest.mark.parametrize("stop_at", [None, 2])
def test_patience_waits_for_a_frozen_actor(tmp_path, stop_at):
    settings, values = ["critic.pretrain_steps=3", "eval.patience=2"], [1] * 7
    if stop_at:
        with pytest.raises(Stop):
            train(tmp_path, *settings, stop_at=stop_at, values=values)
    assert evaluated(train(tmp_path, *settings, values=values)) == [0, 1, 2, 3, 4, 5]


def test_an_evaluation_without_scores_is_waited_out(tmp_path, capsys):
    values = [None, None, 1]
    assert not (train(tmp_path, "steps=1", values=values) / "best").exists()
    assert "No best model" in capsys.readouterr().out
    assert best_step(train(tmp_path, "steps=2", values=values)) == 2


def test_a_misspelt_metric_on_resuming_loses_nothing(unbroken, tmp_path):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    with pytest.raises(UsageError, match="Did you mean eval/score/mean"):
        train(tmp_path, "checkpoint.best.metric=eval/score/maen")
    assert best_step(tmp_path) == 2 and not (tmp_path / "best_1").exists()


@pytest.mark.slow
def test_all_ranks_stop_together(unbroken, tmp_path, ranks):
    ranks.run(4, train, tmp_path, "parallel.tp=2", "steps=3")
    ranks.run(2, train, tmp_path)
    assert (best_step(tmp_path), evaluated(tmp_path)) == (2, evaluated(unbroken))
    torch.testing.assert_close(runs.weights(tmp_path / "best"), runs.weights(unbroken / "best"), rtol=0, atol=1e-5)
