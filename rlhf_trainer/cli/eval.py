"""`rlhf-trainer eval`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from rlhf_trainer.cli.common import ConfigArgument, Overrides, is_first_process, read_config, say
from rlhf_trainer.errors import UsageError


def command(
    config: ConfigArgument,
    overrides: Overrides = None,
    model: Annotated[
        str | None, typer.Option(metavar="PATH", help="Such as RUN_DIR/final; by default the config's model.")
    ] = None,
    samples: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write every sample to this new JSONL file.")
    ] = None,
) -> None:
    """Score a model on data.eval."""
    checked = read_config(config, overrides)
    if checked.data.eval is None:
        raise UsageError("eval needs held-out rows. Add data.eval=FILE to the command, or data.eval to the config.")
    if samples and checked.offline:
        raise UsageError(f"{checked.algorithm} is an offline algorithm, which samples nothing. Remove --samples.")
    if samples and samples.exists():
        raise UsageError(f"{samples} exists. Give --samples a new file.")

    from rlhf_trainer.run.start import evaluate

    if checked.rollout.servers and is_first_process():
        say("eval uses the built-in engine, and leaves the weights of rollout.servers alone.")
    metrics = evaluate(checked, model, samples, lambda text: say(text, sys.stderr) if is_first_process() else None)
    if is_first_process():
        width = max(map(len, metrics), default=0)
        for name, value in metrics.items():
            say(f"{name:{width}}  {value:.6g}")
