"""Advantage estimators. Rewards and values are [samples, actions], zero past each sample's end."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

_RUN = 64


def discounted_sums(values: Tensor, discount: float | Tensor) -> Tensor:
    """With one discount, or one for each sample.

    A product gives the sums within each run of tokens, so that a long response needs no long loop.
    """
    samples, length = values.shape
    steps = torch.arange(min(length, _RUN), dtype=values.dtype)
    base = torch.as_tensor(discount, dtype=values.dtype)[..., None, None]
    weights = (base ** (steps[:, None] - steps).clamp(min=0)).tril()
    sums = torch.nn.functional.pad(values, (0, -length % len(steps))).reshape(samples, -1, len(steps)) @ weights
    if length > _RUN:
        following = discounted_sums(sums[:, 1:, 0], discount**_RUN)
        sums[:, :-1].addcmul_(following[..., None], base ** (_RUN - steps))
    return sums.flatten(1)[:, :length]


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float | Tensor) -> Tensor:
    following = torch.nn.functional.pad(values[:, 1:], (0, 1))
    return discounted_sums(rewards + gamma * following - values, gamma * lam)


def lam_for_lengths(lengths: Tensor, lam: float, alpha: float) -> Tensor:
    """So that the score still reaches the first tokens of a long response."""
    return (1 - 1 / (alpha * lengths.double())).clamp(min=lam)


def grpo(totals: Tensor) -> Tensor:
    return (totals - totals.mean()) / (totals.std(correction=0) + 1e-4)


def dr_grpo(totals: Tensor) -> Tensor:
    return totals - totals.mean()


def rloo(totals: Tensor) -> Tensor:
    return totals - (totals.sum() - totals) / (len(totals) - 1)


GROUP_ESTIMATORS: dict[str, Callable[[Tensor], Tensor]] = {"grpo": grpo, "dr_grpo": dr_grpo, "rloo": rloo}


def within_groups(estimator: Callable[[Tensor], Tensor], rewards: Tensor, groups: Tensor) -> Tensor:
    """One advantage a sample. A group without spread gets exactly 0, not the formula's rounding error."""
    sizes = groups.unique_consecutive(return_counts=True)[1].tolist()
    parts = rewards.sum(1).split(sizes)
    return torch.cat([estimator(part) if part.max() > part.min() else torch.zeros_like(part) for part in parts])


def whiten(advantages: Tensor, mean: float, variance: float) -> Tensor:
    return (advantages - mean) / math.sqrt(variance + 1e-8)
