"""Evaluation, the debug checks, the metrics' names, and bfloat16."""

from statistics import fmean

import pytest
import torch

from rlhf_trainer import UsageError, train
from rlhf_trainer.algorithms import advantages
from rlhf_trainer.config.loader import load_config
from rlhf_trainer.errors import RunError
from rlhf_trainer.models.heads import ScoreHead
from rlhf_trainer.run.start import evaluate
from tests.support.plain import read_lines
from tests.support.runs import FULL_PPO
from tests.support.toy import TOY, train_toy


def test_the_debug_recipe_learns(tmp_path):
    metrics = read_lines(train(load_config("debug", [f"output_dir={tmp_path}"])) / "metrics.jsonl")
    assert metrics[0]["critic/score/mean"] < 0.15 and metrics[-1]["critic/score/mean"] > 0.7


def test_ppo_reports_every_metric(lab):
    families = {
        "critic/": "vf_loss vf_clipfrac vf_explained_var grad_norm lr",
        "actor/": "pg_loss pg_clipfrac approx_kl ratio_min ratio_max entropy kl_loss grad_norm lr",
        "kl/": "sequence coef",
        "reward/": "uneven/mean unscored",
        "training/rollout_": "probs_diff_valid probs_diff_max probs_diff_mean probs_diff_std actor_probs_pearson_corr",
        "perf/": "total_num_tokens time_per_step throughput mfu max_memory_gb",
    }
    families |= {f"critic/{name}/": "mean max min" for name in ("score", "rewards", "advantages", "returns", "values")}
    families |= dict.fromkeys(("response_length/", "prompt_length/"), "mean max min clip_ratio")
    families |= dict.fromkeys(
        ("timing_s/", "timing_per_token_ms/"), "gen reward ref values adv update_critic update_actor step"
    )
    wanted = {family + name for family, names in families.items() for name in names.split()}
    assert wanted <= lab.run(FULL_PPO).metrics[0].keys()


def test_evaluation_leaves_the_training_as_it_was_and_eval_repeats_it(lab):
    evaluated = lab.run(FULL_PPO | {"data.eval": lab.data, "eval.every": 1, "eval.samples_per_prompt": 2})
    assert evaluated.rollout(2) == lab.run(FULL_PPO).rollout(2)
    assert [metrics["step"] for metrics in evaluated.metrics if "eval/score/mean" in metrics] == [0, 1, 2]
    for model, logged in ((None, evaluated.metrics[0]), (str(evaluated.folder / "final"), evaluated.metrics[-1])):
        expected = {name: value for name, value in logged.items() if name.startswith("eval/")}
        assert evaluate(evaluated.config, model) == pytest.approx(expected, abs=1e-4)
    assert abs(evaluated.metrics[-1]["eval/kl/sequence"]) > 0.01


@pytest.mark.parametrize(("temperature", "each"), [(None, 4), (0, 1)])
def test_pass_rates_are_counted_by_prompt(tmp_path, temperature, each):
    passes = {}

    def even_first_token(prompts, completion_ids, trainer_state):
        scores = [float(ids[0] % 2 == 0) for ids in completion_ids]
        for prompt, score in zip(prompts, scores, strict=True):
            passes.setdefault(prompt, []).append(score)
        return scores

    settings = {"steps": 1, "data": {"eval": str(TOY / "prompts.jsonl")}, "rollout": {"max_new_tokens": 2}}
    settings["eval"] = {"samples_per_prompt": each, "temperature": temperature, "max_prompts": 5}
    first = train_toy(tmp_path, settings, rewards=[even_first_token])[0]
    groups = [scores[:each] for scores in passes.values()][:5]
    assert first[f"eval/pass@{each}"] == fmean(map(max, groups))
    assert first["eval/pass@1"] == first["eval/score/mean"] == pytest.approx(fmean(map(fmean, groups)))
    assert ("eval/kl/sequence" in first) == (temperature is None)


