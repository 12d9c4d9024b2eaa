"""The forms of reward function: TRL's, verl's two and OpenRLHF's."""

import asyncio
import inspect
import json
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterable
from copy import deepcopy
from dataclasses import replace
from statistics import fmean
from typing import Any, ClassVar

from rlhf_trainer.errors import UsageError
from rlhf_trainer.rewards.decoding import Decoder
from rlhf_trainer.rewards.outcomes import CallFailed, Outcome, is_number, plain, read_batch, read_one
from rlhf_trainer.rewards.rows import GROUND_TRUTH, cell, completion_of, has_column
from rlhf_trainer.rewards.runners import TrainerState, describe
from rlhf_trainer.types import Trajectory
from rlhf_trainer.usercode import accepted_arguments


class _Log:
    """What one call passes to `log_metric` and `log_extra`."""

    def __init__(self, samples: int) -> None:
        self._metrics: dict[str, list[float]] = {}
        self._columns: dict[str, list[Any]] = {}
        self._samples = samples

    def metric(self, name: str, value: Any) -> None:
        if is_number(plain(value)):
            self._metrics.setdefault(str(name), []).append(float(value))

    def extra(self, column: str, values: Iterable[Any]) -> None:
        self._columns.setdefault(str(column), []).extend(_as_json(plain(value)) for value in values)

    def added_to(self, outcomes: list[Outcome]) -> list[Outcome]:
        for column, values in self._columns.items():
            if len(values) != self._samples:
                raise CallFailed(f"gave log_extra {len(values)} value(s) of {column!r} for {self._samples} sample(s)")
        # Each sample carries its call's metrics, so their mean does not depend on how the step was cut into calls.
        means = {name: fmean(values) for name, values in self._metrics.items()}
        return [
            replace(outcome, numbers=means | outcome.numbers, extras={c: v[i] for c, v in self._columns.items()})
            for i, outcome in enumerate(outcomes)
        ]


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=reprlib.repr), parse_constant=lambda _: None)


class Form(ABC):
    """A user's function, and the convention it is called by."""

    given: ClassVar[tuple[str, ...]]  # arguments that need no column

    def __init__(
        self,
        function: Callable[..., Any],
        key: str,
        kwargs: dict[str, Any],
        columns: dict[str, str],
        label_column: str,
        decoder: Decoder,
    ) -> None:
        self._function, self._key, self._kwargs, self._decoder = function, key, kwargs, decoder
        self._mapped = columns
        self._parameters = {
            name: p
            for name, p in inspect.signature(function).parameters.items()
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        }
        self._paths = self._label_paths(label_column) | {name: (column,) for name, column in columns.items()}
        self._loop: asyncio.AbstractEventLoop | None = None
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        for name, parameter in self._parameters.items():
            if parameter.kind is parameter.POSITIONAL_ONLY:
                raise UsageError(f"{key}: arguments are passed by keyword, so {name!r} cannot be positional-only.")
        for section, names in (("kwargs", kwargs), ("columns", columns)):
            for name in names:
                if name not in accepted_arguments(function, names):
                    takes = ", ".join(self._parameters)
                    raise UsageError(f"{key}.{section}: the function has no argument {name!r}. It takes: {takes}.")

    def check_columns(self, columns: Collection[str]) -> None:
        required = [name for name, p in self._parameters.items() if p.default is p.empty]
        free = {*self.given, *self._kwargs, "trainer_state", "log_metric", "log_extra"}
        for name in [*self._mapped, *(name for name in required if name not in free)]:
            paths = self._paths.get(name, (name,))
            if not any(has_column(columns, path) for path in paths):
                raise UsageError(
                    f"{self._key}: the function's argument {name!r} needs the column {' or '.join(paths)}, but the "
                    f"data has only: {', '.join(columns)}. Map it with columns: {{{name}: COLUMN}}, or fix it with "
                    f"kwargs. Given without a column: {', '.join(self.given)}."
                )

    @abstractmethod
    def score(self, samples: list[Trajectory], state: TrainerState) -> list[Outcome]: ...

    def close(self) -> None:
        if self._loop is not None:
            self._loop.close()

    def _label_paths(self, label_column: str) -> dict[str, tuple[str, ...]]:
        return {}

    def _cells(self, samples: list[Trajectory]) -> dict[str, list[Any]]:
        """The columns that the function can take, copied for each sample because it may change them."""
        present = list(dict.fromkeys(name for sample in samples for name in sample.prompt.columns))
        # In a mixture, a required column may be absent from all rows of one call.
        named = [n for n, p in self._parameters.items() if p.default is p.empty or has_column(present, n)]
        paths = {name: (name,) for name in (*present, *named)} | self._paths
        wanted = accepted_arguments(self._function, paths)
        return {
            name: [deepcopy(cell(sample.prompt.columns, *path)) for sample in samples] for name, path in wanted.items()
        }

    def _call(self, cells: dict[str, Any], given: dict[str, Any], state: TrainerState, log: _Log) -> Any:
        given = given | {"trainer_state": state, "log_metric": log.metric, "log_extra": log.extra}
        offered = cells | given | {name: cells[name] for name in self._mapped} | self._kwargs
        return self._function(**accepted_arguments(self._function, offered))

    def _wait(self, result: Any) -> Any:
        if not inspect.isawaitable(result):
            return result
        loop = self._loop = self._loop or asyncio.new_event_loop()  # kept, because clients bind to their first loop
        outer = asyncio._get_running_loop()  # a notebook's
        asyncio._set_running_loop(None)
        try:
            return loop.run_until_complete(result)
        except BaseException:
            for task in asyncio.all_tasks(loop):
                task.cancel()
            loop.call_soon(loop.stop)
            loop.run_forever()
            raise
        finally:
            asyncio._set_running_loop(outer)


