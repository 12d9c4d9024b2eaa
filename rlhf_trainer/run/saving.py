"""What of a run goes into a checkpoint and into final/, and how it comes back."""

import re
import shutil
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import NamedTuple, Self

import torch
from pydantic import BaseModel

from rlhf_trainer.checkpoint.background import LONGEST_POLL_S, BackgroundWrite
from rlhf_trainer.checkpoint.checkpoints import Checkpoint, Checkpoints
from rlhf_trainer.checkpoint.export import export_learners
from rlhf_trainer.checkpoint.fingerprints import Fingerprints
from rlhf_trainer.checkpoint.folders import publish_folder, write_on_main, write_together
from rlhf_trainer.checkpoint.host_memory import snapshot_fits
from rlhf_trainer.checkpoint.learners import LearnerFiles
from rlhf_trainer.checkpoint.manifest import FORMAT_VERSION
from rlhf_trainer.checkpoint.shard_files import ShardReader
from rlhf_trainer.config import Config
from rlhf_trainer.data.tokenizer import Tokenizer
from rlhf_trainer.errors import NoServer, RunError, UsageError
from rlhf_trainer.learner.backend import STATE_KINDS, StateReader, Updates
from rlhf_trainer.learner.learner import Learner
from rlhf_trainer.learner.memory import Budgets
from rlhf_trainer.learner.reference import MovingReference
from rlhf_trainer.models.heads import VALUE_HEAD
from rlhf_trainer.parallel.mesh import Mesh
from rlhf_trainer.rollout.generated import GeneratedRollouts, PendingStep
from rlhf_trainer.rollout.pending_files import PendingFiles, SavedStep, read_pending
from rlhf_trainer.supervision import heartbeat
from rlhf_trainer.supervision.failures import is_lost_contact
from rlhf_trainer.tracking.folder import RunFolder
from rlhf_trainer.types import Progress

# What an export writes only for some runs. Left over from an earlier one, it would pass for a part of the new model.
_EXPORTED = re.compile(r"critic|adapter|(score|model(-\d+-of-\d+)?)\.safetensors(\.index\.json)?")


class SavedState(BaseModel):
    """The JSON part of a checkpoint."""

    position: int
    beta: float
    unscored_steps: int = 0
    data_fingerprint: str
    updates: dict[str, int]  # by learner, and of a shared critic's value_head
    reference_updates: int | None = None  # where the reference is saved: the actor's at its latest sync
    skipped_in_a_row: dict[str, int]
    moved: dict[str, bool]
    budgets: dict[str, int]
    budgets_chosen_for: str
    fingerprints: Fingerprints = Fingerprints()
    pending: list[SavedStep] = []


class _Mark(NamedTuple):
    step: int
    state: SavedState
    changes: list[int]  # by learner
    pending: Sequence[PendingStep]


