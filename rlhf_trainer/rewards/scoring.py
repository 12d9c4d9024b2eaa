"""Each rank's samples through every source, and the same metrics and failures on every rank."""

import logging
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from rlhf_trainer.config.rewards import RewardConfig, RewardSource
from rlhf_trainer.config.schema import DataConfig, RolloutConfig
from rlhf_trainer.data.prepared import Prepared
from rlhf_trainer.data.rows import listing
from rlhf_trainer.errors import RunError, UsageError
from rlhf_trainer.learner.settings import Execution
from rlhf_trainer.parallel.launcher import usable_cores
from rlhf_trainer.parallel.mesh import Mesh
from rlhf_trainer.rewards.decoding import Decoder
from rlhf_trainer.rewards.models import RewardModel
from rlhf_trainer.rewards.outcomes import Outcome
from rlhf_trainer.rewards.runners import MainThread, TrainerState
from rlhf_trainer.rewards.selection import check_where, takes
from rlhf_trainer.rewards.shaping import set_scores
from rlhf_trainer.rewards.sources import ENVIRONMENT, Piece, Source, name_sources, open_source
from rlhf_trainer.rewards.workers import Advice
from rlhf_trainer.supervision import heartbeat
from rlhf_trainer.supervision.threads import in_background
from rlhf_trainer.tracking.text import printable, shorten
from rlhf_trainer.types import Metrics, Prompt, Trajectory

Outcomes = dict[int, Outcome]  # by position in this rank's samples

_POLL_S = 0.25
_log = logging.getLogger(__name__)


