"""A step's rollout from a sampler: when it is drawn under a lag, its scoring, and resampling."""

import logging
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean

from rlhf_trainer.config.schema import RolloutConfig
from rlhf_trainer.data.batches import Batches
from rlhf_trainer.data.prepared import Prepared
from rlhf_trainer.parallel.exchange import Placement
from rlhf_trainer.parallel.mesh import Mesh
from rlhf_trainer.rewards import Rewards
from rlhf_trainer.rewards.scoring import PendingScores
from rlhf_trainer.rollout.gathering import gather_scores, join_rollouts
from rlhf_trainer.rollout.samplers import Drawn, Order, Sampler
from rlhf_trainer.rollout.source import PendingRollout, Rollout, Scores
from rlhf_trainer.supervision.supervisor import Stage
from rlhf_trainer.types import Metrics, Progress, Prompt, Trajectory, derive_seed

_log = logging.getLogger(__name__)


@dataclass
class PendingStep:
    """A step whose samples are drawn, or being drawn, before it is taken."""

    cursor: Progress  # its number, and the position after the rows that it has taken
    drawn: Drawn | None = None
    drawing: Callable[[], Drawn] | None = None  # the round that is under way
    kept: list[tuple[Rollout, Scores]] = field(default_factory=list)  # of each finished round of resampling
    rounds: list[Metrics] = field(default_factory=list)


