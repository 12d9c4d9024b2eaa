"""The model of a run's best evaluation, and stopping when no better one comes.

best/ says itself how good it is, and the metrics file has the evaluations since. So both survive a kill at any moment.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

from pydantic import BaseModel, ValidationError

from rlhf_trainer.checkpoint.folders import write_on_main
from rlhf_trainer.config import Config
from rlhf_trainer.config.messages import did_you_mean
from rlhf_trainer.errors import UsageError
from rlhf_trainer.parallel.mesh import Mesh
from rlhf_trainer.run.saving import Saver
from rlhf_trainer.tracking.folder import RunFolder
from rlhf_trainer.tracking.text import number
from rlhf_trainer.types import Metrics

RECORD = "best.json"


class _Record(BaseModel):
    step: int
    value: float
    measure: dict[str, Any]  # all that two values must share to be compared


class BestModel:
    """All ranks make it, after the run's log is open, and call each method."""

    def __init__(self, config: Config, mesh: Mesh, saver: Saver, held_out: str, note: Callable[[str], None]) -> None:
        """`held_out` is the fingerprint of data.eval."""
        assert config.checkpoint.best is not None
        self._goal, self._patience = config.checkpoint.best, config.eval.patience
        self._folder, self._mesh, self._saver, self._note = RunFolder(config.output_dir), mesh, saver, note
        sampled = config.eval.model_dump(exclude={"every", "patience"}, exclude_defaults=True)
        self._measure = self._goal.model_dump() | sampled | {"rows": held_out}
        self._best, self._since = write_on_main(self._folder.best, mesh, self._read)

    @property
    def out_of_patience(self) -> bool:
        return self._patience is not None and self._since >= self._patience

    def observe(self, step: int, metrics: Metrics) -> None:
        name, best = self._goal.metric, self._best
        value = self._mesh.world.broadcast_object(metrics.get(name))
        if value is None and best is None:
            raise UsageError(
                f"checkpoint.best.metric is {name}, which the evaluation did not give.{did_you_mean(name, metrics)} "
                f"It gave: {', '.join(metrics)}."
            )
        sign = 1 if self._goal.mode == "max" else -1
        if value is not None and math.isfinite(value) and (best is None or sign * value > sign * best.value):
            record = _Record(step=step, value=value, measure=self._measure)
            self._saver.export(self._folder.best, {RECORD: record.model_dump_json(indent=2)})
            self._best, self._since = record, 0
        elif best is not None:
            self._since += step > best.step  # a resumed run may not have reached that step again

    def describe(self) -> None:
        if self.out_of_patience:
            self._note(f"Stopped by eval.patience: the last {self._since} evaluation(s) brought no better one.")
        if best := self._best:
            self._note(f"Best model: {self._folder.best} (step {best.step}, {self._goal.metric} {number(best.value)})")

    def _read(self) -> tuple[_Record | None, int]:
        folder = self._folder.best
        if not folder.exists():
            return None, 0
        with suppress(FileNotFoundError, ValidationError):
            best = _Record.model_validate_json((folder / RECORD).read_bytes())
            if best.measure == self._measure:
                later = [row for row in self._folder.read_metrics() if row["step"] > best.step]
                return best, sum(any(name.startswith("eval/") for name in row) for row in later)
        aside = folder.rename(next(path for n in count(1) if not (path := folder.with_name(f"best_{n}")).exists()))
        self._note(f"{folder} was chosen by another metric, other rows or other eval settings. It is now {aside}.")
        return None, 0
