"""The losses of one micro-batch. Each can be asked for any of its tokens, and gives their share of the whole."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from rlhf_trainer.algorithms import losses
from rlhf_trainer.algorithms.kl import estimate_kl
from rlhf_trainer.config.schema import CriticConfig, KLConfig, LossConfig
from rlhf_trainer.learner.learner import LossTerm
from rlhf_trainer.models.heads import MicrobatchLoss, Objective
from rlhf_trainer.packing import upload
from rlhf_trainer.parallel.vocab import TokenStatistics
from rlhf_trainer.samples import Actions, SampleBatch
from rlhf_trainer.steps.experience import Experience
from rlhf_trainer.steps.hooks import CustomLoss

ALL = slice(None)


class Minibatch:
    """The samples of one update, on all ranks. Its numbers stay on the host until a micro-batch asks for its own."""

    def __init__(
        self, batch: Experience, chosen: Sequence[int], aggregation: str, max_new_tokens: int, device: torch.device
    ) -> None:
        self.batch, self.chosen, self.device = batch, chosen, device
        self._aggregation, self._max_new_tokens = aggregation, max_new_tokens
        actions = batch.samples.actions(chosen)
        self.action_count = len(actions)
        self._weights = torch.zeros(len(batch.samples))
        self._weights[actions.samples] = losses.sample_weights(actions.lengths, aggregation, max_new_tokens)

    def without(self, samples: Collection[int]) -> "Minibatch":
        """The others, with denominators of their own."""
        kept = [index for index in self.chosen if index not in samples]
        return Minibatch(self.batch, kept, self._aggregation, self._max_new_tokens, self.device) if samples else self

    def weights(self, actions: Actions) -> Tensor:
        return upload(self._weights[actions.samples].repeat_interleave(actions.lengths), self.device)

    def load(self, values: Tensor | None, actions: Actions) -> Tensor:
        assert values is not None
        return upload(actions.take(values), self.device)


@dataclass(frozen=True)
class ActorSettings:
    loss: LossConfig
    kl: KLConfig
    temperature: float
    custom: CustomLoss | None = None
    masked: Collection[int] = ()  # the step's samples that have no part in the loss
    max_kl: float | None = None


class _PolicyTerms(NamedTuple):
    loss: Tensor
    clipped: Tensor | None
    log_ratio: Tensor
    ratio: Tensor  # as the loss sees it: bounded, and for gspo the sample's


class ActorLoss:
    def __init__(self, minibatch: Minibatch, actions: Actions, settings: ActorSettings) -> None:
        batch, self._settings, self._actions = minibatch.batch, settings, actions
        self._action_count, self._weights = minibatch.action_count, minibatch.weights(actions)
        self._advantages = minibatch.load(batch.advantages, actions)
        self._sampled = minibatch.load(batch.sampler_logprobs, actions)
        self._old, self._ref = (
            None if values is None else minibatch.load(values, actions)
            for values in (batch.old_logprobs, batch.ref_logprobs)
        )

    def loss(self, kl_coef: float, rows: slice, stats: TokenStatistics) -> Tensor:
        settings = self._settings.loss
        loss = settings.pg_coef * self._policy(rows, stats).loss - settings.entropy_coef * stats.entropy
        if kl_coef > 0:
            loss = loss + kl_coef * self._kl(rows, stats.logprobs)
        return (loss * self._weights[rows]).sum()

    def metrics(self, stats: TokenStatistics) -> dict[str, Tensor]:
        """This micro-batch's share of each, but for the smallest and the largest ratio."""
        policy = self._policy(ALL, stats, logs=True)
        values = {
            "pg_loss": (policy.loss * self._weights).sum(),
            "entropy": (stats.entropy * self._weights).sum(),
            "approx_kl": policy.log_ratio.square().sum() / (2 * self._action_count),
            "ratio_min": policy.ratio.min(),
            "ratio_max": policy.ratio.max(),
        }
        if policy.clipped is not None:
            values["pg_clipfrac"] = policy.clipped.sum() / self._action_count
        if self._settings.kl.loss_coef > 0:
            values["kl_loss"] = (self._kl(ALL, stats.logprobs) * self._weights).sum()
        return values

    def _kl(self, rows: slice, logp: Tensor) -> Tensor:
        assert self._ref is not None
        return estimate_kl(logp, self._ref[rows], self._settings.kl.loss_estimator, self._settings.kl.clip)

    def _policy(self, rows: slice, stats: TokenStatistics, logs: bool = False) -> _PolicyTerms:
        settings, logp, advantages = self._settings.loss, stats.logprobs, self._advantages[rows]
        old = logp.detach() if self._old is None else self._old[rows]
        log_ratio = losses.log_ratio(logp, old)
        ratio = (_pooled(log_ratio, self._actions, mean=True) if settings.policy == "gspo" else log_ratio).exp()
        bounds = settings.clip_low, settings.clip_high
        if self._settings.custom is not None:
            tensors = {"logp": logp, "old_logp": old, "ref_logp": self._ref, "sampler_logp": self._sampled}
            tensors |= {"advantages": advantages, "entropy": stats.entropy}
            loss, clipped = self._settings.custom(self._actions, tensors, logs=logs), None
        elif settings.policy == "cispo":
            loss, clipped = losses.cispo_loss(ratio, logp, advantages, *bounds)
        else:
            loss, clipped = losses.clipped_policy_loss(ratio, advantages, *bounds, settings.dual_clip)
        if settings.sampler_correction is not None:
            if self._old is None:
                log_weights = sampler_log_weights(old, self._sampled[rows], self._actions, settings.sampler_level)
            else:
                log_weights = self._log_weights[rows]
            loss = loss * losses.sampler_weights(log_weights, settings.sampler_correction, settings.sampler_mask)
        return _PolicyTerms(loss, clipped, logp - old, ratio)

    @cached_property
    def _log_weights(self) -> Tensor:
        assert self._old is not None
        return sampler_log_weights(self._old, self._sampled, self._actions, self._settings.loss.sampler_level)


