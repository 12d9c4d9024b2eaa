"""What a source said about each sample, read strictly from whatever it returned."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from numbers import Real
from typing import Any

from rlhf_trainer.types import Trajectory

_SCORE_KEYS = ("score", "rewards", "reward", "scores")  # OpenRLHF gives both plurals, and trains on "rewards"
_LARGEST = 3.4e38  # rewards become float32


class CallFailed(Exception):
    """A whole call gave nothing usable. The message completes "The reward source … "."""


class NoAnswer(CallFailed):
    """A failure that took long, and that every other call may meet too."""


@dataclass(frozen=True)
class Outcome:
    value: float | list[float] | None = None
    numbers: dict[str, float] = field(default_factory=dict)  # averaged into the metrics
    extras: dict[str, Any] = field(default_factory=dict)  # written to the rollout files
    error: str | None = None
    tolerated: bool = False  # the error leaves the sample unscored, and stops no run

    @property
    def failed(self) -> bool:
        return bool(self.error) and not self.tolerated

    @property
    def total(self) -> float | None:
        return sum(self.value) if isinstance(self.value, list) else self.value


def read_batch(returned: Any, samples: Sequence[Trajectory]) -> list[Outcome]:
    """From a list with an entry for each sample, or a dict of such lists."""
    returned, beside = _split(plain(returned))
    if not isinstance(returned, list):
        raise CallFailed(f"returned {reprlib.repr(returned)}, not a list with an entry for each sample")
    if len(returned) != len(samples):
        raise CallFailed(f"returned {len(returned)} reward(s) for {len(samples)} sample(s)")
    outcomes = []
    for i, (entry, sample) in enumerate(zip(returned, samples, strict=True)):
        own = {k: v[i] if isinstance(v, list) and len(v) == len(samples) else v for k, v in beside.items()}
        outcomes.append(read_one({**own, **entry} if isinstance(entry, dict) else {**own, "score": entry}, sample))
    return outcomes


def read_one(returned: Any, sample: Trajectory) -> Outcome:
    """From a number, None, a number for each action token, or a dict that holds one of these."""
    try:
        value, beside = _split(plain(returned))
        if isinstance(value, list):
            if len(value) != sample.actions:
                raise CallFailed(f"returned {len(value)} per-token reward(s) for {sample.actions} action token(s)")
            value = [_number(item) for item in value]
        elif value is not None:
            value = _number(value)
    except CallFailed as failure:
        return Outcome(error=str(failure))
    return Outcome(value, {key: float(item) for key, item in beside.items() if is_number(item)})


def plain(value: Any) -> Any:
    """Tensors, arrays and tuples as Python numbers and lists."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


def is_number(value: Any) -> bool:
    try:
        return isinstance(value, Real | Decimal) and math.fabs(value) <= _LARGEST
    except OverflowError:
        return False


def _number(value: Any) -> float:
    if not is_number(value):
        raise CallFailed(f"returned {reprlib.repr(value)}, not a finite number")
    return float(value)


def _split(returned: Any) -> tuple[Any, dict[str, Any]]:
    """The score, and what came beside it."""
    if not isinstance(returned, dict):
        return returned, {}
    key = next((key for key in _SCORE_KEYS if key in returned), None)
    if key is None:
        raise CallFailed(f'returned a dict without "score" or "rewards"; its keys are {reprlib.repr(list(returned))}')
    beside = {name: item for name, item in returned.items() if name != key}
    if isinstance(beside.get("extra_logs"), dict):
        beside |= beside.pop("extra_logs")
    return returned[key], beside
