"""What `--debug` checks after each stage. Without it, every check returns at once."""

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from rlhf_trainer.errors import RunError
from rlhf_trainer.rollout.source import Rollout, Scores
from rlhf_trainer.samples import SampleBatch
from rlhf_trainer.steps.experience import Experience
from rlhf_trainer.types import Metrics


@dataclass(frozen=True)
class Checks:
    on: bool
    vocabulary: int
    max_new_tokens: float = math.inf

    def samples(self, stage: str, samples: SampleBatch) -> None:
        for index in range(len(samples) if self.on else 0):
            _, prompt, response, mask = samples[index]
            ids = np.concatenate([prompt, response])
            problems = {
                "has no prompt": not len(prompt),
                "has a mask of another length than its response": len(mask) != len(response),
                "has no action token": not mask.any(),
                "is longer than rollout.max_new_tokens": len(np.trim_zeros(mask, "f")) > self.max_new_tokens,
                "has an id outside the vocabulary": ((ids < 0) | (ids >= self.vocabulary)).any(),
            }
            for problem in (problem for problem, found in problems.items() if found):
                raise _failed(stage, f"sample {index} {problem}")

    def rollout(self, stage: str, rollout: Rollout) -> None:
        self.samples(stage, rollout.samples)
        self.per_action(stage, "the sampler's log-prob", rollout.logprobs, rollout.samples)

    def scores(self, stage: str, scores: Scores, samples: SampleBatch) -> None:
        for index, score in enumerate(scores.samples if self.on else ()):
            if score is not None and not math.isfinite(score.value):
                raise _failed(stage, f"the score of sample {index} is {score.value}")
        if scores.per_token is not None:
            self.per_action(stage, "the per-token reward", scores.per_token, samples)

    def per_action(self, stage: str, name: str, values: Tensor, samples: SampleBatch) -> None:
        if not self.on:
            return
        actions = samples.action_count
        if values.shape != (actions,):
            raise _failed(stage, f"{name} has the shape {list(values.shape)} for {actions} action tokens")
        if bad := int((~values.isfinite()).sum()):
            raise _failed(stage, f"{name} is not finite at {bad} of {actions} action tokens")

    def experience(self, stage: str, batch: Experience) -> None:
        for name, values in batch.tensors().items():
            self.per_action(stage, name, values, batch.samples)

    def update(self, stage: str, metrics: Metrics) -> Metrics:
        for name, value in metrics.items() if self.on else ():
            if name.endswith("skipped_updates") and value:
                raise _failed(stage, "a gradient is not finite")
            if not math.isfinite(value):
                raise _failed(stage, f"{name} is {value}")
        return metrics


def _failed(stage: str, problem: str) -> RunError:
    return RunError(f"A debug check failed in the stage {stage}: {problem}.")
