"""Runners turn sequences into their next tokens. Each owns its cache; none decides when a sequence ends."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from rlhf_trainer.generation.model import InferenceModel
from rlhf_trainer.generation.sampler import Sampling
from rlhf_trainer.models.cache import RowCache
from rlhf_trainer.packing import Segment
from rlhf_trainer.types import Request

Draws = list[list[tuple[int, float]]]  # for each sequence, any number of (token, log-prob)


@dataclass(eq=False)
class SequenceState:
    """A request and what has been drawn for it so far."""

    request: Request
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    routes: list[np.ndarray] = field(default_factory=list)  # runs of [tokens, layers, k]: the experts that were chosen

    @property
    def length(self) -> int:
        return len(self.request.prompt_ids) + len(self.ids)


class Runner(ABC):
    running: list[SequenceState]

    @abstractmethod
    def room(self) -> int:
        """How many more sequences may run."""

    def admits(self, group: list[SequenceState], after: list[list[SequenceState]]) -> int:
        """How many sequences like those of `group` can start, `after` some others have."""
        return self.room() - sum(map(len, after))

    @abstractmethod
    def prefill(self, groups: list[list[SequenceState]]) -> Draws:
        """Admit sequences, in groups that have the same tokens so far, and draw each one's next."""

    def evict(self) -> list[SequenceState]:
        """Make room for a `decode`. Returns the sequences that had to leave for it, the latest to start first."""
        return []

    @abstractmethod
    def decode(self) -> Draws:
        """Draw further tokens for `running`, in its order."""

    @abstractmethod
    def release(self, sequence: SequenceState) -> None: ...

    def close(self) -> None:  # noqa: B027 - most runners hold nothing that must go at once
        """At the end of its last rollout."""


def draw_next(model: InferenceModel, hidden: Tensor, sequences: list[SequenceState], sampling: Sampling) -> Draws:
    seeds, positions = torch.tensor([(s.request.seed, s.length) for s in sequences], device=hidden.device).T
    tokens, logprobs = model.draw(hidden, seeds, positions, sampling)
    return [[draw] for draw in zip(tokens.tolist(), logprobs.tolist(), strict=True)]


def note_routes(routes: Tensor | None, groups: Sequence[list[SequenceState]], lengths: list[int]) -> None:
    """`routes` has a run of tokens for each group."""
    if routes is not None:
        for group, run in zip(groups, routes.to("cpu", torch.int16).split(lengths), strict=True):
            for sequence in group:
                sequence.routes.append(run.numpy())


class BatchedRunner(Runner):
    """Batched decoding on any device, with a contiguous KV cache."""

    def __init__(self, model: InferenceModel, sampling: Sampling, rows: int, length: int) -> None:
        self._model, self._sampling, self._device = model, sampling, model.mesh.device
        self._cache = RowCache(rows, length)
        self.running: list[SequenceState] = []  # sequence i has row i

    def room(self) -> int:
        return self._cache.rows - len(self.running)

    def prefill(self, groups: list[list[SequenceState]]) -> Draws:
        prompts = [group[0].request.prompt_ids for group in groups]
        starts = list(accumulate(map(len, prompts), initial=0))
        first_rows = list(accumulate(map(len, groups), initial=len(self.running)))
        tokens = [(token, position) for ids in prompts for position, token in enumerate(ids)]
        ids, positions = torch.tensor(tokens, device=self._device).T
        segments = [Segment(starts[g], len(ids)) for g, ids in enumerate(prompts)]
        packed = self._model.network.packed_attention(segments, self._device)
        running = self._cache.prefill(segments, first_rows[:-1], positions, packed)
        hidden = self._model.network.hidden_states(ids, positions, running)
        note_routes(running.routes(), groups, [len(ids) for ids in prompts])
        for g, group in enumerate(groups):
            if len(group) > 1:
                self._cache.copy_row(first_rows[g], slice(first_rows[g] + 1, first_rows[g + 1]), len(prompts[g]))
        sequences = [sequence for group in groups for sequence in group]
        self.running += sequences
        last = [starts[g + 1] - 1 for g, group in enumerate(groups) for _ in group]
        return draw_next(self._model, hidden[last], sequences, self._sampling)

    @torch.inference_mode()
    def decode(self) -> Draws:
        ids, positions = torch.tensor([(s.ids[-1], s.length - 1) for s in self.running], device=self._device).T
        running = self._cache.decode(positions, max(sequence.length for sequence in self.running))
        hidden = self._model.network.hidden_states(ids, positions, running)
        note_routes(running.routes(), [[sequence] for sequence in self.running], [1] * len(ids))
        return draw_next(self._model, hidden, self.running, self._sampling)

    def release(self, sequence: SequenceState) -> None:
        row, last = self.running.index(sequence), self.running.pop()
        if last is not sequence:
            self._cache.copy_row(len(self.running), slice(row, row + 1), last.length)
            self.running[row] = last
