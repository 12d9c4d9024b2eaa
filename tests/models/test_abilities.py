"""Each of a model's abilities can be switched off alone."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from transformers import AttentionInterface, AutoConfig

from rlhf_trainer import UsageError
from rlhf_trainer.generation.lockstep import LockstepRunner
from rlhf_trainer.models import attention, reading, spec, weights
from rlhf_trainer.models.network import Network
from rlhf_trainer.models.proof import find_abilities, prove
from rlhf_trainer.models.recurrence import PackedRecurrence
from rlhf_trainer.packing import Segment
from tests.support.runs import assert_matches_plain, assert_same_run

FALLBACKS = {
    "packing": (Network, "_padded_hidden_states"),
    "batched_decoding": (LockstepRunner, "decode"),
    "loading_by_layer": (weights, "_read_whole"),
}


@contextmanager
def without(ability):
    """Switches one ability off for every model, and requires that its fallback runs and no other."""
    with ExitStack() as stack:
        changed = mock.patch.object(
            reading, "find_abilities", lambda *c: replace(find_abilities(*c), **{ability: False})
        )
        stack.enter_context(changed)
        spies = {
            name: stack.enter_context(mock.patch.object(owner, leaf, autospec=True, side_effect=getattr(owner, leaf)))
            for name, (owner, leaf) in FALLBACKS.items()
        }
        yield
    assert {name for name, spy in spies.items() if spy.called} == {ability} & FALLBACKS.keys()


@pytest.fixture
def settings(lab):
    """Two ranks split the five query heads unevenly, and each has a copy of the one KV head."""
    return {"model.name": lab.model("qwen2"), "algorithm": "grpo", "rollout.samples_per_prompt": 2, "steps": 1}


@pytest.mark.parametrize("ability", FALLBACKS)
def test_a_fallback_gives_the_same_run_under_tensor_parallelism(lab, settings, ability):
    assert_same_run(lab.run(settings, patch=partial(without, ability), tp=2, sequence=True), lab.run(settings))


def test_recurrent_layers_are_split_without_packing_too(lab, settings):
    settings |= {"model.name": lab.model("qwen3_5_text")}
    assert_same_run(lab.run(settings, patch=partial(without, "packing"), tp=2, sequence=True), lab.run(settings))


def test_without_tensor_parallelism_the_rest_stays(lab, settings):
    assert_same_run(lab.run(settings, patch=partial(without, "tensor_parallelism")), lab.run(settings))


@pytest.mark.parametrize(
    ("ability", "tp", "message"),
    [
        ("tensor_parallelism", 2, "qwen2 model, which trains at parallel.tp=1 only"),
        ("fused_head", 1, r"qwen2\).*fused head"),
    ],
)
def test_without_a_fallback_the_model_is_refused_by_name(tiny_model, ability, tp, message):
    with without(ability), pytest.raises(UsageError, match=message):
        spec.check_layout(reading.read_spec(tiny_model("qwen2"), "model.name"), tp)


def test_a_head_is_checked_on_the_weights_where_no_miniature_runs(tiny_model, monkeypatch):
    capped = reading.read_spec(tiny_model("gemma2"), "model.name")  # first, since its result is remembered
    monkeypatch.setattr("rlhf_trainer.models.proof.shrink", lambda *_: 1 / 0)
    capped = replace(capped, abilities=prove(capped.hf_config))
    assert capped.abilities.fused_head is None and "ZeroDivisionError" in capped.abilities.reasons["packing"]
    monkeypatch.setattr("rlhf_trainer.models.network.find_logit_transform", lambda _: (1.0, None))
    network = Network(replace(capped, abilities=replace(capped.abilities, loading_by_layer=True)))
    with pytest.raises(UsageError, match=r"gemma2\).*fused head"):
        weights.InitialWeights(network)("body.norm.weight", network.shards["body.norm.weight"])


def leaking_state(monkeypatch):
    """All packed samples are taken for one sequence."""
    build = PackedRecurrence.__init__

    def as_one(self, segments, device, keep=None):
        build(self, segments if keep else [Segment(0, sum(segment.length for segment in segments))], device, keep)

    monkeypatch.setattr(PackedRecurrence, "__init__", as_one)


def dropped(*names):
    def plant(monkeypatch):
        def attend(*args, **kwargs):
            return attention._delegate(*args, **kwargs | dict.fromkeys(names))

        monkeypatch.setitem(AttentionInterface._global_mapping, attention.IMPLEMENTATION, attend)

    return plant


def patched(target, value):
    return lambda monkeypatch: monkeypatch.setattr(f"rlhf_trainer.models.{target}", value)


ATTENTION = {"packing", "batched_decoding"}


@pytest.mark.parametrize(
    ("model_type", "plant", "lost"),
    [
        ("gemma2", dropped("softcap"), ATTENTION),
        ("gemma3_text", dropped("sliding_window"), ATTENTION),
        ("gpt_oss", dropped("s_aux"), ATTENTION | {"routing_replay"}),
        ("qwen3_5_text", leaking_state, {"packing"}),
        ("qwen3_5_text", patched("cache.RowCache.copy_row", lambda *_: None), {"batched_decoding"}),
        ("gemma2", patched("network.find_logit_transform", lambda _: (1.0, None)), {"fused_head"}),
        ("qwen3", patched("sharding._sum_gradients", lambda *_: None), {"tensor_parallelism"}),
        (
            "mixtral",
            patched("conversion._Stacked.__getitem__", lambda s, _: torch.zeros(s.shape)),
            {"loading_by_layer"},
        ),
    ],
    ids=["soft-cap", "window", "sinks", "leaking state", "shared prompt", "logit cap", "gradient", "experts' files"],
)
def test_the_proof_catches_a_planted_fault_and_switches_off_no_more(monkeypatch, model_type, plant, lost):
    config = AutoConfig.for_model(model_type)  # of full size, where no window or cap would show in a few tokens
    assert not find_abilities(config).reasons
    plant(monkeypatch)
    abilities = prove(config)
    assert set(abilities.reasons) == lost and not any(getattr(abilities, name) for name in lost)


def test_a_recurrence_of_another_kind_is_not_packed_and_the_run_says_so(lab, capsys):
    run = lab.run({"model.name": lab.model("mamba"), "algorithm": "grpo", "rollout.samples_per_prompt": 2, "steps": 1})
    assert "off: packing, batched decoding, as the log-probs differ" in " ".join(capsys.readouterr().out.split())
    assert_matches_plain(run)


def test_a_model_that_is_smaller_than_the_miniature_loses_nothing():
    assert not prove(AutoConfig.for_model("gpt2", n_positions=8, vocab_size=13, n_layer=1)).reasons


def test_the_proof_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    prove(AutoConfig.for_model("gpt2"))
    assert torch.get_rng_state().equal(before)
