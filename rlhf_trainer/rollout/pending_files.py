"""The rollouts that are pending at a checkpoint. The weights that drew them are gone, so they cannot be drawn again."""

import json
from collections.abc import Iterable
from dataclasses import fields, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel
from safetensors.numpy import load, save

from rlhf_trainer.data.prepared import Prepared
from rlhf_trainer.parallel.exchange import Placement
from rlhf_trainer.parallel.mesh import Mesh
from rlhf_trainer.rollout.gathering import Share, gather_rollout, gather_scores
from rlhf_trainer.rollout.generated import PendingStep
from rlhf_trainer.rollout.samplers import Drawn
from rlhf_trainer.rollout.source import Scores
from rlhf_trainer.types import Metrics, Progress, Prompt, Trajectory

_FIELDS = [field.name for field in fields(Trajectory) if field.name not in ("prompt", "prompt_ids", "routes")]


class SavedStep(BaseModel):
    step: int
    position: int
    version: int
    parts: int  # one for each data-parallel rank that wrote it
    scored: bool  # resampling has scored it. Otherwise that happens when the step is taken.
    metrics: Metrics


class PendingFiles:
    """Those of `steps` that have their samples. Making one is collective; `write_own` is not."""

    def __init__(self, steps: Iterable[PendingStep], mesh: Mesh) -> None:
        ready = list(takewhile(lambda step: step.drawn is not None, steps))
        self.steps: list[SavedStep] = []
        self._files: dict[str, bytes] = {}
        for step in ready[: min(mesh.world.gather_objects(len(ready)))]:
            assert step.drawn is not None
            rollout, scores = step.drawn.rollout, step.drawn.scores
            self.steps.append(
                SavedStep(
                    step=step.cursor.step,
                    position=step.cursor.position,
                    version=rollout.version,
                    parts=mesh.batch.size,
                    scored=isinstance(scores, Scores),
                    metrics=scores.metrics if isinstance(scores, Scores) else step.drawn.counts,
                )
            )
            if mesh.tp.rank == 0:
                samples = [
                    {"index": index, "row": rollout.info[index].row} | _record(sample)
                    for index, sample in rollout.own.items()
                ]
                stem = _stem(step.cursor.step, mesh.batch.rank)
                self._files[f"{stem}.json"] = json.dumps(samples, default=str).encode()
                # safetensors copies an array's memory, whatever its strides.
                routes = {str(index): np.ascontiguousarray(found) for index, found in rollout.routes.items()}
                self._files[f"{stem}.safetensors"] = save(routes)

    def write_own(self, folder: Path) -> list[Path]:
        for name, content in self._files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return [folder / name for name in self._files]


def read_pending(folder: Path, saved: SavedStep, rows: Prepared[Prompt], mesh: Mesh) -> PendingStep:
    """Collective, on any layout: the ranks share out the parts, each of which holds whole groups."""
    records: list[dict[str, Any]] = []
    routes: dict[str, np.ndarray] = {}
    for part in range(mesh.batch.rank, saved.parts, mesh.batch.size):
        stem = _stem(saved.step, part)
        records += json.loads((folder / f"{stem}.json").read_bytes())
        routes |= load((folder / f"{stem}.safetensors").read_bytes())
    records.sort(key=lambda record: record["index"])
    indices, own_rows = ([record.pop(key) for record in records] for key in ("index", "row"))
    prompts = {row: rows[row] for row in set(own_rows)}
    samples = [_restored(record, prompts[row]) for row, record in zip(own_rows, records, strict=True)]
    placement = Placement(mesh.batch, mesh.device, mesh.batch.gather_objects(indices))
    rollout = gather_rollout(Share(samples, own_rows, [routes.get(str(i)) for i in indices]), placement, saved.version)
    scores = gather_scores(samples, placement, saved.metrics) if saved.scored else None
    return PendingStep(Progress(saved.step, saved.position, 0.0), Drawn(rollout, scores, saved.metrics))


def _record(sample: Trajectory) -> dict[str, Any]:
    record = {name: getattr(sample, name) for name in _FIELDS}
    if opening := sample.action_mask.index(True):  # then the row alone does not give its prompt
        record["opened"] = [len(sample.prompt_ids), opening, sample.prompt.content]
    return record


def _restored(record: dict[str, Any], prompt: Prompt) -> Trajectory:
    ids = prompt.ids
    if opened := record.pop("opened", None):
        length, opening, content = opened
        ids = ids[:length]
        prompt = replace(prompt, ids=ids + record["response_ids"][:opening], content=content)
    return Trajectory(prompt=prompt, prompt_ids=ids, **record)


def _stem(step: int, part: int) -> str:
    return f"pending/step_{step:06d}/part{part:05d}"
