"""The actor's and the critic's passes over a step's minibatches."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from rlhf_trainer.algorithms.schedules import cut_minibatches, lr_factor
from rlhf_trainer.config.schema import CriticConfig, OptimizerConfig, UpdateConfig
from rlhf_trainer.learner.backend import Rates
from rlhf_trainer.learner.learner import Learner, LossTerm, ShareOfOutputs
from rlhf_trainer.models.heads import Objective, WithValues
from rlhf_trainer.parallel.mesh import Mesh
from rlhf_trainer.samples import Actions
from rlhf_trainer.steps import metrics as describe
from rlhf_trainer.steps.experience import Experience
from rlhf_trainer.steps.objectives import ActorLoss, ActorSettings, CriticLoss, Minibatch, policy_term, with_value_loss
from rlhf_trainer.types import Metrics, derive_seed

Epochs = list[list[list[int]]]  # for each PPO epoch, the sample indices of each minibatch
_Parts = list[Metrics]  # each micro-batch's share of an update's metrics
_EXTREMES: dict[str, Callable[[list[float]], float]] = {"ratio_min": min, "ratio_max": max}


def learning_rate(peak: float, settings: OptimizerConfig, step: int) -> float:
    return peak * lr_factor(step, settings.warmup_steps, settings.schedule, settings.decay_steps or step)


def plan_epochs(batch: Experience, settings: UpdateConfig, seed: int, step: int) -> Epochs:
    groups = batch.samples.groups[list(batch.scored)].tolist()
    seeds = (derive_seed(seed, "minibatches", step, epoch) for epoch in range(settings.ppo_epochs))
    cuts = (cut_minibatches(groups, settings.minibatches, seed) for seed in seeds)
    return [[[batch.scored[place] for place in minibatch] for minibatch in cut] for cut in cuts]


def update_critic(critic: Learner, minibatches: Iterable[Minibatch], settings: CriticConfig, lr: float) -> Metrics:
    log = _UpdateLog("critic", critic, lr)
    for minibatch in minibatches:
        loss_for = partial(CriticLoss, minibatch, settings)
        update = critic.update([LossTerm(minibatch.batch.samples, Objective(loss_for=loss_for), minibatch.chosen)], lr)
        log.add(_value_metrics(minibatch, settings, update.outputs), update.grad_norm)
    return log.summary()


def update_actor(
    actor: Learner,
    batch: Experience,
    minibatches: Iterable[tuple[Minibatch, LossTerm | None]],
    settings: ActorSettings,
    critic: CriticConfig,
    rates: Rates,
    at_reference: Callable[[], bool],
) -> tuple[Experience, Metrics]:
    """And a shared critic. Each minibatch comes with its ptx term. The batch returns with its old log-probs."""
    policy_log, value_log = _UpdateLog("actor", actor, rates.model), _UpdateLog("critic", actor, rates.value_head)
    mismatches: list[describe.Mismatch] = []
    updates_before = actor.updates
    for whole, ptx in minibatches:
        minibatch = whole.without(set(whole.chosen) if rates.model is None else settings.masked)
        policy = policy_term(minibatch, settings, at_reference()) if minibatch.chosen else None
        terms = with_value_loss(policy, whole, critic) if critic.shared else [policy] if policy else []
        if not terms:
            continue
        shares = actor.accumulate([*terms, ptx] if policy and ptx else terms)

        parts = None
        if policy:
            outputs = _filled(shares[0])
            found = [ActorLoss(minibatch, actions, settings).metrics(stats) for actions, stats in outputs]
            if ptx:
                found += [{"ptx_loss": -x.logprobs.sum() / ptx.samples.action_count} for _, x in _filled(shares[-1])]
            parts = _read(found)
            if actor.updates == updates_before:  # this pass saw the rollout's weights
                mismatches += [
                    describe.Mismatch.of(a.take(batch.sampler_logprobs), x.logprobs.cpu()) for a, x in outputs
                ]
                if batch.old_logprobs is None:
                    batch = replace(batch, old_logprobs=actor.gather(batch.samples, outputs))
            if settings.max_kl is not None and _approx_kl(parts, actor.mesh) > settings.max_kl:
                parts, rates = None, rates._replace(model=None)

        norm = actor.apply(rates)
        if parts is not None:
            policy_log.add(parts, norm)
        if critic.shared:
            value_log.add(_value_metrics(whole, critic, shares[: len(terms)]), norm)
    mismatches = list(chain(*actor.mesh.loss.gather_objects(mismatches)))
    return batch, policy_log.summary() | value_log.summary() | (describe.mismatch(mismatches) if mismatches else {})


def summarise_updates(role: str, each: Sequence[Metrics], grad_norms: Sequence[float], lr: float) -> Metrics:
    """Means over the updates that were applied."""
    applied = [m | {"grad_norm": norm} for m, norm in zip(each, grad_norms, strict=True) if math.isfinite(norm)]
    means = {name: fmean(m[name] for m in applied if name in m) for name in sorted(set().union(*applied))}
    totals = {"lr": lr, "updates": len(applied), "skipped_updates": len(grad_norms) - len(applied)}
    return {f"{role}/{name}": value for name, value in (means | totals).items()}


class _UpdateLog:
    """This rank's shares of the metrics of a step's updates. Without a learning rate, there are none."""

    def __init__(self, role: str, learner: Learner, lr: float | None) -> None:
        self._role, self._ranks, self._lr = role, learner.mesh.loss, lr
        self._parts: list[_Parts] = []
        self._norms: list[float] = []

    def add(self, parts: _Parts, grad_norm: float) -> None:
        self._parts.append(parts)
        self._norms.append(grad_norm)

    def summary(self) -> Metrics:
        """Collective."""
        if self._lr is None:
            return {}
        return summarise_updates(self._role, _combine(self._ranks.gather_objects(self._parts)), self._norms, self._lr)


def _value_metrics(minibatch: Minibatch, settings: CriticConfig, shares: Sequence[ShareOfOutputs]) -> _Parts:
    values = [(actions, x.values if isinstance(x, WithValues) else x) for actions, x in chain(*map(_filled, shares))]
    return _read([CriticLoss(minibatch, settings, actions).metrics(own) for actions, own in values])


def _approx_kl(parts: _Parts, mesh: Mesh) -> float:
    """Collective, and the same to the last bit on every rank."""
    own = sum(part.get("approx_kl", 0.0) for part in parts)
    return sum(mesh.world.gather_objects(own if mesh.tp.rank == 0 else 0.0))


def _filled(share: ShareOfOutputs) -> list[tuple[Actions, Any]]:
    return [(actions, outputs) for actions, outputs in share if len(actions)]


def _read(parts: Sequence[dict[str, Tensor]]) -> _Parts:
    """With one wait for the device."""
    values = iter(torch.stack([value for part in parts for value in part.values()]).tolist() if parts else ())
    return [{name: next(values) for name in part} for part in parts]


def _combine(by_rank: Sequence[Sequence[_Parts]]) -> list[Metrics]:
    """Each update's metrics, from every rank's shares of them."""
    combined = []
    for shares in zip(*by_rank, strict=True):
        series = defaultdict(list)
        for part in chain(*shares):
            for name, value in part.items():
                series[name].append(value)
        combined.append({name: _EXTREMES.get(name, sum)(values) for name, values in series.items()})
    return combined
