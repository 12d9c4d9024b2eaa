"""Checks that span several keys. They need neither data nor a model, so they run first."""

import re
from collections.abc import Iterator

from rlhf_trainer.config.messages import did_you_mean
from rlhf_trainer.config.reward_rules import require_reward_extras, reward_problems
from rlhf_trainer.config.schema import RESERVED_TITLES, Config
from rlhf_trainer.config.unused import ESTIMATORS, POLICIES, unused_keys
from rlhf_trainer.errors import UsageError, require_extra

_SERVER_URL = re.compile(
    r"https?://([\w.-]+|\[[\da-f:.]+\])(:(?P<port>\d{1,5}))?(/[\w./~%-]*)?", re.IGNORECASE | re.ASCII
)


def check_rules(config: Config, *, has_dataset: bool = False, has_reward_functions: bool = False) -> None:
    """Raise one `UsageError` for all that is wrong. The flags say what the Python API supplies beside the config."""
    problems = [*_general(config, has_dataset, has_reward_functions), *_evaluation(config)]
    if not config.offline:
        problems += [*_algorithm(config), *_servers(config), *reward_problems(config, has_reward_functions)]
    # A misspelt estimator would otherwise bring a complaint about every critic key with it.
    problems = problems or [f"{key.name} has no effect, since {key.reason}. Remove it." for key in unused_keys(config)]
    if problems:
        raise UsageError("\n".join(problems))
    _check_extras(config)


def _general(config: Config, has_dataset: bool, has_reward_functions: bool) -> Iterator[str]:
    if not config.data.train and not has_dataset:
        yield "data.train is required. Name a file, a glob, a folder or a hub data set."
    for name in ("train", "eval", "ptx"):
        sources = getattr(config.data, name)
        if sources == []:
            yield f"data.{name} is an empty list. Name a source, or remove the key."
        if len({source.weight is None for source in sources or []}) > 1:
            yield f"Only some sources of data.{name} have a weight. Give one to all of them, or to none."
    if config.offline and has_reward_functions:
        yield f"{config.algorithm} is an offline algorithm, which calls no reward function. Remove rewards=."
    if config.parallel.backend == "deepspeed" and config.parallel.offload and config.parallel.zero_stage == 0:
        yield "parallel.offload needs parallel.zero_stage 1 or more under deepspeed."
    for axis, size in config.parallel.axes.items() if config.parallel.backend == "deepspeed" else ():
        if size > 1 and axis != "tp":
            yield f"parallel.{axis} does not work under deepspeed. Remove it, or set parallel.backend=fsdp."
    if config.model.lora and not config.model.lora.targets:
        yield "model.lora.targets is empty. Name linear layers such as q_proj, or write all-linear."
    if config.model.lora and config.model.added_tokens:
        yield (
            "model.added_tokens needs its new rows trained, and model.lora trains no embedding. Remove one of them; "
            'to train little else, set model.freeze=["*.layers.*"] in a first run.'
        )
    if config.reference.sync_every and config.reference.name is not None:
        yield "reference.sync_every needs a reference that began as the actor. Remove it, or remove reference.name."
    decay_steps = config.optimizer.decay_steps
    if decay_steps is not None and decay_steps < config.optimizer.warmup_steps:
        yield "optimizer.decay_steps ends before optimizer.warmup_steps. It counts from step 1: raise it."


def _evaluation(config: Config) -> Iterator[str]:
    titles = [each.title for each in config.data.eval or () if each.title]
    for title in sorted({title for title in titles if titles.count(title) > 1 or title in RESERVED_TITLES}):
        yield f"data.eval: the title {title} is taken. Give each set a title of its own."
    if (best := config.checkpoint.best) and not best.metric.startswith("eval/"):
        yield f"checkpoint.best.metric is {best.metric}. Name a metric of the evaluation, such as eval/score/mean."
    if best and config.reference.sync_every and (config.algorithm == "dpo" or best.metric.endswith("/kl/sequence")):
        yield (
            f"{best.metric} is measured against the reference, so its values before and after a sync cannot be "
            "compared. Remove checkpoint.best or reference.sync_every."
        )
    if config.eval.patience and config.data.eval and not (best and config.eval.every):
        yield "eval.patience counts evaluations since the best one. Set both checkpoint.best and eval.every."


