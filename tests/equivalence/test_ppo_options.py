"""The critic's λ, a shared critic, masked samples, the KL limit and a moving reference, against the plain trainer."""

import pytest

from rlhf_trainer.run.start import evaluate
from tests.equivalence import patches
from tests.support.runs import FULL_PPO, assert_matches_plain

SEPARATE = FULL_PPO | {
    "steps": 4,
    "rollout.samples_per_prompt": 2,
    "advantage.lam": 0.6,
    "advantage.critic_lam": 1.0,
    "advantage.length_alpha": 0.5,
    "loss.mask_truncated": True,
    "update.max_kl": 0.02,
    "reference.sync_every": 2,
}
# The head and the trunk take different numbers of steps, which shows in Adam's bias correction and in the decay.
SHARED = SEPARATE | {
    "critic.shared": True,
    "critic.coef": 0.7,
    "critic.pretrain_steps": 1,
    "optimizer.weight_decay": 0.05,
    "update.max_grad_norm": 2.0,
}
REACHED = {"length lam", "fixed lam", "some masked", "max kl", "value clip"}


@pytest.mark.parametrize("layout", [{}, {"dp": 2, "tp": 2}], ids=["alone", "2x2"])
@pytest.mark.parametrize("settings", [SEPARATE, SHARED], ids=["separate", "shared"])
def test_all_options_match_the_plain_trainer(lab, settings, layout):
    run = lab.run(settings, **layout)
    assert assert_matches_plain(run).reached >= REACHED
    last = run.metrics[-1]
    assert min(row.get("actor/updates", 4) for row in run.metrics) < last["critic/updates"] == 4
    assert run.metrics[2]["kl/sequence"] == 0 != last["kl/sequence"]


@pytest.mark.parametrize("shared", [False, True])
def test_a_minibatch_of_truncated_samples_trains_only_the_critic(lab, shared):
    settings = {"loss.mask_truncated": True, "rollout.max_new_tokens": 4, "update.minibatches": 5}
    run = lab.run(settings | {"critic.shared": shared, "critic.lr": 0.2})
    assert "all masked" in assert_matches_plain(run).reached
    assert all(row["actor/updates"] < row["critic/updates"] == 5 for row in run.metrics)


def test_truncated_samples_count_in_their_groups_but_in_no_denominator(lab):
    run = lab.run({"algorithm": "grpo", "loss.mask_truncated": True, "loss.sampler_correction": 2.0})
    assert "some masked" in assert_matches_plain(run).reached


def test_the_reference_of_dpo_follows_the_actor(lab):
    run = lab.run({"algorithm": "dpo", "steps": 4, "reference.sync_every": 2})
    assert_matches_plain(run)
    assert [row["train/margin"] == 0 for row in run.metrics] == [True, False, True, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"dp": 2, "backend": "deepspeed", "zero_stage": 2},
        {"dp": 2, "tp": 2, "backend": "deepspeed", "zero_stage": 3},
        {"dp": 2, "backend": "deepspeed", "zero_stage": 0},
        {"cp": 2, "pp": 2},
        {"tp": 2, "sequence": True, "offload": True},
        {"dp": 4, "replicas": 2},
    ],
    ids=str,
)
def test_a_shared_critic_and_a_moving_reference_work_on_every_axis(lab, layout):
    assert_matches_plain(lab.run(SHARED | {"update.microbatch_tokens": 32}, **layout))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "layout"),
    [
        ({"loss.policy": "gspo", "loss.sampler_correction": 2.0}, {"cp": 2}),
        ({"rollout.lag": 1}, {"dp": 2}),
    ],
    ids=str,
)
def test_a_shared_critic_works_with_other_losses(lab, changes, layout):
    settings = SHARED | changes | {"loss.ptx_coef": 0.2, "data.ptx": lab.data}
    assert_matches_plain(lab.run(settings, patch=patches.observations, **layout))


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gpt2", "gemma3", "granite"])
def test_a_shared_critic_is_exported_from_other_architectures(lab, arch):
    """With a tied head, with a vision tower, and with scaled logits."""
    assert_matches_plain(lab.run({"model.name": lab.model(arch), "critic.shared": True, "critic.lr": 0.2}))


@pytest.mark.slow
def test_frozen_layers_and_added_tokens_are_synced_and_exported(lab):
    settings = SHARED | {"model.freeze": ["*.layers.0.*"], "model.added_tokens": ["<new>"], "checkpoint.every": 4}
    settings |= {"data.eval": lab.data}
    run = lab.run(settings, dp=2)
    assert [row["kl/sequence"] == 0 for row in run.metrics[3:]] == [True, False]
    assert evaluate(run.config, str(run.folder / "final"))["eval/score/mean"] == run.metrics[4]["eval/score/mean"]


@pytest.mark.slow
def test_experts_may_be_spread(lab):
    lab.compare_layout(SHARED | {"model.name": lab.model("qwen3_moe")}, dp=2, ep=2)


@pytest.mark.slow
def test_adapters_are_shared_and_synced(lab):
    settings = SHARED | {"model.lora": {"rank": 4}, "optimizer.weight_decay": 0, "update.max_kl": None}
    first = lab.run(settings | {"steps": 1})
    assert_matches_plain(lab.run(settings, dp=2), first.folder / "final" / "adapter")
