"""The CUDA branches, on a pretend device. Triton's interpreter is slow, so the runs are very short."""

import os
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from rlhf_trainer import train
from rlhf_trainer.generation import paged_runner
from rlhf_trainer.generation.model import InferenceModel
from rlhf_trainer.generation.sampler import Sampling
from rlhf_trainer.parallel.mesh import open_mesh
from rlhf_trainer.run import fast_paths, performance
from rlhf_trainer.steps import objectives
from rlhf_trainer.verify import layouts
from rlhf_trainer.verify.replay import record_steps
from tests.kernels.helpers import ALL, REQUESTS, TERM, generate, load, make_engine, microbatch
from tests.support.ranks import RankPool
from tests.support.runs import FULL_PPO, Lab, Run, assert_same_run

pytest.importorskip("triton", reason="needs Triton, which comes with torch's CUDA builds for Linux")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real card")

SHORT = {"rollout.prompts_per_step": 2, "rollout.max_new_tokens": 3}
PPO = SHORT | FULL_PPO | {"update.ppo_epochs": 1, "update.minibatches": 1}
GRPO = SHORT | {"algorithm": "grpo", "rollout.prompts_per_step": 1, "rollout.samples_per_prompt": 3}


@pytest.fixture(scope="module")
def own_ranks():
    pool = RankPool()
    yield pool
    pool.close()


@pytest.fixture(scope="module")
def card_lab(tmp_path_factory, own_ranks, tiny_model):
    return Lab(tmp_path_factory.mktemp("card"), own_ranks, tiny_model, apart=True)


def small(lab, arch):
    return {"model.name": lab.model(arch, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)}


@contextmanager
def probed_card():
    from tests.gpu.pretend import pretend_cuda

    os.environ["LOCAL_RANK"] = "0"
    strict = patch.object(fast_paths, "_problem", lambda name, probe, device: probe())  # no path may fall back
    quick = patch.object(performance, "_CUDA_MATRIX_SIZE", 64)  # in bfloat16, a card's size takes some CPUs minutes
    with pretend_cuda() as card, patch.object(paged_runner, "_SMALLEST_BATCH", 1), strict, quick:
        yield card


@contextmanager
def on_a_card():
    """Without the probes, which are slow."""
    with probed_card() as card, patch.object(fast_paths, "_problem", return_value=None):
        yield card


@pytest.mark.parametrize(
    ("arch", "settings", "layout"),
    [
        ("qwen3", PPO, {}),
        ("qwen3", GRPO | {"model.lora.rank": 2, "rollout.top_p": 0.9, "update.microbatch_tokens": 8}, {"dp": 2}),
        ("qwen3_moe", GRPO | {"model.replay_routing": True}, {"offload": True}),
        ("llama", PPO | {"model.activation_checkpointing": True}, {"tp": 2, "sequence": True}),
    ],
    ids=["ppo", "lora", "experts offloaded", "tp"],
)
def test_a_run_is_that_of_the_cpu(lab, card_lab, arch, settings, layout):
    settings = settings | small(lab, arch)
    assert_same_run(card_lab.run(settings, patch=on_a_card, **layout), lab.run(settings))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, {"dp": 2, "offload": True}], ids=str)
def test_a_shared_critic_and_a_moving_reference_are_those_of_the_cpu(lab, card_lab, layout):
    options = {"critic.shared": True, "reference.sync_every": 2, "update.minibatches": 2, "update.max_kl": 1e-6}
    settings = PPO | options | small(lab, "qwen3") | {"steps": 4, "critic.pretrain_steps": 1}
    assert_same_run(card_lab.run(settings, patch=on_a_card, **layout), lab.run(settings))


@pytest.mark.parametrize("card", [on_a_card, pytest.param(probed_card, marks=pytest.mark.slow)])
def test_bfloat16_stays_near_float32(lab, card_lab, card):
    settings = GRPO | small(lab, "qwen3") | {"steps": 1}
    run = card_lab.run(settings | {"model.dtype": "auto"}, patch=card)
    (ours,), (exact,) = run.metrics, lab.run(settings).metrics
    assert ours["training/rollout_probs_diff_max"] < 0.01 and ours["perf/mfu_peak"] > 0
    assert ours["actor/grad_norm"] == pytest.approx(exact["actor/grad_norm"], rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", [{"cp": 2, "pp": 2, "ep": 2}, {"dp": 4, "ep": 2, "replicas": 2}, {"pp": 2, "offload": True}], ids=str
)
def test_the_further_axes_are_those_of_the_cpu(lab, card_lab, layout):
    model = lab.model("qwen3_moe", num_attention_heads=2, num_key_value_heads=1, tie_word_embeddings=True)
    settings = GRPO | {"model.name": model, "model.replay_routing": True, "model.activation_checkpointing": True}
    assert_same_run(card_lab.run(settings, patch=on_a_card, **layout), lab.run(settings))


