"""A rollout with its numbers."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from rlhf_trainer.algorithms.kl import estimate_kl, shape_rewards
from rlhf_trainer.config.schema import KLConfig
from rlhf_trainer.rollout.source import Scores
from rlhf_trainer.samples import Actions, SampleBatch


@dataclass(frozen=True)
class Experience:
    """Each tensor has one float32 for each action token, sample after sample. Every rank holds all of it, on the host.

    For two samples of 2 and 1 actions, `values[:2]` are the first sample's and `values[2:]` the second's.
    """

    samples: SampleBatch
    sampler_logprobs: Tensor
    old_logprobs: Tensor | None = None  # None until the step's only update has given them
    ref_logprobs: Tensor | None = None
    teacher_logprobs: Tensor | None = None
    entropy: Tensor | None = None  # before the update, where a user's estimator asks for it
    values: Tensor | None = None
    advantages: Tensor | None = None
    returns: Tensor | None = None
    scored: Sequence[int] = ()  # the samples that have advantages; the others count in nothing

    def tensors(self) -> dict[str, Tensor]:
        return {f.name: value for f in fields(self) if isinstance(value := getattr(self, f.name), Tensor)}

    def sequence_kl(self) -> float | None:
        old, ref = self.old_logprobs, self.ref_logprobs
        if old is None or ref is None or not self.scored:
            return None
        chunks = self.samples.actions(self.scored).chunks()
        return sum((old[chunk] - ref[chunk]).double().sum().item() for chunk in chunks) / len(self.scored)


@dataclass(frozen=True)
class TokenRewards:
    """The score on the last token, per-token rewards in place, and the KL penalty on every token.

    They are worked out for a few samples at a time, since a whole step's would take eight more bytes a token.
    """

    batch: Experience
    scores: Scores
    beta: float
    kl: KLConfig

    def of(self, actions: Actions) -> Tensor:
        """In float64. The samples must be scored."""
        old, ref, per_token = self.batch.old_logprobs, self.batch.ref_logprobs, self.scores.per_token
        scores = torch.tensor([score.value for score in self.scores.of(actions.samples.tolist())], dtype=torch.float64)
        token_scores = scores.new_zeros(len(actions)) if per_token is None else actions.take(per_token)
        kl = scores.new_zeros(())
        if self.beta > 0:
            assert old is not None and ref is not None
            kl = estimate_kl(actions.take(old).double(), actions.take(ref).double(), self.kl.estimator, self.kl.clip)
        return shape_rewards(scores, token_scores, kl, self.beta, actions.lengths.cumsum(0) - 1)
