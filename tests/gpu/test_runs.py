"""Whole runs on a card, against the plain float64 trainer on the CPU. Two ranks share the card, and talk over NCCL."""

import math
import os
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

from rlhf_trainer.run import fast_paths
from tests.support.runs import FULL_PPO, assert_matches_plain, assert_same_run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA; run `make gpu-check`")

PPO = FULL_PPO | {"update.ppo_epochs": 1}
GRPO = {"algorithm": "grpo", "rollout.samples_per_prompt": 4, "rollout.prompts_per_step": 2}


@contextmanager
def without_fallbacks():
    """In the process that trains, since pytest does not capture what the ranks print."""
    problems, problem = [], fast_paths._problem

    def noting(name, *rest):
        problems.append((name, problem(name, *rest)))
        return problems[-1][1]

    with patch.object(fast_paths, "_problem", noting):
        yield
    assert not any(found for _, found in problems), problems


@contextmanager
def sharing_a_card():
    """NCCL refuses two ranks on one card, unless it takes them for two hosts."""
    os.environ.update(NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo", LOCAL_RANK="0")
    with without_fallbacks():
        yield


@pytest.fixture(autouse=True)
def no_path_falls_back():
    with without_fallbacks():
        yield


@pytest.mark.parametrize("arch", ["qwen3", "gpt2", "gemma3", "gpt_oss", "deepseek_v3", "qwen3_next", "bloom"])
def test_float32_is_the_plain_trainer(lab, arch):
    assert_matches_plain(lab.run(PPO | {"model.name": lab.model(arch)}))


@pytest.mark.parametrize("layout", [{"tp": 2, "sequence": True}, {"dp": 2}, {"dp": 2, "offload": True}], ids=str)
def test_two_ranks_are_one(lab, layout):
    settings = PPO | {
        "model.name": lab.model("qwen3"),
        "rollout.top_p": 0.9,
        "update.microbatch_tokens": 40,
        "model.activation_checkpointing": True,
    }
    assert_same_run(lab.run(settings, patch=sharing_a_card, **layout), lab.run(settings))


@pytest.mark.parametrize(
    ("arch", "settings", "layout"),
    [
        ("qwen3", {"model.lora.rank": 4}, {}),
        ("qwen3", {}, {"offload": True}),
        ("qwen3_moe", {"model.replay_routing": True, "model.lora.rank": 4}, {}),
        ("gpt_oss", {"model.replay_routing": True}, {"tp": 2, "patch": sharing_a_card}),
        ("qwen3_5", {}, {}),
    ],
)
def test_in_bfloat16_the_trainer_agrees_with_the_sampler(lab, arch, settings, layout):
    run = lab.run(GRPO | settings | {"model.name": lab.model(arch), "model.dtype": "bfloat16"}, **layout)
    for metrics in run.metrics:
        assert all(map(math.isfinite, metrics.values())) and metrics["actor/grad_norm"] > 0
        assert metrics["training/rollout_probs_diff_max"] < 0.01
        assert "model.replay_routing" not in settings or metrics["moe/routing_agreement"] == 1
