"""Each architecture trains as plain transformers would, whole or sharded, and its result loads there."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlhf_trainer.models.reading import read_spec
from tests.support import plain
from tests.support.models import ARCHITECTURES, DENSE, HYBRIDS, MIXTURES, OTHER_ARCHITECTURE, WRAPPERS, longrope
from tests.support.runs import FULL_PPO, assert_matches_plain

THREE_STEPS = FULL_PPO | {"steps": 3, "update.ppo_epochs": 1}
SHORT_CONTEXT = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_two_shards_train_like_one_model(lab, arch):
    settings = THREE_STEPS | {"model.name": lab.model(arch)}
    sharded = lab.compare_layout(settings, tp=2)
    trainer = assert_matches_plain(sharded)

    final = sharded.folder / "final"
    model, report = AutoModelForCausalLM.from_pretrained(final, output_loading_info=True)
    assert not any(report.values())
    tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert tied == trainer.actor.config.tie_word_embeddings
    ids = AutoTokenizer.from_pretrained(final)("a lazy old dog", return_tensors="pt").input_ids
    torch.testing.assert_close(model(ids).logits, trainer.actor(ids).logits.float(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("arch", ["mistral", "qwen2", "qwen3", "gpt2", "gpt_neox"])
def test_three_shards_with_split_sequences(lab, arch):
    """Mistral and Qwen2 have fewer KV heads than ranks here."""
    lab.compare_layout(THREE_STEPS | {"model.name": lab.model(arch)}, tp=3, sequence=True)


@pytest.mark.parametrize(
    ("arch", "options"),
    [
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 3.0}}),
        ("qwen3", {"rope_parameters": {"rope_type": "yarn", **SHORT_CONTEXT}}),
        (
            "mistral",
            {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4, **SHORT_CONTEXT}},
        ),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False}),
        ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False}),
    ],
    ids=["linear rope", "yarn", "llama3 rope", "one sliding layer", "scaled by layer", "serial residual"],
)
def test_variants_are_honoured(lab, arch, options):
    run = lab.run(THREE_STEPS | {"steps": 1, "model.name": lab.model(arch, **options)}, tp=2)
    assert_matches_plain(run)


def test_a_model_that_is_padded(lab):
    settings = THREE_STEPS | {"model.name": lab.model(OTHER_ARCHITECTURE)}
    assert_matches_plain(lab.run(settings))
    lab.compare_layout(settings, dp=2, memory={"update.microbatch_tokens": 40})


@pytest.mark.parametrize("arch", [*DENSE, *MIXTURES, *HYBRIDS, *WRAPPERS])
def test_todays_models_train_as_in_transformers_whole_or_sharded(lab, arch):
    """PPO with a critic and shared prompts, in one process and with tensor and sequence parallelism."""
    settings = FULL_PPO | {"model.name": lab.model(arch), "update.ppo_epochs": 1}
    settings |= {
        "rollout.prompts_per_step": 3,
        "rollout.samples_per_prompt": 2,
        "optimizer.lr": 0.02,
        "critic.lr": 0.05,
    }
    assert not read_spec(lab.model(arch), "model.name").abilities.reasons
    sharded = lab.compare_layout(settings, tp=2, sequence=True)
    assert_matches_plain(sharded)
    assert_matches_plain(lab.run(settings))
    final = sharded.folder / "final"
    assert not any(plain.language_model_class(final).from_pretrained(final, output_loading_info=True)[1].values())


def test_longrope_keeps_its_short_frequencies_in_a_run_that_fits_them(lab):
    settings = {"model.name": lab.model("phi3", **longrope(64)), "data.max_prompt_tokens": 54, "steps": 1}
    assert_matches_plain(lab.run(settings))


@pytest.mark.parametrize(
    ("arch", "layout"),
    [
        ("olmo3", {"tp": 3}),  # a norm over all heads, whose one KV head is copied
        ("gpt_oss", {"dp": 2, "tp": 2}),
        ("qwen3_next", {"dp": 2, "backend": "deepspeed", "zero_stage": 3}),
        ("deepseek_v3", {"tp": 2, "backend": "deepspeed", "zero_stage": 2}),
    ],
)
def test_todays_models_on_other_layouts(lab, arch, layout):
    settings = {
        "model.name": lab.model(arch),
        "algorithm": "grpo",
        "rollout.samples_per_prompt": 2,
        "optimizer.lr": 0.02,
    }
    lab.compare_layout(
        settings, memory={"model.activation_checkpointing": True, "update.microbatch_tokens": 40}, **layout
    )
