"""The model of a run's best evaluation, and stopping when no better one comes.

best/ says itself how good it is, and the metrics file has the evaluations since. So both survive a kill at any moment.
"""

import hashlib
import json
import math
from collections.abc import Callable
from contextlib import suppress
from itertools import count, zip_longest
from typing import Any

from pydantic import BaseModel, ValidationError

from rlhf_trainer.checkpoint.folders import write_on_main
from rlhf_trainer.checkpoint.settings import MAY_DIFFER
from rlhf_trainer.config import Config
from rlhf_trainer.config.loader import public_dict
from rlhf_trainer.config.rewards import RewardSource
from rlhf_trainer.errors import UsageError
from rlhf_trainer.parallel.mesh import Mesh
from rlhf_trainer.run.inputs import Inputs
from rlhf_trainer.run.saving import Saver
from rlhf_trainer.tracking.eval_names import POOLED, is_unscored, set_scopes
from rlhf_trainer.tracking.folder import RunFolder
from rlhf_trainer.tracking.text import number
from rlhf_trainer.types import Metrics

RECORD = "best.json"
_SAMPLING = {
    "samples_per_prompt", "temperature", "top_k", "top_p", "stop", "max_new_tokens", "max_turn_tokens", "max_turns",
}  # fmt: skip
_PLACES = {"function", "model", "url", "judge", "headers"}  # a source may move and stay the same


class _Record(BaseModel):
    step: int
    value: float
    measure: dict[str, Any]  # all that two values must share to be compared


class BestModel:
    """All ranks make it, after the run's log is open, and call each method."""

    def __init__(self, config: Config, mesh: Mesh, saver: Saver, inputs: Inputs, note: Callable[[str], None]) -> None:
        assert config.checkpoint.best is not None
        self._goal, self._patience = config.checkpoint.best, config.eval.patience
        self._folder, self._mesh, self._saver, self._note = RunFolder(config.output_dir), mesh, saver, note
        self._frozen_until = config.critic.pretrain_steps if config.needs_critic else 0
        self._measure = self._goal.model_dump() | _conditions(config, inputs)
        self._best, self._since = write_on_main(self._folder.best, mesh, self._read)

    @property
    def out_of_patience(self) -> bool:
        return self._patience is not None and self._since >= self._patience

    @property
    def at_last_chance(self) -> bool:
        """Whether the next evaluation may end the run."""
        return self._since + 1 == self._patience

    def observe(self, step: int, metrics: Metrics) -> None:
        name, best = self._goal.metric, self._best
        value = self._mesh.world.broadcast_object(metrics.get(name))
        scope = next((scope for scope in set_scopes(metrics) if name.startswith(f"{scope}/")), POOLED)
        if value is None and best is None and not is_unscored(metrics, scope):
            raise UsageError(
                f"checkpoint.best.metric is {name}, which the evaluation did not give: too few of its samples have a "
                f"value for it. It gave: {', '.join(metrics)}."
            )
        sign = 1 if self._goal.mode == "max" else -1
        if value is not None and math.isfinite(value) and (best is None or sign * value > sign * best.value):
            if best is None:  # only now, so that a mistaken setting can be taken back
                write_on_main(self._folder.best, self._mesh, self._move_aside)
            record = _Record(step=step, value=value, measure=self._measure)
            self._saver.export(self._folder.best, {RECORD: record.model_dump_json(indent=2)})
            self._best, self._since = record, 0
        elif best is not None:
            self._since += self._tries_patience(step, best)

    def describe(self) -> None:
        if self.out_of_patience:
            self._note(f"Stopped by eval.patience: the last {self._since} evaluation(s) brought no better one.")
        if best := self._best:
            self._note(f"Best model: {self._folder.best} (step {best.step}, {self._goal.metric} {number(best.value)})")
        else:
            self._note(f"No best model: since checkpoint.best was set, no evaluation has given {self._goal.metric}.")

    def _tries_patience(self, step: int, best: _Record) -> bool:
        """A frozen actor cannot improve, and a resumed run may not have reached its best step again."""
        return step > max(best.step, self._frozen_until)

    def _read(self) -> tuple[_Record | None, int]:
        with suppress(FileNotFoundError, NotADirectoryError, ValidationError):
            best = _Record.model_validate_json((self._folder.best / RECORD).read_bytes())
            if best.measure == self._measure:
                later = [row for row in self._folder.read_metrics() if self._tries_patience(int(row["step"]), best)]
                return best, sum(any(name.startswith("eval/") for name in row) for row in later)
        return None, 0

    def _move_aside(self) -> None:
        if (folder := self._folder.best).exists():
            aside = folder.rename(next(path for n in count(1) if not (path := folder.with_name(f"best_{n}")).exists()))
            self._note(f"{folder} was chosen by another metric, or with other rows or settings. It is now {aside}.")


def _conditions(config: Config, inputs: Inputs) -> dict[str, Any]:
    """What an evaluation's numbers depend on beside the model. They hold no path and no secret."""
    assert inputs.eval is not None
    conditions: dict[str, Any] = {"rows": inputs.eval.fingerprint}
    parts = [(config.eval, {"max_prompts", "pass_source"}), (config.preference, {"beta", "margin"})]
    if inputs.rewards:
        parts += [(config.eval_rollout, _SAMPLING), (config.reward, {"clip", "missing_eos_penalty", "length_penalty"})]
        digests = map(_digest, public_dict(config)["reward"]["sources"])  # the other sources have no settings
        conditions["sources"] = dict(zip_longest(inputs.source_names, digests))
    for section, keys in parts:
        conditions |= section.model_dump(include=keys, exclude_defaults=True)
    return conditions


def _digest(source: dict[str, Any]) -> str:
    """Of the settings that decide its values. Defaults are left out, so that a new key changes nothing."""
    deciding = {
        key: value
        for key, value in source.items()
        if value != getattr(RewardSource(), key) and key not in _PLACES and f"reward.sources.N.{key}" not in MAY_DIFFER
    }
    return hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()[:16]
