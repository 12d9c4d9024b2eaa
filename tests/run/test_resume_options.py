"""A run whose reference moves and whose critic is shared resumes exactly, and on another layout."""

from unittest.mock import patch

import pytest

from rlhf_trainer.steps.orchestrator import Orchestrator
from tests.support.interruptions import assert_identical, assert_same_up_to_rounding, metrics, saved_steps, train

OPTIONS = [
    "advantage={critic_lam: 1.0, lam: 0.5, length_alpha: 1.0}",
    "loss.mask_truncated=true",
    "update.max_kl=1.0e-3",
    "reference.sync_every=2",
    "checkpoint.every=1",
    "optimizer.decay_steps=6",
]
SHARED = [*OPTIONS, "critic={shared: true, pretrain_steps: 1}"]


@pytest.mark.parametrize(
    "settings",
    [SHARED, *(pytest.param(s, marks=pytest.mark.slow) for s in (OPTIONS, [*SHARED, "model.dtype=bfloat16"]))],
    ids=["shared", "separate", "bfloat16"],
)
def test_it_resumes_exactly_before_and_after_a_sync(tmp_path, settings):
    unbroken = train(tmp_path / "unbroken", *settings)
    rows = metrics(unbroken)
    assert [row["kl/sequence"] == 0 for row in rows[2:]] == [True, False, True, False]
    assert any(0 < row["actor/updates"] < row["critic/updates"] for row in rows[1:])
    for steps in (3, 4, 6):
        train(tmp_path / "resumed", *settings, f"steps={steps}")
    assert_identical(tmp_path / "resumed", unbroken)


@pytest.mark.slow
def test_a_step_that_fails_after_its_sync_loses_nothing(tmp_path):
    def fail_at_five(trainer, rollout, step, sound=Orchestrator._experience):
        if step == 5:
            raise ConnectionAbortedError
        return sound(trainer, rollout, step)

    settings = [*SHARED, "checkpoint.every=9"]
    with patch.object(Orchestrator, "_experience", fail_at_five), pytest.raises(ConnectionAbortedError):
        train(tmp_path / "resumed", *settings)
    assert saved_steps(tmp_path / "resumed") == [4]
    assert_identical(train(tmp_path / "resumed", *settings), train(tmp_path / "unbroken", *settings))


def test_a_run_may_change_its_kind_of_critic_and_of_reference(tmp_path):
    train(tmp_path, "steps=1", "optimizer.decay_steps=6")
    train(tmp_path, *SHARED, "steps=3", "checkpoint.allow_changes=true")
    train(tmp_path, "steps=4", "optimizer.decay_steps=6", "checkpoint.allow_changes=true")
    rows = metrics(tmp_path)
    assert [row["critic/values/max"] == row["critic/values/min"] == 0 for row in rows] == [True, True, False, True]
    assert [row["kl/sequence"] == 0 for row in rows] == [True, False, True, False]


@pytest.mark.slow
def test_it_resumes_on_two_by_two_ranks_and_on_others(tmp_path, ranks):
    ranks.run(4, train, tmp_path / "unbroken", *SHARED, "parallel.tp=2")
    for steps in (3, 6):
        ranks.run(4, train, tmp_path / "resumed", *SHARED, "parallel.tp=2", f"steps={steps}")
    assert_identical(tmp_path / "resumed", tmp_path / "unbroken")

    ranks.run(2, train, tmp_path / "moved", *SHARED, "steps=3", "parallel={backend: deepspeed, zero_stage: 3}")
    ranks.run(2, train, tmp_path / "moved", *SHARED, "steps=5", "parallel.pp=2")
    assert_same_up_to_rounding(train(tmp_path / "moved", *SHARED), tmp_path / "unbroken")
