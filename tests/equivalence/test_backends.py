"""DeepSpeed's stages against one process, and both backends with adapters, bfloat16, offload and resuming."""

import gc
import math
import os
from unittest import mock

import pytest
import torch

from rlhf_trainer.config.schema import Config
from rlhf_trainer.learner.adamw import sum_of_squares
from rlhf_trainer.learner.backend import STATE_KINDS
from rlhf_trainer.learner.learner import LossTerm
from rlhf_trainer.models.heads import Objective
from rlhf_trainer.models.network import Network
from rlhf_trainer.parallel.mesh import open_mesh
from rlhf_trainer.samples import SampleBatch
from rlhf_trainer.types import Sample
from tests.support.learners import load_learner, load_scorer
from tests.support.runs import FULL_PPO, Run, assert_same_run

SMALL_MICROBATCHES = {"update.microbatch_tokens": 32}
RECOMPUTED = {"model.activation_checkpointing": True}
FSDP = {"backend": "fsdp"}


def zero(stage, **more):
    return {"backend": "deepspeed", "zero_stage": stage, **more}


def named(layout):
    return "-".join(f"{key}={value}" for key, value in layout.items() if key != "backend") or "fsdp"


@pytest.mark.parametrize(
    ("stage", "tp"),
    [
        (0, 1),
        (1, 1),
        (2, 2),
        (3, 2),
        *(pytest.param(*x, marks=pytest.mark.slow) for x in [(0, 2), (1, 2), (2, 1), (3, 1)]),
    ],
)
def test_a_batch_that_the_ranks_do_not_divide(lab, stage, tp):
    run = lab.compare_layout(FULL_PPO, memory=SMALL_MICROBATCHES, dp=2, tp=tp, **zero(stage))
    assert len(run.rollout(1)) == 5


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_fewer_samples_than_ranks(lab, stage):
    settings = {"rollout.prompts_per_step": 1, "rollout.samples_per_prompt": 2, "update.minibatches": 2}
    lab.compare_layout(FULL_PPO | settings, dp=3, **zero(stage))


@pytest.mark.parametrize("layout", [zero(1, offload=True), zero(2, offload=True), zero(3, offload=True)], ids=named)
def test_offload(lab, layout):
    lab.compare_layout(FULL_PPO, memory=SMALL_MICROBATCHES, dp=2, **layout)


@pytest.mark.parametrize("layout", [zero(0), zero(3, sequence=True)], ids=named)
def test_clipping_counts_tied_weights_and_copied_kv_heads_once(lab, layout):
    settings = FULL_PPO | {"model.name": lab.model("qwen2"), "update.max_grad_norm": 0.05}
    run = lab.compare_layout(settings, memory=RECOMPUTED, dp=2, tp=2, **layout)
    assert all(metrics["actor/grad_norm"] > 0.05 for metrics in run.metrics)


@pytest.mark.parametrize("layout", [zero(2), zero(3)], ids=named)
def test_adapters(lab, layout):
    lab.compare_layout(FULL_PPO | {"model.lora.rank": 3}, memory=RECOMPUTED, dp=2, tp=2, **layout)


def test_a_loss_over_whole_pairs(lab):
    lab.compare_layout({"algorithm": "dpo"}, dp=2, **zero(3))


def _train(config):
    from rlhf_trainer.run.start import train

    train(config)


@pytest.mark.slow
def test_a_run_resumes_across_backends(lab, ranks, tmp_path):
    """With a small ε the moments and the count of updates decide the step, so losing either would show."""
    unbroken = lab.run(FULL_PPO | {"steps": 4, "optimizer.eps": 1e-2, "optimizer.lr": 1e-2, "critic.lr": 1e-2})
    legs = [(2, zero(3)), (4, zero(1, tp=2)), (2, FSDP), (3, zero(3))]
    for steps, (size, layout) in enumerate(legs, 1):
        changes = {"steps": steps, "output_dir": str(tmp_path), "parallel": layout, "checkpoint": {"every": 1}}
        config = Config.model_validate(unbroken.config.model_dump(exclude_unset=True) | changes)
        ranks.run(size, _train, config)
    assert_same_run(Run(config), unbroken)


