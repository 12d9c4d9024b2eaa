"""Rows that are tokenized once, kept in a cache folder, and memory-mapped by every rank."""

import hashlib
import json
import os
import shutil
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from filelock import FileLock

from rlhf_trainer.data.chat import opening_ids
from rlhf_trainer.data.order import stream_order
from rlhf_trainer.data.rows import Notes, Row, dump_row, dump_value, load_value
from rlhf_trainer.data.sources import Source
from rlhf_trainer.data.tokenizer import Tokenizer
from rlhf_trainer.errors import UsageError

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

NOT_SETTINGS = {"train", "eval", "ptx", "shuffle", "batch_size"}  # keys of `data` that change no row's tokens
_BATCH_ROWS, _BATCH_BYTES = 256, 2**20  # more rows at once set off full garbage collections

RowCheck = Callable[[Row, Notes], None]  # for each kept row; its repr holds all that decides its result


class Encoded(NamedTuple):
    ids: list[int]
    length: int  # of the row's longest sequence
    details: list[Any]  # whatever else `decode` needs
    prompt: list[int]  # by which a row is known again in another data set


class Encoder(Protocol[T_co]):
    """How one kind of row becomes tokens, and an item again."""

    wanted: set[str]  # folded names of the columns that it looks for
    settings: list[Any]  # all that decides its result, the tokenizer aside

    def encode(self, rows: Sequence[Row], notes: Notes) -> Sequence[Encoded | None]:
        """None drops a row, and a note must say why."""

    def decode(self, ids: list[int], details: Any, row: Row) -> T_co: ...


@dataclass(frozen=True)
class _Summary:
    sizes: list[int]  # kept rows of each source
    columns: list[str]
    notes: list[str]
    digest: str


class Prepared(Generic[T]):
    """The kept rows of all sources, one source after another."""

    def __init__(self, folder: Path, sources: Sequence[Source], encoder: Encoder[T]) -> None:
        summary = _Summary(**json.loads((folder / "summary.json").read_bytes()))
        # For each row: where its tokens and its record start, its length, and its prompt's hash. One more ends them.
        self._index = np.memmap(folder / "index", np.int64, "r").reshape(sum(summary.sizes) + 1, 4)
        self._tokens = np.memmap(folder / "tokens", np.int32, "r", shape=int(self._index[-1, 0]))
        self._records = np.memmap(folder / "records", np.uint8, "r", shape=int(self._index[-1, 1]))
        self._decode = encoder.decode
        weights = [source.weight for source in sources if source.weight is not None]
        self._sizes, self._weights = (summary.sizes, weights) if weights else ([len(self)], [1.0])

        self.lengths: np.ndarray = np.asarray(self._index[:-1, 2])
        self.source_sizes, self.columns = summary.sizes, summary.columns
        self.notes = [remark for source in sources for remark in source.remarks] + summary.notes
        self.fingerprint = hashlib.sha256(repr((summary.digest, self._sizes, weights)).encode()).hexdigest()[:32]

    def __len__(self) -> int:
        return len(self._index) - 1

    def __getitem__(self, index: int) -> T:
        return self._decode(*self._read(range(len(self))[index]))

    def _read(self, index: int) -> tuple[list[int], list[Any], Row]:
        (token, record), (token_end, record_end) = self._index[index : index + 2, :2]
        (origin, *details), values = map(load_value, self._records[record:record_end].tobytes().split(b"\n"))
        return self._tokens[token:token_end].tolist(), details, Row(values, origin)

    def __iter__(self) -> Iterator[T]:
        return (self[index] for index in range(len(self)))

    def largest_token(self) -> int:
        return int(self._tokens.max())

    def order(self, start: int, count: int, *, seed: int, shuffle: bool) -> list[int]:
        """The rows at `count` positions of the endless stream of passes."""
        return stream_order(self._sizes, self._weights, start, count, seed=seed, shuffle=shuffle)

    def shared_prompts(self, other: "Prepared[Any]") -> tuple[int, str]:
        """How many of these rows have the prompt of one of `other`'s, and where the first is."""
        shared = np.flatnonzero(np.isin(self._index[:-1, 3], other._index[:-1, 3]))
        return len(shared), self._read(shared[0])[2].origin if len(shared) else ""


