"""Runners turn sequences into their next tokens. Each owns its cache; none decides when a sequence ends."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from rlhf_trainer.generation.model import InferenceModel
from rlhf_trainer.generation.sampler import Sampling
from rlhf_trainer.types import Request

Draws = list[list[tuple[int, float]]]  # for each sequence, any number of (token, log-prob)


@dataclass(eq=False)
class SequenceState:
    """A request and what has been drawn for it so far."""

    request: Request
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    routes: list[np.ndarray] = field(default_factory=list)  # runs of [tokens, layers, k]: the experts that were chosen
    source: "SequenceState | None" = None  # at its start: another in the cache, whose first `reused` tokens it has too
    reused: int = 0

    @property
    def tokens(self) -> list[int]:
        return self.request.prompt_ids + self.ids

    @property
    def length(self) -> int:
        return len(self.request.prompt_ids) + len(self.ids)


class Runner(ABC):
    def __init__(self, reuses: bool = False) -> None:
        """`reuses` says whether a sequence can start from the keys and values of another."""
        self.reuses = reuses
        self.running: list[SequenceState] = []
        self.parked: dict[int, SequenceState] = {}  # finished turns that are still in the cache, by request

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

    def park(self, sequence: SequenceState) -> None:
        """In place of `release`, if the episode may go on."""
        self.release(sequence)

    def forget(self, id: int) -> None:  # noqa: B027 - not every runner parks
        """Free what is parked for this request, if anything."""

    def close(self) -> None:  # noqa: B027 - most runners hold nothing that must go at once
        """At the end of its last rollout."""


def draw_next(model: InferenceModel, hidden: Tensor, sequences: list[SequenceState], sampling: Sampling) -> Draws:
    seeds, positions = torch.tensor([(s.request.seed, s.length) for s in sequences], device=hidden.device).T
    tokens, logprobs = model.draw(hidden, seeds, positions, sampling)
    return [[draw] for draw in zip(tokens.tolist(), logprobs.tolist(), strict=True)]


def note_routes(routes: Tensor | None, sequences: list[SequenceState]) -> None:
    """`routes` has as many tokens for each sequence."""
    if routes is not None:
        for sequence, run in zip(sequences, routes.to("cpu", torch.int16).chunk(len(sequences)), strict=True):
            sequence.routes.append(run.numpy())
