"""`verify` passes sound layouts, fails broken ones, and tells a near-tie from a wrong token."""

import io
import json
import math
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers import Qwen2Config

from rlhf_trainer.cli import main
from rlhf_trainer.config.loader import load_config
from rlhf_trainer.config.schema import Config
from rlhf_trainer.errors import UsageError
from rlhf_trainer.generation import sampler
from rlhf_trainer.parallel import collectives
from rlhf_trainer.rollout.source import Rollout, Scores
from rlhf_trainer.samples import SampleBatch
from rlhf_trainer.types import Sample
from rlhf_trainer.verify.comparison import Tokens, compare
from rlhf_trainer.verify.layouts import choose_layouts
from rlhf_trainer.verify.replay import StepRecord
from tests.support.runs import scorer


@pytest.fixture
def write_config(lab, tmp_path):
    def write(**sections):
        settings = {"model": {"name": lab.model()}, "data": {"train": lab.data}, "output_dir": str(tmp_path / "run")}
        if sections.get("algorithm") != "dpo":
            settings["rollout"] = {"prompts_per_step": 3, "samples_per_prompt": 2, "max_new_tokens": 8}
            settings |= {"reward": {"sources": [scorer("uneven")]}, "update": {"minibatches": 2}}
        (tmp_path / "config.yaml").write_text(json.dumps(settings | sections))
        return str(tmp_path / "config.yaml")

    return write


def run_verify(arguments, patch=nullcontext):
    with patch(), redirect_stdout(io.StringIO()) as output, pytest.raises(SystemExit) as stop:
        main(["verify", *arguments])
    return stop.value.code, output.getvalue()


def too_large(output):
    return {line[2:18].strip() for line in output.splitlines() if line.endswith("too large")}


@contextmanager
def unsummed_gradients():
    """A classic mistake: the forward pass is right, and each rank keeps only its own part of an input's gradient."""
    with mock.patch.object(collectives, "sum_gradient", lambda x, axis: x):
        yield


@contextmanager
def noise_by_column():
    """Each vocabulary shard draws the noise of the first one."""
    original = sampler.gumbel_noise
    with mock.patch.object(sampler, "gumbel_noise", lambda keys, start, width: original(keys, 0, width)):
        yield


@contextmanager
def rounded_sums():
    """A link that loses digits moves every logit a little, which flips the draws that were close."""
    original = collectives.sum_parts

    def lossy(x, axis):
        summed = original(x, axis)
        return summed + (summed.bfloat16().float() - summed).detach()

    with mock.patch.object(collectives, "sum_parts", lossy):
        yield


def test_it_starts_its_own_ranks_and_writes_nothing(write_config, tmp_path):
    code, output = run_verify([write_config(logging={"trackers": ["tensorboard"]})])
    assert code == 0, output
    assert "dp=2,tp=1: agrees" in output and "dp=1,tp=2: agrees" in output and "PASSED" in output
    assert [path.name for path in tmp_path.iterdir()] == ["config.yaml"]


def test_an_offline_algorithm_in_a_launched_world(write_config, ranks):
    layouts = ["--layout", "tp=2,sequence=true", "--layout", "backend=deepspeed,zero_stage=3"]
    (code, output), (_, other) = ranks.run(2, run_verify, [write_config(algorithm="dpo"), *layouts])
    assert code == 0 and output.count("agrees") == 2 and other == ""
    assert "from dp=2,tp=1" in output and "train/loss" in output and "sampled tokens" not in output


@pytest.mark.slow
def test_a_run_with_a_lag(write_config, ranks):
    code, output = ranks.run(2, run_verify, [write_config(), "rollout.lag=1", "--steps", "3"])[0]
    assert code == 0 and "dp=1,tp=2: agrees" in output and " 0 wrong" in output, output


@pytest.mark.slow
def test_a_shared_critic_and_a_moving_reference(write_config, ranks):
    config = write_config(critic={"shared": True, "lr": 0.01}, reference={"sync_every": 1})
    code, output = ranks.run(2, run_verify, [config])[0]
    assert code == 0 and "dp=1,tp=2: agrees" in output and "critic, step" in output, output


def test_a_wrong_gradient_fails(write_config, ranks):
    code, output = ranks.run(2, run_verify, [write_config(), "--steps", "1"], unsummed_gradients)[0]
    assert code == 1 and "FAILED: dp=1,tp=2" in output
    assert "gradient norms" in too_large(output) and " 0 wrong" in output


def test_wrong_sampling_fails_although_the_replay_agrees(write_config, ranks):
    code, output = ranks.run(2, run_verify, [write_config(), "--steps", "1"], noise_by_column)[0]
    assert code == 1 and not too_large(output) and " 0 wrong" not in output


def test_a_near_tie_is_no_failure(write_config, ranks):
    arguments = [write_config(), "rollout.prompts_per_step=200", "--steps", "1", "--tolerance", "0.1"]
    code, output = ranks.run(2, run_verify, arguments, rounded_sums)[0]
    assert code == 0 and " 0 near-tie" not in output and " 0 wrong" in output, output


