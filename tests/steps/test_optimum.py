"""PPO converges to the known optimum of the KL-penalised objective, π_ref · exp(score / β) / Z."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from rlhf_trainer.config.presets import merge
from tests.support.toy import train_toy

BETA, EOS, SIZE = 0.5, 0, 13
PROMPT, PROMPT_IDS = "after one comes", [2, 4, 3]
SETTINGS = {
    "steps": 60,
    "rollout": {"prompts_per_step": 1, "samples_per_prompt": 256, "max_new_tokens": 2},
    "kl": {"reward_coef": BETA, "estimator": "k1"},
    "advantage": {"whiten": False},
    "update": {"minibatches": 2},
    "optimizer": {"lr": 2e-3, "schedule": "linear"},
    "critic": {"lr": 3e-3},
}


def score(first, second=None):
    """The two tokens interact, so that the value of the first depends on what may follow it."""
    return 0.5 if second is None else 0.7 * (first % 3 == 1) + 1.0 * ((first + second) % 4 == 0) * (first > 5)


def reward(completion_ids):
    return [score(*ids) for ids in completion_ids]


@torch.no_grad()
def next_token_probs(folder):
    """Of the first token, and of the second after each first."""
    logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([[*PROMPT_IDS, a] for a in range(SIZE)])).logits
    return logits[0, -2].softmax(-1), logits[:, -1].softmax(-1)


def outcomes(first, second):
    """The probabilities of all 157 responses: EOS alone, or two tokens."""
    return torch.cat([first[EOS, None], (first[1:, None] * second[1:]).flatten()])


# On a shared trunk, the values of rare states need more weight to hold their own against the policy's gradient.
@pytest.mark.parametrize("critic", [{}, {"shared": True, "coef": 4.0}], ids=["separate", "shared"])
def test_ppo_reaches_the_enumerated_optimum(tmp_path, critic):
    inputs = {"dataset": [{"prompt": PROMPT}], "rewards": [reward]}
    train_toy(tmp_path / "start", SETTINGS | {"steps": 1, "optimizer": {"lr": 0}}, **inputs)
    train_toy(tmp_path / "end", merge(SETTINGS, {"critic": critic}), **inputs)

    ref_first, ref_second = next_token_probs(tmp_path / "start" / "final")
    tilted = ref_second * (torch.tensor([[score(a, b) for b in range(SIZE)] for a in range(SIZE)]) / BETA).exp()
    values = BETA * tilted.sum(1).log()  # after the first token
    values[EOS] = score(EOS)
    root = BETA * (ref_first * (values / BETA).exp()).sum().log()
    optimum = outcomes(ref_first * ((values - root) / BETA).exp(), tilted / tilted.sum(1, keepdim=True))
    before, after = (
        (outcomes(*next_token_probs(tmp_path / run / "final")) - optimum).abs().sum() / 2 for run in ("start", "end")
    )

    critic = AutoModelForSequenceClassification.from_pretrained(tmp_path / "end" / "final" / "critic")
    learned = critic(torch.tensor([[*PROMPT_IDS, a] for a in range(1, SIZE)])).logits[:, 0]
    worst = max((learned - values[1:]).abs().max(), (critic(torch.tensor([PROMPT_IDS])).logits[0, 0] - root).abs())
    spread = values[1:].max() - values[1:].min()
    print(f"total variation {before:.3f} -> {after:.3f}; values span {spread:.2f} and are off by at most {worst:.3f}")
    assert before >= 0.3 and after <= 0.05
    assert spread > 0.8 and worst < 0.05
