"""The step of PPO, and of every online algorithm: the others leave out some of its models."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, cycle

from torch import Tensor

from rlhf_trainer.algorithms.kl import adapt_beta
from rlhf_trainer.config import Config
from rlhf_trainer.data.batches import read_examples
from rlhf_trainer.learner.backend import Rates
from rlhf_trainer.learner.learner import LossTerm, Scorer
from rlhf_trainer.parallel.shards import even_spans
from rlhf_trainer.rollout.source import Rollout, RolloutSource
from rlhf_trainer.samples import SampleBatch
from rlhf_trainer.steps import metrics as describe
from rlhf_trainer.steps.advantages import estimate_advantages
from rlhf_trainer.steps.base import Datasets, Evaluation, Models, StepResult
from rlhf_trainer.steps.checks import Checks
from rlhf_trainer.steps.evaluation import evaluate_policy
from rlhf_trainer.steps.experience import Experience, TokenRewards
from rlhf_trainer.steps.hooks import CustomEstimator, CustomLoss, Hooks, StepFacts
from rlhf_trainer.steps.objectives import ActorSettings, Minibatch, next_token_term
from rlhf_trainer.steps.records import rollout_lines
from rlhf_trainer.steps.updates import Epochs, learning_rate, plan_epochs, update_actor, update_critic
from rlhf_trainer.supervision.supervisor import Stage
from rlhf_trainer.types import Metrics, Progress


@dataclass(frozen=True)
class Orchestrator:
    config: Config
    models: Models
    rollouts: RolloutSource
    data: Datasets
    stage: Stage
    checks: Checks
    hooks: Hooks
    sources: Sequence[str]  # the names of the reward sources
    pass_rates: bool

    def step(self, progress: Progress) -> StepResult:
        config, models, stage, check, step = self.config, self.models, self.stage, self.checks, progress.step
        models.sync_reference(step, stage)

        # Rollout. Reward functions go on in the background while the models score it.
        self.rollouts.take_weights(version=step - 1)
        first_row = progress.position
        rollout, wait_for_scores = self.rollouts.collect(progress)
        check.rollout("gen", rollout)
        batch = self._experience(rollout, step)
        with stage("reward"):
            scores = wait_for_scores()
            check.scores("reward", scores, rollout.samples)
        drawn = (progress.position - first_row) * config.rollout.samples_per_prompt  # resampling keeps fewer
        progress.unscored_steps = progress.unscored_steps + 1 if scores.metrics.get("reward/unscored") == drawn else 0

        # Reward shaping and advantages.
        facts = StepFacts(step, self.data.train.rows, rollout.info, scores, self.sources)
        with stage("adv"):
            rewards = TokenRewards(batch, scores, progress.beta, config.kl)
            estimator = CustomEstimator(self.hooks.estimator, facts) if self.hooks.estimator else None
            batch, reward_sums = estimate_advantages(rewards, config.advantage, estimator)
            check.experience("adv", batch)

        # Epochs of minibatch updates.
        epochs = plan_epochs(batch, config.update, config.seed, step)
        critic_metrics = self._update_critic(batch, epochs, step)
        batch, actor_metrics = self._update_actor(batch, epochs, facts)

        # Metrics, and the next step's KL coefficient.
        metrics = critic_metrics | actor_metrics | self._describe(rollout, batch, rewards, reward_sums, facts)
        if config.kl.target is not None and (kl := metrics.get("kl/sequence")) is not None:
            progress.beta = adapt_beta(progress.beta, kl, config.kl.target, len(batch.scored), config.kl.horizon)
        after = self._score("debug", models.actor, rollout.samples) if check.on and step == 1 else None
        lines = partial(
            rollout_lines, rollout, batch, rewards, epochs, after, self.data.tokenizer, models.actor.mesh.tp
        )
        return StepResult(metrics, rollout.samples, lines, rollout.examples())

    def evaluate(self, step: int) -> Evaluation:
        return evaluate_policy(self.config, self.models, self.rollouts, self.data, step, self.pass_rates)

    @property
    def _temperature(self) -> float:
        return self.config.rollout.temperature or 1.0

    def _at_reference(self) -> bool:
        """Then the KL is exactly 0. Computed, it would give Adam a rounding error to follow."""
        actor, moving = self.models.actor, self.models.moving_reference
        if moving and moving.updates == actor.updates:
            return True
        return self.config.needs_reference and self.config.reference.name is None and not actor.moved

    def _actor_is_frozen(self, step: int) -> bool:
        return self.config.needs_critic and step <= self.config.critic.pretrain_steps

    def _score(self, stage: str, scorer: Scorer | None, samples: SampleBatch) -> Tensor | None:
        if scorer is None:
            return None
        with self.stage(stage):
            result = scorer.score(samples, self._temperature)
            self.checks.per_action(stage, "the model's output", result, samples)
            return result

    def _experience(self, rollout: Rollout, step: int) -> Experience:
        """Each model's numbers for the rollout, before any update."""
        models, samples = self.models, rollout.samples
        models.actor.routing.follow(samples, rollout.routes)
        own = self._actor_pass(rollout, step)
        return Experience(
            samples,
            sampler_logprobs=rollout.logprobs,
            old_logprobs=own.get("logprobs"),
            entropy=own.get("entropy"),
            ref_logprobs=self._ref_logprobs(samples, own.get("logprobs")),
            teacher_logprobs=self._score("teacher", models.teacher, samples),
            values=self._score("values", models.critic, samples) if models.critic else own.get("values"),
        )

    def _actor_pass(self, rollout: Rollout, step: int) -> dict[str, Tensor]:
        """The old log-probs, the entropy and a shared critic's values, as far as they are needed before the update.

        The log-probs are the sampler's, or left to the first pass of the update, or else from this pass.
        """
        config, frozen = self.config, self._actor_is_frozen(step)
        exact = self.rollouts.exact_logprobs and rollout.version == step - 1 and config.loss.sampler_correction is None
        one_update = config.update.ppo_epochs == config.update.minibatches == 1 and not config.loss.mask_truncated
        can_wait = one_update and not (config.kl.reward_coef > 0 or config.needs_teacher)
        wanted = {
            "logprobs": frozen or not (exact or can_wait),
            "entropy": self.hooks.need_entropy,
            "values": config.critic.shared,
        }
        found = {"logprobs": rollout.logprobs} if exact else {}
        if names := [name for name, needed in wanted.items() if needed]:
            with self.stage(stage := "values" if names == ["values"] else "old_logprobs"):
                found |= self.models.actor.statistics(rollout.samples, self._temperature, names)
                for name in names:
                    self.checks.per_action(stage, "the model's output", found[name], rollout.samples)
        return found

    def _ref_logprobs(self, samples: SampleBatch, old: Tensor | None) -> Tensor | None:
        if old is None or not self._at_reference():
            return self._score("ref", self.models.reference, samples)
        with self.stage("ref"):  # so that every step has the same metrics
            return old

    def _minibatches(self, batch: Experience, epochs: Epochs) -> Iterator[Minibatch]:
        aggregation, limit = self.config.loss.aggregation, self.config.rollout.max_new_tokens
        return (
            Minibatch(batch, chosen, aggregation, limit, self.models.actor.mesh.device) for chosen in chain(*epochs)
        )

    def _update_critic(self, batch: Experience, epochs: Epochs, step: int) -> Metrics:
        if self.models.critic is None:
            return {}
        with self.stage("update_critic"):
            lr = learning_rate(self.config.critic.lr, self.config.optimizer, step)
            metrics = update_critic(self.models.critic, self._minibatches(batch, epochs), self.config.critic, lr)
            return self.checks.update("update_critic", metrics)

    def _update_actor(self, batch: Experience, epochs: Epochs, facts: StepFacts) -> tuple[Experience, Metrics]:
        """And a shared critic."""
        config, actor, step = self.config, self.models.actor, facts.step
        if self._actor_is_frozen(step) and not config.critic.shared:
            return batch, {}
        custom = CustomLoss(self.hooks.loss, facts) if self.hooks.loss else None
        masked = {
            i for i, info in enumerate(facts.info) if config.loss.mask_truncated and info.finish_reason == "length"
        }
        settings = ActorSettings(config.loss, config.kl, self._temperature, custom, masked, config.update.max_kl)
        rates = Rates(
            None if self._actor_is_frozen(step) else learning_rate(config.optimizer.lr, config.optimizer, step),
            learning_rate(config.critic.lr, config.optimizer, step) if config.critic.shared else None,
        )
        with self.stage("update_actor"):
            minibatches = zip(self._minibatches(batch, epochs), cycle(self._ptx_terms(step, len(epochs[0]))))
            batch, metrics = update_actor(actor, batch, minibatches, settings, config.critic, rates, self._at_reference)
            return batch, self.checks.update("update_actor", metrics)

    def _describe(
        self, rollout: Rollout, batch: Experience, rewards: TokenRewards, reward_sums: Tensor, facts: StepFacts
    ) -> Metrics:
        """Collective."""
        metrics = {"kl/coef": rewards.beta} | describe.lengths(rollout) | describe.lag(rollout, facts.step - 1)
        metrics |= describe.rewards(batch, facts.scores, reward_sums) | facts.scores.metrics
        metrics |= describe.corrections(batch, self.config.loss)
        old = rewards.batch.old_logprobs  # as they were before the update
        if batch.scored and old is not None and old is not rollout.logprobs:  # a pass of its own covers the whole step
            metrics |= describe.step_mismatch(batch)
        if self.hooks.estimator or self.hooks.loss:
            metrics |= facts.logged_means(self.models.actor.mesh.loss)
        return metrics

    def _ptx_terms(self, step: int, minibatches: int) -> list[LossTerm | None]:
        ptx = self.data.ptx
        if ptx is None or not minibatches:
            return [None]
        rows = ptx.at((step - 1) * ptx.size)
        parts = (SampleBatch.of(read_examples(ptx.rows, rows[a:b])) for a, b in even_spans(ptx.size, minibatches))
        return [next_token_term(part, self.config.loss.ptx_coef) if len(part) else None for part in parts]
