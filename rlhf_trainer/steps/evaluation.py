"""A policy's samples and scores on held-out prompts."""

from collections import defaultdict
from functools import partial

from torch import Tensor

from rlhf_trainer.config import Config
from rlhf_trainer.rollout.source import Rollout, RolloutSource, Scores
from rlhf_trainer.steps.base import Datasets, Evaluation, Models
from rlhf_trainer.steps.eval_metrics import Attempt, describe_attempts, pooled_and_by_set
from rlhf_trainer.steps.records import eval_lines
from rlhf_trainer.tracking.rollout_files import NumberedLine


def evaluate_policy(
    config: Config, models: Models, rollouts: RolloutSource, data: Datasets, step: int, pass_rates: bool
) -> Evaluation:
    """Every evaluation draws the same noise, so that a change in the result comes from the policy."""
    assert data.eval is not None
    settings, examples = config.eval_rollout, []
    by_set = defaultdict[str, list[list[Attempt]]](list)
    lines: list[NumberedLine] = []
    rollouts.take_weights(version=step)
    for title, batch in data.eval.batches():
        rollout, wait_for_scores = rollouts.sample_held_out(data.eval.rows, batch, settings, step)
        logprobs, ref = rollout.logprobs, None
        if models.reference and settings.temperature > 0:
            ref = models.reference.score(rollout.samples, settings.temperature)
            if settings.servers:  # their log-probs may not be at this temperature
                logprobs = models.actor.score(rollout.samples, settings.temperature)
        by_set[title] += _attempts(rollout, wait_for_scores(), None if ref is None else logprobs - ref)
        first_line = batch.start * settings.samples_per_prompt
        lines += eval_lines(rollout, ref, title, first_line, data.tokenizer, models.actor.mesh.tp)
        examples += rollout.examples()

    describe = partial(describe_attempts, pass_sources=config.eval.pass_sources if pass_rates else None)
    return Evaluation(pooled_and_by_set(by_set, describe), lines, examples)


def _attempts(rollout: Rollout, scores: Scores, log_ratios: Tensor | None) -> list[list[Attempt]]:
    samples = rollout.samples

    def attempt(index: int) -> Attempt:
        kl = None if log_ratios is None else log_ratios[samples.action_span(index)].double().sum().item()
        truncated = rollout.info[index].finish_reason == "length"
        return Attempt(scores.samples[index], len(samples.responses[index]), truncated, kl)

    return [list(map(attempt, group)) for group in samples.by_group()]
