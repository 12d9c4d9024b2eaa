"""Which settings the rest of a config would leave without effect."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rlhf_trainer.config.keys import dotted
from rlhf_trainer.config.reward_rules import idle_in_reward, idle_in_source
from rlhf_trainer.config.rewards import SOURCE_KINDS, RewardSource
from rlhf_trainer.config.schema import Config
from rlhf_trainer.config.section import Section
from rlhf_trainer.config.yamltext import Key

ESTIMATORS = ("gae", "grpo", "dr_grpo", "rloo", "reinforce_pp", "none")
POLICIES = ("clip", "gspo", "cispo")

_ONLINE_ONLY = (
    "teacher critic rollout reward kl advantage loss update.ppo_epochs update.minibatches update.max_kl data.ptx "
    "eval.samples_per_prompt eval.temperature eval.top_p eval.max_new_tokens eval.pass_source model.replay_routing"
)


@dataclass(frozen=True)
class Unused:
    key: Key
    reason: str
    decided_by: list[Key]  # the keys whose values leave it unused

    @property
    def name(self) -> str:
        return dotted(self.key)


def unused_keys(config: Config) -> list[Unused]:
    """Keys that have no effect here, and are at neither their default nor their preset's value."""
    preset = Config.model_validate({"algorithm": config.algorithm, "model": {"name": config.model.name}})
    found: dict[Key, Unused] = {}
    for names, reason, deciders in _idle(config):
        for key in (key for name in names.split() for key in _changed(config, preset, _key(name))):
            found.setdefault(key, Unused(key, reason, [_key(name) for name in deciders.split()]))
    for index, source in enumerate(config.reward.sources):
        for name, owner in idle_in_source(source):
            key = ("reward", "sources", index, name)
            if getattr(source, name) != RewardSource.model_fields[name].default:
                found[key] = Unused(key, f"only a source with {owner} uses it", [(*key[:3], k) for k in SOURCE_KINDS])
    return list(found.values())


def _idle(c: Config) -> Iterator[tuple[str, str, str]]:
    """(keys without effect, why, the keys that decide it)"""
    if c.offline:
        yield _ONLINE_ONLY, f"{c.algorithm} is an offline algorithm, which samples nothing", "algorithm"
        yield "data.max_prompt_tokens", f"{c.algorithm} limits whole rows with data.max_tokens", "algorithm"
    else:
        yield from _idle_online(c)
        yield from idle_in_reward(c)
    if c.algorithm not in ("dpo", "simpo"):
        yield "preference.beta", "only dpo and simpo use it", "algorithm"
    if c.algorithm != "simpo":
        yield "preference.margin", "only simpo uses it", "algorithm"
    if c.offline and c.algorithm != "sft":
        yield "data.label_column", f"{c.algorithm} reads the columns chosen and rejected", "algorithm"
    if c.algorithm == "sft":
        yield "logging.rollouts_every", "sft writes no rollout files", "algorithm"
    if not c.needs_reference:
        yield "reference", "no term needs a reference model", "algorithm kl.reward_coef kl.loss_coef"
    if c.data.prompt_template is not None:
        yield "data.prompt_column", "data.prompt_template makes the prompt", "data.prompt_template"
    if c.data.eval is None:
        yield "eval checkpoint.best", "there is no data.eval", "data.eval"
    if c.optimizer.schedule == "constant":
        yield "optimizer.decay_steps", "optimizer.schedule is constant", "optimizer.schedule"
    if c.parallel.backend != "deepspeed":
        yield "parallel.zero_stage", "parallel.backend is not deepspeed", "parallel.backend"
    if c.checkpoint.every == 0:
        yield "checkpoint.keep", "checkpoint.every is 0", "checkpoint.every"
    if set(c.logging.trackers) <= {"tensorboard", "aim", "dvclive"}:
        yield "logging.project", "logging.trackers lists no tracker that has projects", "logging.trackers"


