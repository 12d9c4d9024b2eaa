"""Metrics for each held-out set and source, and the saved samples that they come from."""

import json
import math
from itertools import combinations
from pathlib import Path
from statistics import fmean, stdev

import pytest

from rlhf_trainer import UsageError
from rlhf_trainer.config.schema import DataConfig
from rlhf_trainer.data.held_out import HeldOut
from rlhf_trainer.rollout.source import Score
from rlhf_trainer.run.start import evaluate
from rlhf_trainer.steps.eval_metrics import Attempt, describe_attempts, pass_at_k
from tests.support.plain import read_lines
from tests.support.runs import scorer
from tests.support.toy import TOY, train_toy


@pytest.fixture(scope="module")
def settings(lab):
    short = Path(lab.data).with_name("short.jsonl")
    short.write_text("".join(json.dumps({"prompt": word}) + "\n" for word in ("sun", "moon")))
    return {
        "steps": 1,
        "data.eval": [{"path": lab.data, "title": "long"}, str(short)],
        "reward.sources": [scorer("rare", name="right"), scorer("constant", name="format", kwargs={"value": 1})],
        "eval": {"samples_per_prompt": 6, "max_prompts": 7, "pass_source": "right", "max_new_tokens": 13},
    }


def samples_of(run, step):
    return read_lines(run.folder / "evals" / f"step_{step:06}.jsonl")


def test_every_metric_follows_from_the_saved_samples(lab, settings):
    run = lab.run(settings)
    for step, metrics in enumerate(run.metrics):
        lines = samples_of(run, step)
        assert [line["title"] for line in lines] == ["long"] * 30 + ["short"] * 12
        assert max(len(line["response_ids"]) for line in lines) == 13
        expected = {}
        for scope, own in (("eval", lines), ("eval/long", lines[:30]), ("eval/short", lines[30:])):
            right = [line["rewards"]["right"] for line in own]
            groups = [right[start : start + 6] for start in range(0, len(own), 6)]
            found = {
                "score/mean": fmean(right) + 1,
                "score/stderr": stdev(map(fmean, groups)) / math.sqrt(len(groups)),
                "reward/right/mean": fmean(right),
                "reward/right/stderr": stdev(map(fmean, groups)) / math.sqrt(len(groups)),
                "reward/format/mean": 1,
                "reward/format/stderr": 0,
                "kl/sequence": fmean(sum(line["sampler_logprobs"]) - sum(line["ref_logprobs"]) for line in own),
                "response_length/mean": fmean(len(line["response_ids"]) for line in own),
                "response_length/clip_ratio": fmean(line["finish_reason"] == "length" for line in own),
                "unscored": 0,
            }
            for k in (1, 2, 4, 6):
                rates = [fmean(map(max, combinations(group, k))) for group in groups]
                found |= {f"pass@{k}": fmean(rates), f"pass@{k}_stderr": stdev(rates) / math.sqrt(len(rates))}
            expected |= {f"{scope}/{name}": value for name, value in found.items()}
        assert {k: v for k, v in metrics.items() if k.startswith("eval/")} == pytest.approx(expected, abs=1e-5)
        assert 0 < metrics["eval/pass@1"] < metrics["eval/pass@4"]


def test_two_by_two_ranks_give_the_same_metrics_and_samples(lab, settings):
    run = lab.compare_layout(settings, dp=2, tp=2)
    ours, theirs = ([(s["title"], s["response_ids"]) for s in samples_of(r, 1)] for r in (run, lab.run(settings)))
    assert ours == theirs


def test_eval_writes_its_samples_and_takes_a_top_p(lab, settings, tmp_path):
    def responses(name, **changes):
        config = lab.run(settings).config
        evaluate(config.model_copy(update={"eval": config.eval.model_copy(update=changes)}), None, tmp_path / name)
        return [line["response_ids"] for line in read_lines(tmp_path / name)]

    logged = [line["response_ids"] for line in samples_of(lab.run(settings), 0)]
    assert responses("same") == logged != responses("narrow", top_p=1e-6) == responses("greedy", temperature=0)


