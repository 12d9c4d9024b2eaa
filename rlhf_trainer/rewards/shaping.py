"""From the sources' values to a sample's score."""

from collections.abc import Sequence

from rlhf_trainer.config.rewards import RewardConfig, RewardSource
from rlhf_trainer.rewards.outcomes import Outcome
from rlhf_trainer.types import Trajectory


def set_scores(
    sample: Trajectory, terms: Sequence[tuple[RewardSource, Outcome]], reward: RewardConfig, limit: int
) -> None:
    """`limit` is the longest response."""
    sample.raw_score = sample.score = sample.token_scores = None
    if any(outcome.error for _, outcome in terms) or all(outcome.value is None for _, outcome in terms):
        return
    total, per_token = 0.0, []
    for source, outcome in terms:
        if isinstance(outcome.value, list):
            per_token.append([source.weight * (value + source.offset) for value in outcome.value])
        elif outcome.value is not None:
            total += source.weight * (outcome.value + source.offset)
    if per_token:
        sample.token_scores = [sum(values) for values in zip(*per_token, strict=True)]
    score, clip = total - _penalty(sample, reward, limit), reward.clip
    sample.raw_score, sample.score = total, score if clip is None else max(-clip, min(clip, score))


def _penalty(sample: Trajectory, reward: RewardConfig, limit: int) -> float:
    penalty = reward.missing_eos_penalty if sample.finish_reason != "stop" else 0.0
    if soft := reward.length_penalty:
        buffer = soft.buffer_tokens or max(1, limit // 5)
        penalty += soft.factor * max(0.0, min(1.0, (len(sample.response_ids) - (limit - buffer)) / buffer))
    return penalty
