"""Worked values of the pure functions."""

from itertools import accumulate

import pytest
import torch

from rlhf_trainer.algorithms import advantages, losses
from rlhf_trainer.algorithms.kl import estimate_kl
from rlhf_trainer.algorithms.schedules import cut_minibatches


@pytest.mark.parametrize("discount", [0.0, 0.5, 0.999, 1.0])
@pytest.mark.parametrize("length", [1, 64, 65, 200, 64 * 65 + 3])
def test_discounted_sums_are_those_of_the_recurrence(length, discount):
    values = torch.randn(2, length, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    expected = [list(accumulate(row[::-1], lambda later, x: x + discount * later))[::-1] for row in values.tolist()]
    found = advantages.discounted_sums(values, discount)
    torch.testing.assert_close(found, values.new_tensor(expected), rtol=1e-11, atol=1e-11)


def test_each_sample_may_have_its_own_discount():
    values = torch.randn(3, 64 * 65 + 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    lams = advantages.lam_for_lengths(torch.tensor([1, 40, 20_000]), 0.3, alpha=0.05)
    assert lams.tolist() == pytest.approx([0.3, 0.5, 0.999])
    expected = [advantages.discounted_sums(row[None], lam) for row, lam in zip(values, lams.tolist(), strict=True)]
    torch.testing.assert_close(advantages.discounted_sums(values, lams), torch.cat(expected))


def test_group_advantages():
    rewards = torch.tensor([2.0, 0.0, -1.0] + [0.7] * 8)[:, None]
    result = advantages.within_groups(advantages.grpo, rewards, torch.tensor([0] * 3 + [1] * 8))
    assert result[:3].tolist() == pytest.approx([1.3362, -0.2672, -1.0690], abs=1e-4)
    assert result[3:].tolist() == [0.0] * 8


@pytest.mark.parametrize(
    ("advantage", "ratio", "slope"),
    [(1, 1.15, 0), (1, 1.05, -1), (-1, 0.85, 1), (-1, 0.75, 0), (-1, 2.9, 1), (-1, 3.1, 0)],
)
def test_the_gradient_obeys_each_bound(advantage, ratio, slope):
    ratio = torch.tensor(ratio, requires_grad=True)
    losses.clipped_policy_loss(ratio, torch.tensor(advantage), 0.2, 0.1, dual_clip=3)[0].backward()
    assert ratio.grad == slope


def test_k3_has_no_gradient_past_its_bounds():
    logp = torch.tensor([-100.0, 100.0, -1.0], requires_grad=True)
    kl = estimate_kl(logp, torch.zeros(3), "k3", 10.0)
    kl.sum().backward()
    assert kl.tolist() == pytest.approx([10, 10, torch.e - 2])
    assert logp.grad.tolist() == pytest.approx([0, 0, 1 - torch.e])


def test_minibatches_change_with_the_seed_and_hold_each_sample_once():
    cuts = [cut_minibatches([0, 0, 1, 1, 2, 2, 3, 3, 4, 4], 2, seed) for seed in range(5)]
    assert all(sorted(first + second) == list(range(10)) and len(first) == 6 for first, second in cuts)
    assert len({repr(cut) for cut in cuts}) > 1
