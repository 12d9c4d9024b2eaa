"""`rlhf-trainer check`."""

import math
from contextlib import closing
from itertools import chain
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rlhf_trainer.cli.common import ConfigArgument, Overrides, read_config, say
from rlhf_trainer.errors import UsageError
from rlhf_trainer.types import Prompt, Trajectory

if TYPE_CHECKING:
    from rlhf_trainer.config import Config
    from rlhf_trainer.run.inputs import Inputs

_RESPONSE = "Six times seven is 42.\n#### 42"
_TOO_LARGE = (
    "The config is valid, but its layout is not expected to fit. Choose one that does, add devices, or set "
    "model.activation_checkpointing, parallel.offload or model.lora. To plan for other hardware, add --gpu-memory."
)


def command(
    config: ConfigArgument,
    overrides: Overrides = None,
    devices: Annotated[
        int | None,
        typer.Option(metavar="N", help="Over all hosts; by default this host's GPUs, or the fewest for the layout."),
    ] = None,
    gpu_memory: Annotated[
        float | None, typer.Option(metavar="GIB", help="Plan for GPUs of this size, not for this host's devices.")
    ] = None,
    devices_per_host: Annotated[
        int | None, typer.Option(metavar="N", help="By default 8, or all devices if 8 does not divide them.")
    ] = None,
) -> None:
    """Check the config, data, rewards, layout and memory without loading weights."""
    checked = read_config(config, overrides)
    if devices is not None and devices < 1:
        raise UsageError("--devices must be 1 or more.")
    if devices_per_host is not None and devices_per_host < 1:
        raise UsageError("--devices-per-host must be 1 or more.")
    if gpu_memory is not None and not 0 < gpu_memory < math.inf:
        raise UsageError("--gpu-memory must be a size in GiB, such as 80.")
    _show_config(checked)

    from rlhf_trainer.parallel.mesh import Mesh
    from rlhf_trainer.run.inputs import Inputs

    with closing(Inputs(checked, Mesh())) as inputs:
        _show_abilities(checked, inputs)
        _show_data(checked, inputs)
        _try_rewards(checked, inputs)
        if checked.rollout.servers:
            _try_servers(checked, inputs)
    fits = _show_layouts(checked, inputs, devices, devices_per_host, gpu_memory, [config, *(overrides or ())])
    say("\nNo problems found." if fits else f"\n{_TOO_LARGE}")


def _show_config(config: "Config") -> None:
    helpers = {"critic": config.needs_critic, "reference": config.needs_reference, "teacher": config.needs_teacher}
    used = [f"a {name}" for name, needed in helpers.items() if needed]
    length = f"{config.steps} step(s)" if config.steps else f"{config.epochs} epoch(s)"
    batch = f"{config.rollout.prompts_per_step} prompts x {config.rollout.samples_per_prompt} sample(s)"
    say(f"Config\n  {config.algorithm} on {config.model.name}" + (f", with {' and '.join(used)}" if used else ""))
    say(f"  {length}; a step takes {f'{config.data.batch_size} rows' if config.offline else batch}")
    say(f"  writes to {config.output_dir}")


def _show_abilities(config: "Config", inputs: "Inputs") -> None:
    from rlhf_trainer.run.specs import memory_settings

    judges = [spec for spec in memory_settings(config).reward_models if spec.scores_as_decoder]
    for spec in {spec.name: spec for spec in (*inputs.specs.all(), *judges)}.values():
        say(f"\nAbilities of {spec.name} ({spec.hf_config.model_type}), tried on a miniature")
        for line in spec.abilities.describe():
            say(f"  {line}")