def _update_with_weights(model, dtype, layout, weights):
    """One update for each loss weight. Returns the norms, the state before and after each, and the compute weights."""
    optimizer = {"eps": 1.0, "weight_decay": 0.1}
    config = Config.model_validate(
        {"model": {"name": model, "dtype": dtype}, "parallel": layout, "optimizer": optimizer}
    )
    samples = [Sample(i, [256, 10 + i], list(range(20 * i, 21 * i + 4)), [True] * (i + 4)) for i in range(5)]
    with open_mesh(config.parallel.tp, 240) as mesh:
        learner = load_learner(config, mesh, 16)

        def state():
            """Rank after rank, the pieces make up this rank's tensor-parallel shards."""
            own = [(piece.name, {k: v.clone() for k, v in piece.tensors.items()}) for piece in learner.backend.state()]
            pieces = [piece for held in mesh.shard.gather_objects(own) for piece in held]
            return {
                (kind, name): torch.cat([held[kind].flatten() for of, held in pieces if of == name]).view(
                    shard.local_shape
                )
                for kind in STATE_KINDS
                for name, shard in learner.network.shards.items()
            }

        norms, states = [], [state()]
        for weight in weights:
            own = weight if mesh.world.rank == mesh.world.size - 1 or math.isfinite(weight) else 1.0
            term = LossTerm(
                SampleBatch.of(samples),
                Objective(loss_for=lambda _, own=own: lambda _, stats: -own * stats.logprobs.sum()),
            )
            norms.append(learner.update([term], lr=0.1).grad_norm)
            states.append(state())
        computing = {name: tensor.clone() for name, tensor in learner.backend.weights().items()}
        learner.backend.close()
        return norms, states, computing


def _joined(state, kind):
    return torch.cat([tensor.flatten() for (each, _), tensor in state.items() if each == kind])


ALL_BACKENDS = [FSDP, FSDP | {"offload": True}, *map(zero, range(4)), zero(2, offload=True), zero(3, offload=True)]


@pytest.mark.parametrize("layout", ALL_BACKENDS, ids=named)
def test_bfloat16_computes_over_float32_masters(lab, ranks, layout):
    exact_norms, exact, _ = _update_with_weights(lab.model(), "float32", FSDP, [1.0, 1.0])
    norms, states, weights = ranks.run(2, _update_with_weights, lab.model(), "bfloat16", layout, [1.0, 1.0])[1]
    first, last, exact_first, exact_last = (_joined(s, "weight") for s in (states[0], states[2], exact[0], exact[2]))
    assert torch.equal(first, exact_first)
    assert norms == pytest.approx(exact_norms, rel=0.03) and norms != exact_norms
    # Most of these changes are smaller than bfloat16 could hold.
    assert (last - exact_last).norm() < 0.03 * (exact_last - exact_first).norm()
    assert all(torch.equal(weight, states[2]["weight", name].bfloat16()) for name, weight in weights.items())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("layout", ALL_BACKENDS, ids=named)
def test_a_nan_on_one_rank_skips_the_update_on_all_and_leaves_no_trace(lab, ranks, layout, dtype):
    for norms, states, _ in ranks.run(
        4, _update_with_weights, lab.model(), dtype, layout | {"tp": 2}, [1.0, math.nan, 1.0]
    ):
        assert [math.isfinite(norm) for norm in norms] == [True, False, True]
        assert all(torch.equal(states[1][key], states[2][key]) for key in states[1])
        assert all(tensor.isfinite().all() for tensor in states[3].values())
        assert not torch.equal(_joined(states[2], "weight"), _joined(states[3], "weight"))


@pytest.mark.parametrize("stage", [1, 3])
def test_deepspeed_prints_nothing_and_keeps_no_model(lab, capsys, stage):
    def networks():
        gc.collect()
        return sum(type(item) is Network for item in gc.get_objects())

    model, before = lab.model(), networks()
    capsys.readouterr()
    with mock.patch.dict(os.environ):
        _update_with_weights(model, "bfloat16", zero(stage), [1.0])
    assert capsys.readouterr() == ("", "")
    assert networks() <= before


def _forwards_that_fsdp_remembers(model):
    config = Config.model_validate({"model": {"name": model}, "parallel": {"offload": True}})
    with open_mesh(1, 240) as mesh:
        scorer = load_scorer(config, mesh, 16)
        scorer.score(SampleBatch.of(Sample(i, [256] * 12, [1, 2], [True] * 2) for i in range(5)))
        return len(scorer.network._get_fsdp_state()._comm_ctx.post_forward_order)


def test_a_frozen_model_keeps_nothing_from_its_passes(lab):
    assert _forwards_that_fsdp_remembers(lab.model()) == 0


def test_the_norm_of_a_long_flat_gradient_keeps_its_digits():
    flat = torch.rand(3_000_017, generator=torch.Generator().manual_seed(0))
    assert sum_of_squares([flat]).item() == pytest.approx(flat.double().square().sum().item(), rel=1e-6)
