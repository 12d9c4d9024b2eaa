"""Which rows a source takes, by its `where`."""

import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from rlhf_trainer.data.prepared import Prepared
from rlhf_trainer.data.rows import listing
from rlhf_trainer.errors import UsageError
from rlhf_trainer.rewards.rows import cell, has_column
from rlhf_trainer.types import Prompt

Where = Mapping[str, Any]  # for each column, a value or a list of values


def takes(where: Where, row: Mapping[str, Any]) -> bool:
    return all(any(_is(cell(row, column), one) for one in _listed(wanted)) for column, wanted in where.items())


def check_where(
    where: Where,
    key: str,
    sets: Sequence[Prepared[Prompt]],
    check_columns: Callable[[Collection[str]], None],
    *,
    complete: bool,
) -> list[str]:
    """Checks the columns of the rows that it takes, and returns warnings. `complete` sets are all of a run's data."""
    unmet = [(column, one) for column, wanted in where.items() for one in _listed(wanted)]
    wished = len(unmet)
    for rows in sets:
        columns: dict[str, None] = {}
        for row in (row for row in _coarse_to_fine(rows) if takes(where, row)):
            columns |= dict.fromkeys(row)
            unmet = [(column, one) for column, one in unmet if not _is(cell(row, column), one)]
            with suppress(UsageError):  # a later row may have the column
                check_columns(columns)
                if not unmet:
                    break
        if columns:
            check_columns(columns)
    present = list(dict.fromkeys(column for rows in sets for column in rows.columns))
    if not complete:  # the source may be for the other data
        return [f"{key}.where takes none of these rows. Their columns: {listing(present)}."] * (len(unmet) == wished)
    for column in where:
        if not has_column(present, column):
            raise UsageError(f"{key}.where names the column {column!r}, but the data has only: {listing(present)}.")
    if len(unmet) == wished:
        found = "; ".join(f"{column} has {_values(column, sets)}" for column in where)
        raise UsageError(f"{key}.where matches no row. In the data, {found}. Correct it, or remove the source.")
    return [f"{key}.where takes no row whose {column} is {one!r}." for column, one in unmet]


def _listed(wanted: Any) -> list[Any]:
    return wanted if isinstance(wanted, list) else [wanted]


def _is(value: Any, wanted: Any) -> bool:
    """A table has only text: blank for null, "3.0" for 3, and "TRUE" for true."""
    if value is None or wanted is None:
        return value in (None, "") and wanted in (None, "")
    if isinstance(value, str) != isinstance(wanted, str):
        with suppress(ValueError, TypeError, OverflowError):
            return float(value) == float(wanted)
    return bool(value == wanted) or _plain(value) == _plain(wanted)


def _plain(value: Any) -> str:
    return unicodedata.normalize("NFKC", str(value)).strip().casefold()


def _coarse_to_fine(rows: Prepared[Prompt]) -> Iterator[Mapping[str, Any]]:
    """Every row, after some from all over, so that a search through a large mixture ends early as a rule."""
    stride = len(rows) // 1000
    return (rows[i].columns for i in chain(range(0, len(rows), stride) if stride > 1 else (), range(len(rows))))


def _values(column: str, sets: Sequence[Prepared[Prompt]]) -> str:
    values = (cell(row, column) for rows in sets for row in islice(_coarse_to_fine(rows), 2000))
    return listing(dict.fromkeys(str(value)[:40] for value in values if value is not None), 10) or "no value"