@pytest.mark.slow
def test_flash_attention_under_the_further_axes(lab, card_lab):
    model = lab.model("qwen3_moe", num_attention_heads=2, num_key_value_heads=1, tie_word_embeddings=True)
    settings = GRPO | {"model.name": model, "model.replay_routing": True, "steps": 1}
    run = card_lab.run(settings | {"model.dtype": "auto"}, patch=on_a_card, cp=2, pp=2, ep=2)
    (ours,), (exact,) = run.metrics, lab.run(settings).metrics
    assert ours["training/rollout_probs_diff_max"] < 0.01
    assert ours["actor/grad_norm"] == pytest.approx(exact["actor/grad_norm"], rel=0.05)


def _verify_in_bfloat16(config):
    with on_a_card(), patch.object(layouts, "_record", lambda c, layout, base: record_steps(layout.apply(c), base)):
        both = [layouts.Layout(1, config.parallel, bfloat16) for bfloat16 in (False, True)]
        return list(layouts.verify(config, both, 1, 1e-3))


def test_verify_compares_bfloat16_with_float32(lab, own_ranks):
    config = lab.run(PPO | small(lab, "qwen3")).config
    ((comparison,),) = own_ranks.run(1, _verify_in_bfloat16, config)
    assert comparison.passed and comparison.largest["log-probs"].size > 1e-3


def _resume(config):
    with on_a_card():
        train(config)


def test_a_resumed_run_is_an_unbroken_one(lab, card_lab, own_ranks):
    settings = PPO | small(lab, "qwen3")
    first = card_lab.run(settings | {"steps": 1, "checkpoint.every": 1}, patch=on_a_card)
    config = first.config.model_copy(update={"steps": 2})
    own_ranks.run(1, _resume, config)
    assert_same_run(Run(config), lab.run(settings))


@contextmanager
def left_on_the_host():
    with on_a_card(), patch.object(objectives, "upload", lambda tensor, _: tensor):
        yield


@contextmanager
def stale_pointers():
    take = InferenceModel.take
    with on_a_card(), patch.object(InferenceModel, "take", lambda self, new: (self.release(), take(self, new))):
        yield


@pytest.mark.parametrize(
    ("fault", "error", "text"),
    [(stale_pointers, AssertionError, "at step 2"), (left_on_the_host, RuntimeError, "same device")],
)
def test_a_planted_fault_shows(lab, card_lab, fault, error, text):
    settings = PPO | small(lab, "qwen3")
    with pytest.raises(error, match=text):
        assert_same_run(card_lab.run(settings, patch=fault), lab.run(settings))


def _count(folder, tp):
    """What the device is asked to do in each piece of work."""
    counts = {}

    def measure(name, work):
        before = card.counts.copy()
        work()
        counts[name] = card.counts - before

    with on_a_card() as card, open_mesh(tp, 60) as mesh:
        actor, requests = load(folder, mesh, "bfloat16", ALL), [replace(REQUESTS[4], max_new_tokens=3)]
        engine = make_engine(actor, kept_tokens=10_000)
        measure("first rollout", lambda: generate(engine, requests=requests))
        actor.update([TERM], lr=0.01)
        measure("second rollout", lambda: generate(engine, requests=requests))
        measure("micro-batch", lambda: microbatch(actor))
        with engine.open(Sampling(), 1, 8) as scheduler, torch.no_grad():
            scheduler.submit(requests[0])
            scheduler.advance()
            measure("decode step", lambda: scheduler._runner._step(1))
    return counts


def test_launches_waits_and_captures(lab, own_ranks):
    shapes = {"num_attention_heads": 2, "num_key_value_heads": 1}
    (one,), (two,) = (own_ranks.run(1, _count, lab.model("qwen3", num_hidden_layers=n, **shapes), 1) for n in (1, 2))
    assert two["decode step"]["launches"] - one["decode step"]["launches"] == 11
    assert two["decode step"]["waits"] == two["micro-batch"]["waits"] == 0 < two["second rollout"]["waits"]
    assert two["second rollout"]["captures"] == 0 < two["first rollout"]["captures"]
    assert two["second rollout"]["replays"] == 2


def test_tensor_parallel_ranks_replay_graphs(lab, own_ranks):
    for counts in own_ranks.run(2, _count, small(lab, "qwen3")["model.name"], 2):
        assert counts["first rollout"]["replays"] == 1 and counts["decode step"]["waits"] == 0
