"""Checks of the section `reward` that span several keys."""

import re
from collections.abc import Iterator

from rlhf_trainer.config.rewards import SLOW_BUILTINS, SOURCE_KINDS, RewardConfig, RewardSource, template_fields
from rlhf_trainer.config.schema import Config
from rlhf_trainer.errors import require_extra


def reward_problems(config: Config, has_reward_functions: bool) -> Iterator[str]:
    reward = config.reward
    if not (reward.sources or has_reward_functions or config.rollout.environment):
        if config.advantage.estimator != "none" and config.loss.pg_coef > 0:
            yield f"{config.algorithm} needs a reward. Add one, as in reward.sources: [{{function: rewards.py:score}}]."
        elif config.rollout.resample:
            yield "rollout.resample compares scores, and there is no reward source. Add one, or remove it."
    for index, source in enumerate(reward.sources):
        yield from (f"reward.sources.{index} {problem}" for problem in _source(source))
        if source.builtin == "code" and 2 * source.time_limit_s > reward.timeout_s:
            yield f"reward.sources.{index}.time_limit_s is more than half of reward.timeout_s. Raise reward.timeout_s."
    names = [source.name for source in reward.sources if source.name]
    for name in sorted({name for name in names if names.count(name) > 1}):
        yield f"Several reward sources are named {name}. Give each its own name."
    buffer = reward.length_penalty and reward.length_penalty.buffer_tokens
    if buffer and buffer > config.rollout.max_new_tokens:
        yield "reward.length_penalty.buffer_tokens is more than rollout.max_new_tokens. Lower it."


def _source(source: RewardSource) -> Iterator[str]:
    kinds = [kind for kind in SOURCE_KINDS if getattr(source, kind) is not None]
    if len(kinds) != 1:
        yield f"needs exactly one of {', '.join(SOURCE_KINDS)}, and has {' and '.join(kinds) or 'none'}."
    for kind, address in (("url", source.url), ("judge", source.judge)):
        if address is not None and not address.lower().startswith(("http://", "https://", "${")):
            yield f"has a {kind} that does not start with http:// or https://."
    for column, wanted in source.where.items():
        values = wanted if isinstance(wanted, list) else [wanted]
        if not values or not all(isinstance(value, str | int | float | None) for value in values):
            yield f"needs a value or a list of values for where.{column}. A dot reaches into a column of dicts."
    if source.judge is not None:
        yield from _judge(source)
    if source.builtin == "code" and set(source.columns) - {"tests"}:
        yield "is the built-in code, whose columns can name only tests, as in columns: {tests: COLUMN}."
    if source.builtin == "regex" and source.pattern is None:
        yield "is the built-in regex, which needs a pattern."
    try:
        re.compile(source.pattern or "")
    except (re.error, OverflowError, RecursionError) as error:
        yield f"has a pattern that is not a regular expression: {error}."


def _judge(source: RewardSource) -> Iterator[str]:
    fields = template_fields(source.prompt_template or "")
    if not source.judge_model:
        yield "is a judge, which needs judge_model: the model's name at the endpoint."
    if "response" not in fields:
        yield "is a judge, which needs a prompt_template with {response} in it."
    for name in source.columns:
        if name == "response" or name not in fields:
            yield f"cannot fill {{{name}}} from a column. Remove it from columns, or use that name in prompt_template."
    for name in sorted({"model", "messages", "stream", "n"} & set(source.kwargs)):
        yield f"is a judge, which asks judge_model for one whole reply. Remove kwargs.{name}."


def idle_in_source(source: RewardSource) -> Iterator[tuple[str, str]]:
    """(a key that this source does not use, what a source needs to use it)"""
    if source.function is None:
        yield "in_process", "function"
    if source.function is None and source.judge is None:
        yield "kwargs", "function or judge"
        if source.builtin != "code":
            yield "columns", "function, judge or builtin: code"
    if source.model is None:
        yield "label", "model"
    if source.url is None:
        yield "batch_size", "url"
    if source.url is None and source.judge is None:
        yield from ((name, "url or judge") for name in ("retries", "headers"))
    if source.judge is None:
        yield from ((name, "judge") for name in ("judge_model", "prompt_template", "verdicts", "concurrency"))
    if source.builtin != "code":
        yield from ((name, "builtin: code") for name in ("time_limit_s", "memory_limit_mb"))
    if source.builtin != "gsm8k":
        yield "strict", "builtin: gsm8k"
    if source.builtin != "regex" and source.judge is None:
        yield "pattern", "builtin: regex or judge"


def idle_in_reward(config: Config) -> Iterator[tuple[str, str, str]]:
    """(keys without effect, why, the keys that decide it)"""
    if not any((s.function and not s.in_process) or s.builtin in SLOW_BUILTINS for s in config.reward.sources):
        reason = "reward.sources has no function that runs in a worker, and neither of the built-ins math and code"
        yield "reward.workers", reason, "reward.sources"


def require_reward_extras(reward: RewardConfig) -> None:
    if any(source.builtin == "math" for source in reward.sources):
        require_extra("math_verify", "math", "The built-in reward math")
