"""Today's architectures as critics, references, teachers and reward models, and their runs across layouts."""

import pytest
import torch

from rlhf_trainer import train
from rlhf_trainer.config.schema import ParallelConfig
from tests.support import plain
from tests.support.models import EOS
from tests.support.runs import Run, assert_matches_plain


def test_each_role_may_have_another_architecture(lab, tiny_model):
    settings = {
        "model.name": lab.model("gemma3_text"),
        "critic.name": tiny_model("gpt_oss", head="score"),
        "reference.name": lab.model("qwen3_next"),
        "teacher.name": lab.model("deepseek_v3"),
        "advantage.distill_coef": 0.3,
        "kl.reward_coef": 0.1,
        "critic.lr": 0.05,
        "steps": 1,
    }
    assert_matches_plain(lab.run(settings, tp=2, sequence=True))


def test_reward_models_score_as_in_transformers(lab, tiny_model):
    judges = {arch: tiny_model(arch, head="score") for arch in ("qwen3_next", "gemma2")}
    sources = [{"model": folder, "name": arch} for arch, folder in judges.items()]
    settings = {"algorithm": "reinforce_pp", "model.name": lab.model("qwen3"), "reward.sources": sources, "steps": 1}
    run = lab.run(settings, tp=2, sequence=True)
    texts = [{"prompt_ids": x["prompt_ids"], "response_ids": [*x["response"].encode(), EOS]} for x in run.rollout(1)]
    for arch, folder in judges.items():
        expected = plain.final_scores(plain.scalar_model(folder), texts).mean().item()
        assert run.metrics[0][f"reward/{arch}/mean"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("arch", "changes", "layout"),
    [
        ("qwen3_next", {"model.lora": {"rank": 3}}, {"backend": "deepspeed", "zero_stage": 3}),
        ("glm4_moe", {"model.freeze": ["*.gate.*"], "model.added_tokens": ["<end>"]}, {"tp": 2, "sequence": True}),
    ],
)
def test_a_run_goes_on_in_one_process(lab, arch, changes, layout):
    settings = {"algorithm": "grpo", "model.name": lab.model(arch), "rollout.samples_per_prompt": 2} | changes
    begun = lab.run(settings | {"steps": 1, "checkpoint.every": 1}, dp=2 // layout.get("tp", 1), **layout)
    config = begun.config.model_copy(update={"steps": 2, "parallel": ParallelConfig()})
    train(config)
    unbroken = lab.run(settings)
    assert Run(config).metrics[1]["actor/grad_norm"] == pytest.approx(unbroken.metrics[1]["actor/grad_norm"], rel=1e-4)
    ours, theirs = (plain.language_model(run.folder / "final").state_dict() for run in (begun, unbroken))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)