class Native(Form):
    given = ("prompts", "completions", "completion_ids")

    def score(self, samples: list[Trajectory], state: TrainerState) -> list[Outcome]:
        given = {
            "prompts": [deepcopy(sample.prompt.content) for sample in samples],
            "completions": [deepcopy(completion_of(sample)) for sample in samples],
            "completion_ids": [s.response_ids[len(s.prompt.ids) - len(s.prompt_ids) :] for s in samples],  # no opening
        }
        log = _Log(len(samples))
        return log.added_to(read_batch(self._wait(self._call(self._cells(samples), given, state, log)), samples))


class PerSample(Form):
    """A call for each sample. The calls of an async function run together."""

    def score(self, samples: list[Trajectory], state: TrainerState) -> list[Outcome]:
        if self.is_async:
            return self._wait(_together([self._score_async(sample, state) for sample in samples]))
        outcomes = []
        for sample in samples:
            log = _Log(1)
            returned = self._wait(self._call(*self._arguments(sample), state, log))
            outcomes += log.added_to([self._read(returned, sample)])
        return outcomes

    async def _score_async(self, sample: Trajectory, state: TrainerState) -> Outcome:
        log = _Log(1)
        try:
            return log.added_to([self._read(await self._call(*self._arguments(sample), state, log), sample)])[0]
        except Exception as error:
            return Outcome(error=describe(error))

    @abstractmethod
    def _arguments(self, sample: Trajectory) -> tuple[dict[str, Any], dict[str, Any]]:
        """Those from the row, and the others."""

    @abstractmethod
    def _read(self, returned: Any, sample: Trajectory) -> Outcome: ...


async def _together(calls: list[Awaitable[Outcome]]) -> list[Outcome]:
    return await asyncio.gather(*calls)


class Verl(PerSample):
    given = ("solution_str", "extra_info")

    def _label_paths(self, label_column: str) -> dict[str, tuple[str, ...]]:
        return {"ground_truth": (GROUND_TRUTH, label_column, "ground_truth")}

    def _arguments(self, sample: Trajectory) -> tuple[dict[str, Any], dict[str, Any]]:
        cells = {name: values[0] for name, values in self._cells([sample]).items()}
        extra_info = cells.get("extra_info")
        return cells, {"solution_str": sample.text, "extra_info": {} if extra_info is None else extra_info}

    def _read(self, returned: Any, sample: Trajectory) -> Outcome:
        return read_one(returned, sample)


class VerlBatch(Form):
    given = ("solution_strs", "extra_infos")

    def _label_paths(self, label_column: str) -> dict[str, tuple[str, ...]]:
        return {
            "data_sources": ("data_source",),
            "ground_truths": (GROUND_TRUTH, label_column, "ground_truth"),
            "extra_infos": ("extra_info",),
        }

    def score(self, samples: list[Trajectory], state: TrainerState) -> list[Outcome]:
        cells, log = self._cells(samples), _Log(len(samples))
        given = {
            "solution_strs": [sample.text for sample in samples],
            "extra_infos": [{} if info is None else info for info in cells.get("extra_infos", [])],
        }
        return log.added_to(read_batch(self._wait(self._call(cells, given, state, log)), samples))


class OpenRLHF(PerSample):
    given = ("queries", "prompts")

    def _label_paths(self, label_column: str) -> dict[str, tuple[str, ...]]:
        return {"labels": (label_column, GROUND_TRUTH, "labels")}

    def _arguments(self, sample: Trajectory) -> tuple[dict[str, Any], dict[str, Any]]:
        prompt, query = self._decoder.query(sample)
        return self._cells([sample]), {"queries": [query], "prompts": [prompt]}

    def _read(self, returned: Any, sample: Trajectory) -> Outcome:
        returned = plain(returned)
        if isinstance(returned, dict) and not isinstance(returned.get("rewards"), list):
            return read_one(returned, sample)  # one sample, so a bare number will do
        return read_batch(returned if isinstance(returned, list | dict) else [returned], [sample])[0]


def form_of(function: Callable[..., Any]) -> type[Form]:
    names = inspect.signature(function).parameters
    if "solution_str" in names:
        return Verl
    if "completions" in names:
        return Native
    return VerlBatch if "solution_strs" in names else OpenRLHF if "queries" in names else Native