@pytest.mark.parametrize(
    ("stage", "owner", "name", "spoil"),
    [
        ("values", ScoreHead, "forward", lambda result: (result[0] * torch.nan, result[1])),
        ("adv", advantages, "whiten", lambda result: result * torch.nan),
        ("update_critic", ScoreHead, "forward", lambda result: (result[0], result[1] * torch.inf)),
    ],
)
def test_debug_names_the_stage_that_failed(tmp_path, monkeypatch, stage, owner, name, spoil):
    sound = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: spoil(sound(*args)))
    with pytest.raises(RunError, match=f"in the stage {stage}:"):
        train(load_config("debug", [f"output_dir={tmp_path}", "parallel.tp=2"]), debug=True)


@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
def test_bfloat16_keeps_float32_weights_and_uses_the_trainers_log_probs(lab, algorithm):
    settings = {"algorithm": algorithm, "model.dtype": "bfloat16", "update.minibatches": 1, "steps": 1}
    run = lab.run(settings | {"optimizer.lr": 1e-5, "optimizer.eps": 1e-8}, tp=2)
    assert 1e-7 < run.metrics[0]["training/rollout_probs_diff_max"] < 0.02
    assert run.metrics[0]["actor/approx_kl"] == 0
    first, final = run.weights()["actor"]
    changes = torch.cat([(final[name] - first[name]).abs().flatten() for name in first])
    assert changes.median() == pytest.approx(1e-5, rel=0.01)  # far below one step of bfloat16


@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
def test_without_any_reward_rounding_error_moves_no_weight(tmp_path, algorithm):
    settings = {"algorithm": algorithm, "steps": 3, "rollout": {"prompts_per_step": 4, "max_new_tokens": 6}}
    steps = train_toy(tmp_path, settings, rewards=[lambda completions: [0.0] * len(completions)])
    assert [(metrics["actor/grad_norm"], metrics["kl/sequence"]) for metrics in steps] == [(0, 0)] * 3


@pytest.mark.parametrize(("max_rounds", "kept", "rounds"), [(10, ["two", "five"], 3), (2, ["two"], 2)])
def test_resampling_keeps_the_first_groups_that_differ(tmp_path, max_rounds, kept, rounds):
    def varied_on_three_prompts(prompts):
        return [float(i % 2 and prompt.split()[1] in ("two", "five", "six")) for i, prompt in enumerate(prompts)]

    rollout = {"prompts_per_step": 2, "max_new_tokens": 5, "resample": {"max_rounds": max_rounds}}
    settings = {"algorithm": "dapo", "steps": 1, "data": {"shuffle": False}, "rollout": rollout}
    (metrics,) = train_toy(tmp_path, settings, rewards=[varied_on_three_prompts])
    lines = read_lines(tmp_path / "rollouts" / "step_000001.jsonl")
    assert [line["prompt"].split()[1] for line in lines[::8]] == kept and metrics["rollout/rounds"] == rounds
    drawn = metrics["perf/throughput"] * metrics["perf/time_per_step"]
    assert drawn == pytest.approx(metrics["rollout/drawn_tokens"]) and drawn > metrics["perf/total_num_tokens"]


def test_per_token_rewards_count_in_resampling(tmp_path):
    settings = {"algorithm": "dapo", "steps": 1, "rollout": {"prompts_per_step": 2, "max_new_tokens": 5}}
    (metrics,) = train_toy(tmp_path, settings, rewards=[lambda completion_ids: completion_ids])
    assert metrics["rollout/rounds"] == 1 and metrics["actor/grad_norm"] > 0


def test_no_run_loses_what_is_in_final(tmp_path):
    def run(*overrides):
        train(load_config("debug", [f"output_dir={tmp_path}", "steps=2", *overrides]))

    run("checkpoint.every=0")
    weights = (tmp_path / "final" / "model.safetensors").read_bytes()
    with pytest.raises(UsageError, match="would replace"):
        run(f"model.name={tmp_path}/final")
    run("seed=1")
    assert (tmp_path / "previous" / "1" / "final" / "model.safetensors").read_bytes() == weights
    (tmp_path / "final" / "README.md").write_text("mine")
    run("seed=1", "steps=3")
    assert (tmp_path / "final" / "README.md").read_text() == "mine"
    with pytest.raises(UsageError, match="to end at step 2, but it has already reached"):
        run("seed=1")
