"""The scorers that compare a response with a label or a pattern."""

import re
import threading
from collections.abc import Callable, Collection, Mapping
from fractions import Fraction
from functools import lru_cache, partial
from math import floor, log10
from typing import Any

from rlhf_trainer.config.rewards import RewardSource
from rlhf_trainer.errors import UsageError
from rlhf_trainer.rewards.answers import for_math_verify, gives_number, label_number
from rlhf_trainer.rewards.decoding import Decoder
from rlhf_trainer.rewards.outcomes import CallFailed, Outcome
from rlhf_trainer.rewards.rows import GROUND_TRUTH, cell, has_column
from rlhf_trainer.rewards.runners import TrainerState
from rlhf_trainer.types import Trajectory

_DELIMITED = re.compile(r"\\boxed|\\\(|\\\[|(?<!\\)\$.*\$", re.DOTALL)
_WORD = re.compile(r"(?<![\\{a-zA-Z])[a-zA-Z]{2}|\S\s*\n\s*\S|#")
_EULER = re.compile(r"(?<![a-zA-Z])e(?![a-zA-Z\d])")


def gsm8k(response: str, label: Any, *, strict: bool = False) -> float:
    return float(gives_number(response, _number(str(label)), strict=strict))


@lru_cache(maxsize=4096)
def _number(label: str) -> Fraction:
    if (number := label_number(label)) is None:
        raise CallFailed(f"found no number, or no single one, in the label {label[-80:]!r}")
    return number


def math(response: str, label: Any) -> float:
    gold = _gold(label)
    readings = [(for_math_verify(gold), for_math_verify(response))]
    if _EULER.search(gold) and (gold, response) not in readings:  # 2e-1 may also be 2·e − 1
        readings.append((gold, response))
    return float(any(_equivalent(*reading) for reading in readings))


def _gold(label: Any) -> str:
    return str(label).rpartition("####")[2].strip()


@lru_cache(maxsize=4096)
def _parsed(gold: str) -> list[Any]:
    from math_verify import parse

    alarm = 5 if threading.current_thread() is threading.main_thread() else 0  # no other thread may set one
    # math-verify misreads LaTeX that has no delimiters: 2\sqrt{2} would be 2.
    expected = parse(gold if _DELIMITED.search(gold) else f"${gold}$", parsing_timeout=alarm)
    if not gold or not expected:
        raise CallFailed(f"could not read the label {gold[:80]!r} as mathematics")
    return expected


def _equivalent(gold: str, response: str) -> bool:
    from math_verify import parse, verify

    bare = not (_DELIMITED.search(response) or _WORD.search(response))
    expected, found = _parsed(gold), parse(f"${response.strip()}$" if bare else response)
    # It compares decimals to six places, at which 1e-07 is 0. Small numbers keep two digits.
    sizes = [abs(float(one)) for one in (*expected, *found) if getattr(one, "is_Number", False)]
    places = max([6, *(1 - floor(log10(size)) for size in sizes if 0 < size < 1)])
    return verify(expected, found, float_rounding=places)


def exact_match(response: str, label: Any) -> float:
    return float(response.strip() in _texts(label))


def _texts(label: Any) -> list[str]:
    texts = [one for one in (label if isinstance(label, list) else [label]) if one is not None]
    if not texts or any(isinstance(one, Mapping | list) for one in texts):
        raise CallFailed(f"found no text, or list of texts, in the label {str(label)[:80]!r}")
    return [str(one).strip() for one in texts]


_COMPARISONS: dict[str | None, Callable[..., float]] = {"gsm8k": gsm8k, "math": math, "exact_match": exact_match}


def _label(row: Mapping[str, Any], column: str) -> Any:
    label = cell(row, column, GROUND_TRUTH)
    # Tables write a missing value as a blank or as NaN.
    if label is None or str(label).strip() == "" or (isinstance(label, float) and str(label) == "nan"):
        raise CallFailed(f"found no label in the column {column!r}")
    return label


def check_label(builtin: str, row: Mapping[str, Any], column: str) -> None:
    """Raises what scoring a sample of this row would."""
    label = _label(row, column)
    if builtin == "gsm8k":
        _number(str(label))
    elif builtin == "exact_match":
        _texts(label)
    # Parsing takes milliseconds, and a line with a digit is at worst compared as text.
    elif not re.search(r"^(?=.*\d).*$|\\boxed\{[^}]", _gold(label)):
        _parsed(for_math_verify(_gold(label)))


class Builtin:
    def __init__(self, source: RewardSource, key: str, label_column: str, decoder: Decoder) -> None:
        self._key, self._column, self._decoder = key, label_column, decoder
        self._compare = partial(gsm8k, strict=True) if source.strict else _COMPARISONS.get(source.builtin)
        self._pattern = re.compile(source.pattern or "") if source.builtin == "regex" else None
        spelt = re.sub(r"\\(.)", lambda m: {"n": "\n", "t": "\t"}.get(m[1], m[1]), source.pattern or "")
        self._needed_stops = [stop for stop in decoder.stop_strings if stop in spelt]
        for stop in decoder.stop_strings:
            if source.strict and stop in "####":
                raise UsageError(
                    f'{key}.strict needs a number after "####", but rollout.stop ends each response at {stop!r}. '
                    "Remove one of the two."
                )

    def check_columns(self, columns: Collection[str]) -> None:
        if self._compare and not any(has_column(columns, path) for path in (self._column, GROUND_TRUTH)):
            raise UsageError(
                f"{self._key} compares responses with the column {self._column!r}, but the data has only: "
                f"{', '.join(columns)}. Set data.label_column."
            )

    def score(self, samples: list[Trajectory], state: TrainerState) -> list[Outcome]:
        return [Outcome(self._value(sample)) for sample in samples]

    def _value(self, sample: Trajectory) -> float:
        if self._pattern:
            texts = [sample.text]
            if self._needed_stops and (stop := self._decoder.stop_string(sample)) in self._needed_stops:
                texts.append(sample.text + stop)
            return float(any(map(self._pattern.search, texts)))
        if self._compare is None:
            return float(sample.actions)
        return self._compare(sample.text, _label(sample.prompt.columns, self._column))