def _algorithm(config: Config) -> Iterator[str]:
    rollout, estimator = config.rollout, config.advantage.estimator
    for key, name, known in (
        ("advantage.estimator", estimator, ESTIMATORS),
        ("loss.policy", config.loss.policy, POLICIES),
    ):
        if name not in known and ":" not in name:
            yield f"{key} must be one of {', '.join(known)}, or file.py:function.{did_you_mean(name, known)}"
    grouped = estimator in ("grpo", "dr_grpo", "rloo")
    if grouped or rollout.resample:
        user = f"The estimator {estimator}" if grouped else "rollout.resample"
        if rollout.samples_per_prompt == 1:
            yield f"{user} compares the samples of a prompt. Set rollout.samples_per_prompt to 2 or more."
        elif rollout.temperature == 0 and rollout.environment is None:
            yield f"{user} needs samples that differ, and greedy ones do not. Set rollout.temperature above 0."
    if config.needs_teacher and config.teacher.name is None:
        yield "advantage.distill_coef is above 0, so teacher.name is required. Name the model to learn from."
    if config.loss.ptx_coef > 0 and config.data.ptx is None:
        yield "loss.ptx_coef is above 0, so data.ptx is required. Name the supervised rows."
    if rollout.tool_parser != "auto" and ":" not in rollout.tool_parser:
        yield "rollout.tool_parser must be auto, which finds the chat template's form of a call, or file.py:function."
    if (bounds := config.loss.sampler_mask) and not bounds[0] < 1 < bounds[1]:
        yield "loss.sampler_mask is [low, high], and must hold 1, the weight of an on-policy token, as [0.5, 2] does."


def _servers(config: Config) -> Iterator[str]:
    rollout = config.rollout
    for index, url in enumerate(rollout.servers):
        match = _SERVER_URL.fullmatch(url)
        if not match or int(match["port"] or 1) not in range(1, 2**16):  # the text is not shown: it may hold a password
            yield f"rollout.servers.{index} must look like http://HOST:PORT. An API key belongs in VLLM_API_KEY."
        elif url.rstrip("/").endswith("/v1"):
            yield f"rollout.servers.{index} ends in /v1, as for an OpenAI client. Remove that part."
    if len({url.rstrip("/").lower() for url in rollout.servers}) < len(rollout.servers):
        yield "rollout.servers names a server twice. Name each once."
    if not rollout.servers:
        return
    for key, temperature in (("rollout", rollout.temperature), ("eval", config.eval.temperature)):
        if temperature and not 0.01 <= temperature <= 2:
            yield f"With rollout.servers, {key}.temperature must be 0, or from 0.01 to 2: vLLM samples at no other."
    if rollout.temperature not in (0, 1) and (rollout.top_k is not None or rollout.top_p < 1):
        yield (
            "With rollout.servers, top_k and top_p need rollout.temperature=1: vLLM's log-probs either ignore the "
            "temperature or are renormalised over the tokens that are kept. Remove them, or set that temperature."
        )


def _check_extras(config: Config) -> None:
    if config.parallel.backend == "deepspeed":
        require_extra("deepspeed", "deepspeed", "parallel.backend: deepspeed")
    if config.model.lora:
        require_extra("peft", "lora", "model.lora")
    require_reward_extras(config.reward)
    for tracker in config.logging.trackers:
        extra = tracker if tracker in ("wandb", "tensorboard") else None
        require_extra(tracker, extra, f"logging.trackers: {tracker}")
