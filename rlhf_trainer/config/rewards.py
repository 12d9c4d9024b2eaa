"""The keys of the section `reward`, with their types, defaults and meanings."""

from typing import Any, Literal

from rlhf_trainer.config.section import Count, Natural, Positive, Section, Weight

SOURCE_KINDS = ("function", "model", "builtin", "url")


class RewardSource(Section):
    function: str | None = None
    """file.py:name or package.module:name."""
    model: str | None = None
    """A classifier or reward model: hub name or folder."""
    builtin: Literal["gsm8k", "math", "exact_match", "regex", "length"] | None = None
    """A scorer that ships with the package."""
    url: str | None = None
    """An HTTP scorer."""
    name: str | None = None
    """Its name in the metrics."""
    weight: float = 1.0
    """The source adds weight · (value + offset) to the score."""
    offset: float = 0.0
    """Added to the source's value."""
    kwargs: dict[str, Any] = {}
    """function: constant arguments."""
    columns: dict[str, str] = {}
    """function: maps argument names to columns."""
    in_process: bool = False
    """function: run in the trainer's process, not in a worker. Needed to use the GPU."""
    label: str | None = None
    """model: the class whose probability is the score; without it, a one-output model's raw score."""
    strict: bool = False
    """gsm8k: require "####" before the answer."""
    pattern: str | None = None
    """regex: scores 1 where the response contains a match."""
    batch_size: Count = 64
    """url: samples in one request."""
    retries: Natural = 3
    """url: further tries after a failed request."""
    headers: dict[str, str] = {}
    """url: request headers; ${NAME} is read from the environment."""


class LengthPenaltyConfig(Section):
    buffer_tokens: Count | None = None
    """The penalty grows over this many last tokens; by default a fifth of max_new_tokens."""
    factor: Weight = 1.0
    """The penalty at max_new_tokens."""


class RewardConfig(Section):
    sources: list[RewardSource] = []
    """Each has one of function, model, builtin and url."""
    clip: Positive | None = None
    """Clamp the score to ±clip."""
    missing_eos_penalty: Weight = 0.0
    """Taken off the score of a sample that was cut off."""
    length_penalty: LengthPenaltyConfig | None = None
    """A soft penalty near max_new_tokens."""
    timeout_s: Positive = 300.0
    """For one call of a source, or one turn of an environment."""
    on_error: Literal["stop", "skip"] = "stop"
    """skip leaves the samples of a failed call unscored."""
