"""A source that is called: how its samples are cut into calls, and which of them a failure takes with it."""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from math import ceil
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from rlhf_trainer.config.rewards import SLOW_BUILTINS, RewardConfig, RewardSource
from rlhf_trainer.config.secrets import source_without_secrets
from rlhf_trainer.errors import UsageError
from rlhf_trainer.parallel.mesh import Mesh
from rlhf_trainer.rewards.builtins import Builtin
from rlhf_trainer.rewards.decoding import Decoder
from rlhf_trainer.rewards.functions import Native, PerSample, form_of
from rlhf_trainer.rewards.outcomes import CallFailed, NoAnswer, Outcome
from rlhf_trainer.rewards.runners import MainThread, Score, TrainerState
from rlhf_trainer.rewards.secrets import Secrets
from rlhf_trainer.rewards.workers import Workers, own_workers, share
from rlhf_trainer.types import Trajectory
from rlhf_trainer.usercode import accepted_arguments, callable_name, load_object

ENVIRONMENT = "environment"
_UNLIMITED = 1 << 62
_HTTP_REQUESTS = 8  # in flight, from each data-parallel rank
_PATIENCE = 3  # calls in a row without an answer, after which a source may be down

Piece = list[int]  # positions in the step's samples


@dataclass
class Source:
    """Samples are cut into pieces that no layout changes, and a call takes whole pieces. A failed call is repeated
    piece by piece, which finds the row at fault and leaves the same samples unscored on every layout."""

    call: Score
    piece_size: int  # at most; a piece never spans groups
    call_size: int
    check_columns: Callable[[Collection[str]], None] = lambda columns: None
    threads: int = 1  # calls at once
    has_workers: bool = False  # as many as reward.workers says
    secrets: Secrets = field(default_factory=Secrets)
    closers: Sequence[Callable[[], None]] = ()
    reads_text: bool = True
    answered: list[Trajectory] = field(default_factory=list)  # the latest piece that it scored, in any step

    def score(
        self, samples: Sequence[Trajectory], groups: list[Piece], state: TrainerState, *, stop: bool
    ) -> dict[int, Outcome]:
        """With `stop`, it gives up at the first error, so the result may lack samples."""
        outcomes = _Scoring(self, samples, state, stop).run(self._calls(groups))
        return {i: replace(o, error=self.secrets.hide(o.error)) if o.error else o for i, o in outcomes.items()}

    def queues(self, groups: list[Piece]) -> bool:
        """Whether more workers would take more of these samples at once."""
        return self.has_workers and len(self._pieces(groups)) > self.threads

    def close(self) -> None:
        for close in self.closers:
            close()

    def _pieces(self, groups: list[Piece]) -> list[Piece]:
        return [group[i : i + self.piece_size] for group in groups for i in range(0, len(group), self.piece_size)]

    def _calls(self, groups: list[Piece]) -> list[list[Piece]]:
        pieces = self._pieces(groups)
        if self.call_size == _UNLIMITED:  # one call for each worker
            each = ceil(len(pieces) / self.threads) or 1
            return [pieces[i : i + each] for i in range(0, len(pieces), each)]
        calls: list[list[Piece]] = []
        room = 0
        for piece in pieces:
            if len(piece) > room:
                calls.append([])
                room = self.call_size
            calls[-1].append(piece)
            room -= len(piece)
        return calls


class _Scoring:
    """One source's calls on one step's samples."""

    def __init__(self, source: Source, samples: Sequence[Trajectory], state: TrainerState, stop: bool) -> None:
        self._source, self._samples, self._state, self._stop = source, samples, state, stop
        self._outcomes: dict[int, Outcome] = {}
        self._failures: list[int] = []  # their positions
        self._later: list[Piece] = []  # to be called one by one
        self._shared_errors: dict[int, Outcome] = {}  # of calls on several pieces, at their first positions
        self._silent: list[str | None] = []  # for each call since the last answer: its row, or None if it had several
        self._silence = ""  # the latest such call's error
        self._down = False
        self._probing = threading.Lock()

    def run(self, calls: list[list[Piece]]) -> dict[int, Outcome]:
        self._each(self._together, calls)
        later = sorted(self._later)
        if not self._stop:  # each row's first piece comes before any second, so a source that is down shows soon
            places: defaultdict[str, Iterator[int]] = defaultdict(count)
            later.sort(key=lambda piece: next(places[self._row(piece)]))
        self._each(self._alone, later)
        if self._stop and not self._failures:  # no row fails alone, but the failure was real
            return self._outcomes | self._shared_errors
        return self._outcomes

    def _each(self, work: Callable[[Any], None], items: list[Any]) -> None:
        if self._source.threads > 1 and len(items) > 1:
            with ThreadPool(min(self._source.threads, len(items))) as pool:  # an executor's would delay the exit
                pool.map(work, items, chunksize=1)
        else:
            for item in items:
                work(item)

    def _together(self, pieces: list[Piece]) -> None:
        if self._stop and (self._failures or self._shared_errors):
            self._later += pieces
        elif len(pieces) == 1 and self._row(pieces[0]) not in self._silent:
            self._alone(pieces[0])
        elif len(pieces) == 1 or len(self._silent) >= _PATIENCE:
            self._later += pieces
        elif error := self._attempt(pieces):
            self._later += pieces
            self._shared_errors[pieces[0][0]] = Outcome(error=f"{error}, in a call on {len(pieces)} rows")

    def _alone(self, piece: Piece) -> None:
        if self._stop and any(failed < piece[0] for failed in self._failures):  # the first is told, not the quickest
            return
        error = f"is taken to be down: it {self._silence}" if self._is_down() else self._attempt([piece])
        if error:
            self._outcomes.update(dict.fromkeys(piece, Outcome(error=error)))
            self._failures.append(piece[0])

    def _attempt(self, pieces: list[Piece]) -> str | None:
        """Keeps the call's outcomes, or returns why it has none."""
        positions = [i for piece in pieces for i in piece]
        try:
            outcomes = self._source.call([self._samples[i] for i in positions], self._state)
        except NoAnswer as failure:
            self._silence = str(failure)
            self._silent.append(self._row(pieces[0]) if len(pieces) == 1 else None)
            return str(failure)
        except CallFailed as failure:
            self._silent.clear()
            return str(failure)
        self._source.answered = [self._samples[i] for i in pieces[0]]
        self._silent.clear()
        self._outcomes.update(zip(positions, outcomes, strict=True))
        self._failures.extend([i for i, outcome in zip(positions, outcomes, strict=True) if outcome.failed])
        return None

    def _is_down(self) -> bool:
        """Which rows meet on a rank depends on the layout, so it is asked for a piece that it has scored before."""
        with self._probing:
            if self._down or len(self._silent) < _PATIENCE:
                return self._down
            if not self._source.answered:
                self._down = len(set(self._silent) - {None}) >= _PATIENCE
                return self._down
            try:
                self._source.call(self._source.answered, self._state)
            except CallFailed as failure:
                self._down = isinstance(failure, NoAnswer)
            if not self._down:
                self._silent.clear()
            return self._down

    def _row(self, piece: Piece) -> str:
        return self._samples[piece[0]].prompt.origin


