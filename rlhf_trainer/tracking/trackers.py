"""Experiment trackers, through accelerate. They get copies of the run's files, so the run goes on if one fails."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from textwrap import indent
from typing import Any

from rlhf_trainer.config.schema import LoggingConfig
from rlhf_trainer.tracking.folder import RolloutLine, RunFolder
from rlhf_trainer.tracking.text import printable
from rlhf_trainer.types import Metrics

SHOWN_SAMPLES = 16
_COLUMNS = ("group", "prompt", "response", "score", "finish_reason", "chosen", "rejected", "margin")

_Row = dict[str, str | float | None]


@dataclass(frozen=True)
class _Run:
    project: str
    config: dict[str, Any]
    folder: RunFolder
    resumed_step: int | None

    @property
    def name(self) -> str:
        return self.folder.path.resolve().name


class _Tracker:
    """One of accelerate's trackers. It gets the config and the metrics; subclasses add what accelerate leaves out."""

    def __init__(self, kind: str, run: _Run) -> None:
        self._start(kind, run.name if kind == "aim" else run.project)  # Aim has no projects
        self._tracker.store_init_configuration(run.config)

    def log(self, step: int, metrics: Metrics, samples: list[_Row]) -> None:
        self._tracker.log(metrics, step=step)

    def close(self, *, failed: bool) -> None:
        self._tracker.finish()

    def _start(self, kind: str, *args: Any, **options: Any) -> None:
        from accelerate.tracking import LOGGER_TYPE_TO_CLASS

        self._tracker = LOGGER_TYPE_TO_CLASS[kind](*args, **options)
        self._tracker.main_process_only = False  # only the main rank gets here, and asking would make a PartialState
        self._tracker.start()


class _Wandb(_Tracker):
    def __init__(self, kind: str, run: _Run) -> None:
        import wandb

        self._start(
            kind,
            run.project,
            name=run.name,
            id=run.folder.run_id(resumed=run.resumed_step is not None),
            resume="allow",
            dir=run.folder.path,
            config=run.config,
            reinit="create_new",  # leaves alone a run that the caller has open
            # The metadata holds the command line, whose overrides may carry secrets.
            settings=wandb.Settings(console="off", x_disable_meta=True, quiet=True),
        )
        self._first_step = self._tracker.run.step

    def log(self, step: int, metrics: Metrics, samples: list[_Row]) -> None:
        if step < self._first_step:  # sent before the interruption, and wandb's history cannot be rewritten
            return
        if samples:
            self._tracker.log_table("samples", list(samples[0]), [list(row.values()) for row in samples], step=step)
        self._tracker.log(metrics, step=step, commit=True)

    def close(self, *, failed: bool) -> None:
        self._tracker.run.finish(exit_code=int(failed))


class _TensorBoard(_Tracker):
    def __init__(self, kind: str, run: _Run) -> None:
        purge_step = None if run.resumed_step is None else run.resumed_step + 1
        self._start(kind, "", run.folder.tensorboard, purge_step=purge_step)
        self._log_text("config", run.folder.config.read_text(encoding="utf-8"), purge_step or 0)

    def log(self, step: int, metrics: Metrics, samples: list[_Row]) -> None:
        super().log(step, metrics, samples)
        if samples:
            blocks = ("\n".join(f"{key}: {value}" for key, value in sample.items()) for sample in samples)
            self._log_text("samples", "\n\n".join(blocks), step)

    def _log_text(self, tag: str, text: str, step: int) -> None:
        # TensorBoard renders Markdown, and unlike a fenced block an indented one cannot be closed from inside.
        self._tracker.log({tag: indent(printable(text, keep="\n"), "    ")}, step=step)


class _MLflow(_Tracker):
    def __init__(self, kind: str, run: _Run) -> None:
        self._start(kind, run.project, run_name=run.name)
        self._tracker.store_init_configuration(run.config)

    def log(self, step: int, metrics: Metrics, samples: list[_Row]) -> None:
        super().log(step, {self._allowed(name): value for name, value in metrics.items()}, samples)

    @staticmethod
    def _allowed(name: str) -> str:
        """MLflow refuses a whole step for one name such as eval/pass@1, or for one that is no plain path."""
        parts = re.sub(r"[^\w/. -]", "_", name.replace("@", "_at_")).split("/")
        return "/".join(part if part.strip(".") else "_" for part in parts)

    def close(self, *, failed: bool) -> None:
        import mlflow

        mlflow.end_run("FAILED" if failed else "FINISHED")


_ADAPTED: dict[str, type[_Tracker]] = {"wandb": _Wandb, "tensorboard": _TensorBoard, "mlflow": _MLflow}


class Trackers:
    """The trackers that `settings` lists. One that fails is reported once and dropped."""

    def __init__(self, settings: LoggingConfig, warn: Callable[[str], None]) -> None:
        self._settings = settings
        self._warn = warn
        self._open: dict[str, _Tracker] = {}

    def open(self, config: dict[str, Any], folder: RunFolder, resumed_step: int | None) -> None:
        """`config` is sent as it is, so it must hold no secrets."""
        run = _Run(self._settings.project, config, folder, resumed_step)
        for kind in dict.fromkeys(self._settings.trackers):
            with self._dropped_on_error(kind):
                self._open[kind] = _ADAPTED.get(kind, _Tracker)(kind, run)

    def log(self, step: int, metrics: Metrics, lines: Sequence[RolloutLine]) -> None:
        samples = [_row(line) for line in lines[:SHOWN_SAMPLES]]
        for kind, tracker in list(self._open.items()):
            with self._dropped_on_error(kind):
                tracker.log(step, {printable(key): value for key, value in metrics.items()}, samples)

    def close(self, *, failed: bool) -> None:
        for kind in list(self._open):
            with self._dropped_on_error(kind):
                self._open.pop(kind).close(failed=failed)

    @contextmanager
    def _dropped_on_error(self, kind: str) -> Iterator[None]:
        from accelerate import tracking

        # accelerate's logger raises without a PartialState, a singleton that would start or keep a process group.
        theirs, tracking.logger = tracking.logger, _Logger(tracking.logger.logger)
        try:
            yield
        except Exception as error:
            self._warn(f"{kind} failed and is now off; metrics.jsonl has every step. {type(error).__name__}: {error}")
            if tracker := self._open.pop(kind, None):
                with suppress(Exception):
                    tracker.close(failed=True)
        finally:
            tracking.logger = theirs


class _Logger(logging.LoggerAdapter):
    warning_once = logging.LoggerAdapter.warning


def _row(line: RolloutLine) -> _Row:
    cells = {key: line[key] for key in _COLUMNS if key in line}
    return {
        key: value if isinstance(value, int | float | None) else printable(str(value), keep="\n")
        for key, value in cells.items()
    }