def prepare(
    sources: Sequence[Source], tokenizer: Tokenizer, encoder: Encoder[T], check: RowCheck | None = None
) -> Prepared[T]:
    mixed = sources[0].weight is not None
    parts = [_code_digest(), _describe(tokenizer), encoder.settings, [source.digest for source in sources], mixed]
    folder = _cache_root() / hashlib.sha256(repr([parts, check]).encode()).hexdigest()[:32]
    try:
        return Prepared(folder, sources, encoder)
    except (OSError, ValueError, TypeError):
        pass  # absent or damaged
    staging = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            try:
                return Prepared(folder, sources, encoder)  # another rank was first
            except (OSError, ValueError, TypeError):
                for stale in (folder, staging):
                    shutil.rmtree(stale, ignore_errors=True)
            try:
                staging.mkdir()
                _write(staging, sources, encoder, check)
                staging.rename(folder)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
            return Prepared(folder, sources, encoder)
    except OSError as error:
        raise UsageError(
            f"Cannot write the data cache in {folder.parent}: {error.strerror or error}. "
            "Set RLHF_TRAINER_CACHE to a folder that you can write to and that has room."
        ) from error


def _cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "rlhf-trainer"
    return Path(os.environ.get("RLHF_TRAINER_CACHE") or default).expanduser() / "data"


@cache
def _code_digest() -> str:
    """So that no upgrade is served rows that the old code prepared."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _describe(tokenizer: Tokenizer) -> list[Any]:
    opening = opening_ids(tokenizer)  # first: a call clears the padding and truncation that to_str() would show
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    special = sorted(tokenizer.special_tokens_map.items())
    return [type(tokenizer).__name__, opening, rules, special, tokenizer.split_special_tokens, tokenizer.chat_template]


def _batches(rows: Iterator[Row]) -> Iterator[tuple[list[Row], list[bytes]]]:
    batch: list[Row] = []
    dumps: list[bytes] = []
    size = 0
    for row in rows:
        batch.append(row)
        dumps.append(dump_row(row))
        size += len(dumps[-1])
        if len(batch) == _BATCH_ROWS or size >= _BATCH_BYTES:
            yield batch, dumps
            batch, dumps, size = [], [], 0
    if batch:
        yield batch, dumps


def _write(folder: Path, sources: Sequence[Source], encoder: Encoder[Any], check: RowCheck | None) -> None:
    notes, digest = Notes(), hashlib.sha256()
    columns: dict[str, None] = {}
    sizes = []
    with (
        (folder / "tokens").open("wb") as tokens,
        (folder / "records").open("wb") as records,
        (folder / "index").open("wb") as index,
    ):
        token_at = record_at = 0
        for source in sources:
            read = kept = 0
            for rows, dumps in _batches(source.rows(encoder.wanted, notes)):
                read += len(rows)
                results = encoder.encode([row.as_written() for row in rows], notes)
                for row, dump, encoded in zip(rows, dumps, results, strict=True):
                    if encoded is None:
                        continue
                    if check:
                        check(row, notes)
                    index.write(array("q", (token_at, record_at, encoded.length, hash(tuple(encoded.prompt)))))
                    token_at += tokens.write(array("i", encoded.ids)) // 4
                    record_at += records.write(dump_value([row.origin, *encoded.details]) + b"\n" + dump)
                    digest.update(dump)
                    columns.update(dict.fromkeys(row.values))
                    kept += 1
            if not read:
                raise UsageError(f"{source.name} has no rows. Add some, or name other data.")
            sizes.append(kept)
            if not kept and (source.weight is not None or (source is sources[-1] and not any(sizes))):
                raise UsageError(f"No row of {source.name} is left. {' '.join(notes.lines())}")
        index.write(array("q", (token_at, record_at, 0, 0)))
        for file in (tokens, records, index):
            file.flush()
            os.fsync(file.fileno())
    summary = _Summary(sizes, list(columns), notes.lines(), digest.hexdigest())
    (folder / "summary.json").write_text(json.dumps(asdict(summary)))
