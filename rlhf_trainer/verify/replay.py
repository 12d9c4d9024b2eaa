"""A few steps on one layout, recorded so that another layout can be compared with them. Nothing is written."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from rlhf_trainer.config import Config
from rlhf_trainer.config.schema import RolloutConfig
from rlhf_trainer.data.prepared import Prepared
from rlhf_trainer.rollout.source import PendingRollout, Rollout, RolloutSource, Scores
from rlhf_trainer.run.start import load_run, started
from rlhf_trainer.run.wiring import make_rollouts, make_trainer
from rlhf_trainer.supervision.supervisor import Stage
from rlhf_trainer.types import Metrics, Progress, Prompt


@dataclass(frozen=True)
class StepRecord:
    drawn: tuple[Rollout, Scores] | None  # what this layout itself sampled and scored; None for an offline algorithm
    position: int  # in the data, after the step
    metrics: Metrics
    outputs: dict[str, Tensor]  # of each model after the step, for the step's action tokens


class _Replay:
    """A `RolloutSource` that samples as usual but gives the baseline's rollout, so that a near-tie parts no runs."""

    def __init__(self, source: RolloutSource, baseline: Sequence[StepRecord], stage: Stage) -> None:
        self._source, self._baseline, self._stage = source, baseline, stage
        self.exact_logprobs = source.exact_logprobs
        self.drawn: tuple[Rollout, Scores] | None = None

    def take_weights(self, version: int) -> None:
        self._source.take_weights(version)

    def collect(self, progress: Progress) -> PendingRollout:
        rollout, wait_for_scores = self._source.collect(progress)
        with self._stage("reward"):
            self.drawn = given = replace(rollout, own={}, routes={}), replace(wait_for_scores(), metrics={})
        if self._baseline:
            replayed = self._baseline[progress.step - 1]
            assert replayed.drawn is not None
            given, progress.position = replayed.drawn, replayed.position  # resampling may have taken other rounds
        return given[0], lambda: given[1]

    def sample_held_out(
        self, rows: Prepared[Prompt], batch: range, settings: RolloutConfig, step: int
    ) -> PendingRollout:
        return self._source.sample_held_out(rows, batch, settings, step)


def record_steps(config: Config, baseline: Sequence[StepRecord] = ()) -> list[StepRecord]:
    """Collective: `config.steps` steps from the first weights, on the baseline's rollouts if there is one."""
    assert config.steps is not None
    with started(config, (), None) as (mesh, supervisor, inputs):
        with supervisor.stage("load"):
            run = load_run(config, mesh, supervisor, inputs)
            replay = None if config.offline else _Replay(make_rollouts(run), baseline, supervisor.stage)
        trainer, progress, records = make_trainer(run, replay), Progress(0, 0, config.kl.reward_coef), []
        while progress.step < config.steps:
            progress.step += 1
            result = trainer.step(progress)
            with supervisor.stage("verify"):
                outputs = {role: model.score(result.samples) for role, model in vars(run.models).items() if model}
                if config.critic.shared:
                    outputs["critic"] = run.models.actor.statistics(result.samples, 1.0, ["values"])["values"]
            records.append(StepRecord(replay.drawn if replay else None, progress.position, result.metrics, outputs))
        run.models.close()
        return records
