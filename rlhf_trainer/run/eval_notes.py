"""What a run says where an evaluation's figures may not mean what they seem to."""

from collections.abc import Iterator, Mapping
from typing import Any

from rlhf_trainer.config import Config
from rlhf_trainer.config.rewards import RewardSource
from rlhf_trainer.data.held_out import HeldOut
from rlhf_trainer.data.rows import listing
from rlhf_trainer.tracking.eval_names import is_unscored, set_scopes
from rlhf_trainer.types import Metrics


def on_sets(config: Config, held_out: HeldOut[Any]) -> Iterator[str]:
    for title, own in held_out.sets.items():
        if not own:
            yield f"Warning: no row of the set {title} of data.eval is left, so it has no metrics."
    if any(source.weight is not None for source in config.data.eval or ()):
        yield "Warning: a weight in data.eval has no effect, since every held-out row counts once."


def on_pass_rates(config: Config, sources: Mapping[str, RewardSource]) -> Iterator[str]:
    named, sampling = config.eval.pass_sources, config.eval_rollout
    if not named and len(sources) > 1:
        yield (
            f"In pass@k, a sample passes if the weighted sum of {listing(sources)} is 1 or more. "
            "To let one source decide, set eval.pass_source."
        )
    for name in named or sources:
        if sources[name].judge and not sources[name].verdicts:
            yield (
                f"The judge {name!r} may give any number, and pass@k takes 1 or more as a pass. "
                "If its scale goes higher, give it verdicts that map the scale to values from 0 to 1."
            )
    if sampling.temperature == 0 and sampling.samples_per_prompt > 1 and not sampling.environment:
        yield "Warning: a prompt's greedy samples are all alike, so every pass@k is pass@1. Raise eval.temperature."


def on_result(config: Config, metrics: Metrics) -> Iterator[str]:
    for scope in set_scopes(metrics):
        title = scope.removeprefix("eval/")
        if is_unscored(metrics, scope):
            yield (
                f"Warning: no sample of the set {title} has a score. "
                "Check reward.sources: their `where`, the columns that they read, and any failure named above."
            )
        elif config.eval.pass_sources and f"{scope}/pass@1" not in metrics:
            yield f"Warning: eval.pass_source rated no sample of the set {title}, so it counts in no pass rate."
