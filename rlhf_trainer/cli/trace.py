"""`rlhf-trainer trace`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from rlhf_trainer.errors import UsageError
from rlhf_trainer.tracking.text import shorten


def command(
    run_dir: Annotated[Path, typer.Argument(help="A run's output_dir.")],
    step: Annotated[int | None, typer.Option(help="A step whose samples were saved; by default the last.")] = None,
    sample: Annotated[int, typer.Option(help="The line of that step's file, or of the set, counting from 0.")] = 0,
    held_out: Annotated[bool, typer.Option("--eval", help="Take the sample from an evaluation.")] = False,
    title: Annotated[
        str | None, typer.Option("--set", metavar="TITLE", help="Take it from this set of an evaluation.")
    ] = None,
) -> None:
    """Show one sample of a run, token by token."""
    from rlhf_trainer.tracking.console import make_console
    from rlhf_trainer.tracking.folder import RunFolder
    from rlhf_trainer.tracking.trace import trace

    folder, held_out = RunFolder.existing(run_dir), held_out or title is not None
    steps = folder.rollout_steps(held_out)
    if not steps and held_out:
        raise UsageError(f"{run_dir} has no saved evaluations. Train with data.eval and an algorithm that samples.")
    if not held_out and step not in steps and folder.rollout_steps(True) and (step == 0 or not steps):
        raise UsageError(f"{'Step 0' if step == 0 else run_dir} has an evaluation but no rollout file. Add --eval.")
    if not steps:
        raise UsageError(f"{run_dir} has no rollout files. Every algorithm but sft writes one once step 1 has ended.")
    step = steps[-1] if step is None else step
    if step not in steps:
        kind, key = ("saved evaluation", "eval.every") if held_out else ("rollout file", "logging.rollouts_every")
        raise UsageError(
            f"Step {step} has no {kind}. Choose --step from {_listed(steps)}, or train with {key}=1 to keep every step."
        )
    lines, where = folder.read_rollout(step, held_out=held_out), f"Step {step}"
    if title is not None:
        titles = dict.fromkeys(line.get("title") for line in lines)
        if title not in titles:
            raise UsageError(
                f"The evaluation of step {step} has no set {title!r}. Choose --set from {_listed(titles)}."
            )
        lines, where = [line for line in lines if line.get("title") == title], f"The set {title}"
    if not 0 <= sample < len(lines):
        raise UsageError(f"{where} has no sample {sample}. Choose --sample from 0 to {len(lines) - 1}.")
    make_console().print(trace(lines, sample, step))


def _listed(choices: Iterable[object]) -> str:
    return shorten(", ".join(map(str, choices)), 400)