class Saver:
    """A context manager round the steps, which leaves no checkpoint half written. All ranks call each method."""

    def __init__(
        self,
        learners: Mapping[str, Learner],
        tokenizer: Tokenizer,
        data_fingerprint: str,
        budgets: Budgets,
        config: Config,
        mesh: Mesh,
        fingerprints: Fingerprints | None = None,
        rollouts: GeneratedRollouts | None = None,
        reference: MovingReference | None = None,
    ) -> None:
        self._fingerprints, self._rollouts, self._reference = fingerprints or Fingerprints(), rollouts, reference
        self._learners, self._tokenizer, self._data_fingerprint = learners, tokenizer, data_fingerprint
        self._budgets, self._config, self._mesh = budgets, config, mesh
        self._checkpoints = Checkpoints(config, mesh)
        self._pending: BackgroundWrite | None = None
        self._mark: _Mark | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if error is None:
                self.wait()
            # After a second Ctrl-C or a stall the run must end at once, and a lost rank will never write its part.
            elif isinstance(error, Exception | SystemExit) and not is_lost_contact(error):
                try:
                    if self._pending:
                        self._pending.wait()  # with no collective, since the other ranks may be anywhere
                except Exception as failure:
                    if failure is not error:
                        warnings.warn(str(failure), stacklevel=1)
        finally:
            if self._pending:
                self._pending.abandon()

    def restore(self, checkpoint: Checkpoint, note: Callable[[str], None] = lambda _: None) -> Progress:
        state = SavedState(**checkpoint.state)
        for role, learner in self._learners.items():
            if role in state.updates:  # under allow_changes the critic may be new
                files = ShardReader(checkpoint.path / role, checkpoint.format_version)
                head_updates = state.updates.get("value_head", 0) if role == "actor" else 0
                learner.backend.restore(_or_new_value_head(files))
                learner.backend.updates = Updates(state.updates[role], head_updates)
                learner.moved, learner.skipped_in_a_row = state.moved[role], state.skipped_in_a_row[role]
        if self._reference and state.reference_updates is not None:
            files = ShardReader(checkpoint.path / "reference", checkpoint.format_version)
            for piece in self._reference.state():
                piece.load(files.read)
            self._reference.updates = state.reference_updates
        if self._rollouts and state.pending:
            self._restore_pending(self._rollouts, checkpoint, state, note)
        kl = self._config.kl
        adapted = kl.target is not None and kl.reward_coef == checkpoint.config.kl.reward_coef
        beta = state.beta if adapted else kl.reward_coef
        return Progress(checkpoint.step, state.position, beta, state.unscored_steps)

    def save(
        self, progress: Progress, before_publish: Callable[[], None] = lambda: None, *, wait: bool = False
    ) -> None:
        """Write a checkpoint: in the background, unless `wait` is set or some host has no room for a copy of the state.

        Off its main thread, the main rank calls `before_publish` before the checkpoint gets its name.
        """
        if self._rollouts:
            with suppress(NoServer):  # a resumed run draws the others anew
                self._rollouts.finish(self._rollouts.pending)
        self._save(self._mark_of(progress), before_publish, wait)

    def mark(self, progress: Progress) -> None:
        """Remember a whole step, whose logs are written, in case something later ends the run."""
        # Before the first score there is nothing to lose, and a checkpoint would refuse the corrected reward.sources.
        if progress.step > progress.unscored_steps:
            self._mark = self._mark_of(progress)

    @property
    def unsaved_step(self) -> int | None:
        """The marked step, if no save of it has begun and this rank's weights and moments are still that step's."""
        return self._mark.step if self._mark and self._mark.changes == self._changes() else None

    def save_marked(self, before_publish: Callable[[], None]) -> None:
        """All ranks must have the same `unsaved_step`."""
        assert self._mark is not None
        self._save(self._mark, before_publish, wait=True)

    def poll(self) -> None:
        """After each step, so that a failed write ends the run then, and on all ranks at once."""
        if self._pending and any(self._mesh.world.gather_objects(self._pending.done_within(0))):
            self.wait()

    def wait(self) -> None:
        """Until the pending checkpoint, if there is one, has its name."""
        if self._pending:
            # The write's threads would wait for a killed rank for ever. A collective notices it.
            while not any(self._mesh.world.gather_objects(self._pending.done_within(LONGEST_POLL_S))):
                pass
            try:
                self._pending.wait()
            except RunError:  # it is over on all ranks, and a later step may still be saved
                self._pending = None
                raise
            self._pending = None

    def write_final(self) -> Path:
        self.export(target := RunFolder(self._config.output_dir).final, {})
        return target

    def export(self, target: Path, beside: Mapping[str, str]) -> None:
        """The ranks write their weights as for a checkpoint, and the main rank exports those, with some text files."""
        self.wait()
        mesh = self._mesh
        self._fingerprints.check_exportable()
        files = LearnerFiles(self._learners, self._tokenizer, ("weight",))

        def write(folder: Path) -> None:
            shards = folder / "shards"
            write_on_main(target, mesh, lambda: files.write_shared(shards))
            write_together(target, mesh, lambda: files.write_own(shards, heartbeat.beat))
            with mesh.main_works():
                if mesh.is_main:
                    export_learners(shards, FORMAT_VERSION, self._config, folder)
                    shutil.rmtree(shards)
                    for name, text in beside.items():
                        (folder / name).write_text(text, encoding="utf-8")
                    _keep_added_files(target, folder)

        publish_folder(target, mesh, write)

    def _restore_pending(
        self, rollouts: GeneratedRollouts, checkpoint: Checkpoint, state: SavedState, note: Callable[[str], None]
    ) -> None:
        same_files = state.data_fingerprint == self._data_fingerprint
        if checkpoint.changed or not same_files or state.fingerprints.changes_to(self._fingerprints):
            note("The rollouts that were pending belong to the earlier settings, so they are drawn anew.")
            return
        # These hold what the rewards or the environment said during the outage, and would end the run after its repair.
        settings = rollouts.settings
        if state.unscored_steps > 1 and (settings.resample or settings.environment or settings.tools):
            note("The latest steps had no score, so the rollouts that were pending are drawn anew.")
            return
        rows = rollouts.prompts.rows
        rollouts.pending.extend(read_pending(checkpoint.path, saved, rows, self._mesh) for saved in state.pending)

    def _mark_of(self, progress: Progress) -> _Mark:
        pending = list(self._rollouts.pending) if self._rollouts else []
        return _Mark(progress.step, self._state(progress), self._changes(), pending)

    def _save(self, mark: _Mark, before_publish: Callable[[], None], wait: bool) -> None:
        self.wait()
        self._mark = None
        files = LearnerFiles(self._learners, self._tokenizer, STATE_KINDS, self._reference)
        background = not wait and snapshot_fits(files.nbytes, self._mesh.world)
        if background:
            files.snapshot()
        rollouts = PendingFiles(mark.pending, self._mesh)
        self._pending = self._checkpoints.start_save(
            mark.step,
            mark.state.model_copy(update={"pending": rollouts.steps}).model_dump(),
            files.write_shared,
            lambda folder, beat: [*files.write_own(folder, beat), *rollouts.write_own(folder)],
            before_publish,
        )
        if not background:
            self.wait()

    def _changes(self) -> list[int]:
        return [learner.backend.changes for learner in self._learners.values()]

    def _state(self, progress: Progress) -> SavedState:
        learners, head_updates = self._learners, self._learners["actor"].backend.updates.value_head
        return SavedState(
            position=progress.position,
            beta=progress.beta,
            unscored_steps=progress.unscored_steps,
            data_fingerprint=self._data_fingerprint,
            updates={role: learner.updates for role, learner in learners.items()}
            | ({"value_head": head_updates} if head_updates else {}),
            reference_updates=self._reference.updates if self._reference else None,
            skipped_in_a_row={role: learner.skipped_in_a_row for role, learner in learners.items()},
            moved={role: learner.moved for role, learner in learners.items()},
            budgets=asdict(self._budgets),
            budgets_chosen_for=_memory_situation(self._config, self._mesh),
            fingerprints=self._fingerprints,
        )


