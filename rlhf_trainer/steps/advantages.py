"""From rewards to advantages and returns, in float64 and a block of whole groups at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlhf_trainer.algorithms import advantages as estimators
from rlhf_trainer.algorithms.moments import Moments
from rlhf_trainer.config.schema import AdvantageConfig
from rlhf_trainer.samples import Actions, SampleBatch
from rlhf_trainer.steps.experience import Experience, TokenRewards
from rlhf_trainer.steps.hooks import CustomEstimator
from rlhf_trainer.supervision import heartbeat

_BLOCK = 2**17  # padded entries; a few such blocks stay in the cache


def estimate_advantages(
    rewards: TokenRewards, settings: AdvantageConfig, custom: CustomEstimator | None
) -> tuple[Experience, Tensor]:
    """The batch with its advantages, and the sum of each scored sample's rewards."""
    batch, samples, name = rewards.batch, rewards.batch.samples, settings.estimator
    acted = np.diff(samples.action_offsets) > 0
    scored = [index for index, score in enumerate(rewards.scores.samples) if score is not None and acted[index]]
    if not scored:
        return batch, torch.zeros(0)
    unwhitened = torch.zeros(samples.action_count, dtype=torch.float64)
    returns = torch.zeros(samples.action_count) if name == "gae" else None
    moments, sums = Moments(), []
    for block in map(samples.actions, [scored] if custom else _blocks(samples, scored)):
        padded, groups = _padded(rewards.of(block), block), torch.from_numpy(samples.groups[block.samples])
        sums.append(padded.sum(1))
        if custom is not None:
            raw = _flat(custom(block, groups, _offered(padded, batch, block)), block)
        elif returns is not None:
            assert batch.values is not None
            raw, targets = _gae(padded, block.take(batch.values).double(), block, settings)
            block.put(returns, targets)
        elif name == "reinforce_pp":
            raw = _flat(estimators.discounted_sums(padded, settings.gamma), block)
        elif name == "none":
            raw = padded.new_zeros(len(block))
        else:
            each = estimators.within_groups(estimators.GROUP_ESTIMATORS[name], padded, groups)
            raw = each.repeat_interleave(block.lengths)
        moments += Moments.of(raw)
        block.put(unwhitened, raw)
        heartbeat.beat()

    advantages = torch.zeros(samples.action_count)
    for chunk in samples.actions(scored).chunks():
        raw = unwhitened[chunk]
        if settings.whiten or name == "reinforce_pp":
            raw = estimators.whiten(raw, moments.mean, moments.variance)
        if batch.teacher_logprobs is not None and batch.old_logprobs is not None:
            raw = raw + settings.distill_coef * (batch.teacher_logprobs[chunk] - batch.old_logprobs[chunk])
        advantages[chunk] = raw
    return replace(batch, advantages=advantages, returns=returns, scored=scored), torch.cat(sums)


def _blocks(samples: SampleBatch, scored: Sequence[int]) -> Iterator[list[int]]:
    lengths = np.diff(samples.action_offsets).tolist()
    block: list[int] = []
    width = 0
    for group in samples.by_group(scored):
        longest = max(lengths[index] for index in group)
        if block and (len(block) + len(group)) * max(width, longest) > _BLOCK:
            yield block
            block, width = [], 0
        block, width = block + group, max(width, longest)
    yield block


def _padded(flat: Tensor, block: Actions) -> Tensor:
    return pad_sequence(list(flat.split(block.lengths.tolist())), batch_first=True)


def _flat(padded: Tensor, block: Actions) -> Tensor:
    return torch.cat([row[:length] for row, length in zip(padded, block.lengths.tolist(), strict=True)])


def _gae(rewards: Tensor, values: Tensor, block: Actions, settings: AdvantageConfig) -> tuple[Tensor, Tensor]:
    """The policy's advantages, and the critic's targets."""

    def at(lam: float | Tensor) -> Tensor:
        return _flat(estimators.gae(rewards, _padded(values, block), settings.gamma, lam), block)

    alpha, critic_lam = settings.length_alpha, settings.lam if settings.critic_lam is None else settings.critic_lam
    advantages = at(settings.lam if alpha is None else estimators.lam_for_lengths(block.lengths, settings.lam, alpha))
    return advantages, values + (advantages if alpha is None and critic_lam == settings.lam else at(critic_lam))


def _offered(rewards: Tensor, batch: Experience, block: Actions) -> dict[str, Callable[[], Tensor]]:
    def padded(values: Tensor) -> Callable[[], Tensor]:
        return lambda: _padded(block.take(values), block)

    offered = {"rewards": rewards.float, "sampler_logp": padded(batch.sampler_logprobs)}
    return offered | ({} if batch.entropy is None else {"entropy": padded(batch.entropy)})