def _show_data(config: "Config", inputs: "Inputs") -> None:
    import numpy as np

    say(f"\nData (columns: {', '.join(inputs.train.columns)})")
    for name, rows in (("train", inputs.train), ("eval", inputs.eval), ("ptx", inputs.ptx)):
        if rows is not None:
            low, median, high, top = np.percentile(rows.lengths, [0, 50, 95, 100])
            lengths = f"min {low:.0f}, median {median:.0f}, 95% {high:.0f}, max {top:.0f}"
            say(f"  {name}: {len(rows):,} rows; tokens: {lengths}")
    for note in inputs.notes or ["No row is dropped or truncated."]:
        say(f"  {note}")

    first: Any = inputs.train[0]
    if not config.offline:
        say(f"\nThe first prompt as the model sees it ({first.origin}; {len(first.ids)} tokens)")
        say(_quoted(inputs.tokenizer, first.ids))
        return
    for name, sample in zip(("chosen", "rejected") if len(first) == 2 else ("first",), first, strict=True):
        ids = sample.prompt_ids + sample.response_ids
        say(f"\nThe {name} example as the model sees it ({len(ids)} tokens)\n{_quoted(inputs.tokenizer, ids)}")
        if config.algorithm != "reward":
            trained = [token for token, action in zip(sample.response_ids, sample.action_mask, strict=True) if action]
            say(f"  of which the loss covers\n{_quoted(inputs.tokenizer, trained)}")


def _quoted(tokenizer: Any, ids: list[int]) -> str:
    """Special tokens are kept, and a mark at the end shows trailing spaces and line breaks."""
    text = tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
    return "\n".join(f"  | {line}" for line in text.split("\n")) + "<<"


def _try_rewards(config: "Config", inputs: "Inputs") -> None:
    if inputs.rewards is None or not (config.reward.sources or config.rollout.environment):
        return
    say(f"\nRewards for the made-up response {_RESPONSE!r}")
    for name in inputs.rewards.called:
        prompt = next(row for row in chain(inputs.train, inputs.eval or ()) if inputs.rewards.takes(name, row))
        value = inputs.rewards.try_source(name, _made_up_sample(prompt, inputs.tokenizer))
        say(f"  {name}: {value}" + (f" (on {prompt.origin})" if inputs.rewards.settings[name].where else ""))
    for model in (source.model for source in config.reward.sources if source.model):
        say(f"  {model}: not tried, since it needs its weights")
    if config.rollout.environment:
        say("  environment: not tried, since it rewards whole episodes")


def _try_servers(config: "Config", inputs: "Inputs") -> None:
    from rlhf_trainer.run.servers import describe_fleet
    from rlhf_trainer.servers.fleet import describe, try_servers

    found, problems = try_servers(*describe_fleet(config, inputs), draw=True)
    if problems:
        raise UsageError(describe(problems))
    say("\nServers (their log-probs are compared with the trainer's once they have its weights)")
    for url, facts in found.items():
        other = "" if facts.model == config.model.name else ", which must have the architecture of model.name"
        say(f"  {url}: generates with {facts.model} in {facts.dtype}{other}")


def _made_up_sample(prompt: Prompt, tokenizer: Any) -> Trajectory:
    ids = tokenizer.encode(_RESPONSE, add_special_tokens=False)
    ids += [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    messages = None if isinstance(prompt.content, str) else [{"role": "assistant", "content": _RESPONSE}]
    return Trajectory(0, prompt.ids, ids, [True] * len(ids), prompt=prompt, text=_RESPONSE, messages=messages)


def _show_layouts(
    config: "Config",
    inputs: "Inputs",
    devices: int | None,
    per_host: int | None,
    gpu_memory: float | None,
    arguments: list[str],
) -> bool:
    """Whether the configured layout is expected to fit."""
    import torch

    from rlhf_trainer.cli.layouts import show_layouts
    from rlhf_trainer.learner.layouts import Planner
    from rlhf_trainer.parallel.grid import Grid, fewest_processes
    from rlhf_trainer.run.specs import memory_settings

    devices = devices or max(torch.cuda.device_count(), fewest_processes(**config.parallel.axes))
    per_host = min(per_host or (devices if devices % 8 else 8), devices)
    if devices % per_host:
        raise UsageError(f"--devices-per-host {per_host} does not divide {devices} device(s).")
    grid = Grid.of(devices, **config.parallel.axes)
    gpu_bytes = None if gpu_memory is None else int(gpu_memory * 2**30)
    longest = int(inputs.train.lengths.max())
    planner = Planner(memory_settings(config), inputs.specs, devices, longest, gpu_bytes, per_host)
    own = "GPU(s) like this host's" if torch.cuda.is_available() else "CPU process(es)"
    kind = own if gpu_memory is None else f"GPU(s) of {gpu_memory:g} GiB"
    return show_layouts(planner, grid, kind, per_host, arguments)
