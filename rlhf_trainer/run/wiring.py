"""From a config to the models, the rollout source and the trainer, each with the settings that it needs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rlhf_trainer.config import Config
from rlhf_trainer.generation.engine import Engine
from rlhf_trainer.generation.scheduler import Stops
from rlhf_trainer.kernels.paths import PORTABLE, FastPaths
from rlhf_trainer.learner.learner import Learner, Scorer
from rlhf_trainer.learner.memory import Budgets, kept_cache_tokens, scoring_tokens
from rlhf_trainer.learner.reference import MovingReference
from rlhf_trainer.learner.settings import Execution, Training, compute_dtype
from rlhf_trainer.models.spec import ModelSpecs
from rlhf_trainer.parallel.mesh import Mesh
from rlhf_trainer.rollout.generated import GeneratedRollouts
from rlhf_trainer.rollout.samplers import EngineSampler, Sampler, ServerSampler
from rlhf_trainer.rollout.source import RolloutSource
from rlhf_trainer.run.inputs import Inputs
from rlhf_trainer.run.servers import describe_fleet
from rlhf_trainer.run.specs import memory_settings
from rlhf_trainer.steps.base import Models, Trainer
from rlhf_trainer.steps.checks import Checks
from rlhf_trainer.steps.offline import OfflineTrainer
from rlhf_trainer.steps.orchestrator import Orchestrator
from rlhf_trainer.supervision.supervisor import Supervisor


def execution_for(config: Config, mesh: Mesh, microbatch_tokens: int, fast: FastPaths = PORTABLE) -> Execution:
    dtype = compute_dtype(config.model.dtype, mesh.device)
    return Execution(mesh, dtype, microbatch_tokens, fast, config.parallel.sequence, config.parallel.offload)


def training_for(config: Config) -> Training:
    adamw, parallel = config.optimizer, config.parallel
    return Training(
        adamw.betas,
        adamw.eps,
        adamw.weight_decay,
        config.update.max_grad_norm,
        parallel.zero_stage if parallel.backend == "deepspeed" else None,
        config.model.activation_checkpointing,
    )


def load_models(specs: ModelSpecs, config: Config, execution: Execution) -> Models:
    training = training_for(config)
    actor = Learner(specs.actor, execution, training)
    critic = Learner(specs.critic, execution, training) if specs.critic else None
    reference = actor.without_adapters() if config.needs_reference else None
    if config.reference.sync_every and specs.actor.trained:
        reference = MovingReference(actor, config.reference.sync_every)
    elif specs.reference:
        reference = Scorer.load_frozen(specs.reference, execution)
    return Models(actor, critic, reference, Scorer.load_frozen(specs.teacher, execution) if specs.teacher else None)


@dataclass(frozen=True)
class Run:
    config: Config
    mesh: Mesh
    supervisor: Supervisor
    inputs: Inputs
    models: Models
    budgets: Budgets
    notes: Sequence[str] = ()  # for the log


def make_rollouts(run: Run) -> GeneratedRollouts:
    """Collective: it loads the reward models."""
    config, inputs = run.config, run.inputs
    assert inputs.rewards is not None
    sampler = _make_sampler(run)
    tokens = scoring_tokens(config.update.microbatch_tokens, run.mesh.device)
    inputs.rewards.load_models(replace(run.models.actor.execution, microbatch_tokens=tokens))
    return GeneratedRollouts(
        sampler,
        inputs.rewards,
        inputs.datasets.train,
        config.rollout,
        config.seed,
        run.mesh,
        run.supervisor.stage,
        last_step=inputs.planned_steps,
        resumable=config.checkpoint.every > 0,
    )


def _make_sampler(run: Run) -> Sampler:
    config, inputs, actor = run.config, run.inputs, run.models.actor
    assert inputs.episodes is not None
    stops = Stops(inputs.stop_ids, config.rollout.stop, inputs.tokenizer.decode)
    if config.rollout.servers:
        from rlhf_trainer.servers.fleet import Fleet

        fleet = Fleet(*describe_fleet(config, inputs), actor, stops, run.supervisor)
        return ServerSampler(fleet, inputs.episodes, run.mesh)
    longest = int(inputs.train.lengths.max())
    kept = kept_cache_tokens(memory_settings(config), run.mesh, inputs.specs, run.budgets, longest)
    engine = Engine(actor, stops, run.budgets.kv_cache_tokens, kept)
    return EngineSampler(engine, inputs.episodes, run.mesh)


def make_trainer(run: Run, rollouts: RolloutSource | None = None, *, debug: bool = False) -> Trainer:
    """Collective."""
    config, inputs, models, stage = run.config, run.inputs, run.models, run.supervisor.stage
    checks = Checks(debug, inputs.specs.actor.text_config.vocab_size)
    if inputs.rewards is None:
        return OfflineTrainer(
            config.algorithm, config.preference, config.optimizer, models, inputs.datasets, stage, checks
        )
    return Orchestrator(
        config,
        models,
        rollouts or make_rollouts(run),
        inputs.datasets,
        stage,
        replace(checks, max_new_tokens=config.rollout.max_new_tokens),
        inputs.hooks,
        inputs.source_names,
        pass_rates=inputs.has_pass_rates,
    )