def _pooled(values: Tensor, actions: Actions, *, mean: bool) -> Tensor:
    """Not tokenwise: it needs all of `actions`."""
    owners, lengths = (upload(x, values.device) for x in (actions.owners, actions.lengths))
    return losses.pooled(values, owners, lengths, mean=mean)


def sampler_log_weights(old: Tensor, sampled: Tensor, actions: Actions, level: str) -> Tensor:
    """Before the mask and the cap."""
    return old - sampled if level == "token" else _pooled(old - sampled, actions, mean=level == "geometric")


def policy_term(minibatch: Minibatch, settings: ActorSettings, at_reference: bool) -> LossTerm:
    """At the reference's own weights the KL term has no gradient, so it is left out."""
    samples, advantages, loss = minibatch.batch.samples, minibatch.batch.advantages, settings.loss
    assert advantages is not None
    kl_coef = 0.0 if at_reference else settings.kl.loss_coef
    without_gradient: set[int] = set()
    if settings.custom is None and kl_coef == loss.entropy_coef == 0:
        pulls = advantages.numpy()
        without_gradient = {i for i in minibatch.chosen if not (loss.pg_coef and pulls[samples.action_span(i)].any())}

    def loss_for(actions: Actions) -> MicrobatchLoss:
        return partial(ActorLoss(minibatch, actions, settings).loss, kl_coef)

    weights_need_the_pass = loss.sampler_level != "token" and minibatch.batch.old_logprobs is None
    tokenwise = settings.custom is None and loss.policy != "gspo" and not weights_need_the_pass
    return LossTerm(samples, Objective(settings.temperature, loss_for, tokenwise), minibatch.chosen, without_gradient)


class CriticLoss:
    def __init__(self, minibatch: Minibatch, settings: CriticConfig, actions: Actions) -> None:
        self._clip, self._coef = settings.clip, settings.coef if settings.shared else 1.0
        self._action_count, self._weights = minibatch.action_count, minibatch.weights(actions)
        self._old = minibatch.load(minibatch.batch.values, actions)
        self._returns = minibatch.load(minibatch.batch.returns, actions)

    def __call__(self, rows: slice, values: Tensor) -> Tensor:
        loss, _ = losses.value_loss(values, self._old[rows], self._returns[rows], self._clip)
        return self._coef * (loss * self._weights[rows]).sum()

    def metrics(self, values: Tensor) -> dict[str, Tensor]:
        """This micro-batch's share of each."""
        loss, clipped = losses.value_loss(values, self._old, self._returns, self._clip)
        return {"vf_loss": (loss * self._weights).sum(), "vf_clipfrac": clipped.sum() / self._action_count}


def with_value_loss(policy: LossTerm | None, minibatch: Minibatch, settings: CriticConfig) -> list[LossTerm]:
    """For a shared critic. The samples that `policy` leaves out get a term of their own, without the LM head."""
    value_loss_for = partial(CriticLoss, minibatch, settings)
    terms, rest = [], minibatch.chosen
    if policy is not None:
        terms = [
            replace(policy, objective=replace(policy.objective, value_loss_for=value_loss_for), without_gradient=())
        ]
        rest = sorted(set(rest).difference(policy.chosen or ()))
    values_alone = Objective(value_loss_for=value_loss_for, values_only=True)
    return [*terms, LossTerm(minibatch.batch.samples, values_alone, rest)] if rest else terms


def next_token_term(samples: SampleBatch, coefficient: float = 1.0) -> LossTerm:
    """The mean next-token loss over the samples' action tokens, at temperature 1."""
    weight = coefficient / max(samples.action_count, 1)
    return LossTerm(samples, Objective(loss_for=lambda _: lambda _, stats: -weight * stats.logprobs.sum()))
