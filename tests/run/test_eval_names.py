"""The names of an evaluation's metrics are known before any weights load."""

import json
from contextlib import closing

import pytest

from rlhf_trainer import UsageError, train
from rlhf_trainer.config.loader import load_config
from rlhf_trainer.parallel.mesh import Mesh
from rlhf_trainer.run.inputs import Inputs
from rlhf_trainer.run.start import evaluate

SETS = ["data.train=a.jsonl", "data.eval=[a.jsonl, b.jsonl]"]
ONLINE = ["rollout.max_new_tokens=2", "eval.samples_per_prompt=6"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for title in "ab":
        answers = {"set": title, "label": "two", "completion": " two", "chosen": " two", "rejected": " six"}
        rows = [json.dumps({"prompt": f"after {word} comes"} | answers) for word in ("one", "three")]
        (tmp_path / f"{title}.jsonl").write_text("\n".join(rows))


def config(*overrides):
    return load_config("debug", [*SETS, *overrides])


@pytest.mark.parametrize(
    "settings",
    [
        ONLINE,
        [*ONLINE, "eval.temperature=0"],
        [*ONLINE, "algorithm=dapo", "reward.sources=[{builtin: length}, {builtin: regex, pattern: o}]"],
        *([f"algorithm={name}"] for name in ("sft", "dpo", "simpo", "reward")),
    ],
)
def test_they_are_those_of_a_real_evaluation(settings):
    with closing(Inputs(config(*settings), Mesh())) as inputs:
        assert inputs.eval_metric_names() == list(evaluate(config(*settings)))


@pytest.mark.parametrize("metric", ["eval/c/pass@1", "eval/a/pass@3", "eval/pass@8", "eval/reward/other/mean"])
def test_a_best_metric_that_is_not_among_them_is_refused(metric):
    with pytest.raises(UsageError, match=f"has no metric {metric}.*eval/b/pass@6"):
        Inputs(config(*ONLINE, f"checkpoint.best.metric={metric}"), Mesh())


def test_one_that_depends_on_the_samples_is_refused_by_the_first_evaluation():
    sources = "reward.sources=[{builtin: length, where: {set: a}}, {builtin: regex, pattern: o}]"
    with pytest.raises(UsageError, match="eval/b/reward/length/mean, which the evaluation did not give"):
        train(config(*ONLINE, sources, "checkpoint.best.metric=eval/b/reward/length/mean"))
