"""Writing a rollout file. Each rank formats its own samples into a part, and the main rank joins the parts."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic_core import to_json

from rlhf_trainer.parallel.mesh import Axis
from rlhf_trainer.supervision import heartbeat
from rlhf_trainer.tracking.folder import RolloutLine, RunFolder, json_line, write_whole, writing

NumberedLine = tuple[int, RolloutLine]  # with its place in the file


class _Location(NamedTuple):
    line: int
    part: str
    start: int
    size: int


@dataclass(frozen=True)
class RolloutParts:
    """A rollout file whose lines are on disk, but not yet in one file."""

    target: Path
    locations: list[_Location]  # in the file's order

    @property
    def size(self) -> int:
        return sum(location.size for location in self.locations)

    def read(self, limit: int | None = None) -> list[RolloutLine]:
        with writing(self.target):
            return list(map(json.loads, self._texts(self.locations[:limit])))

    def join(self) -> None:
        """It only copies bytes, so a thread can do it without holding up the training."""
        try:
            write_whole(self.target, self._texts(self.locations))
        finally:
            for part in {location.part for location in self.locations}:
                self.target.with_name(part).unlink(missing_ok=True)

    def _texts(self, locations: list[_Location]) -> Iterator[bytes]:
        for location in locations:
            with self.target.with_name(location.part).open("rb") as part:
                part.seek(location.start)
                yield part.read(location.size)
            heartbeat.beat()


@dataclass(frozen=True)
class RolloutWriter:
    folder: RunFolder
    every: int
    ranks: Axis

    def write_part(
        self, step: int, lines: Callable[[], Iterable[NumberedLine]] | None, *, last: bool = False
    ) -> RolloutParts | None:
        """Collective. `lines` is called only when a file is due. Returns None if there is no file to join."""
        if lines is None or not (last or step == 1 or (step > 0 and self.every > 0 and step % self.every == 0)):
            return None
        return write_parts(self.folder.rollout_file(step), lines(), self.ranks)


def write_parts(target: Path, lines: Iterable[NumberedLine], ranks: Axis) -> RolloutParts | None:
    """Collective."""
    part, own = target.with_name(f".{target.name}.{ranks.rank}.partial"), []
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with part.open("wb") as file:
            for number, line in lines:
                own.append(_Location(number, part.name, file.tell(), file.write(_encode(line))))
                heartbeat.beat()
        if not own:
            part.unlink()
    locations = sorted(chain(*ranks.gather_objects(own)))
    return RolloutParts(target, locations) if locations else None


def _encode(line: RolloutLine) -> bytes:
    """Arrays of numbers are most of a line, and pydantic writes them several times as fast as `json`."""
    arrays = {key: value.tolist() for key, value in line.items() if isinstance(value, np.ndarray)}
    rest = json_line({key: value for key, value in line.items() if key not in arrays}).encode()
    return rest[:-2] + b", " + to_json(arrays, inf_nan_mode="null")[1:] + b"\n" if arrays else rest
