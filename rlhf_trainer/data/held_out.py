"""The sets of data.eval: their titles, and the rows that an evaluation takes from each."""

import re
from collections.abc import Sequence
from itertools import accumulate, count
from pathlib import Path
from typing import Generic, TypeVar

from rlhf_trainer.config.paths import DATA_SUFFIXES
from rlhf_trainer.config.schema import RESERVED_TITLES, EvalSet
from rlhf_trainer.data.prepared import Prepared

T = TypeVar("T")

_SUFFIX = re.compile(rf"({'|'.join(map(re.escape, DATA_SUFFIXES))})(\.gz)?$", re.IGNORECASE)


class HeldOut(Generic[T]):
    def __init__(self, rows: Prepared[T], sets: Sequence[EvalSet], batch_size: int, limit: int | None) -> None:
        self.rows, self._batch_size, sizes = rows, batch_size, rows.source_sizes
        starts, taken = accumulate(sizes, initial=0), _share_out(limit or len(rows), sizes)
        self.sets = {title: range(at, at + n) for title, at, n in zip(_titles(sets), starts, taken, strict=False)}

    def batches(self) -> list[tuple[str, range]]:
        """Row numbers in their own order, each batch with the title of its set."""
        size = self._batch_size
        return [(title, own[at : at + size]) for title, own in self.sets.items() for at in range(0, len(own), size)]


def _share_out(total: int, sizes: Sequence[int]) -> list[int]:
    """Evenly, and what a small set cannot use goes to the others."""
    taken = [0] * len(sizes)
    for done, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        taken[index] = min(sizes[index], max((total - sum(taken)) // (len(sizes) - done), 1))
    return taken


def _titles(sets: Sequence[EvalSet]) -> list[str]:
    used, titles = {*RESERVED_TITLES, *(each.title for each in sets)}, []
    for each in sets:
        stem = re.sub(r"[^\w.-]+", "_", _SUFFIX.sub("", Path(each.path).name)).strip("_.-") or "set"
        names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
        titles.append(each.title or next(name for name in names if name not in used))
        used.add(titles[-1])
    return titles
