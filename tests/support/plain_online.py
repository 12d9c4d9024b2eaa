"""PPO and its relatives, written the obvious way: a loop over samples, each a dict of per-action-token tensors.

It replays what a run drew at random (tokens and minibatch order) and recomputes everything else.
"""

import math
import pkgutil
from collections import defaultdict
from copy import deepcopy

import numpy as np
import torch

from tests.support import plain

REPLAYED = ["group", "prompt_ids", "response_ids", "action_mask", "finish_reason", "minibatches"]


def kl_estimate(kind, logp, ref_logp, clip):
    d = logp - ref_logp
    return {"k1": d, "k2": d**2 / 2, "k3": (torch.exp((-d).clamp(max=20)) + d - 1).clamp(max=clip)}[kind]


def discounted(terms, factor):
    return torch.stack([sum(factor**k * x for k, x in enumerate(terms[t:])) for t in range(len(terms))])


def joined(samples, key):
    return torch.cat([sample[key] for sample in samples])


def spread(name, values):
    values = torch.as_tensor(values, dtype=torch.float64)
    return {f"{name}/mean": values.mean(), f"{name}/max": values.max(), f"{name}/min": values.min()}


class PlainOnline:
    def __init__(self, config, adapter=None):
        """Under LoRA, `adapter` is a folder with the first adapters, which were drawn at random."""
        self.config = config
        self.temperature = config.rollout.temperature or 1.0
        self.beta = config.kl.reward_coef
        self.actor = plain.language_model(config.model.name)
        if config.model.lora:
            self.actor = plain.with_adapter(self.actor, adapter)
        self.actor_optimizer = plain.Optimizer(self.actor, config, config.optimizer.lr, config.steps)
        self.reference = self.teacher = self.critic = None
        if config.kl.reward_coef or config.kl.loss_coef:
            self.reference = plain.language_model(config.reference.name or config.model.name)
        if config.advantage.distill_coef:
            self.teacher = plain.language_model(config.teacher.name)
        if config.critic.shared:
            self.critic = plain.with_value_head(self.actor)
            self.actor_optimizer.add_head(self.critic.score.weight, config.critic.lr)
        elif config.advantage.estimator == "gae":
            self.critic = plain.scalar_model(config.critic.name or config.model.name)
            self.critic_optimizer = plain.Optimizer(self.critic, config, config.critic.lr, config.steps)
        self.versions = []  # under a lag, the actor after 0, 1, 2 … steps
        self.reached = set()  # the bounds that took effect, so that a test can show that it exercised them

    def step(self, step, lines):
        """Train on a rollout file's lines; returns the recomputed samples and the metrics."""
        if (every := self.config.reference.sync_every) and (step - 1) % every == 0:
            self.reference = deepcopy(self.actor)
        everything = [self.scored(line) for line in lines]
        lagging = self.sample_again(step, everything) if self.config.rollout.lag else {}
        samples = [sample for sample in everything if sample["score"] is not None]
        if not samples:
            return everything, lagging
        with torch.no_grad():
            self.run_models(samples)
        self.shape_rewards(samples)
        self.estimate_advantages(samples)
        metrics = lagging | self.describe(samples) | self.describe_correction(samples) | self.update(step, samples)
        if target := self.config.kl.target:
            error = np.clip(float(metrics["kl/sequence"]) / target - 1, -0.2, 0.2)
            self.beta *= 1 + error * len(samples) / self.config.kl.horizon
        return everything, {key: float(value) for key, value in metrics.items()}

    def sample_again(self, step, samples):
        """Replace the sampler's log-probs by those of the weights that should have drawn the samples."""
        self.versions.append(deepcopy(self.actor).requires_grad_(False))
        if not samples:
            return {}
        version = max(0, step - 1 - self.config.rollout.lag)
        logprobs, _ = plain.token_statistics(self.versions[version], samples, self.temperature)
        for sample, own in zip(samples, logprobs, strict=True):
            sample["sampler_logprobs"] = own
        return dict.fromkeys(["rollout/lag/mean", "rollout/lag/max"], float(step - 1 - version))

    def scored(self, line):
        reward, limit = self.config.reward, self.config.rollout.max_new_tokens
        sample = {key: line[key] for key in REPLAYED}
        sample["sampler_logprobs"] = torch.tensor([x for x in line["sampler_logprobs"] if x is not None]).double()
        sample["token_scores"] = torch.zeros(sum(line["action_mask"]), dtype=torch.float64)
        score, answered = 0.0, not reward.sources
        completion = line["response_ids"][line["action_mask"].index(1) :]  # an opening belongs to the prompt
        for source in reward.sources:
            (value,) = pkgutil.resolve_name(source.function)(completion_ids=[completion], **source.kwargs)
            answered |= value is not None
            if isinstance(value, list):
                sample["token_scores"] += source.weight * torch.tensor(value, dtype=torch.float64)
            elif value is not None:
                score += source.weight * (value + source.offset)
        if line["finish_reason"] != "stop":
            score -= reward.missing_eos_penalty
        if penalty := reward.length_penalty:
            buffer = penalty.buffer_tokens or limit // 5
            score -= penalty.factor * np.clip((len(line["response_ids"]) - (limit - buffer)) / buffer, 0, 1)
        if reward.clip:
            self.note("reward clip", abs(score) > reward.clip)
            score = np.clip(score, -reward.clip, reward.clip)
        self.note("unscored", not answered)
        return sample | {"score": float(score) if answered else None}

    def run_models(self, samples):
        models = {"old_logprobs": self.actor, "ref_logprobs": self.reference, "teacher_logprobs": self.teacher}
        columns = {key: plain.token_statistics(m, samples, self.temperature)[0] for key, m in models.items() if m}
        if self.critic:
            columns["values"] = plain.token_values(self.critic, samples)
        for i, sample in enumerate(samples):
            sample.update({key: column[i] for key, column in columns.items()})

    def shape_rewards(self, samples):
        kl = self.config.kl
        for sample in samples:
            rewards = sample["token_scores"].clone()
            rewards[-1] += sample["score"]
            if self.beta:
                rewards -= self.beta * kl_estimate(
                    kl.estimator, sample["old_logprobs"], sample["ref_logprobs"], kl.clip
                )
            sample["token_rewards"] = rewards

    def estimate_advantages(self, samples):
        settings = self.config.advantage
        for sample in samples:
            group = np.array([float(s["token_rewards"].sum()) for s in samples if s["group"] == sample["group"]])
            sample["advantages"] = self.advantages(sample, group)
            if self.critic:
                lam = settings.lam if settings.critic_lam is None else settings.critic_lam
                sample["returns"] = self.gae(sample, lam) + sample["values"]
        every = joined(samples, "advantages")
        for sample in samples:
            if settings.whiten or settings.estimator == "reinforce_pp":
                sample["advantages"] = (sample["advantages"] - every.mean()) / (every.var(correction=0) + 1e-8).sqrt()
            if self.teacher:
                gap = sample["teacher_logprobs"] - sample["old_logprobs"]
                sample["advantages"] = sample["advantages"] + settings.distill_coef * gap

    def gae(self, sample, lam):
        gamma, following = self.config.advantage.gamma, torch.cat([sample["values"][1:], torch.zeros(1)])
        return discounted(sample["token_rewards"] + gamma * following - sample["values"], gamma * lam)

    def advantages(self, sample, group):
        settings, rewards = self.config.advantage, sample["token_rewards"]
        if settings.estimator == "gae":
            by_length = 1 - 1 / (settings.length_alpha * len(rewards)) if settings.length_alpha else 0
            self.note("length lam" if by_length > settings.lam else "fixed lam", True)
            return self.gae(sample, max(settings.lam, by_length))
        if settings.estimator == "reinforce_pp":
            return discounted(rewards, settings.gamma)
        if settings.estimator == "none":
            return torch.zeros_like(rewards)
        if self.note("flat group", group.max() == group.min()):
            return torch.zeros_like(rewards)
        total = float(rewards.sum())
        advantage = {
            "grpo": (total - group.mean()) / (group.std() + 1e-4),
            "dr_grpo": total - group.mean(),
            "rloo": total - (group.sum() - total) / (len(group) - 1),
        }[settings.estimator]
        return torch.full_like(rewards, advantage)

    def describe(self, samples):
        metrics = spread("critic/score", [s["score"] + s["token_scores"].sum() for s in samples])
        metrics |= spread("critic/rewards", [s["token_rewards"].sum() for s in samples])
        metrics |= spread("critic/advantages", joined(samples, "advantages"))
        if self.critic:
            returns, values = joined(samples, "returns"), joined(samples, "values")
            metrics |= spread("critic/returns", returns) | spread("critic/values", values)
            if returns.max() > returns.min():
                metrics["critic/vf_explained_var"] = 1 - (returns - values).var() / returns.var()
        if self.reference:
            gaps = joined(samples, "old_logprobs") - joined(samples, "ref_logprobs")
            metrics |= {"kl/sequence": gaps.sum() / len(samples), "kl/coef": self.beta}
        return metrics

    def correction(self, sample):
        """For each token: its weight, whether the mask took it, and whether the cap holds it."""
        settings, gaps = self.config.loss, sample["old_logprobs"] - sample["sampler_logprobs"]
        raw = {"token": gaps, "sequence": gaps.sum(), "geometric": gaps.mean()}[settings.sampler_level]
        raw = raw.exp().expand_as(gaps)
        low, high = settings.sampler_mask or (0, math.inf)
        masked = self.note("low mask", raw < low) | self.note("high mask", raw > high)
        capped = self.note("correction cap", (raw > settings.sampler_correction) & ~masked)
        return raw.clamp(max=settings.sampler_correction) * ~masked, masked, capped

    def describe_correction(self, samples):
        if not self.config.loss.sampler_correction:
            return {}
        weights, masked, capped = (
            torch.cat(rows).double() for rows in zip(*map(self.correction, samples), strict=True)
        )
        return {
            "correction/weight_mean": weights.mean(),
            "correction/ess": weights.sum() ** 2 / (weights**2).sum() / len(weights) if weights.any() else 0,
            "correction/masked": masked.mean(),
            "correction/capped": capped.mean(),
        }

    def update(self, step, samples):
        config, updates = self.config, defaultdict(list)
        actor_trains = started = step > config.critic.pretrain_steps
        for epoch in range(self.config.update.ppo_epochs):
            indices = sorted({sample["minibatches"][epoch] for sample in samples})
            for index, ptx in zip(indices, self.ptx_runs(step, len(indices)), strict=True):
                minibatch = [sample for sample in samples if sample["minibatches"][epoch] == index]
                kept = [s for s in minibatch if not (config.loss.mask_truncated and s["finish_reason"] == "length")]
                self.note("some masked" if kept else "all masked", len(kept) < len(minibatch))
                losses = {"critic": self.critic_loss(minibatch)} if self.critic else {}
                if actor_trains and kept:
                    losses["actor"] = self.actor_loss(kept, ptx)
                    if self.note("max kl", losses["actor"][1]["approx_kl"] > (config.update.max_kl or math.inf)):
                        del losses["actor"]
                        actor_trains = False
                for role, metrics in self.descend(step, losses, actor_trains).items():
                    for key, value in (losses[role][1] | metrics).items():
                        updates[f"{role}/{key}"].append(torch.as_tensor(value, dtype=torch.float64).item())
        counts = {"actor/updates": len(updates.get("actor/grad_norm", ()))} if started else {}
        return {key: np.mean(values) for key, values in updates.items()} | counts

    def descend(self, step, losses, actor_trains):
        if not self.config.critic.shared:
            return {role: getattr(self, f"{role}_optimizer").descend(loss, step) for role, (loss, _) in losses.items()}
        total = self.config.critic.coef * losses["critic"][0] + (losses["actor"][0] if "actor" in losses else 0)
        metrics = self.actor_optimizer.descend(total, step, head_only=not actor_trains)
        head_rate = self.actor_optimizer.rate(step, self.config.critic.lr)
        return {role: metrics | ({"lr": head_rate} if role == "critic" else {}) for role in losses}

    def ptx_runs(self, step, minibatches):
        if not self.config.loss.ptx_coef:
            return [[]] * minibatches
        count = self.config.rollout.prompts_per_step
        rows = plain.Texts(self.config, self.config.data.ptx).samples("completion", (step - 1) * count, step * count)
        return [[rows[i] for i in run] for run in np.array_split(range(count), minibatches)]

    def critic_loss(self, samples):
        losses, clipped, clip = [], [], self.config.critic.clip
        for sample, values in zip(samples, plain.token_values(self.critic, samples), strict=True):
            free = (values - sample["returns"]) ** 2
            held = (values.clamp(sample["values"] - clip, sample["values"] + clip) - sample["returns"]) ** 2
            losses.append(torch.maximum(free, held) / 2)
            clipped.append(self.note("value clip", held > free))
        loss = self.aggregate(losses)
        metrics = {"vf_loss": loss, "vf_clipfrac": torch.cat(clipped).double().mean()}
        return loss, metrics

    def actor_loss(self, samples, ptx):
        config = self.config
        logprobs, entropies = plain.token_statistics(self.actor, samples, self.temperature)
        losses, ratios, clipped = zip(*map(self.policy_loss, samples, logprobs), strict=True)
        metrics = {
            "pg_loss": self.aggregate(losses),
            "entropy": self.aggregate(entropies),
            "pg_clipfrac": torch.cat(clipped).double().mean(),
            "approx_kl": ((torch.cat(logprobs) - joined(samples, "old_logprobs")) ** 2 / 2).mean(),
            "ratio_min": torch.cat(ratios).min(),
            "ratio_max": torch.cat(ratios).max(),
        }
        loss = config.loss.pg_coef * metrics["pg_loss"] - config.loss.entropy_coef * metrics["entropy"]
        if config.kl.loss_coef:
            pairs = zip(logprobs, (sample["ref_logprobs"] for sample in samples), strict=True)
            terms = [kl_estimate(config.kl.loss_estimator, *pair, config.kl.clip) for pair in pairs]
            self.note("k3 clip", torch.cat(terms) == config.kl.clip)
            metrics["kl_loss"] = self.aggregate(terms)
            loss = loss + config.kl.loss_coef * metrics["kl_loss"]
        if ptx:
            metrics["ptx_loss"] = plain.next_token_loss(self.actor, ptx)
            loss = loss + config.loss.ptx_coef * metrics["ptx_loss"]
        return loss, metrics

    def policy_loss(self, sample, logp):
        """For each token: the loss, the ratio, and whether a clip bound holds it."""
        settings, advantages = self.config.loss, sample["advantages"]
        log_ratio = (logp - sample["old_logprobs"]).clamp(-20, 20)
        ratio = (log_ratio.mean().expand_as(logp) if settings.policy == "gspo" else log_ratio).exp()
        bounded = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
        if settings.policy == "cispo":
            loss, clipped = -bounded.detach() * advantages * logp, bounded != ratio
        else:
            loss = torch.maximum(-advantages * ratio, -advantages * bounded)
            clipped = -advantages * bounded > -advantages * ratio
        self.note("low clip", clipped & (ratio < 1))
        self.note("high clip", clipped & (ratio > 1))
        if settings.dual_clip:
            over = self.note("dual clip", (advantages < 0) & (loss > -settings.dual_clip * advantages))
            loss = torch.where(over, -settings.dual_clip * advantages, loss)
        if settings.sampler_correction:
            loss = loss * self.correction(sample)[0]
        return loss, ratio, clipped

    def aggregate(self, rows):
        kind = self.config.loss.aggregation
        if kind == "token_mean":
            return torch.cat(rows).mean()
        if kind == "sequence_mean":
            return torch.stack([row.mean() for row in rows]).mean()
        return torch.cat(rows).sum() / (len(rows) * self.config.rollout.max_new_tokens)

    def note(self, bound, condition):
        if torch.as_tensor(condition).any():
            self.reached.add(bound)
        return condition
