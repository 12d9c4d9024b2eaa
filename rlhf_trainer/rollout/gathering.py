"""From the trajectories that each rank holds to the flat arrays that all ranks hold."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from rlhf_trainer.parallel.exchange import Placement
from rlhf_trainer.rollout.source import Rollout, SampleInfo, Score, Scores
from rlhf_trainer.samples import Ragged, SampleBatch
from rlhf_trainer.types import Metrics, Trajectory


def gather_rollout(
    own: Sequence[Trajectory], placement: Placement, rows: Sequence[int], first_group: int, version: int
) -> Rollout:
    """Collective. Each of `rows` has one group, and each rank holds whole groups."""
    endings = placement.gather([(sample.finish_reason, sample.prompt.truncated) for sample in own])
    each = len(endings) // len(rows)
    prompts = [sample.prompt_ids if place % each == 0 else [] for place, sample in enumerate(own)]
    samples = SampleBatch.of_arrays(
        zip(
            (first_group + index // each for index in range(len(endings))),
            placement.gather_rows(prompts, np.int32),
            placement.gather_rows([sample.response_ids for sample in own], np.int32),
            placement.gather_rows([sample.action_mask for sample in own], np.uint8),
            strict=True,
        )
    )
    logprobs = _flat(placement.gather_rows([sample.sampler_logprobs for sample in own], np.float32), np.float32)
    info = [SampleInfo(rows[index // each], *ending) for index, ending in enumerate(endings)]
    held, routes = dict(zip(placement.own, own, strict=True)), {}
    for index, sample in held.items():
        if sample.routes is not None:
            routes[index], sample.routes = sample.routes, None  # or they would be sent to every reward worker
    return Rollout(samples, logprobs, version, info, held, routes)


def gather_scores(own: Sequence[Trajectory], placement: Placement, metrics: Metrics) -> Scores:
    """Collective."""
    scores, per_token = zip(*placement.gather([(_score(s), s.token_scores is not None) for s in own]), strict=True)
    if not any(per_token):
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
    return Score(sample.score, sample.raw_score, sum(sample.token_scores or ()))


def _flat(rows: Iterable[ArrayLike], dtype: DTypeLike) -> Tensor:
    return torch.from_numpy(Ragged.of(rows, dtype).values)
