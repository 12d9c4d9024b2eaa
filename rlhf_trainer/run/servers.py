"""What a run asks of its vLLM servers. The HTTP client is imported only here, and only for such a run."""

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING

from rlhf_trainer.config import Config
from rlhf_trainer.generation.sampler import Sampling
from rlhf_trainer.models.network import Network
from rlhf_trainer.run.inputs import Inputs

if TYPE_CHECKING:
    from rlhf_trainer.servers.fitness import Needs
    from rlhf_trainer.servers.fleet import FleetSettings


def without_servers(config: Config) -> Config:
    """For a command that must leave the servers' weights alone."""
    rollout = config.rollout.model_copy(update={"servers": [], "in_flight": False})
    return config.model_copy(update={"rollout": rollout})


def describe_fleet(config: Config, inputs: Inputs) -> tuple["FleetSettings", "Needs"]:
    from rlhf_trainer.servers.fitness import Needs
    from rlhf_trainer.servers.fleet import FleetSettings

    rollout, run_folder = config.rollout, Path(config.output_dir).resolve()
    # Runs may share weights_dir, and a resumed one clears away what it left there.
    name = f"served-{hashlib.sha256(bytes(run_folder)).hexdigest()[:12]}"
    settings = FleetSettings(
        [url.rstrip("/") for url in rollout.servers],
        rollout.server_timeout_s,
        rollout.server_wait_s,
        config.parallel.timeout_s,
        Path(rollout.weights_dir or run_folder).resolve() / name,
    )
    sampled = ((inputs.train, rollout), (inputs.eval, config.eval_rollout))
    longest = max(int(rows.lengths.max()) + settings.max_new_tokens for rows, settings in sampled if rows)
    sampling, spec = Sampling(rollout.temperature, rollout.top_k, rollout.top_p), inputs.specs.actor
    needs = Needs(spec, sampling, longest, inputs.train[0].ids, bool(Network(spec).experts))
    return settings, needs


def check_servers(config: Config, inputs: Inputs) -> None:
    """Before any weights are loaded."""
    from rlhf_trainer.servers.fleet import require_fit, try_servers

    settings, needs = describe_fleet(config, inputs)
    require_fit(try_servers(settings, needs, draw=False)[1], settings.urls)
