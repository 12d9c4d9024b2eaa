"""Where a step's samples come from, and the form in which they arrive."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from rlhf_trainer.config.schema import RolloutConfig
from rlhf_trainer.data.prepared import Prepared
from rlhf_trainer.samples import SampleBatch
from rlhf_trainer.types import FinishReason, Metrics, Progress, Prompt, Trajectory


class SampleInfo(NamedTuple):
    row: int  # of the data
    finish_reason: FinishReason
    prompt_truncated: bool
    versions: Sequence[tuple[int, int]] = ()  # as in `Trajectory`


@dataclass(frozen=True)
class Rollout:
    """Every rank holds all of the ids and numbers, and the text of its own groups only."""

    samples: SampleBatch
    logprobs: Tensor  # the sampler's, for each action
    version: int  # of the oldest weights that may have drawn it: the number of steps that they had taken
    info: Sequence[SampleInfo]
    own: Mapping[int, Trajectory] = field(default_factory=dict)  # by their index in `samples`
    routes: Mapping[int, np.ndarray] = field(default_factory=dict)  # of the same, where the sampler chose experts

    def examples(self) -> list[Trajectory]:
        """The first sample of each of this rank's groups: its prompt with any opening, and no response tokens."""
        firsts = (self.own[group[0]] for group in self.samples.by_group(list(self.own)))
        return [Trajectory(s.group, s.prompt.ids, [], [], s.prompt, text=s.text, score=s.total_score) for s in firsts]


class Score(NamedTuple):
    value: float  # after penalties and clipping
    raw: float  # the weighted sum of the sources
    per_token_sum: float = 0.0
    sources: Mapping[str, float] = {}  # the value of each that gave one, before its weight and offset

    @property
    def total(self) -> float:
        return self.value + self.per_token_sum

    @property
    def raw_total(self) -> float:
        return self.raw + self.per_token_sum


@dataclass(frozen=True)
class Scores:
    """Those of a whole rollout, on every rank."""

    samples: Sequence[Score | None]  # None where a sample is unscored
    per_token: Tensor | None = None  # for each action, where a source gives such rewards
    metrics: Metrics = field(default_factory=dict)

    def of(self, chosen: Sequence[int]) -> list[Score]:
        """Those of the chosen samples that have one."""
        return [score for index in chosen if (score := self.samples[index]) is not None]

    def is_flat(self, group: Sequence[int]) -> bool:
        """Whether the scores before the penalties are all equal."""
        return len({score.raw_total for score in self.of(group)}) < 2


PendingRollout = tuple[Rollout, Callable[[], Scores]]  # the function waits for the rewards, and is collective


class RolloutSource(Protocol):
    """Every method is collective."""

    @property
    def exact_logprobs(self) -> bool:
        """Whether its log-probs are those that the trainer would compute from the same weights."""

    def take_weights(self, version: int) -> None:
        """The actor's weights are now this version."""

    def collect(self, progress: Progress) -> PendingRollout:
        """The samples of step `progress.step`. It moves `progress.position` on."""

    def sample_held_out(
        self, rows: Prepared[Prompt], batch: range, settings: RolloutConfig, step: int
    ) -> PendingRollout:
        """From the newest weights, and with the same noise at every step."""
