"""The logs in a run's folder. A kill at any moment leaves each of them readable."""

import json
import math
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count, islice
from pathlib import Path
from typing import Any

from rlhf_trainer.errors import RunError, UsageError
from rlhf_trainer.tracking.text import is_hidden
from rlhf_trainer.types import Metrics

RolloutLine = dict[str, Any]  # one line of a rollout file; docs/metrics.md lists the keys

_ROLLOUT_NAME = re.compile(r"step_(\d+)\.jsonl")
_NOT_ASCII = re.compile(r"[^\x00-~]")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.rollouts = self.path / "rollouts"
        self.evals = self.path / "evals"
        self.best = self.path / "best"
        self.final = self.path / "final"
        self.report = self.path / "report.html"
        self.tensorboard = self.path / "tensorboard"
        self._run_id = self.path / "wandb_id"

    @classmethod
    def existing(cls, path: str | Path) -> "RunFolder":
        folder = cls(path)
        if not folder.metrics.is_file():
            inner = sorted(found.parent for found in folder.path.glob("*/metrics.jsonl"))
            example = f", such as {inner[0]}" if inner else ""
            raise UsageError(f"{path} holds no metrics.jsonl. Give a run's output_dir{example}.")
        return folder

    def start_anew(self) -> Path | None:
        """Moves an earlier run's logs and model to previous/N, and returns that folder."""
        aside = None
        # Our own config.yaml is written after the metrics file, so one that stands alone is the user's.
        logged = self.metrics.stat().st_size if self.metrics.is_file() else self.config.exists()
        if logged or self.final.exists() or self.best.exists():
            with writing(self.metrics):
                self.metrics.touch()
            candidates = (self.path / "previous" / str(n) for n in count(1))
            aside = next(path for path in candidates if not (path / self.metrics.name).exists())
            with writing(aside):
                aside.mkdir(parents=True, exist_ok=True)
                # The metrics go last, so that the next start completes a move that a kill cut short.
                logs = (
                    self.config,
                    self.rollouts,
                    self.evals,
                    self.report,
                    self.tensorboard,
                    self._run_id,
                    self.metrics,
                )
                for path in (self.final, self.best, *logs):
                    if path.exists():
                        path.rename(aside / path.name)
        self.rewind(-1)
        return aside

    def rewind(self, step: int) -> list[Metrics]:
        """Drops what was logged after `step`, and returns the metrics that remain."""
        kept = [row for row in self.read_metrics() if row["step"] <= step]
        write_whole(self.metrics, map(json_line, kept))
        for held_out in (False, True):
            with writing(folder := self.evals if held_out else self.rollouts):
                for later in self.rollout_steps(held_out):
                    if later > step:
                        self.rollout_file(later, held_out).unlink()
                for torn in folder.glob(".*.partial"):
                    torn.unlink()
        return kept

    def append_metrics(self, row: Metrics) -> None:
        with writing(self.metrics), self.metrics.open("a", encoding="utf-8") as file:
            file.write(json_line(row))
            file.flush()
            os.fsync(file.fileno())  # before the step's checkpoint, or a power cut would leave a gap

    def read_metrics(self) -> list[Metrics]:
        """One row for each step, in order. A torn line is skipped."""
        rows: dict[int, Metrics] = {}
        for line in self.metrics.read_bytes().splitlines() if self.metrics.is_file() else ():
            with suppress(ValueError):
                row = json.loads(line)
                if isinstance(row, dict) and isinstance(row.get("step"), int):
                    rows[row["step"]] = {
                        k: v for k, v in row.items() if isinstance(v, int | float) and math.isfinite(v)
                    }
        return [rows[step] for step in sorted(rows)]

    def rollout_file(self, step: int, held_out: bool = False) -> Path:
        """With `held_out`, that of the step's evaluation."""
        return (self.evals if held_out else self.rollouts) / f"step_{step:06d}.jsonl"

    def rollout_steps(self, held_out: bool = False) -> list[int]:
        matches = (_ROLLOUT_NAME.fullmatch(path.name) for path in (self.evals if held_out else self.rollouts).glob("*"))
        return sorted(int(match[1]) for match in matches if match)

    def read_rollout(self, step: int, limit: int | None = None, held_out: bool = False) -> list[RolloutLine]:
        path = self.rollout_file(step, held_out)
        with reading(path), path.open("rb") as file:
            lines = [json.loads(line) for line in islice(file, limit)]
            if not lines or not all(isinstance(line, dict) and "prompt" in line for line in lines):
                raise ValueError("its lines are not samples")
        return lines

    def run_id(self, *, resumed: bool) -> str:
        """The name under which wandb knows this run."""
        if not (resumed and self._run_id.is_file()):
            write_whole(self._run_id, [secrets.token_hex(6)])
        return self._run_id.read_text(encoding="utf-8").strip()


def write_whole(path: Path, parts: Iterable[str | bytes]) -> None:
    """Afterwards `path` holds all of `parts`, or what it held before."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.writelines(part.encode() if isinstance(part, str) else part for part in parts)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path}: {error}. Restore the file or remove it.") from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Make sure that the folder is writable and its disk has room, then run the same command again."
        ) from error


def json_line(value: Any) -> str:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:  # JSON has no NaN or infinity
        text = json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), ensure_ascii=False)
    # Any language stays readable, while `cat` and line splitting meet no control character.
    return _NOT_ASCII.sub(lambda m: json.dumps(m[0])[1:-1] if is_hidden(m[0]) else m[0], text) + "\n"