def test_a_zero_gradient_is_no_proof(write_config, ranks):
    arguments = [write_config(algorithm="dr_grpo", reward={"sources": [{"builtin": "regex", "pattern": "^"}]})]
    assert ranks.run(2, run_verify, [*arguments, "--steps", "1"])[0][0] == 2


def test_greedy_ties_and_numbers_that_are_missing_or_nan():
    config = Config.model_validate({"model": {"name": "m"}, "rollout": {"temperature": 0}})

    def record(last_id, last_logprob):
        rollout = Rollout(
            SampleBatch.of([Sample(0, [1], [5, last_id], [True, True])]), torch.tensor([-1.0, last_logprob]), 0, []
        )
        return StepRecord((rollout, Scores([None])), 1, {"actor/pg_loss": 0.5}, {"actor": torch.zeros(2)})

    def against_baseline(other):
        return compare(config, [record(6, -2.0)], [other], 1e-3)

    tie, wrong = against_baseline(record(7, -2.0001)), against_baseline(record(7, -2.1))
    assert (tie.tokens, tie.passed) == (Tokens(1, 1, 0), True)
    assert (wrong.tokens, wrong.passed) == (Tokens(1, 0, 1), False)
    assert not against_baseline(replace(record(6, -2.0), metrics={})).passed
    assert not against_baseline(replace(record(6, -2.0), outputs={"actor": torch.tensor([0, math.nan])})).passed


@pytest.mark.parametrize(
    ("text", "launched", "message"),
    [
        ("vp=2", 1, "'vp' is not a key"),
        ("dp=0", 1, "dp must be 1 or more"),
        ("tp=two", 1, "tp: Input should be a valid integer"),
        ("backend=deepspeed,zero_stage=4", 1, "zero_stage"),
        ("dp=2,zero_stage=3", 1, "has no effect"),
        ("tp=11", 1, "10 attention heads"),
        ("pp=3", 1, "2 layers"),
        ("dp=3,replicas=2", 1, "does not divide the data-parallel size"),
        ("cp=2,backend=deepspeed", 1, "parallel.cp does not work under deepspeed"),
        ("dp=1", 1, "no layout to compare"),
        ("tp=3", 4, "does not use the 4 launched processes"),
    ],
)
def test_a_bad_layout_is_refused_before_any_runs(lab, monkeypatch, text, launched, message):
    monkeypatch.setenv("WORLD_SIZE", str(launched))
    config = Config.model_validate({"algorithm": "sft", "model": {"name": lab.model()}, "data": {"train": lab.data}})
    with pytest.raises(UsageError, match=message):
        choose_layouts(config, [text])


@pytest.mark.slow
def test_the_other_axes_are_verified(lab, write_config):
    layouts = ["--layout", "cp=2,pp=2,ep=2", "--layout", "ep=2,replicas=2"]
    code, output = run_verify([write_config(model={"name": lab.model("qwen3_moe")}), *layouts])
    assert not code and "dp=1,tp=1,cp=2,pp=2,ep=2: agrees" in output and "dp=4,tp=1,ep=2,replicas=2: agrees" in output


def test_the_layouts_of_a_launched_world(lab, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    sections = {"model": {"name": lab.model()}, "data": {"train": lab.data}, "parallel": {"tp": 4, "sequence": True}}
    config = Config.model_validate({"algorithm": "sft", **sections})
    assert list(map(str, choose_layouts(config, []))) == ["dp=8,tp=1", "dp=2,tp=4,sequence=true"]
    assert list(map(str, choose_layouts(config, ["tp=8", "tp=2"], "tp=2"))) == ["dp=4,tp=2", "dp=1,tp=8"]


@pytest.mark.parametrize(
    ("recipe", "shape", "launched", "expected"),
    [
        ("ppo_7b", (3584, 18944, 28, 28, 4), 1, ["dp=8,tp=1", "dp=4,tp=2", "dp=8,tp=1 in bfloat16"]),
        pytest.param(
            "ppo_70b",
            (8192, 29568, 80, 64, 8),
            64,
            ["dp=4,tp=16", "dp=8,tp=8,sequence=true", "dp=8,tp=8,sequence=true in bfloat16"],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_large_recipes_are_verified_on_the_gpus_that_they_name(
    tmp_path, monkeypatch, recipe, shape, launched, expected
):
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    Qwen2Config(vocab_size=152064, **dict(zip(names, shape, strict=True))).save_pretrained(tmp_path)
    monkeypatch.setenv("WORLD_SIZE", str(launched))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=79 * 2**30))
    config = load_config(recipe, [f"model.name={tmp_path}"])
    layouts = choose_layouts(config, [])
    assert list(map(str, layouts)) == expected
    assert [layout.apply(config).model.dtype for layout in layouts] == ["float32", "float32", "bfloat16"]
