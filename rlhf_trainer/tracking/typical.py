"""Which samples stand for a run's result."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence

from rlhf_trainer.types import Trajectory

Row = dict[str, Trajectory]  # one prompt's sample "before" training, "after" it, or both
_Key = tuple[tuple[int, ...], int]  # a prompt, and how often it came up earlier


def typical_rows(before: Sequence[Trajectory], after: Sequence[Trajectory], count: int) -> list[Row]:
    """Each row has both ends of the run, if they saw enough of the same prompts."""
    ends = {label: _by_prompt(samples) for label, samples in (("before", before), ("after", after)) if samples}
    if len(ends) < 2 or len(ends["before"].keys() & ends["after"].keys()) >= min(count, len(after)):
        return _in_the_middle(ends, count)
    return [row for label, end in ends.items() for row in _in_the_middle({label: end}, count // 2)]


def _in_the_middle(ends: Mapping[str, Mapping[_Key, Trajectory]], count: int) -> list[Row]:
    """Each next row brings the mean rank of the chosen scores nearest to the middle, at both ends.

    With scores that all differ, those are the rows nearest to the median. With scores of 0 and 1, the share of ones
    is about that of the whole, where the median alone would show only ones as soon as half of the samples pass.
    """
    ranks = [_ranks(end) for end in ends.values()]
    keys = [key for key in next(iter(ends.values()), ()) if all(key in end for end in ends.values())]
    keys = [key for key in keys if all(key in rank for rank in ranks)] or keys
    chosen: list[_Key] = []

    def distance(key: _Key) -> float:
        return sum(sum(rank.get(each, 0.0) for each in (*chosen, key)) ** 2 for rank in ranks)

    for _ in range(min(count, len(keys))):
        chosen.append(min((key for key in keys if key not in chosen), key=distance))
    return [{label: end[key] for label, end in ends.items()} for key in chosen]


def _ranks(samples: Mapping[_Key, Trajectory]) -> dict[_Key, float]:
    """Of the scored samples: the share with a lower score, less the share with a higher one."""
    scores = {key: sample.score for key, sample in samples.items() if sample.score is not None}
    ordered = sorted(scores.values())
    return {key: (bisect_left(ordered, x) + bisect_right(ordered, x)) / len(ordered) - 1 for key, x in scores.items()}


def _by_prompt(samples: Sequence[Trajectory]) -> dict[_Key, Trajectory]:
    seen, found = Counter[tuple[int, ...]](), {}
    for sample in samples:
        prompt = tuple(sample.prompt_ids)
        found[prompt, seen[prompt]] = sample
        seen[prompt] += 1
    return found
