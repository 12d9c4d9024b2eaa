"""Checks of the section `reward` that span several keys."""

import re
from collections.abc import Iterator

from rlhf_trainer.config.rewards import SOURCE_KINDS, RewardConfig, RewardSource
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
    if source.url is not None and not source.url.lower().startswith(("http://", "https://", "${")):
        yield "has a url that does not start with http:// or https://."
    if source.builtin == "regex" and source.pattern is None:
        yield "is the built-in regex, which needs a pattern."
    try:
        re.compile(source.pattern or "")
    except (re.error, OverflowError, RecursionError) as error:
        yield f"has a pattern that is not a regular expression: {error}."


def idle_in_source(source: RewardSource) -> Iterator[tuple[str, str]]:
    """(a key that this source does not use, what a source needs to use it)"""
    if source.function is None:
        yield from ((name, "function") for name in ("kwargs", "columns", "in_process"))
    if source.model is None:
        yield "label", "model"
    if source.url is None:
        yield from ((name, "url") for name in ("batch_size", "retries", "headers"))
    if source.builtin != "gsm8k":
        yield "strict", "builtin: gsm8k"
    if source.builtin != "regex":
        yield "pattern", "builtin: regex"


def idle_in_reward(config: Config) -> Iterator[tuple[str, str, str]]:
    """(keys without effect, why, the keys that decide it)"""
    yield from ()


def require_reward_extras(reward: RewardConfig) -> None:
    if any(source.builtin == "math" for source in reward.sources):
        require_extra("math_verify", "math", "The built-in reward math")
