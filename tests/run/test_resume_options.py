"""A run whose reference moves and whose critic is shared resumes exactly, and on another layout."""

import pytest

from tests.support.interruptions import assert_identical, assert_same_up_to_rounding, metrics, train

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
def test_it_resumes_on_two_by_two_ranks_and_on_others(tmp_path, ranks):
    ranks.run(4, train, tmp_path / "unbroken", *SHARED, "parallel.tp=2")
    for steps in (3, 6):
        ranks.run(4, train, tmp_path / "resumed", *SHARED, "parallel.tp=2", f"steps={steps}")
    assert_identical(tmp_path / "resumed", tmp_path / "unbroken")

    ranks.run(2, train, tmp_path / "moved", *SHARED, "steps=3", "parallel={backend: deepspeed, zero_stage: 3}")
    ranks.run(2, train, tmp_path / "moved", *SHARED, "steps=5", "parallel.pp=2")
    assert_same_up_to_rounding(train(tmp_path / "moved", *SHARED), tmp_path / "unbroken")