class Rewards:
    """The run's reward sources. Building it checks them all, and loads no weights."""

    def __init__(
        self,
        reward: RewardConfig,
        rollout: RolloutConfig,
        data: DataConfig,
        mesh: Mesh,
        tokenizer: Any,
        functions: Sequence[Callable[..., Any]] = (),
        *,
        max_steps: int | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        """`max_steps` is for the functions' `trainer_state`."""
        self.reward, self.rollout, self.mesh, self.max_steps = reward, rollout, mesh, max_steps
        self.called: dict[str, Source] = {}
        self.models: dict[str, RewardModel] = {}
        self.warned: set[str] = set()  # sources whose first skipped failure has been shown
        self.advice = Advice(reward.workers)
        self._latest: dict[str, Future[Outcomes]] = {}
        self._starting = threading.Lock()
        for function in functions:
            if not callable(function):
                raise UsageError(f"rewards= takes functions, not {function!r}. Put other sources in reward.sources.")
        entries: list[tuple[str, RewardSource, Callable[..., Any] | None]] = [
            *((f"reward.sources.{i}", source, None) for i, source in enumerate(reward.sources)),
            *((f"rewards[{i}]", RewardSource(in_process=True), function) for i, function in enumerate(functions)),
        ]
        names = name_sources(reward.sources, functions)
        self.settings = {name: source for name, (_, source, _) in zip(names, entries, strict=True)}
        self._keys = {name: key for name, (key, _, _) in zip(names, entries, strict=True)}
        self.settings[ENVIRONMENT] = RewardSource()
        decoder = Decoder(tokenizer, rollout.stop)
        try:
            for name, (key, source, given) in zip(names, entries, strict=True):
                if source.model is not None:
                    self.models[name] = RewardModel(source, key, data.chat_template_kwargs, trust_remote_code)
                else:
                    self.called[name] = open_source(
                        source, given, key, reward, data.label_column, decoder, mesh, heartbeat.beat
                    )
        except BaseException:
            self.close()
            raise

    @property
    def notes(self) -> list[str]:
        notes = []
        tags = [stop for stop in self.rollout.stop if stop.strip()]
        readers = [
            name
            for name, source in self.called.items()
            if source.reads_text and self.settings[name].builtin in (None, "regex")
        ]
        if tags and readers:  # a reward that looks for a closing tag would silently never find it
            notes.append(
                f"rollout.stop: the responses that {listing(readers)} will score end before the stop string "
                f"({listing(tags)}). Only `queries`, `query` and a pattern that spells it out get it too."
            )
        if self.reward.workers > 1 and not any(source.has_workers for source in self.called.values()):
            notes.append("reward.workers has no effect, since an async function runs its calls together in one worker.")
        return notes

    def check_rows(self, sets: Sequence[Prepared[Prompt]], *, complete: bool = True) -> None:
        """Each source's `where`, and the columns of the rows that it takes. `complete` sets are all of a run's data."""
        for rows in sets:
            self.check_columns(rows.columns)
        for name, key in self._keys.items():
            if where := self.settings[name].where:
                check_columns = self.called[name].check_columns if name in self.called else lambda columns: None
                for warning in check_where(where, key, sets, check_columns, complete=complete):
                    if self.mesh.is_main:
                        _log.warning("%s", printable(warning))

    def check_columns(self, columns: Collection[str]) -> None:
        """For the sources that take every row."""
        for name, source in self.called.items():
            if not self.settings[name].where:
                source.check_columns(columns)

    def takes(self, name: str, prompt: Prompt) -> bool:
        return takes(self.settings[name].where, prompt.columns)

    def load_models(self, execution: Execution) -> None:
        """Collective."""
        for model in self.models.values():
            model.load(execution)

    def try_source(self, name: str, sample: Trajectory) -> object:
        """What one of the sources that are called gives for a sample."""
        outcome = self.called[name].score([sample], [[0]], TrainerState(0, self.max_steps), stop=True)[0]
        if outcome.failed:
            raise UsageError(f"{_failure(name, sample, outcome)} The response was {sample.text!r}. Fix it.")
        return printable(f"unscored, since it {outcome.error}") if outcome.error else outcome.value

    def start(self, samples: Sequence[Trajectory], step: int) -> "PendingScores":
        """Start the calls in the background. `samples` are this rank's whole groups, which its tp peers hold too."""
        groups = defaultdict(list)
        for position, sample in enumerate(samples):
            if sample.environment_error is None:
                groups[sample.group].append(position)
        share = list(groups.values()) if self.mesh.tp.rank == 0 else []
        state, stop = TrainerState(max(step - 1, 0), self.max_steps), self.reward.on_error == "stop"

        taken = {name: [group for group in share if self.takes(name, samples[group[0]].prompt)] for name in self.called}

        def job(name: str) -> Callable[[], Outcomes]:
            return lambda: self.called[name].score(samples, taken[name], state, stop=stop)

        self.advice.start()
        deferred = {name: job(name) for name, s in self.called.items() if isinstance(s.call, MainThread)}
        with self._starting:  # a function may keep state, so it gets one step's samples after another's
            running = self._latest = {
                name: in_background(job(name), after=self._latest.get(name))
                for name in self.called
                if name not in deferred
            }
        queued = [name for name in running if self._would_use_more_workers(name, taken[name])]
        return PendingScores(self, samples, running, deferred, queued)

    def _would_use_more_workers(self, name: str, groups: list[Piece]) -> bool:
        """A built-in computes, and so needs a core for each. A function may be waiting for something."""
        has_room = not self.settings[name].builtin or self.reward.workers < usable_cores()
        return self.called[name].queues(groups) and has_room

    def close(self) -> None:
        for source in self.called.values():
            source.close()


@dataclass(frozen=True)
class PendingScores:
    rewards: Rewards
    samples: Sequence[Trajectory]
    running: dict[str, Future[Outcomes]]
    deferred: dict[str, Callable[[], Outcomes]]  # these need the main thread
    queued: list[str]  # sources that more workers would speed up

    def finish(self) -> Metrics:
        """Collective. Sets the scores of this rank's samples, and returns the `reward/…` metrics."""
        rewards, samples = self.rewards, self.samples
        by_source: dict[str, Outcomes] = {name: {} for name in rewards.settings}
        for name, model in rewards.models.items():
            taken = [i for i, sample in enumerate(samples) if rewards.takes(name, sample.prompt)]
            by_source[name] = dict(zip(taken, model.score([samples[i] for i in taken], rewards.mesh), strict=True))
        by_source |= self._wait()
        by_source[ENVIRONMENT] = {
            i: Outcome(sample.environment_reward, error=sample.environment_error) for i, sample in enumerate(samples)
        }
        has_source = rewards.called or rewards.models or rewards.rollout.environment
        for i, sample in enumerate(samples):
            own = {name: outcomes[i] for name, outcomes in by_source.items() if i in outcomes}
            terms = [(rewards.settings[name], outcome) for name, outcome in own.items()]
            if not has_source and sample.environment_reward is None:  # distillation
                terms.append((RewardSource(), Outcome(0.0)))
            set_scores(sample, terms, rewards.reward, rewards.rollout.max_new_tokens)
            sample.source_values = {name: o.total for name, o in own.items() if o.total is not None}
            sample.reward_extras = {f"{name}/{key}": v for name, o in own.items() for key, v in o.extras.items()}
            sample.reward_extras |= {f"{name}/error": o.error for name, o in own.items() if o.error}
        summaries = rewards.mesh.batch.gather_objects(_Summary.of(samples, by_source))
        self._report_failures(sorted(failure for summary in summaries for failure in summary.failures))
        return _metrics(summaries)

    def _report_failures(self, failures: list["_Failure"]) -> None:
        rewards = self.rewards
        for _, _, name, message, tolerated in failures:
            if rewards.reward.on_error == "stop" and not tolerated:
                raise RunError(f"{message} Fix it, or set reward.on_error=skip to leave such samples unscored.")
            if name not in rewards.warned and rewards.mesh.is_main:
                rewards.warned.add(name)
                _log.warning("%s Such samples are left unscored, and counted in reward/%s/errors.", message, name)

    def _wait(self) -> dict[str, Outcomes]:
        mesh = self.rewards.mesh
        own = {name: job() for name, job in self.deferred.items()}
        # Every call has a time limit, so this is waiting and not a stall. Polling keeps each collective short.
        began, ended = time.monotonic(), dict[str, float]()
        for name in self.queued:
            self.running[name].add_done_callback(partial(_note_time, ended, name))
        with _beating():
            while any(mesh.world.gather_objects(bool(wait(self.running.values(), _POLL_S).not_done))):
                pass
        own |= {name: future.result() for name, future in self.running.items()}
        for name in self.queued if mesh.is_main else ():
            if not any(outcome.error for outcome in own[name].values()):  # no worker would shorten a time-out
                self.rewards.advice.add(name, ended.get(name, time.monotonic()) - began)
        return mesh.tp.broadcast_object(own)


def _note_time(times: dict[str, float], name: str, _: object) -> None:
    times[name] = time.monotonic()


def _failure(name: str, sample: Trajectory, outcome: Outcome) -> str:
    error = shorten(str(outcome.error), 1000).rstrip(".")
    if name == ENVIRONMENT:  # its message names the row
        return printable(f"{error}.")
    return printable(f"On {sample.prompt.origin}, the reward source {name!r} {error}.")


class _Failure(NamedTuple):
    group: int
    position: int
    source: str
    message: str
    tolerated: bool


@dataclass(frozen=True)
class _Summary:
    """What the other ranks learn of this rank's outcomes."""

    counts: Counter[str]  # by metric
    series: dict[str, list[float]]  # by metric, the values that it is the mean of
    failures: list[_Failure]  # the first of each source

    @classmethod
    def of(cls, samples: Sequence[Trajectory], by_source: dict[str, Outcomes]) -> "_Summary":
        counts = Counter({"reward/unscored": sum(sample.score is None for sample in samples)})
        series: dict[str, list[float]] = defaultdict(list)
        failures = []
        for name, outcomes in by_source.items():
            for outcome in outcomes.values():
                if outcome.total is not None:
                    series[f"reward/{name}/mean"].append(outcome.total)
                for key, number in outcome.numbers.items():
                    series[f"reward/{name}/{key}/mean"].append(number)
            if failed := [i for i, outcome in outcomes.items() if outcome.error]:
                counts[f"reward/{name}/errors"] = len(failed)
                first = min([i for i in failed if outcomes[i].failed] or failed)
                message = _failure(name, samples[first], outcomes[first])
                failures.append(_Failure(samples[first].group, first, name, message, outcomes[first].tolerated))
        return cls(counts, series, failures)


def _metrics(summaries: list[_Summary]) -> Metrics:
    counts: Counter[str] = Counter()
    series: dict[str, list[float]] = defaultdict(list)
    for summary in summaries:
        counts.update(summary.counts)
        for name, values in summary.series.items():
            series[name] += values
    return {name: float(count) for name, count in counts.items()} | {name: fmean(v) for name, v in series.items()}


@contextmanager
def _beating() -> Iterator[None]:
    done = threading.Event()

    def beat() -> None:
        while not done.wait(_POLL_S):
            heartbeat.beat()

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        done.set()
