"""The steps of the offline algorithms: one update on one batch of rows."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from rlhf_trainer.algorithms.losses import preference_loss, sample_sums
from rlhf_trainer.config.schema import OptimizerConfig, PreferenceConfig
from rlhf_trainer.data.batches import read_examples
from rlhf_trainer.data.examples import Example
from rlhf_trainer.data.prepared import Prepared
from rlhf_trainer.learner.learner import LossTerm
from rlhf_trainer.models.heads import Objective, Outputs, logprobs_or_scores
from rlhf_trainer.packing import at_last_token, upload
from rlhf_trainer.samples import Actions, SampleBatch
from rlhf_trainer.steps.base import Datasets, Evaluation, Models, StepResult
from rlhf_trainer.steps.checks import Checks
from rlhf_trainer.steps.eval_metrics import pooled_and_by_set
from rlhf_trainer.steps.objectives import next_token_term
from rlhf_trainer.steps.updates import learning_rate, summarise_updates
from rlhf_trainer.supervision.supervisor import Stage
from rlhf_trainer.tracking.rollout_files import NumberedLine
from rlhf_trainer.types import Metrics, Progress


class _Supervised:
    def __init__(self, samples: SampleBatch) -> None:
        self.samples, self.term = samples, next_token_term(samples)

    def results(self, logprobs: Tensor) -> dict[str, Tensor]:
        """For each metric, the values that it is the mean of."""
        return {"loss": -logprobs}


class _Pairs:
    """DPO, SimPO and the reward model all give each side a reward, and push the chosen side's above the other's."""

    def __init__(
        self,
        samples: SampleBatch,
        read: SampleBatch,
        baseline: Tensor | None,
        algorithm: str,
        settings: PreferenceConfig,
    ) -> None:
        """The model runs on `read`. `baseline` has the reference's log-probs."""
        self.samples, self._baseline = samples, baseline
        self._beta = 1.0 if algorithm == "reward" else settings.beta
        self._target = settings.margin if algorithm == "simpo" else 0.0
        self._length_normalised = algorithm == "simpo"
        self.reward_name = "score" if algorithm == "reward" else "logratio"
        objective = Objective(loss_for=lambda actions: partial(self._loss, actions), tokenwise=False, whole_groups=True)
        self.term = LossTerm(read, objective)

    def rewards(self, outputs: Tensor, actions: Actions | None = None) -> Tensor:
        """[pairs, chosen or rejected]"""
        actions, device = self.term.samples.actions() if actions is None else actions, outputs.device
        if self._baseline is not None:
            outputs = outputs - upload(actions.take(self._baseline), device)
        sums = sample_sums(outputs, upload(actions.owners, device), len(actions.samples))
        return (sums / upload(actions.lengths, device) if self._length_normalised else sums).view(-1, 2)

    def results(self, outputs: Tensor) -> dict[str, Tensor]:
        margins = _margins(self.rewards(outputs))
        return {"loss": self._losses(margins), "accuracy": (margins > 0).float(), "margin": margins}

    def _losses(self, margins: Tensor) -> Tensor:
        return preference_loss(self._beta * margins - self._target)

    def _loss(self, actions: Actions, _: slice, outputs: Outputs) -> Tensor:
        margins = _margins(self.rewards(logprobs_or_scores(outputs), actions))
        return self._losses(margins).sum() / (len(self.samples) // 2)


def _margins(rewards: Tensor) -> Tensor:
    chosen, rejected = rewards.unbind(1)
    return chosen - rejected


@dataclass(frozen=True)
class OfflineTrainer:
    algorithm: str
    preference: PreferenceConfig
    optimizer: OptimizerConfig
    models: Models
    data: Datasets
    stage: Stage
    checks: Checks

    def step(self, progress: Progress) -> StepResult:
        self.models.sync_reference(progress.step, self.stage)
        actor, batch = self.models.actor, self._batch(self.data.train.rows, self.data.train.take(progress))
        lr = learning_rate(self.optimizer.lr, self.optimizer, progress.step)
        with self.stage("update_actor"):
            update = actor.update([batch.term], lr)
            outputs = actor.gather(batch.term.samples, update.outputs[0])
            metrics = {f"train/{name}": mean for name, mean in _means([batch.results(outputs)]).items()}
            metrics |= summarise_updates("actor", [{}], [update.grad_norm], lr)
            self.checks.update("update_actor", metrics)
        lines = partial(self._lines, batch, outputs) if isinstance(batch, _Pairs) else None
        return StepResult(metrics, batch.samples, lines)

    def evaluate(self, step: int) -> Evaluation:
        assert self.data.eval is not None
        by_set = defaultdict(list)
        for title, rows in self.data.eval.batches():
            batch = self._batch(self.data.eval.rows, rows)
            outputs = self.models.actor.score(batch.term.samples, whole_groups=batch.term.objective.whole_groups)
            by_set[title].append(batch.results(outputs))
        return Evaluation(pooled_and_by_set(by_set, _means))

    def _batch(self, rows: Prepared[Example], chosen: Sequence[int]) -> _Supervised | _Pairs:
        read = samples = SampleBatch.of(read_examples(rows, chosen))
        self.checks.samples("data", samples)
        if self.algorithm == "sft":
            return _Supervised(samples)
        if self.algorithm == "reward":
            read = SampleBatch.of(map(at_last_token, read_examples(rows, chosen)))
        baseline = None
        if self.models.reference:
            with self.stage("ref"):
                # Packed like the policy's pass, so that equal weights give a margin of exactly 0.
                baseline = self.models.reference.score(read, whole_groups=True)
        return _Pairs(samples, read, baseline, self.algorithm, self.preference)

    def _lines(self, batch: _Pairs, outputs: Tensor) -> Iterator[NumberedLine]:
        world, samples, decode = self.models.actor.mesh.world, batch.samples, self.data.tokenizer.decode
        for pair, (chosen, rejected) in list(enumerate(batch.rewards(outputs).tolist()))[world.rank :: world.size]:
            line = {
                "prompt": decode(samples.prompt(2 * pair).tolist()),
                "chosen": decode(samples.responses[2 * pair].tolist()),
                "rejected": decode(samples.responses[2 * pair + 1].tolist()),
                f"chosen_{batch.reward_name}": chosen,
                f"rejected_{batch.reward_name}": rejected,
                "margin": chosen - rejected,
            }
            yield pair, line


def _means(results: list[dict[str, Tensor]]) -> Metrics:
    return {name: torch.cat([r[name] for r in results]).double().mean().item() for name in results[0]}
