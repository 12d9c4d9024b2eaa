"""The keys of the section `reward`, with their types, defaults and meanings."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from rlhf_trainer.config.section import Count, Natural, Positive, Section, Weight

SOURCE_KINDS = ("function", "model", "builtin", "url", "judge")
SLOW_BUILTINS = ("math", "code")  # which get reward.workers
# {name} is filled in. {{name}} keeps one pair of braces, and those of JSON and of \boxed{x} stay as they are.
TEMPLATE_FIELD = re.compile(r"\{(?P<kept>\{[^\W\d][\w.]*\})\}|\\[a-zA-Z]{2,}\{\w*\}|\{(?P<name>[^\W\d][\w.]*)\}")


def template_fields(template: str) -> list[str]:
    return [field["name"] for field in TEMPLATE_FIELD.finditer(template) if field["name"]]


class RewardSource(Section):
    function: str | None = None
    """file.py:name or package.module:name."""
    model: str | None = None
    """A classifier or reward model: hub name or folder."""
    builtin: Literal["gsm8k", "math", "code", "exact_match", "regex", "length"] | None = None
    """A scorer that ships with the package."""
    url: str | None = None
    """An HTTP scorer."""
    judge: str | None = None
    """The address of a chat endpoint in OpenAI's format, such as http://HOST:8000/v1."""
    where: dict[str, Any] = {}
    """The source takes only the rows in which each of these columns has this value, or one of this list."""
    name: str | None = None
    """Its name in the metrics."""
    weight: float = 1.0
    """The source adds weight · (value + offset) to the score."""
    offset: float = 0.0
    """Added to the source's value."""
    kwargs: dict[str, Any] = {}
    """function: constant arguments. judge: further fields of the request, such as max_tokens."""
    columns: dict[str, str] = {}
    """Maps a function's arguments, a judge's template fields, or code's `tests` to columns."""
    in_process: bool = False
    """function: run in the trainer's process, not in a worker. Needed to use the GPU."""
    label: str | None = None
    """model: the class whose probability is the score; without it, a one-output model's raw score."""
    strict: bool = False
    """gsm8k: require "####" before the answer."""
    pattern: str | None = None
    """regex: scores 1 where the response contains a match. judge: its last match in the reply is the verdict."""
    batch_size: Count = 64
    """url: samples in one request."""
    retries: Natural = 3
    """url, judge: further tries after a failed request."""
    headers: dict[str, str] = {}
    """url, judge: request headers; ${NAME} is read from the environment."""
    judge_model: str | None = None
    """judge: the model's name at the endpoint."""
    prompt_template: str | None = None
    """judge: the question, with {response}, and optionally {prompt}, {label} and any {column}."""
    verdicts: dict[str, float] = {}
    """judge: the value of each verdict that it may give; by default any number, yes (1) or no (0)."""
    concurrency: Annotated[int, Field(gt=0, le=1024)] = 16
    """judge: requests in flight, over all ranks."""
    time_limit_s: Count = 6
    """code: CPU time for one run of the response."""
    memory_limit_mb: Annotated[int, Field(ge=128, le=2**20)] = 1024
    """code: address space of each of the response's processes."""

    @field_validator("verdicts", mode="before")
    @classmethod
    def _verdicts_are_text(cls, value: Any) -> Any:
        return {str(verdict): number for verdict, number in value.items()} if isinstance(value, dict) else value


class LengthPenaltyConfig(Section):
    buffer_tokens: Count | None = None
    """The penalty grows over this many last tokens; by default a fifth of max_new_tokens."""
    factor: Weight = 1.0
    """The penalty at max_new_tokens."""


class RewardConfig(Section):
    sources: list[RewardSource] = []
    """Each has one of function, model, builtin, url and judge."""
    workers: Annotated[int, Field(gt=0, le=1024)] = 1
    """Processes on each host for each plain function, and for the built-ins math and code."""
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
