"""The loop that every algorithm shares: step, evaluate, log, save."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path

from rlhf_trainer.errors import RunError
from rlhf_trainer.parallel.mesh import Mesh
from rlhf_trainer.run import eval_notes
from rlhf_trainer.run.best import BestModel
from rlhf_trainer.run.performance import performance_metrics
from rlhf_trainer.run.saving import Saver
from rlhf_trainer.run.wiring import Run
from rlhf_trainer.steps.base import Evaluation, StepResult, Trainer
from rlhf_trainer.supervision.supervisor import Supervisor
from rlhf_trainer.tracking.folder import RunFolder
from rlhf_trainer.tracking.log import RunLog
from rlhf_trainer.tracking.rollout_files import RolloutParts, RolloutWriter, write_parts
from rlhf_trainer.types import Metrics, Progress, Trajectory

Callback = Callable[[int, Metrics], object]

# A run fails once both have passed without a score, or at its end if it never had one.
# Small steps can go unscored by chance.
_UNSCORED_STEPS, _UNSCORED_PROMPTS = 5, 32
_UNSCORED_WARNING = 3  # steps


def run_steps(
    run: Run, trainer: Trainer, progress: Progress, saver: Saver, log: RunLog | None, callbacks: Sequence[Callback]
) -> None:
    """Only the main rank has a log."""
    config, supervisor, data = run.config, run.supervisor, run.inputs.datasets
    folder, best = RunFolder(config.output_dir), None
    rollout_files = RolloutWriter(folder, config.logging.rollouts_every, run.mesh.world)
    note_once: Callable[[str], None] = cache(log.note) if log else lambda _: None
    if config.checkpoint.best and data.eval:
        best = BestModel(config, run.mesh, saver, run.inputs, note_once)
    before: Sequence[Trajectory] | None = [] if data.eval else None  # held-out samples are shown only beside their like
    after: Sequence[Trajectory] = []

    def finished() -> bool:
        if best and best.out_of_patience:
            return True
        return data.train.used_up(progress) if config.epochs else progress.step >= run.inputs.planned_steps

    def evaluation_is_due() -> bool:
        return data.eval is not None and (finished() or _is_due(progress.step, config.eval.every))

    def evaluate() -> Evaluation:
        with supervisor.stage("eval"):
            evaluation = trainer.evaluate(progress.step)
            save_samples(evaluation, folder.rollout_file(progress.step, held_out=True), run.mesh, supervisor)
        for note in eval_notes.on_result(config, evaluation.metrics):
            note_once(note)
        if best:
            with supervisor.stage("export"):
                best.observe(progress.step, evaluation.metrics)
        return replace(evaluation, lines=None)

    def files_so_far() -> Callable[[], None]:
        return log.files_so_far() if log else lambda: None

    def call_back(metrics: Metrics) -> None:
        if log and callbacks:
            log.wait_for_files()  # a callback may read them
            for callback in callbacks:
                callback(progress.step, dict(metrics))

    def report(metrics: Metrics, rollout: RolloutParts | None = None, last: bool = False) -> None:
        with supervisor.together():
            if log:
                log.step(progress.step, metrics, rollout, last=last)
            saver.mark(progress)
            call_back(metrics)

    if data.eval and progress.step == 0:
        evaluation = evaluate()
        report(evaluation.metrics)
        before = evaluation.examples
    elif evaluation_is_due() and run.mesh.world.broadcast_object(log is not None and log.lacks_evaluation):
        evaluation = evaluate()
        with supervisor.together():
            call_back(log.add_evaluation(evaluation.metrics) if log else {})
        after = evaluation.examples

    try:
        while not finished():
            progress.step += 1
            result = _timed_step(run, trainer, progress)
            last, metrics = finished(), result.metrics
            _check_scored(progress, metrics, config.rollout.prompts_per_step, last, log)
            may_end = last or bool(best and best.at_last_chance and evaluation_is_due())
            rollout = rollout_files.write_part(progress.step, result.lines, last=may_end)
            before, after = result.examples if before is None else before, result.examples
            del result  # or two steps' tokens would be held at once
            if evaluation_is_due():
                try:
                    evaluation = evaluate()
                except BaseException:  # the step is whole without it, and a resumed run catches up
                    if log:
                        log.write(progress.step, metrics, rollout)
                    saver.mark(progress)
                    raise
                metrics, after = metrics | evaluation.metrics, evaluation.examples
                last = finished()
            report(metrics, rollout, last)

            stop = supervisor.stop_requested()
            saver.poll()
            if config.checkpoint.every and (last or stop or _is_due(progress.step, config.checkpoint.every)):
                with supervisor.stage("checkpoint"):
                    saver.save(progress, files_so_far(), wait=last or stop)
            if stop and not last:
                supervisor.exit_interrupted(progress.step, saved=config.checkpoint.every > 0)
    except BaseException as error:
        step = saver.unsaved_step
        if step and config.checkpoint.every:
            supervisor.save_after(error, step, lambda: saver.save_marked(files_so_far()))
        elif step == progress.step and finished():  # without checkpoints, final/ is all that the run leaves
            supervisor.save_after(error, progress.step, saver.write_final)
        raise

    with supervisor.stage("export"):
        final = saver.write_final()
        before, after = (_gather_examples(examples or [], run.mesh) for examples in (before, after))
        if log:
            if after:
                log.show_samples(before, after)
            if best:
                best.describe()
            log.note(f"Model: {final}")
            log.finish()


def save_samples(evaluation: Evaluation, target: Path, mesh: Mesh, supervisor: Supervisor) -> None:
    """Collective."""
    if evaluation.lines is not None:
        parts = write_parts(target, evaluation.lines, mesh.world)
        with supervisor.together():
            if parts and mesh.is_main:
                parts.join()


def _timed_step(run: Run, trainer: Trainer, progress: Progress) -> StepResult:
    run.supervisor.seconds.clear()
    run.models.take_flops()
    start = time.perf_counter()
    result = trainer.step(progress)
    result.metrics.update(run.models.actor.routing.take_metrics())
    result.metrics.update(performance_metrics(run, result, time.perf_counter() - start))
    return result


def _check_scored(progress: Progress, metrics: Metrics, prompts_per_step: int, last: bool, log: RunLog | None) -> None:
    steps = progress.unscored_steps
    if not steps:
        return
    failed = [key.removeprefix("reward/").removesuffix("/errors") for key in metrics if key.endswith("/errors")]
    message = f"No sample has had a score since step {progress.step - steps + 1}, so nothing is learnt. " + (
        f"These reward sources fail: {', '.join(failed)}. To see the error, set reward.on_error=stop."
        if failed
        else "Every reward source gives None. Check reward.sources and the columns that they read."
    )
    whole_run = last and steps == progress.step
    long_enough = steps >= _UNSCORED_STEPS and steps * prompts_per_step >= _UNSCORED_PROMPTS
    if long_enough or (whole_run and steps >= _UNSCORED_WARNING):
        raise RunError(message)
    if log and (whole_run or steps == _UNSCORED_WARNING):
        log.warn(message)


def _gather_examples(own: Sequence[Trajectory], mesh: Mesh) -> list[Trajectory]:
    return sorted(chain(*mesh.batch.gather_objects(own)), key=lambda sample: sample.group)


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
