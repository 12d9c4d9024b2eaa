import re

import pytest

from rlhf_trainer.tracking.health import Health
from tests.tracking.samples import healthy, log_steps, make_config

GROUPS = {"algorithm": "grpo"}
LAG = {"rollout": {"lag": 2}}


def flat(step):
    return {f"critic/score/{name}": 0.0 for name in ("mean", "min", "max")}


def off_policy(masked):
    return lambda _: {"correction/ess": 0.3, "correction/masked": masked}


FAILURES = [
    ("KL is running away", "kl.reward_coef", {}, lambda step: {"kl/sequence": 3.0 * step}),
    ("KL is running away", "kl.loss_coef", GROUPS, lambda step: {"kl/sequence": 3.0 * step}),
    ("Entropy is collapsing", "loss.entropy_coef", {}, lambda step: {"actor/entropy": 4 * 0.8**step}),
    ("Most responses are cut off", "rollout.max_new_tokens", {}, lambda _: {"response_length/clip_ratio": 0.9}),
    (
        "256 tokens, or of 9 in one turn",
        "rollout.max_turn_tokens",
        {"rollout": {"environment": "game.py:Game", "max_turn_tokens": 9}},
        lambda _: {"response_length/clip_ratio": 0.9},
    ),
    (
        "left out of the actor's loss",
        "rollout.stop, or turn off loss.mask_truncated",
        {"loss": {"mask_truncated": True}},
        lambda _: {"response_length/clip_ratio": 0.9},
    ),
    ("explains nothing", "or critic.coef", {"critic": {"shared": True}}, lambda _: {"critic/vf_explained_var": 0.0}),
    ("no variance", "rollout.samples_per_prompt", GROUPS, lambda _: {"reward/flat_groups": 1.0}),
    ("no variance", "reward.sources", {}, flat),
    ("critic explains nothing", "Raise critic.lr", {}, lambda _: {"critic/vf_explained_var": 0.0}),
    ("critic explains nothing", "for 50 steps", {}, lambda _: {"critic/vf_explained_var": 0.01}),
    ("critic explains nothing", "Lower critic.lr", {}, lambda _: {"critic/vf_explained_var": -9.0}),
    ("drifting apart", "loss.sampler_correction", {}, lambda _: {"training/rollout_probs_diff_mean": 0.03}),
    (
        "drifting apart",
        "Set loss.sampler_correction: 2, or lower rollout.lag.",
        LAG | {"loss": {"sampler_correction": None}},
        lambda _: {"training/rollout_probs_diff_mean": 0.03},
    ),
    ("worth only 30% of as many fresh ones", "biased. Lower rollout.lag or optimizer.lr.", LAG, off_policy(0)),
    ("40% of their tokens are masked", "optimizer.lr, or widen loss.sampler_mask.", LAG, off_policy(0.4)),
    (
        "too far off-policy",
        "biased. Sample and train in float32, or set loss.sampler_level: token.",
        {"loss": {"sampler_correction": 2, "sampler_level": "sequence"}},
        off_policy(0),
    ),
    (
        "rising with length alone",
        "reward.length_penalty",
        {},
        lambda step: {"response_length/mean": 10.0 + step, "reward/length_correlation": 0.9},
    ),
]


def warnings(change, keys):
    health = Health(make_config(**keys))
    return [text for step in range(1, 61) for text in health.observe(healthy(step) | change(step))]


@pytest.mark.parametrize(("words", "key", "keys", "change"), FAILURES)
def test_each_failure_gives_its_own_warning_once_and_names_real_keys(words, key, keys, change):
    (text,) = warnings(change, keys)
    assert words in text and key in text
    for section, name in re.findall(r"\b([a-z]+)\.([a-z_]+)", text):
        assert name in make_config().model_dump()[section]


@pytest.mark.parametrize(
    ("keys", "change"),
    [
        ({}, lambda _: {}),
        ({}, lambda _: {"kl/sequence": 60.0, "response_length/mean": 2000.0}),
        ({"kl": {"target": 30}}, lambda _: {"kl/sequence": 35.0}),
        ({}, lambda _: {"actor/entropy": 0.05}),
        ({}, lambda step: {"critic/vf_explained_var": 0.01 * (step % 3 - 1)} if step <= 40 else {}),
        ({}, lambda _: {"reward/length_correlation": 0.9, "response_length/mean": 20.0}),
        ({}, lambda step: {"reward/length_correlation": 0.9, "response_length/mean": step, "critic/score/mean": -step}),
        ({}, lambda _: {"training/rollout_probs_diff_mean": 0.004}),
        ({"loss": {"sampler_correction": 2}}, lambda _: {"training/rollout_probs_diff_mean": 0.03}),
        (LAG, lambda _: {"correction/ess": 0.6, "correction/masked": 0.1, "training/rollout_probs_diff_mean": 0.03}),
        (GROUPS, lambda _: {"reward/flat_groups": 0.9}),
        ({"algorithm": "distill"}, flat),
    ],
)
def test_healthy_runs_give_no_warning(keys, change):
    assert warnings(change, keys) == []


@pytest.mark.parametrize(("words", "key", "keys", "change"), FAILURES)
def test_one_bad_step_gives_no_warning(words, key, keys, change):
    assert warnings(lambda step: change(step) if step == 30 else {}, keys) == []


@pytest.mark.parametrize("resumed", [2, 4, 6])
def test_a_resumed_run_warns_as_an_unbroken_one_does(tmp_path, capsys, resumed):
    def metrics(step):
        return {"actor/entropy": 4.0 if step < 3 else 0.01}

    log_steps(tmp_path, range(1, resumed + 1), total=20, metrics=metrics)
    log_steps(tmp_path, range(resumed + 1, 12), total=20, resumed=resumed, metrics=metrics)
    lines = capsys.readouterr().out.splitlines()
    assert [lines[i - 1][:7] for i, line in enumerate(lines) if "Entropy is collapsing" in line] == ["step  5"]
