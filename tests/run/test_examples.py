"""Every file in examples/ runs, and does what it says."""

import json
import math
import runpy
from pathlib import Path

import pytest
import torch

import rlhf_trainer
from rlhf_trainer.config.loader import load_config
from rlhf_trainer.usercode import load_object

EXAMPLES = Path(__file__).parents[2] / "examples"
HOOKS = ["custom_advantage", "custom_loss", "high_entropy", "separate_rewards", "soft_gate"]


@pytest.fixture(autouse=True)
def in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def example(reference):
    return load_object(f"{EXAMPLES}/{reference}", "example")


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def assert_learns(run):
    scores = [
        line.get("reward/counting/mean", line["critic/score/mean"]) for line in read_lines(Path(run) / "metrics.jsonl")
    ]
    assert scores[0] < 0.2 and scores[-1] > 0.5


def test_python_api(capsys):
    assert_learns(runpy.run_path(str(EXAMPLES / "python_api.py"))["run"])
    assert "After 30 steps" in capsys.readouterr().out


@pytest.mark.parametrize("name", HOOKS)
def test_custom_functions_run(name):
    run = rlhf_trainer.train(load_config(EXAMPLES / f"{name}.yaml", ["steps=1", "checkpoint.every=0"]))
    assert read_lines(run / "metrics.jsonl")[0]["actor/grad_norm"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", HOOKS)
def test_custom_functions_learn_the_toy_task(name):
    assert_learns(rlhf_trainer.train(EXAMPLES / f"{name}.yaml"))


def test_rank_in_group():
    rewards = torch.tensor([[0, 100.0], [1, 0], [-1, 1], [5, 0], [0, 5]])
    advantages = example("custom_advantage.py:rank_in_group")(rewards, torch.tensor([0, 0, 0, 1, 1]))
    assert advantages.tolist() == pytest.approx([2 / 3, 0, -2 / 3, 0, 0])


def test_soft_clip_has_ppos_gradient_at_first_and_none_far_away():
    logp = torch.tensor([-1.0, 99.0], requires_grad=True)
    example("custom_loss.py:soft_clip")(
        logp, torch.full([2], -1.0), torch.full([2], 3.0), {"weight": 2}
    ).sum().backward()
    assert logp.grad.tolist() == [-6, 0]


def test_only_the_tokens_with_the_most_entropy_get_an_advantage():
    rewards, entropy = torch.tensor([[0, 0, 2.0], [0, 0, 0]]), torch.tensor([[3, 0.1, 0.2], [0.3, 2, 0]])
    mask = torch.tensor([[True, True, True], [True, True, False]])
    advantages = example("high_entropy.py:forking_tokens")(rewards, mask, torch.zeros(2), entropy, print, share=0.4)
    assert advantages.flatten().tolist() == pytest.approx([1, 0, 0, 0, -1, 0], abs=1e-3)


def test_rewards_of_any_scale_weigh_the_same():
    scores = {"large": torch.tensor([100.0, 0, 0, 0]), "small": torch.tensor([0, 1, 1, math.nan])}
    advantages = example("separate_rewards.py:apart")(
        scores, torch.tensor([0, 0, 1, 1]), {"large": 1, "small": 2}, print
    )
    assert advantages.tolist() == pytest.approx([-1, 1, 0, 0], abs=1e-3)


def test_the_soft_gate_has_ppos_gradient_at_first_and_none_far_away():
    logp, advantages = torch.tensor([-1.0, -1.0, 99.0], requires_grad=True), torch.tensor([3.0, -2.0, 3.0])
    example("soft_gate.py:soft_gate")(logp, torch.full([3], -1.0), advantages, print, 1.0, 1.5).sum().backward()
    assert logp.grad.tolist() == pytest.approx([-3, 2, 0])


@pytest.mark.parametrize(
    ("expression", "result"),
    [(" 965 * 60", "57900"), ("-(1 + 2) * 4 - -1", "-11"), ("0.1 + 0.2", "0.3"), ("1 / 3 * 3", "1"), ("7 / 2", "3.5")],
)
def test_calculator(expression, result):
    assert example("calculator/calculator.py:calculator")(expression) == result


@pytest.mark.parametrize(
    "expression", ["print(1)", "x", "'a' * 9", "9 ** 9 ** 9", "1 << 99", "1e300 * 1e300", "1e999", "1+" * 200 + "1", 7]
)
def test_calculator_refuses_all_but_small_arithmetic(expression):
    with pytest.raises(ValueError):
        example("calculator/calculator.py:calculator")(expression)


def test_calculator_rewards_count_only_what_the_policy_did():
    def episode(result, answer):
        return [{"role": "tool", "content": result}, {"role": "assistant", "content": answer}]

    completions = [episode("1200", "The answer is 1,200."), episode("1200", ""), episode("Error: no", "It is 11200")]
    assert example("calculator/calculator.py:answered")(completions, [1200] * 3) == [1, 0, 0]
    assert example("calculator/calculator.py:called")(completions) == [1, 1, 0]


def calculator_rollout(*overrides):
    small = ["steps=1", "rollout.prompts_per_step=1", "checkpoint.every=0"]
    run = rlhf_trainer.train(load_config(EXAMPLES / "calculator" / "train.yaml", [*small, *overrides]))
    return read_lines(run / "rollouts" / "step_000001.jsonl")


def test_calculator_config_offers_the_tool(tiny_model):
    model = tiny_model(max_position_embeddings=1024)
    lines = calculator_rollout(f"model.name={model}", "rollout.max_new_tokens=4")
    assert len(lines) == 8 and b"Compute an arithmetic expression" in bytes(lines[0]["prompt_ids"])


@pytest.mark.slow
def test_the_real_model_calls_the_calculator_and_reports_its_result():
    solved = [line for line in calculator_rollout() if line["score"] == 1.25]
    assert solved and not all(solved[0]["action_mask"])


def test_pipeline_chains_its_stages(tiny_model, capsys):
    example("pipeline.py:main")(["--model", tiny_model("gpt2"), "--output-dir", "out", "--steps", "3", "3", "1"])
    table = capsys.readouterr().out.partition("Held out")[2].splitlines()[1:]
    figures = {" ".join(words[:-2]): [float(x) for x in words[-2:]] for words in map(str.split, table)}
    assert len(figures) == 7 and all(math.isfinite(x) for pair in figures.values() for x in pair)
    assert figures["sft loss"][1] < figures["sft loss"][0]
    assert figures["reward loss"][0] == 0.693  # a new head prefers nothing

    ppo = load_config("out/ppo/config.yaml")
    assert (ppo.model.name, ppo.reward.sources[0].model) == (
        f"{Path.cwd()}/out/sft/final",
        f"{Path.cwd()}/out/reward/final",
    )
    trained, held_out = ({row["prompt"] for row in read_lines(f"out/data/sft_{s}.jsonl")} for s in ("train", "eval"))
    assert not trained & held_out
