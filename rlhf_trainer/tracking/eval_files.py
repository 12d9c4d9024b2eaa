"""The first samples of each set in an evaluation's file, which can run to gigabytes."""

import json
from bisect import bisect_left
from collections.abc import Iterator
from itertools import groupby, islice, takewhile
from pathlib import Path
from typing import BinaryIO

from rlhf_trainer.tracking.folder import RolloutLine, reading


def first_of_each_set(path: Path, prompts: int) -> dict[str, list[RolloutLine]]:
    """The first sample of each of a set's first prompts, by the set's title."""
    found = {}
    with reading(path), path.open("rb") as file:
        offsets, start = range(path.stat().st_size), 0
        while (title := _title_at(file, start)) is not None:
            own = takewhile(lambda line: line["title"] == title, _lines_from(file, start))
            groups = groupby(own, key=lambda line: line["group"])
            found[title] = [next(group) for _, group in islice(groups, prompts)]
            # A set's lines stand together.
            start = bisect_left(offsets, True, lo=start, key=lambda at: _title_at(file, at) != title)
    return found


def _title_at(file: BinaryIO, offset: int) -> str | None:
    return next((line["title"] for line in _lines_from(file, offset)), None)


def _lines_from(file: BinaryIO, offset: int) -> Iterator[RolloutLine]:
    """Those that begin at `offset` or later."""
    file.seek(max(offset - 1, 0))
    if offset:
        file.readline()
    for line in map(json.loads, filter(bytes.strip, file)):
        if not (isinstance(line, dict) and line.keys() >= {"title", "group", "prompt"}):
            raise ValueError("its lines are not samples of an evaluation")
        yield line