@dataclass
class GeneratedRollouts:
    """A `RolloutSource`. With a lag of k, step n starts the rollout of step n + k before it trains on its own."""

    sampler: Sampler
    rewards: Rewards
    prompts: Batches[Prompt]
    settings: RolloutConfig
    seed: int
    mesh: Mesh
    stage: Stage
    last_step: int
    resumable: bool  # then it draws past the last step, so that a run that is made longer equals an unbroken one
    version: int | None = None
    pending: deque[PendingStep] = field(default_factory=deque)

    @property
    def exact_logprobs(self) -> bool:
        return self.sampler.exact_logprobs

    def take_weights(self, version: int) -> None:
        if version == self.version:
            return
        if not self.settings.in_flight:
            self.finish(self.pending)
        self.sampler.take_weights(version)
        self.version = version

    def collect(self, progress: Progress) -> PendingRollout:
        for name in ("gen", "wait_rollout", "publish_weights") if self.sampler.has_own_weights else ("gen",):
            with self.stage(name):  # so that every step has the same metrics, after an evaluation or a checkpoint too
                pass
        self._score_restored()
        while cursor := self._next_cursor(progress):
            self._warn_if_late(cursor.step, progress.step - 1)
            self.pending.append(step := PendingStep(cursor))
            self._start_round(step)
            if not self.sampler.has_own_weights:
                self.finish([step])
        self.finish([self.pending[0]])
        step = self.pending.popleft()
        assert step.drawn is not None and step.cursor.step == progress.step
        progress.position = step.cursor.position
        return self._scored(step.drawn, progress.step)

    def sample_held_out(
        self, rows: Prepared[Prompt], batch: range, settings: RolloutConfig, step: int
    ) -> PendingRollout:
        seed = derive_seed(self.seed, "eval")
        order = Order(rows, batch, settings, seed, batch.start, lambda own: self.rewards.start(own, step))
        return self._scored(self.sampler.start(order, step)(), step)

    def finish(self, steps: Iterable[PendingStep]) -> None:
        """Collective: wait until these have their samples."""
        for step in steps:
            while step.drawn is None:
                assert step.drawing is not None
                drawn, step.drawing = step.drawing(), None
                if self.settings.resample is None:
                    step.drawn = drawn
                else:
                    self._resample(step, drawn, self.settings.resample.max_rounds)

    def _next_cursor(self, progress: Progress) -> Progress | None:
        """Where the next step to be started begins, if it is due."""
        if not self.pending:
            return replace(progress)
        latest = self.pending[-1].cursor
        if latest.step >= progress.step + self.settings.lag or (latest.step >= self.last_step and not self.resumable):
            return None
        if self.settings.resample:  # its scores decide how many rows it takes
            self.finish(self.pending)
        # A resampled step of a longer run may cross the end of the data, so such a run differs anyway.
        if self.prompts.used_up(latest) and (self.settings.resample or not self.resumable):
            return None
        return replace(latest, step=latest.step + 1)

    def _warn_if_late(self, step: int, version: int) -> None:
        due = max(0, step - 1 - self.settings.lag)
        if version > due and self.mesh.is_main:
            text = "The checkpoint has no rollout to use for step %d, which is thus sampled from version %d and not %d."
            _log.warning(text, step, version, due)

    def _score_restored(self) -> None:
        """Before any later step, since a reward function may keep state."""
        for step in self.pending:
            if step.drawn and step.drawn.scores is None:
                own = list(step.drawn.rollout.own.values())
                step.drawn = replace(step.drawn, scores=self._start_scoring(step.cursor.step, own))

    def _start_scoring(self, step: int, own: list[Trajectory]) -> PendingScores | None:
        return self.rewards.start(own, step) if step <= self.last_step else None

    def _start_round(self, step: PendingStep) -> None:
        assert self.version is not None
        settings, number, prompts = self.settings, step.cursor.step, self.prompts
        if prompts.used_up(step.cursor):  # it is drawn for a run that gets more epochs
            prompts = replace(prompts, epochs=step.cursor.position // len(prompts.rows) + 1)
        with self.stage("gen"):
            order = Order(
                prompts.rows,
                prompts.take(step.cursor),
                settings,
                derive_seed(self.seed, "rollout", number),
                len(step.rounds) * settings.prompts_per_step,
                partial(self._start_scoring, number),
            )
            step.drawing = self.sampler.start(order, self.version)

    def _resample(self, step: PendingStep, drawn: Drawn, max_rounds: int) -> None:
        """Keep a round's useful groups, and start another round or finish the step."""
        rollout, wait_for_scores = self._scored(drawn, step.cursor.step)
        with self.stage("reward"):
            scores, groups = wait_for_scores(), rollout.samples.by_group()
        tokens = len(rollout.samples.responses.values) + int(rollout.samples.prompt_lengths.sum())
        flat = fmean(map(scores.is_flat, groups))
        step.rounds.append(scores.metrics | {"reward/flat_groups": flat, "rollout/drawn_tokens": tokens})
        missing = self.settings.prompts_per_step - sum(len(kept.samples.by_group()) for kept, _ in step.kept)
        useful = [group for group in groups if not scores.is_flat(group)][:missing]
        step.kept.append(join_rollouts([(rollout, scores, [index for group in useful for index in group])], {}))
        if len(useful) < missing and len(step.rounds) < max_rounds and not self.prompts.used_up(step.cursor):
            self._start_round(step)
            return
        parts = [(*part, range(len(part[0].samples))) for part in step.kept]
        step.drawn, step.kept = Drawn(*join_rollouts(parts, _merge(step.rounds))), []

    def _scored(self, drawn: Drawn, step: int) -> PendingRollout:
        rollout, given = drawn.rollout, drawn.scores
        if isinstance(given, Scores):
            return rollout, lambda: given
        own = list(rollout.own.values())
        pending = given or self.rewards.start(own, step)

        def wait_for_scores() -> Scores:
            metrics, ranks = pending.finish() | drawn.counts, self.mesh.batch
            placement = Placement(ranks, self.mesh.device, ranks.gather_objects(list(rollout.own)))
            return gather_scores(own, placement, metrics)

        return rollout, wait_for_scores


def _merge(rounds: list[Metrics]) -> Metrics:
    """Counts add up over the rounds; the rest are means."""
    merged = {"rollout/rounds": float(len(rounds))}
    for name in sorted(set().union(*rounds)):
        values = [metrics[name] for metrics in rounds if name in metrics]
        merged[name] = (
            sum(values)
            if name.endswith(("/unscored", "/errors", "/drawn_tokens", "/prefill_tokens"))
            else fmean(values)
        )
    return merged
