"""The metrics of an evaluation."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from statistics import fmean
from typing import NamedTuple, TypeVar

from rlhf_trainer.rollout.source import Score
from rlhf_trainer.types import Metrics

T = TypeVar("T")

PASSING_SCORE = 1.0


class Attempt(NamedTuple):
    """One sample of a held-out prompt."""

    score: Score | None
    length: int
    truncated: bool
    kl: float | None


def pooled_and_by_set(by_set: Mapping[str, list[T]], describe: Callable[[list[T]], Metrics]) -> Metrics:
    scopes = {"eval": list(chain(*by_set.values()))} | {f"eval/{title}": own for title, own in by_set.items()}
    return {f"{scope}/{name}": value for scope, own in scopes.items() for name, value in describe(own).items()}


def describe_attempts(groups: Sequence[Sequence[Attempt]], pass_sources: Sequence[str] | None) -> Metrics:
    """A group has one prompt's attempts. With `pass_sources` None, no score has a pass mark."""
    attempts = list(chain(*groups))
    scores = [[attempt.score for attempt in group if attempt.score is not None] for group in groups]
    metrics = _mean_and_error("score/mean", "score/stderr", [[score.total for score in own] for own in scores])
    if pass_sources is not None:
        verdicts = [[v for score in own if (v := _passes(score, pass_sources)) is not None] for own in scores]
        most = len(groups[0])
        for k in sorted({most, *(2**power for power in range(most.bit_length()))}):
            rates = [[pass_at_k(len(own), sum(own), k)] for own in verdicts if own]
            metrics |= _mean_and_error(f"pass@{k}", f"pass@{k}_stderr", rates)
    for source in sorted({name for score in chain(*scores) for name in score.sources}):
        values = [[score.sources[source] for score in own if source in score.sources] for own in scores]
        metrics |= _mean_and_error(f"reward/{source}/mean", f"reward/{source}/stderr", values)
    if kls := [attempt.kl for attempt in attempts if attempt.kl is not None]:
        metrics["kl/sequence"] = fmean(kls)
    return metrics | {
        "response_length/mean": fmean(attempt.length for attempt in attempts),
        "response_length/clip_ratio": fmean(attempt.truncated for attempt in attempts),
        "unscored": sum(attempt.score is None for attempt in attempts),
    }


def possible_names(
    sources: Sequence[str], samples_per_prompt: int, pass_sources: Sequence[str] | None, has_kl: bool
) -> list[str]:
    """What `describe_attempts` gives if every source rates every sample."""
    attempt = Attempt(Score(0.0, 0.0, sources=dict.fromkeys(sources, 0.0)), 0, False, 0.0 if has_kl else None)
    return list(describe_attempts([[attempt] * samples_per_prompt] * 2, pass_sources))


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a pass; of all, if there are fewer."""
    k = min(k, samples)
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def _passes(score: Score, sources: Sequence[str]) -> bool | None:
    """None where none of the named sources gave a value."""
    values = [score.sources[name] for name in sources if name in score.sources] if sources else [score.raw_total]
    return min(values) >= PASSING_SCORE if values else None


def _mean_and_error(mean_name: str, error_name: str, groups: Sequence[Sequence[float]]) -> Metrics:
    """The samples of one prompt are not independent, so the standard error is taken over prompts."""
    if not (groups := [group for group in groups if group]):
        return {}
    mean, prompts = fmean(chain(*groups)), len(groups)
    if prompts == 1:
        return {mean_name: mean}
    squares = math.fsum((math.fsum(group) - mean * len(group)) ** 2 for group in groups)
    return {mean_name: mean, error_name: math.sqrt(squares * prompts / (prompts - 1)) / sum(map(len, groups))}
