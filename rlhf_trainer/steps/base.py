"""What the steps of all algorithms work with, and what they give back."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from rlhf_trainer.data.batches import Batches
from rlhf_trainer.data.held_out import HeldOut
from rlhf_trainer.data.tokenizer import Tokenizer
from rlhf_trainer.learner.learner import Learner, Scorer
from rlhf_trainer.learner.reference import MovingReference
from rlhf_trainer.samples import SampleBatch
from rlhf_trainer.supervision.supervisor import Stage
from rlhf_trainer.tracking.rollout_files import NumberedLine
from rlhf_trainer.types import Metrics, Progress, Trajectory


@dataclass(frozen=True)
class Models:
    actor: Learner
    critic: Learner | None
    reference: Scorer | None
    teacher: Scorer | None

    @property
    def learners(self) -> dict[str, Learner]:
        return {"actor": self.actor} | ({"critic": self.critic} if self.critic else {})

    @property
    def moving_reference(self) -> MovingReference | None:
        return self.reference if isinstance(self.reference, MovingReference) else None

    def sync_reference(self, step: int, stage: Stage) -> None:
        """At the start of a step."""
        if self.moving_reference:
            with stage("ref"):
                self.moving_reference.sync_before(step)

    def take_flops(self) -> float:
        total = 0.0
        for scorer in (self.actor, self.critic, self.reference, self.teacher):
            if scorer:
                total, scorer.flops = total + scorer.flops, 0.0
        return total

    def close(self) -> None:
        for learner in reversed(self.learners.values()):
            learner.backend.close()


@dataclass(frozen=True)
class Datasets:
    tokenizer: Tokenizer
    train: Batches[Any]
    eval: HeldOut[Any] | None = None
    ptx: Batches[Any] | None = None


@dataclass(frozen=True)
class StepResult:
    metrics: Metrics
    samples: SampleBatch
    lines: Callable[[], Iterable[NumberedLine]] | None = None  # this rank's part of the rollout file
    examples: Sequence[Trajectory] = ()  # a sample of each of this rank's groups, to show when the run ends


@dataclass(frozen=True)
class Evaluation:
    metrics: Metrics
    lines: Sequence[NumberedLine] | None = None  # this rank's part of the file of samples
    examples: Sequence[Trajectory] = ()


class Trainer(Protocol):
    def step(self, progress: Progress) -> StepResult:
        """Take step `progress.step`, and move the rest of `progress` on."""

    def evaluate(self, step: int) -> Evaluation:
        """On `data.eval`, leaving no trace in the training."""
