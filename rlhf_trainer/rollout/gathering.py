"""From the trajectories that each rank holds to the flat arrays that all ranks hold."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from rlhf_trainer.parallel.exchange import Placement
from rlhf_trainer.rollout.openings import sharing_prompts
from rlhf_trainer.rollout.source import Rollout, SampleInfo, Score, Scores
from rlhf_trainer.samples import Ragged, SampleBatch
from rlhf_trainer.types import Metrics, Trajectory


@dataclass(frozen=True)
class Share:
    """One rank's whole groups of a rollout."""

    samples: list[Trajectory]
    rows: list[int]  # of the data, for each sample
    routes: list[np.ndarray | None]  # apart from the samples, or they would be sent to every reward worker

    @classmethod
    def of(cls, samples: list[Trajectory], rows: list[int]) -> "Share":
        samples = sharing_prompts(samples)
        return cls([replace(sample, routes=None) for sample in samples], rows, [sample.routes for sample in samples])


def gather_rollout(share: Share, placement: Placement, version: int) -> Rollout:
    """Collective."""
    own = share.samples
    facts = placement.gather(
        [
            (sample.group, SampleInfo(row, sample.finish_reason, sample.prompt.truncated, sample.versions))
            for sample, row in zip(own, share.rows, strict=True)
        ]
    )
    prompts = [[] if place and own[place - 1].group == s.group else s.prompt_ids for place, s in enumerate(own)]
    samples = SampleBatch.of_arrays(
        zip(
            (group for group, _ in facts),
            placement.gather_rows(prompts, np.int32),
            placement.gather_rows([sample.response_ids for sample in own], np.int32),
            placement.gather_rows([sample.action_mask for sample in own], np.uint8),
            strict=True,
        )
    )
    logprobs = _flat(placement.gather_rows([sample.sampler_logprobs for sample in own], np.float32), np.float32)
    held = dict(zip(placement.own, own, strict=True))
    routes = {index: found for index, found in zip(placement.own, share.routes, strict=True) if found is not None}
    return Rollout(samples, logprobs, version, [info for _, info in facts], held, routes)


def gather_scores(own: Sequence[Trajectory], placement: Placement, metrics: Metrics) -> Scores:
    """Collective."""
    found = placement.gather([(_score(sample), sample.token_scores is not None) for sample in own])
    scores = [score for score, _ in found]
    if not any(per_token for _, per_token in found):
        return Scores(scores, None, metrics)
    rows = placement.gather_rows([sample.token_scores or np.zeros(sample.actions) for sample in own], np.float64)
    return Scores(scores, _flat(rows, np.float64), metrics)


def join_rollouts(parts: Sequence[tuple[Rollout, Scores, Sequence[int]]], metrics: Metrics) -> tuple[Rollout, Scores]:
    """The chosen samples of each rollout, one after another."""
    picks = [(rollout, scores, index) for rollout, scores, chosen in parts for index in chosen]
    joined = Rollout(
        SampleBatch.of_arrays(rollout.samples[index] for rollout, _, index in picks),
        _flat((r.logprobs[r.samples.action_span(index)].numpy() for r, _, index in picks), np.float32),
        min(rollout.version for rollout, _, _ in parts),
        [rollout.info[index] for rollout, _, index in picks],
        {place: rollout.own[index] for place, (rollout, _, index) in enumerate(picks) if index in rollout.own},
        {place: rollout.routes[index] for place, (rollout, _, index) in enumerate(picks) if index in rollout.routes},
    )
    per_token = None
    if any(scores.per_token is not None for _, scores, _ in parts):
        spans = ((scores.per_token, rollout.samples.action_span(index)) for rollout, scores, index in picks)
        per_token = _flat((np.zeros(s.stop - s.start) if t is None else t[s].numpy() for t, s in spans), np.float64)
    return joined, Scores([scores.samples[index] for _, scores, index in picks], per_token, metrics)


def _score(sample: Trajectory) -> Score | None:
    if sample.score is None or sample.raw_score is None:
        return None
    return Score(sample.score, sample.raw_score, sum(sample.token_scores or ()), sample.source_values)


def _flat(rows: Iterable[ArrayLike], dtype: DTypeLike) -> Tensor:
    return torch.from_numpy(Ragged.of(rows, dtype).values)
