"""Which models a config calls for, and what the memory plan needs to know of it."""

from dataclasses import replace

from rlhf_trainer.checkpoint.fingerprints import ModelFingerprint, fingerprint_models
from rlhf_trainer.config import Config
from rlhf_trainer.config.schema import ModelConfig, ParallelConfig
from rlhf_trainer.data.tokenizer import Tokenizer, add_tokens, load_tokenizer
from rlhf_trainer.errors import UsageError
from rlhf_trainer.learner.footprint import MemorySettings
from rlhf_trainer.models.architecture import is_wrapper
from rlhf_trainer.models.axes import check_axes, count_experts
from rlhf_trainer.models.files import processor_template, tokenizer_of
from rlhf_trainer.models.lora import Lora
from rlhf_trainer.models.network import Network
from rlhf_trainer.models.reading import read_spec
from rlhf_trainer.models.spec import Head, ModelSpec, ModelSpecs


def read_tokenizer(model: ModelConfig, name: str | None = None) -> Tokenizer:
    """That of the run's model, or of the model `name`, with the run's changes."""
    folder = tokenizer_of(name or model.name)
    tokenizer = load_tokenizer(folder, chat_template=model.chat_template, trust_remote_code=model.trust_remote_code)
    tokenizer.chat_template = tokenizer.chat_template or processor_template(folder)
    add_tokens(tokenizer, model.added_tokens, model.eos_token)
    return tokenizer


def read_run_spec(name: str, key: str, config: Config, head: Head = "lm") -> ModelSpec:
    """The spec of the model that the config key `key` names, without adapters."""
    spec = read_spec(name, key, head, trust_remote_code=config.model.trust_remote_code)
    if config.model.added_tokens:
        spec = spec.with_vocabulary(len(read_tokenizer(config.model)))
    limits = [config.data.max_tokens] if config.offline or config.data.ptx else []
    limits += [] if config.offline else [config.data.max_prompt_tokens + config.rollout.max_new_tokens]
    return replace(
        spec,
        long_rope=spec.short_context is not None and max(limits) > spec.short_context,
        random_init=config.model.random_init and name == config.model.name,
        seed=config.seed,
    )


def read_specs(config: Config) -> ModelSpecs:
    def read(wanted: bool, role: str, head: Head = "lm") -> ModelSpec | None:
        name = getattr(config, role).name
        return read_run_spec(name or config.model.name, f"{role}.name", config, head) if wanted else None

    lora = config.model.lora
    actor = read_run_spec(config.model.name, "model.name", config, "score" if config.algorithm == "reward" else "lm")
    without_adapters = lora and config.reference.name is None and not config.reference.sync_every
    specs = ModelSpecs(
        replace(
            actor,
            lora=Lora(lora.rank, lora.alpha, lora.targets) if lora else None,
            shares_critic=config.critic.shared,
            frozen=tuple(config.model.freeze),
            replay_routing=config.model.replay_routing,
        ),
        critic=read(config.needs_critic and not config.critic.shared, "critic", "score"),
        reference=read(config.needs_reference and not without_adapters, "reference"),
        teacher=read(config.needs_teacher, "teacher"),
    )
    for spec in specs.all():
        check_parallel(spec, config.parallel)
        if spec.is_classifier and spec.head == "lm":
            raise UsageError(f"{spec.name} is a classifier or reward model, where a language model is needed.")
        if spec.is_classifier and spec.hf_config.num_labels != 1:
            raise UsageError(f"{spec.name} has {spec.hf_config.num_labels} outputs; a score head needs one.")
    if config.parallel.ep > 1 and not any(map(count_experts, specs.all())):
        raise UsageError(
            f"parallel.ep needs experts in transformers' common form, which {actor.name} lacks. Remove it."
        )
    return specs


def check_parallel(spec: ModelSpec, parallel: ParallelConfig) -> None:
    check_axes(spec, tp=parallel.tp, cp=parallel.cp, pp=parallel.pp, ep=parallel.ep, sequence=parallel.sequence)


def fingerprint_specs(config: Config, specs: ModelSpecs) -> dict[str, ModelFingerprint]:
    """Of every model that the run reads, by the key that names it."""
    roles = {"model": specs.actor, "critic": specs.critic, "reference": specs.reference, "teacher": specs.teacher}
    named = {f"{role}.name": spec for role, spec in roles.items() if spec}
    saved = {key for key in ("model.name", "critic.name") if key in named and _is_all_trained(named[key])}
    for index, source in enumerate(config.reward.sources):
        if source.model:
            key = f"reward.sources.{index}.model"
            named[key] = read_spec(source.model, key, "score", trust_remote_code=config.model.trust_remote_code)
    return fingerprint_models(named, saved)


def _is_all_trained(spec: ModelSpec) -> bool:
    return not (spec.lora or spec.frozen or is_wrapper(spec.hf_config) or Network(spec).stored_buffers())


def memory_settings(config: Config) -> MemorySettings:
    parallel, rollout = config.parallel, config.rollout
    names = [source.model for source in config.reward.sources if source.model and not config.offline]
    return MemorySettings(
        dtype=config.model.dtype,
        zero_stage=parallel.zero_stage if parallel.backend == "deepspeed" else None,
        offload=parallel.offload,
        sequence_parallel=parallel.sequence,
        activation_checkpointing=config.model.activation_checkpointing,
        reward_models=[read_run_spec(name, "reward.sources", config, "score") for name in names],
        microbatch_tokens=config.update.microbatch_tokens,
        kv_cache_tokens=rollout.kv_cache_tokens,
        step_kind=("texts" if config.algorithm == "sft" else "pairs") if config.offline else "rollouts",
        rows_per_step=config.data.batch_size if config.offline else rollout.prompts_per_step,
        samples_per_prompt=rollout.samples_per_prompt,
        max_new_tokens=rollout.max_new_tokens,
        minibatches=config.update.minibatches,
        epochs=config.update.ppo_epochs,
        generates=config.needs_engine,
        ptx=config.loss.ptx_coef > 0,
    )
