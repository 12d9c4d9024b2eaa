"""How far one layout's recorded steps are from the baseline's."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from rlhf_trainer.config import Config
from rlhf_trainer.generation.sampler import gumbel_noise, row_keys
from rlhf_trainer.rollout.source import Rollout, Scores
from rlhf_trainer.types import Sample, derive_seed
from rlhf_trainer.verify.replay import StepRecord

_SMALLEST_NORM = 1e-6  # a gradient below this is rounding, and has no relative error to speak of


@dataclass(frozen=True)
class Difference:
    size: float
    where: str


@dataclass
class Tokens:
    """A sample is compared up to its first token that differs."""

    same: int = 0
    near_ties: int = 0
    wrong: int = 0


@dataclass(frozen=True)
class Comparison:
    largest: dict[str, Difference]  # by kind of quantity
    tokens: Tokens | None  # None for an offline algorithm
    tolerance: float

    @property
    def passed(self) -> bool:
        close = all(difference.size <= self.tolerance for difference in self.largest.values())
        return close and not (self.tokens and self.tokens.wrong)


@dataclass
class _Drawn(Sample):
    sampler_logprobs: list[float]
    raw_score: float | None


def compare(
    config: Config, baseline: Sequence[StepRecord], records: Sequence[StepRecord], tolerance: float
) -> Comparison:
    largest: dict[str, Difference] = {}
    tokens = Tokens()
    for step, (expected, found) in enumerate(zip(baseline, records, strict=True), start=1):
        differences = list(_in_training(config, expected, found))
        for index, theirs, ours in _pairs(expected.drawn, found.drawn) if expected.drawn and found.drawn else ():
            seed = derive_seed(derive_seed(config.seed, "rollout", step), ours.group, index)
            differences += _in_sampling(config, theirs, ours, seed, tolerance, tokens)
        for kind, name, size in differences:
            size = math.inf if math.isnan(size) else size
            if kind not in largest or size > largest[kind].size:
                largest[kind] = Difference(size, f"{name}, step {step}")
    # A token can also tie with the cut-off of top-k or top-p. The share of such draws is about the log-probs' error.
    narrowed = config.rollout.top_k is not None or config.rollout.top_p < 1
    if narrowed and tokens.wrong <= tolerance * tokens.same:
        tokens = Tokens(tokens.same, tokens.near_ties + tokens.wrong)
    return Comparison(largest, None if config.offline else tokens, tolerance)


def _in_training(config: Config, expected: StepRecord, found: StepRecord) -> Iterator[tuple[str, str, float]]:
    for role, outputs in expected.outputs.items():
        kind = "values" if role == "critic" or config.algorithm == "reward" else "log-probs"
        if len(outputs):
            yield kind, role, (found.outputs[role] - outputs).abs().max().item()
    for name in sorted(expected.metrics.keys() | found.metrics.keys()):
        theirs, ours = (record.metrics.get(name, math.nan) for record in (expected, found))
        if name.endswith("loss"):
            yield "losses", name, abs(ours - theirs) / max(abs(theirs), 1.0)
        elif name.endswith("grad_norm"):
            yield "gradient norms", name, abs(ours - theirs) / max(theirs, _SMALLEST_NORM)
        elif name.endswith("skipped_updates") and (ours or theirs):
            yield "gradient norms", name, math.inf


def _pairs(expected: tuple[Rollout, Scores], found: tuple[Rollout, Scores]) -> Iterator[tuple[int, _Drawn, _Drawn]]:
    """The samples that both layouts kept, each with its index in its group."""
    theirs, ours = ({int(r.samples.groups[g[0]]): g for g in r.samples.by_group()} for r, _ in (expected, found))
    for group, members in ours.items():
        for index, (their, our) in enumerate(zip(theirs.get(group, ()), members, strict=False)):
            yield index, _read(*expected, their), _read(*found, our)


def _read(rollout: Rollout, scores: Scores, index: int) -> _Drawn:
    (group, prompt, response, mask), score = rollout.samples[index], scores.samples[index]
    logprobs = rollout.logprobs[rollout.samples.action_span(index)].tolist()
    return _Drawn(group, prompt.tolist(), response.tolist(), mask.tolist(), logprobs, score.raw if score else None)


def _in_sampling(
    config: Config, theirs: _Drawn, ours: _Drawn, seed: int, tolerance: float, tokens: Tokens
) -> Iterator[tuple[str, str, float]]:
    """Also counts the sample's tokens."""
    shared = _first_difference(theirs.response_ids, ours.response_ids)
    acted = sum(theirs.action_mask[:shared])
    tokens.same += acted
    for a, b in zip(theirs.sampler_logprobs[:acted], ours.sampler_logprobs, strict=False):
        yield "log-probs", "sampler", abs(a - b)
    if theirs.response_ids == ours.response_ids:
        # Models are sharded, so their scores depend on the layout. Other sources may be random.
        sources = config.reward.sources
        repeatable = all(source.model or source.builtin not in (None, "code") for source in sources)
        repeatable &= not config.rollout.environment
        if repeatable and theirs.raw_score is not None and ours.raw_score is not None:
            yield "scores", "reward", abs(ours.raw_score - theirs.raw_score) / max(abs(theirs.raw_score), 1.0)
    elif all(sample.action_mask[shared : shared + 1] == [True] for sample in (theirs, ours)):  # not an observation
        a, b = (sample.sampler_logprobs[acted] + _noise(config, seed, sample, shared) for sample in (theirs, ours))
        if abs(a - b) <= tolerance:
            tokens.near_ties += 1
        else:
            tokens.wrong += 1


def _first_difference(a: Sequence[int], b: Sequence[int]) -> int:
    same = [x == y for x, y in zip(a, b, strict=False)]
    return [*same, False].index(False)


def _noise(config: Config, seed: int, sample: _Drawn, index: int) -> float:
    """What the sampler added to this token's log-prob before it took the largest."""
    if config.rollout.temperature == 0:
        return 0.0
    keys = row_keys(torch.tensor([seed]), torch.tensor([len(sample.prompt_ids) + index]))
    return gumbel_noise(keys, sample.response_ids[index], 1).item()
