"""What the names of an evaluation's metrics say: their set, their standard error, and which of them matter most."""

import re
from collections.abc import Collection

from rlhf_trainer.tracking.text import number
from rlhf_trainer.types import Metrics

POOLED = "eval"

_OF_EVERY_SET = re.compile(r"(eval/[^/]+)/(?:unscored|loss)")
_PASS_RATE = re.compile(r"eval/pass@(\d+)")
_SOURCE = re.compile(r"eval/(reward/.+/mean)", re.DOTALL)


def set_scopes(names: Collection[str]) -> list[str]:
    """`eval/TITLE` for each set."""
    return list(dict.fromkeys(match[1] for name in names if (match := _OF_EVERY_SET.fullmatch(name))))


def is_unscored(names: Collection[str], scope: str) -> bool:
    return f"{scope}/unscored" in names and f"{scope}/score/mean" not in names


def scopes(names: Collection[str]) -> list[str]:
    """The prefixes worth showing. A lone set's figures are the pooled ones."""
    sets = set_scopes(names)
    return [POOLED, *sets] if len(sets) > 1 else [POOLED]


def headline(names: Collection[str]) -> list[str]:
    """Without their scope. Of the pass rates, those of the least and the largest k."""
    ks = sorted({int(match[1]) for name in names if (match := _PASS_RATE.fullmatch(name))})
    wanted = ["score/mean", *(f"pass@{k}" for k in sorted({*ks[:1], *ks[-1:]})), "loss", "accuracy"]
    return [name for name in wanted if f"{POOLED}/{name}" in names]


def source_means(names: Collection[str]) -> list[str]:
    """Without their scope."""
    return sorted({match[1] for name in names if (match := _SOURCE.fullmatch(name))})


def error_name(name: str) -> str:
    return f"{name.removesuffix('/mean')}/stderr" if name.endswith("/mean") else f"{name}_stderr"


def with_error(metrics: Metrics, name: str) -> str:
    error = metrics.get(error_name(name))
    return number(metrics[name]) + ("" if error is None else f" ± {number(float(f'{error:.2g}'))}")