def open_source(
    source: RewardSource,
    function: Callable[..., Any] | None,
    key: str,
    reward: RewardConfig,
    label_column: str,
    decoder: Decoder,
    mesh: Mesh,
    beat: Callable[[], None],
) -> Source:
    """`function` is one that was passed from Python, not named by `source`."""
    timeout_s, secrets = reward.timeout_s, Secrets()

    def in_workers(scorer: Any, sizes: tuple[int, int], several: bool) -> Source:
        number = own_workers(reward.workers, mesh) if several else 1
        workers = Workers(scorer.score, timeout_s, number)
        return Source(workers, *sizes, scorer.check_columns, number, several, secrets, [workers.close])

    for other in reward.sources:  # functions of one file may share what they are given
        secrets.add_withheld(other.kwargs, source_without_secrets(other.model_dump(), key)["kwargs"])
    if source.url is not None:
        from rlhf_trainer.rewards.http import HttpScorer

        http = HttpScorer(source, key, label_column, decoder, timeout_s, secrets)
        size = source.batch_size
        return Source(http.score, size, size, threads=_HTTP_REQUESTS, secrets=secrets, closers=[http.endpoint.close])
    if source.judge is not None:
        from rlhf_trainer.rewards.judge import Judge

        judge = Judge(source, key, label_column, decoder.tokenizer, timeout_s, secrets)
        requests = share(source.concurrency, mesh.batch.size, mesh.batch.rank)
        return Source(judge.score, 1, 1, judge.check_columns, requests, secrets=secrets, closers=[judge.endpoint.close])
    if source.builtin == "code":
        from rlhf_trainer.rewards.code.scorer import CodeScorer

        return in_workers(CodeScorer(source, key, label_column, timeout_s), (1, 1), several=True)
    if source.builtin is not None:
        return in_workers(Builtin(source, key, label_column, decoder), (1, 1), source.builtin in SLOW_BUILTINS)

    function = function or load_object(source.function or "", f"{key}.function")
    kwargs = secrets.expand(source.kwargs, f"{key}.kwargs")
    form = form_of(function)(function, key, kwargs, source.columns, label_column, decoder)
    sizes = (1, _UNLIMITED if form.is_async else 1) if isinstance(form, PerSample) else (_UNLIMITED, _UNLIMITED)
    if source.in_process and threading.current_thread() is threading.main_thread():
        call = MainThread(form.score, timeout_s, beat)
        opened = Source(call, *sizes, form.check_columns, secrets=secrets, closers=[form.close])
    else:
        opened = in_workers(form, sizes, several=not (form.is_async or source.in_process))
    opened.reads_text = not isinstance(form, Native) or bool(accepted_arguments(function, {"completions": None}))
    return opened


def name_sources(sources: Sequence[RewardSource], functions: Sequence[Callable[..., Any]]) -> list[str]:
    """Distinct names for the metrics: the config's sources, then the functions."""
    taken = [ENVIRONMENT]
    for name in (source.name for source in sources if source.name):
        if name in taken:
            raise UsageError(f"reward.sources: the name {name!r} is taken. Give each source a name of its own.")
        taken.append(name)

    def unique(stem: str) -> str:
        name, number = stem, 1
        while name in taken:
            number += 1
            name = f"{stem}_{number}"
        taken.append(name)
        return name

    def stem(source: RewardSource) -> str:
        own = source.builtin or Path(source.model or "").name or (source.function or "").rpartition(":")[2]
        return own or ("judge" if source.judge else "url")

    names = [source.name or unique(stem(source)) for source in sources]
    return names + [unique(callable_name(function).strip("<>")) for function in functions]
