"""What a user's own estimator and loss are given, and how they are named."""

from functools import partial
from statistics import fmean

import pytest
import torch

from rlhf_trainer import UsageError, train
from rlhf_trainer.config.loader import load_config
from tests.support import plain
from tests.support.runs import assert_same_run, scorer
from tests.support.toy import train_toy

GRPO = {
    "algorithm": "grpo",
    "rollout.samples_per_prompt": 2,
    "update.minibatches": 2,
    "reward.sources": [scorer("uneven", weight=2.0), scorer("patchy")],
}


def clip_with_bonus(logp, old_logp, advantages, entropy, log_metric, step, scores, finish_reason, bonus):
    log_metric("entropy", entropy)
    log_metric("facts", 100 * step + 10 * (finish_reason == "length") + scores["uneven"] + (scores["patchy"] or 0))
    ratio = (logp - old_logp).exp()
    return torch.maximum(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2)) - bonus * entropy


def grpo_of_sources(scores, groups, mask, entropy, sampler_logp, finish_reason, step, log_metric, weights):
    log_metric("entropy", entropy[mask])
    log_metric("facts", step + sampler_logp.sum() + finish_reason.count("length"))
    totals = sum(weight * scores[name].nan_to_num() for name, weight in weights.items()).view(-1, 2)
    return ((totals - totals.mean(1, keepdim=True)) / (totals.std(1, correction=0, keepdim=True) + 1e-4)).flatten()


HOOKS = {
    "loss.policy": f"{__name__}:clip_with_bonus",
    "loss.kwargs": {"bonus": 0.3},
    "advantage.estimator": f"{__name__}:grpo_of_sources",
    "advantage.kwargs": {"weights": {"uneven": 2.0, "patchy": 1.0}},
}


def test_functions_that_spell_out_the_built_in_ones_train_alike(lab):
    run, built_in = lab.run(GRPO | HOOKS), lab.run(GRPO | {"loss.entropy_coef": 0.3})
    for ours, theirs in zip(run.metrics, built_in.metrics, strict=True):
        assert ours["actor/grad_norm"] == pytest.approx(theirs["actor/grad_norm"], rel=1e-4)
    torch.testing.assert_close(run.weights(), built_in.weights(), rtol=0, atol=1e-6)


def test_they_get_the_steps_facts_and_log_their_means(lab):
    run = lab.run(GRPO | HOOKS)
    for step, metrics in enumerate(run.metrics, 1):
        lines = run.rollout(step)
        cut = [line["finish_reason"] == "length" for line in lines]
        values = [sum(line["rewards"].values()) for line in lines]
        assert 0 < sum(cut) < len(lines) and not all("patchy" in line["rewards"] for line in lines)
        assert metrics["loss/facts"] == pytest.approx(100 * step + 10 * fmean(cut) + fmean(values))
        sampled = sum(sum(line["sampler_logprobs"]) for line in lines)
        assert metrics["advantage/facts"] == pytest.approx(step + sampled + sum(cut))
    _, entropies = plain.token_statistics(plain.language_model(lab.model()), run.rollout(1), 0.8)
    assert run.metrics[0]["advantage/entropy"] == pytest.approx(torch.cat(entropies).mean().item(), rel=1e-4)


@pytest.mark.parametrize(
    "layout", [{"dp": 2, "tp": 2}, pytest.param({"cp": 2, "pp": 2}, marks=pytest.mark.slow)], ids=str
)
def test_they_are_the_same_on_any_layout(lab, layout):
    assert_same_run(lab.run(GRPO | HOOKS, **layout), lab.run(GRPO | HOOKS))


def varied(completion_ids):
    return [float(sum(ids)) for ids in completion_ids]


def test_python_may_pass_plain_callables_and_resume_with_them(tmp_path):
    seen = []

    def centred(rewards, scale, step=0.25):
        seen.append((scale, step))
        return scale * (rewards.sum(1) - rewards.sum(1).mean())

    settings = {
        "advantage": {"estimator": partial(centred, scale=2.0)},
        "loss": {"policy": lambda logp, advantages: -advantages * logp},
        "rollout": {"prompts_per_step": 6, "max_new_tokens": 3},
        "checkpoint": {"every": 1},
    }
    for steps in (1, 2):
        (metrics,) = train_toy(tmp_path, settings | {"steps": steps}, rewards=[varied])
        assert metrics["actor/grad_norm"] > 0
    assert seen == [(2.0, 0.25)] * 2  # a parameter with a value of its own is not the trainer's
    with pytest.raises(UsageError, match="centred was passed from Python"):
        train(load_config(tmp_path / "config.yaml"), rewards=[varied], dataset=[{"prompt": "one"}])


def test_a_secret_argument_is_not_written_and_can_come_from_the_environment(tmp_path, monkeypatch):
    given = []

    def estimator(rewards, api_key):
        given.append(api_key)
        return rewards

    def loss(logp, advantages, api_key):
        given.append(api_key)
        return -advantages * logp

    def step(number, api_key):
        settings = {
            "steps": number,
            "advantage": {"estimator": estimator, "kwargs": {"api_key": api_key}},
            "loss": {"policy": loss, "kwargs": {"api_key": api_key}},
            "rollout": {"prompts_per_step": 6, "max_new_tokens": 3},
            "checkpoint": {"every": 1},
        }
        given.clear()
        train_toy(tmp_path, settings, rewards=[varied])
        assert len(given) > 1 and set(given) == {"sesame-1234"}
        assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"sesame" in path.read_bytes()]

    step(1, "sesame-1234")
    assert load_config(tmp_path / "config.yaml").loss.kwargs == {"api_key": "${RLHF_LOSS_API_KEY}"}
    with pytest.raises(UsageError, match=r"advantage\.kwargs\.api_key uses the environment variable HOOK_KEY"):
        step(2, "${HOOK_KEY}")
    monkeypatch.setenv("HOOK_KEY", "sesame-1234")
    step(2, "${HOOK_KEY}")


def test_a_token_id_is_no_secret_and_text_is_no_metric(tmp_path):
    loss = {"policy": lambda logp, log_metric, token: log_metric("kind", "text") or logp, "kwargs": {"token": 5}}
    with pytest.raises(UsageError, match="log_metric takes numbers, and 'kind' is a str"):
        train_toy(tmp_path, {"loss": loss, "rollout": {"max_new_tokens": 3}}, rewards=[varied])
    assert load_config(tmp_path / "config.yaml").loss.kwargs == {"token": 5}


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        ({"policy": lambda logp, beta: logp}, "missing a required argument: 'beta'"),
        ({"policy": lambda logp: logp, "kwargs": {"bta": 1}}, "unexpected keyword argument 'bta'"),
        ({"policy": lambda logp: logp, "kwargs": {"logp": 1}}, "which the trainer passes itself"),
        ({"kwargs": {"beta": 1}}, "loss.kwargs has no effect"),
    ],
)
def test_arguments_that_do_not_fit_are_refused_before_anything_is_written(tmp_path, loss, message):
    with pytest.raises(UsageError, match=message):
        train_toy(tmp_path, {"loss": loss}, rewards=[varied])
    assert not list(tmp_path.iterdir())