def check_output_dir(output_dir: str, models: Iterable[str | None]) -> None:
    """`models` names every model that the run reads."""
    folder = RunFolder(output_dir)
    for name, export in product(models, (folder.final, folder.best)):
        if name and Path(name).resolve().is_relative_to(export.resolve()):
            raise UsageError(f"This run reads {name} and would replace {export}. Choose another output_dir.")


def check_resumable(checkpoint: Checkpoint, planned_steps: int, data_fingerprint: str, allow_changes: bool) -> None:
    if checkpoint.step > planned_steps:
        raise UsageError(
            f"The run is to end at step {planned_steps}, but it has already reached {checkpoint.path}. Choose another "
            "output_dir, or get an earlier model from a checkpoint with rlhf-trainer export."
        )
    if SavedState(**checkpoint.state).data_fingerprint != data_fingerprint and not allow_changes:
        raise UsageError(
            f"The rows of data.train are not those that {checkpoint.path} was trained on. Put them back, "
            "choose another output_dir, or set checkpoint.allow_changes=true to go on with the new ones."
        )


def check_fingerprints(
    checkpoint: Checkpoint, now: Fingerprints, allow_changes: bool, note: Callable[[str], None]
) -> None:
    changes = "; ".join(SavedState(**checkpoint.state).fingerprints.changes_to(now))
    if changes and not allow_changes:
        raise UsageError(
            f"Files that the run reads have changed since {checkpoint.path} was written ({changes}). Put the earlier "
            "ones back, choose another output_dir, or set checkpoint.allow_changes=true to go on with the new ones."
        )
    if changes:
        note(f"Resuming with changed files ({changes}).")


def saved_budgets(checkpoint: Checkpoint, config: Config, mesh: Mesh) -> Budgets | None:
    """The earlier `auto` choices, where they still apply: other ones would round differently."""
    state = SavedState(**checkpoint.state)
    alike = state.budgets_chosen_for == _memory_situation(config, mesh)
    return Budgets(**state.budgets) if alike and config.model.dtype == checkpoint.config.model.dtype else None


def _or_new_value_head(files: ShardReader) -> StateReader:
    """Under allow_changes a shared critic may be new. Its weights and moments then start at zero."""
    new = {VALUE_HEAD} - files.names
    return lambda kind, name, shard: torch.zeros(shard.local_shape) if name in new else files.read(kind, name, shard)


def _keep_added_files(old: Path, new: Path) -> None:
    """A resumed run replaces its final/, to which the user may have added something, such as a model card."""
    for path in old.glob("*"):
        if (new / path.name).is_dir():
            _keep_added_files(path, new / path.name)
        elif not (new / path.name).exists() and not _EXPORTED.fullmatch(path.name):
            (shutil.copytree if path.is_dir() else shutil.copy2)(path, new / path.name)


def _memory_situation(config: Config, mesh: Mesh) -> str:
    device = torch.cuda.get_device_name(mesh.device) if mesh.device.type == "cuda" else "cpu"
    unused = {axis for axis, size in config.parallel.axes.items() if size == 1 and axis != "tp"}
    layout = config.parallel.model_dump(exclude={"timeout_s", *unused})  # as in checkpoints that knew no such axes
    asked = config.update.microbatch_tokens, config.rollout.kv_cache_tokens, config.model.activation_checkpointing
    return repr((device, mesh.world.size, layout, asked))