def _idle_online(c: Config) -> Iterator[tuple[str, str, str]]:
    yield "data.batch_size", f"{c.algorithm} takes rollout.prompts_per_step rows a step", "algorithm"
    estimator = c.advantage.estimator
    if not c.needs_critic:
        yield "critic", f"the estimator {estimator} has no critic", "algorithm advantage.estimator"
        keys = "advantage.lam advantage.critic_lam advantage.length_alpha"
        yield keys, "only the estimator gae uses it", "algorithm advantage.estimator"
    if c.advantage.lam == 1:
        yield "advantage.length_alpha", "it can only raise advantage.lam, which is 1", "advantage.lam"
    if c.critic.shared:
        yield "critic.name", "critic.shared puts a new value head on the actor", "critic.shared"
    else:
        yield "critic.coef", "critic.shared is false", "critic.shared"
    if estimator in ESTIMATORS:
        yield "advantage.kwargs", f"the estimator {estimator} is built in", "algorithm advantage.estimator"
    if c.loss.policy in POLICIES:
        yield "loss.kwargs", f"the policy loss {c.loss.policy} is built in", "algorithm loss.policy"
    if c.update.ppo_epochs == c.update.minibatches == 1:
        reason = "a step has one update, before which the policy has not moved"
        yield "update.max_kl", reason, "algorithm update.ppo_epochs update.minibatches"
    if c.eval_rollout.temperature == 0:
        yield "eval.top_p", "the evaluation is greedy", "eval.temperature rollout.temperature"
    if estimator == "reinforce_pp":
        yield "advantage.whiten", "the estimator reinforce_pp always whitens", "algorithm advantage.estimator"
    elif estimator != "gae":
        yield "advantage.gamma", f"the estimator {estimator} does not discount", "algorithm advantage.estimator"
    if not c.needs_teacher:
        yield "teacher", "advantage.distill_coef is 0", "algorithm advantage.distill_coef"
    if c.kl.reward_coef == 0:
        yield "kl.estimator kl.target", "kl.reward_coef is 0", "algorithm kl.reward_coef"
    if c.kl.target is None:
        yield "kl.horizon", "there is no kl.target", "algorithm kl.target kl.reward_coef"
    if c.kl.loss_coef == 0:
        yield "kl.loss_estimator", "kl.loss_coef is 0", "algorithm kl.loss_coef"
    if not ((c.kl.reward_coef and c.kl.estimator == "k3") or (c.kl.loss_coef and c.kl.loss_estimator == "k3")):
        yield "kl.clip", "no term uses k3", "algorithm kl.reward_coef kl.estimator kl.loss_coef kl.loss_estimator"
    if c.loss.policy == "cispo":
        yield "loss.dual_clip", "the policy loss cispo has no dual clip", "algorithm loss.policy"
    elif c.loss.policy not in POLICIES:
        yield "loss.clip_low loss.clip_high loss.dual_clip", "loss.policy is your own function", "loss.policy"
    if c.loss.ptx_coef == 0:
        yield "data.ptx", "loss.ptx_coef is 0", "loss.ptx_coef"
        yield "data.max_tokens", f"{c.algorithm} uses it only for data.ptx", "algorithm loss.ptx_coef"
    if not c.rollout.tools:
        yield "rollout.tool_parser rollout.tools_column", "there are no tools", "rollout.tools"
    if not c.rollout.tools and c.rollout.environment is None:
        keys = "rollout.max_turns rollout.max_turn_tokens"
        yield keys, "there are no tools and no environment", "rollout.tools rollout.environment"
    if c.loss.sampler_correction is None:
        deciders = "loss.sampler_correction rollout.lag rollout.servers"
        yield "loss.sampler_level loss.sampler_mask", "there is no loss.sampler_correction", deciders
    if c.rollout.servers:
        yield "rollout.kv_cache_tokens", "the servers have their own caches", "rollout.servers"
    else:
        keys = "rollout.in_flight rollout.server_timeout_s rollout.server_wait_s rollout.weights_dir"
        yield keys, "there are no rollout.servers", "rollout.servers"
    if not c.rollout.lag:
        yield "rollout.in_flight", "rollout.lag is 0", "rollout.lag"
    if c.rollout.temperature == 0 and not c.eval.temperature:
        yield "rollout.top_k rollout.top_p", "rollout.temperature is 0", "rollout.temperature"


def _key(name: str) -> Key:
    return tuple(name.split("."))


def _changed(section: Section, preset: Any, key: Key) -> Iterator[Key]:
    """The keys at or under `key` that someone chose a value for."""
    for name in [str(key[0])] if key else type(section).model_fields:
        value, usual = getattr(section, name), getattr(preset, name)
        if isinstance(value, Section) and isinstance(usual, Section):
            yield from ((name, *rest) for rest in _changed(value, usual, key[1:]))
        elif value not in (usual, type(section).model_fields[name].default):
            yield (name,)
