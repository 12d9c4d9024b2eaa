"""The rows that each step takes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from rlhf_trainer.data.prepared import Prepared
from rlhf_trainer.types import Progress, Sample

T = TypeVar("T")


@dataclass(frozen=True)
class Batches(Generic[T]):
    """Passes over the rows, cut into batches of row numbers. A rank reads only the rows that it works on."""

    rows: Prepared[T]
    size: int
    seed: int
    shuffle: bool
    epochs: int | None = None

    @property
    def per_epoch(self) -> int:
        return -(-len(self.rows) // self.size)

    def at(self, position: int) -> list[int]:
        """Under `epochs` a batch ends with its pass, and there is none after the last pass."""
        count, total = self.size, len(self.rows)
        if self.epochs is not None:
            count = max(min(count, total - position % total, self.epochs * total - position), 0)
        return self.rows.order(position, count, seed=self.seed, shuffle=self.shuffle) if count else []

    def take(self, progress: Progress) -> list[int]:
        batch = self.at(progress.position)
        progress.position += len(batch)
        return batch

    def used_up(self, progress: Progress) -> bool:
        return self.epochs is not None and progress.position >= self.epochs * len(self.rows)


def read_examples(rows: Prepared[tuple[Sample, ...]], batch: Iterable[int]) -> Iterator[Sample]:
    """The samples of these rows, each row a group."""
    return (replace(sample, group=group) for group, row in enumerate(batch) for sample in rows[row])