def test_offline_sets_have_their_own_losses(lab, settings):
    first = lab.run({"algorithm": "sft", "data.eval": [lab.data, lab.data], "eval.max_prompts": 3}).metrics[0]
    low, high = sorted([first["eval/rows/loss"], first["eval/rows_2/loss"]])
    assert low < first["eval/loss"] < high


def test_samples_that_the_deciding_source_skips_count_in_no_pass_rate():
    def attempt(**sources):
        return Attempt(Score(1.0, 1.0, 0.0, sources) if sources else None, 1, False, None)

    groups = [[attempt(math=1.0), attempt()], [attempt(code=0.0), attempt(code=1.0)], [attempt(style=1.0)] * 2]
    metrics = describe_attempts(groups, ["math", "code"])
    assert (metrics["pass@1"], metrics["pass@2"], metrics["unscored"]) == (0.75, 1, 1)
    assert "pass@1" not in describe_attempts(groups, None)
    assert pass_at_k(2000, 1, 1000) == 0.5


class Rows:
    def __init__(self, sizes):
        self.source_sizes = sizes

    def __len__(self):
        return sum(self.source_sizes)


@pytest.mark.parametrize(
    ("limit", "taken"), [(None, [9, 2, 0, 30]), (12, [5, 2, 0, 5]), (25, [9, 2, 0, 14]), (1, [1, 1, 0, 1])]
)
def test_a_limit_takes_from_every_set(limit, taken):
    sets = DataConfig(eval=list("abcd")).eval
    held_out = HeldOut(Rows([9, 2, 0, 30]), sets, 4, limit)
    assert list(held_out.sets.values()) == [range(at, at + n) for at, n in zip((0, 9, 11, 11), taken, strict=True)]
    assert [row for _, batch in held_out.batches() for row in batch] == [r for s in held_out.sets.values() for r in s]


def test_default_titles_are_distinct_and_fit_in_a_metrics_name():
    paths = ["a/test.jsonl", "b/test.JSONL.gz", "openai/gsm8k", "d/*.csv", "reward.json", "aime 2025.v1.parquet"]
    sets = DataConfig(eval=[*paths, {"path": "x", "title": "gsm8k"}]).eval
    titles = ["test", "test_2", "gsm8k_2", "set", "reward_2", "aime_2025.v1", "gsm8k"]
    assert list(HeldOut(Rows([1] * 7), sets, 1, None).sets) == titles


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eval": {"pass_source": "lenght"}}, "no reward source 'lenght'. Did you mean length"),
        ({"eval": {"max_new_tokens": 9999}}, "Lower data.max_prompt_tokens or eval.max_new_tokens"),
        ({"eval": {"top_p": 0.5, "temperature": 0}}, "eval.top_p has no effect"),
        ({"eval": {"patience": 2, "every": 1}}, "Set both checkpoint.best and eval.every"),
        ({"checkpoint": {"best": {"metric": "kl/sequence"}}}, "Name a metric of the evaluation"),
        ({"checkpoint": {"best": {"metric": "eval/loss"}}}, "Add mode: min"),
        ({"checkpoint": {"best": {"metric": "eval/pass1"}}}, "no metric eval/pass1. Did you mean eval/pass@1"),
        ({"data": {"eval": [{"path": "a", "title": "x"}, {"path": "b", "title": "x"}]}}, "the title x is taken"),
    ],
)
def test_mistakes_are_named_before_step_1(tmp_path, changes, message):
    base = {"data": {"eval": str(TOY / "prompts.jsonl")}, "reward": {"sources": [{"builtin": "length"}]}}
    with pytest.raises(UsageError, match=message):
        train_toy(tmp_path, base | {"rollout": {"max_new_tokens": 2}} | changes)
