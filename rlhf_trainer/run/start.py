"""Starting a run: `train` and `evaluate`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlhf_trainer.checkpoint.checkpoints import Checkpoint, Checkpoints
from rlhf_trainer.checkpoint.fingerprints import Fingerprints, fingerprint_tokenizer
from rlhf_trainer.checkpoint.lock import lock_output_dir
from rlhf_trainer.checkpoint.shard_files import ShardReader
from rlhf_trainer.config import Config
from rlhf_trainer.config.loader import to_config
from rlhf_trainer.config.rules import check_rules
from rlhf_trainer.config.schema import ParallelConfig
from rlhf_trainer.errors import UsageError
from rlhf_trainer.learner.memory import choose_budgets
from rlhf_trainer.models.spec import ModelSpecs
from rlhf_trainer.parallel.launcher import shutdown_notes
from rlhf_trainer.parallel.mesh import Mesh, launched_processes, open_mesh
from rlhf_trainer.run import eval_notes, saving
from rlhf_trainer.run.blank_rows import blank_row_notes
from rlhf_trainer.run.fast_paths import choose_fast_paths
from rlhf_trainer.run.inputs import Inputs
from rlhf_trainer.run.loop import Callback, run_steps, save_samples
from rlhf_trainer.run.servers import check_servers, without_servers
from rlhf_trainer.run.specs import fingerprint_specs, memory_settings
from rlhf_trainer.run.wiring import Run, execution_for, load_models, make_rollouts, make_trainer
from rlhf_trainer.supervision.supervisor import Supervisor
from rlhf_trainer.tracking.log import RunLog
from rlhf_trainer.types import Metrics, Progress


def train(
    config: Config | Mapping[str, Any] | str | Path,
    *,
    rewards: Sequence[Callable[..., Any]] = (),
    dataset: Any = None,
    callbacks: Sequence[Callback] = (),
    debug: bool = False,
) -> Path:
    """Train, or resume from the newest checkpoint, and return the run's folder. Under a launcher, every rank calls it.

    Args:
        config: a `Config`, its keys as a mapping, a YAML file, or the name of a recipe.
        rewards: reward functions, beside those of `reward.sources`.
        dataset: rows to use instead of `data.train`: a list of dicts, or a `datasets.Dataset`.
        callbacks: each is called on the main rank as `callback(step, metrics)` after every step.
        debug: run in one process on one device, and check each stage.
    """
    config = to_config(config)
    if debug:
        if launched_processes() > 1:
            raise UsageError("--debug runs in one process. Start it without torchrun.")
        config = config.model_copy(update={"parallel": ParallelConfig(timeout_s=config.parallel.timeout_s)})
    check_rules(config, has_dataset=dataset is not None, has_reward_functions=bool(rewards))

    with started(config, rewards, dataset) as (mesh, supervisor, inputs), ExitStack() as stack:
        with supervisor.stage("load"):
            stack.enter_context(lock_output_dir(config.output_dir, mesh))
            notes = [*inputs.notes, *shutdown_notes()]
            checkpoint = Checkpoints(config, mesh).latest(notes.append)
            names = [spec.name for spec in inputs.specs.all()]
            saving.check_output_dir(config.output_dir, [*names, *(source.model for source in config.reward.sources)])
            total, fingerprint = inputs.planned_steps, inputs.train.fingerprint
            others = Fingerprints(
                models=fingerprint_specs(config, inputs.specs),
                ptx=inputs.ptx.fingerprint if inputs.ptx else None,
                tokenizer=fingerprint_tokenizer(inputs.tokenizer),
            )
            if checkpoint:
                saving.check_resumable(checkpoint, total, fingerprint, config.checkpoint.allow_changes)
                saving.check_fingerprints(checkpoint, others, config.checkpoint.allow_changes, notes.append)
                inputs.specs = _with_saved_adapters(inputs.specs, checkpoint)
                notes.append(f"Resuming from {checkpoint.path}.")
            config = _pin_decay(config, total, checkpoint)
            if (decay_steps := config.optimizer.decay_steps or total) < total:
                notes.append(
                    f"The learning rate is 0 after step {decay_steps}. To go on learning, raise optimizer.decay_steps"
                    + (" and set checkpoint.allow_changes=true." if checkpoint else ".")
                )
            with supervisor.together():
                if config.rollout.servers and mesh.is_main:
                    check_servers(config, inputs)
            run = load_run(config, mesh, supervisor, inputs, checkpoint)
            rollouts = None if config.offline else make_rollouts(run)
            if rollouts:
                stack.callback(rollouts.sampler.close)
            saver = saving.Saver(
                run.models.learners,
                inputs.tokenizer,
                fingerprint,
                run.budgets,
                config,
                mesh,
                others,
                rollouts,
                run.models.moving_reference,
            )
            progress = saver.restore(checkpoint, notes.append) if checkpoint else Progress(0, 0, config.kl.reward_coef)
            trainer = make_trainer(run, rollouts, debug=debug)
            log = None
            if mesh.is_main:
                resumed = checkpoint.step if checkpoint else None
                log = stack.enter_context(RunLog(config, total_steps=total, resumed_step=resumed, debug=debug))
                for note in dict.fromkeys([*notes, *run.notes]):  # one folder may load in several roles
                    log.note(note)
        with saver:
            run_steps(run, trainer, progress, saver, log, callbacks)
        run.models.close()
    return Path(config.output_dir)


def evaluate(
    config: Config, model: str | None = None, samples: Path | None = None, note: Callable[[str], None] = lambda _: None
) -> Metrics:
    """The metrics of `model` on `data.eval`, with the reference that training began with. `samples` is a file to write.

    The config has passed its rules.
    """
    config = without_servers(config)
    with started(config, (), None, evaluated=model or config.model.name) as (mesh, supervisor, inputs):
        with supervisor.stage("load"):
            run = load_run(config, mesh, supervisor, inputs)
            trainer = make_trainer(run)
            for text in dict.fromkeys([*inputs.notes, *run.notes]):
                note(text)
        with supervisor.stage("eval"):
            evaluation = trainer.evaluate(0)
            if samples:
                save_samples(evaluation, samples, mesh, supervisor)
            for text in eval_notes.on_result(config, evaluation.metrics):
                note(text)
            return evaluation.metrics


@contextmanager
def started(
    config: Config, rewards: Sequence[Callable[..., Any]], dataset: Any, evaluated: str | None = None
) -> Iterator[tuple[Mesh, Supervisor, Inputs]]:
    with (
        open_mesh(timeout_s=config.parallel.timeout_s, **config.parallel.axes) as mesh,
        Supervisor(mesh, config.parallel.timeout_s) as supervisor,
    ):
        with supervisor.stage("load"):
            inputs = Inputs(config, mesh, rewards, dataset, evaluated=evaluated)
        with closing(inputs):
            yield mesh, supervisor, inputs


def load_run(
    config: Config, mesh: Mesh, supervisor: Supervisor, inputs: Inputs, checkpoint: Checkpoint | None = None
) -> Run:
    budgets = checkpoint and saving.saved_budgets(checkpoint, config, mesh)
    budgets = budgets or choose_budgets(memory_settings(config), mesh, inputs.specs, int(inputs.train.lengths.max()))
    fast, notes = choose_fast_paths(mesh, config, inputs.specs.actor.name)
    execution = replace(execution_for(config, mesh, budgets.microbatch_tokens, fast), note=notes.append)
    models = load_models(inputs.specs, config, execution)
    notes += blank_row_notes(models.actor.network.spec, inputs)
    return Run(config, mesh, supervisor, inputs, models, budgets, notes)


def _with_saved_adapters(specs: ModelSpecs, checkpoint: Checkpoint) -> ModelSpecs:
    """A run that began without adapters on its experts goes on without them."""
    if (lora := specs.actor.lora) is None:
        return specs
    experts = ShardReader(checkpoint.path / "actor", checkpoint.format_version).has_expert_adapters
    return replace(specs, actor=replace(specs.actor, lora=replace(lora, experts=experts)))


def _pin_decay(config: Config, total_steps: int, checkpoint: Checkpoint | None) -> Config:
    """A run that is made longer keeps the schedule that it started with."""
    optimizer = config.optimizer
    if optimizer.schedule == "constant" or optimizer.decay_steps is not None:
        return config
    pinned = (checkpoint and checkpoint.config.optimizer.decay_steps) or max(total_steps, optimizer.warmup_steps)
    return config.model_copy(update={"optimizer": optimizer.model_copy(update={"decay_steps": pinned})})
