"""Rollouts from the built-in engine: drawing a step's samples, starting their scoring, and resampling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import torch

from rlhf_trainer.config.schema import RolloutConfig
from rlhf_trainer.data.batches import Batches
from rlhf_trainer.data.prepared import Prepared
from rlhf_trainer.generation.engine import Engine
from rlhf_trainer.generation.sampler import Sampling
from rlhf_trainer.parallel.exchange import Placement
from rlhf_trainer.parallel.mesh import Mesh
from rlhf_trainer.rewards import Rewards
from rlhf_trainer.rollout.assignment import assign_generation, assign_scoring
from rlhf_trainer.rollout.episodes import Episodes
from rlhf_trainer.rollout.gathering import gather_rollout, gather_scores, join_rollouts
from rlhf_trainer.rollout.source import PendingRollout, Rollout, Scores
from rlhf_trainer.supervision.supervisor import Stage
from rlhf_trainer.types import Metrics, Progress, Prompt, derive_seed


@dataclass
class GeneratedRollouts:
    """A `RolloutSource`."""

    engine: Engine
    episodes: Episodes
    rewards: Rewards
    prompts: Batches[Prompt]
    settings: RolloutConfig
    seed: int
    mesh: Mesh
    stage: Stage
    version: int = 0

    @property
    def exact_logprobs(self) -> bool:
        return self.engine.exact_logprobs

    def take_weights(self, version: int) -> None:
        self.version = version  # the engine reads the actor's own weights whenever it opens

    def collect(self, progress: Progress) -> PendingRollout:
        resample, wanted = self.settings.resample, self.settings.prompts_per_step
        if resample is None:
            return self._draw(progress, 0)
        kept: list[tuple[Rollout, Scores]] = []
        rounds: list[Metrics] = []
        missing = wanted
        while missing and len(rounds) < resample.max_rounds:
            rollout, wait_for_scores = self._draw(progress, len(rounds) * wanted)
            with self.stage("reward"):
                scores, groups = wait_for_scores(), rollout.samples.by_group()
            drawn = len(rollout.samples.responses.values) + int(rollout.samples.prompt_lengths.sum())
            flat = fmean(map(scores.is_flat, groups))
            rounds.append(scores.metrics | {"reward/flat_groups": flat, "rollout/drawn_tokens": drawn})
            useful = [group for group in groups if not scores.is_flat(group)][:missing]
            kept.append(join_rollouts([(rollout, scores, [index for group in useful for index in group])], {}))
            missing -= len(useful)
            if self.prompts.used_up(progress):
                break
        rollout, scores = join_rollouts([(*part, range(len(part[0].samples))) for part in kept], _merge(rounds))
        return rollout, lambda: scores

    def sample_held_out(
        self, rows: Prepared[Prompt], batch: range, each: int, temperature: float, step: int
    ) -> PendingRollout:
        seed = derive_seed(self.seed, "eval")
        rollout, placement, _ = self._generate(rows, batch, each, temperature, seed, batch.start)
        return self._start_scoring(rollout, placement, {}, step)

    def _draw(self, progress: Progress, first_group: int) -> PendingRollout:
        each, temperature = self.settings.samples_per_prompt, self.settings.temperature
        with self.stage("gen"):
            batch, seed = self.prompts.take(progress), derive_seed(self.seed, "rollout", progress.step)
            drawn = self._generate(self.prompts.rows, batch, each, temperature, seed, first_group)
        with self.stage("reward"):
            return self._start_scoring(*drawn, progress.step)

    def _generate(
        self, rows: Prepared[Prompt], batch: Sequence[int], each: int, temperature: float, seed: int, first_group: int
    ) -> tuple[Rollout, Placement, Metrics]:
        ranks, device, lengths = self.mesh.batch, self.mesh.device, rows.lengths[list(batch)].tolist()
        shares = assign_generation(lengths, each, ranks.size)
        generating = Placement(ranks, device, shares)
        scoring = Placement(ranks, device, assign_scoring(shares, len(batch), each))
        prompts = {place: rows[batch[place]] for place in {id // each for id in generating.own}}

        sampling = Sampling(temperature, self.settings.top_k, self.settings.top_p)
        sequences, longest = -(-len(batch) // ranks.size) * each, max(lengths) + self.settings.max_new_tokens
        with self.engine.open(sampling, sequences, longest) as generator:
            own = self.episodes.run(
                generator, prompts, generating.own, samples_per_prompt=each, seed=seed, first_group=first_group
            )
        rollout = gather_rollout(generating.move(own, scoring), scoring, batch, first_group, self.version)
        tokens = sum(lengths) + len(rollout.samples.responses.values)
        self.engine.count_flops(tokens // ranks.size, rollout.samples.action_count // ranks.size)
        prefilled = ranks.sum_(torch.tensor(generator.prefill_tokens, device=device)).item()
        return rollout, scoring, {"rollout/prefill_tokens": prefilled}

    def _start_scoring(self, rollout: Rollout, placement: Placement, counts: Metrics, step: int) -> PendingRollout:
        own = list(rollout.own.values())
        pending = self.rewards.start(own, step)

        def wait_for_scores() -> Scores:
            scores = gather_scores(own, placement, pending.finish())
            return replace(scores, metrics=scores.metrics | counts)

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
