"""A user's own advantage estimator and policy loss: what they may ask for, and what they must return."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from rlhf_trainer.config import Config
from rlhf_trainer.data.prepared import Prepared
from rlhf_trainer.errors import UsageError
from rlhf_trainer.parallel.mesh import Axis
from rlhf_trainer.rewards.secrets import Secrets
from rlhf_trainer.rollout.source import SampleInfo, Scores
from rlhf_trainer.samples import Actions
from rlhf_trainer.types import Metrics, Prompt
from rlhf_trainer.usercode import load_object

_OPTIONAL = ("entropy", "sampler_logp", "finish_reason", "scores", "step", "log_metric")
_FOR_ESTIMATORS = ("rewards", "mask", "groups", "columns", *_OPTIONAL)
_FOR_LOSSES = ("logp", "old_logp", "ref_logp", "advantages", "columns", *_OPTIONAL)


def _has_a_value(parameter: inspect.Parameter) -> bool:
    return parameter.default is not None and parameter.default is not parameter.empty


class Hook:
    def __init__(self, key: str, name: str, kwargs: Mapping[str, Any], offered: Sequence[str]) -> None:
        self.title, self._function = f"{key} {name}", load_object(name, key)
        signature, section = inspect.signature(self._function), key.partition(".")[0]
        self._kwargs = Secrets().expand(kwargs, f"{section}.kwargs")
        parameters = signature.parameters
        # Such as `step=0.1`, which is the function's own setting.
        own = {name for name in _OPTIONAL if name in parameters and _has_a_value(parameters[name])}
        self.named = set(offered).intersection(parameters) - own
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        self._passed = set(offered) - own if takes_all else self.named
        if taken := sorted(kwargs.keys() & self._passed):
            raise UsageError(f"{section}.kwargs has {taken[0]}, which the trainer passes itself. Rename it.")
        try:
            signature.bind(**dict.fromkeys(self._passed), **kwargs)
        except TypeError as error:
            raise UsageError(
                f"{self.title} cannot be called: {error}. It may ask for {', '.join(offered)}, "
                f"and must take the keys of {section}.kwargs."
            ) from None

    def __call__(self, offered: Mapping[str, Callable[[], Any]]) -> Any:
        """An argument is worked out only if the function takes it."""
        return self._function(**{name: get() for name, get in offered.items() if name in self._passed}, **self._kwargs)


@dataclass(frozen=True)
class Hooks:
    estimator: Hook | None = None
    loss: Hook | None = None

    @classmethod
    def load(cls, config: Config) -> "Hooks":
        def load(key: str, name: str, kwargs: Mapping[str, Any], offered: Sequence[str]) -> Hook | None:
            return Hook(key, name, kwargs, offered) if ":" in name else None

        return cls(
            load("advantage.estimator", config.advantage.estimator, config.advantage.kwargs, _FOR_ESTIMATORS),
            load("loss.policy", config.loss.policy, config.loss.kwargs, _FOR_LOSSES),
        )

    @property
    def need_entropy(self) -> bool:
        """It may cost a pass, so an estimator must ask for it by name."""
        return self.estimator is not None and "entropy" in self.estimator.named


@dataclass(frozen=True)
class StepFacts:
    """What the hooks may learn of a step beside its tensors, and the metrics that they log."""

    step: int
    rows: Prepared[Prompt]
    info: Sequence[SampleInfo]
    scores: Scores
    sources: Sequence[str]
    _logged: defaultdict[str, Tensor] = field(default_factory=lambda: defaultdict(lambda: torch.zeros(2).double()))

    def columns(self, index: int) -> dict[str, Any]:
        return dict(self.rows[self.info[index].row].columns)

    def source_values(self, index: int) -> dict[str, float | None]:
        (score,) = self.scores.of([index])
        return {name: score.sources.get(name) for name in self.sources}

    def logger(self, section: str) -> Callable[[str, Any], None]:
        def log_metric(name: str, value: Any) -> None:
            try:
                values = torch.as_tensor(value).detach().to("cpu", torch.float64)
            except (TypeError, ValueError, RuntimeError):
                raise UsageError(f"log_metric takes numbers, and {name!r} is a {type(value).__name__}.") from None
            self._logged[f"{section}/{name}"] += torch.stack([values.sum(), values.new_tensor(values.numel())])

        return log_metric

    def logged_means(self, ranks: Axis) -> Metrics:
        """Collective, over the ranks that have other samples."""
        totals = defaultdict[str, Tensor](lambda: torch.zeros(2).double())
        for name, part in chain(*ranks.gather_objects([(name, x.tolist()) for name, x in self._logged.items()])):
            totals[name] += torch.tensor(part, dtype=torch.float64)
        return {name: (total / count).item() for name, (total, count) in sorted(totals.items()) if count}


@dataclass(frozen=True)
class CustomEstimator:
    hook: Hook
    facts: StepFacts

    def __call__(self, step: Actions, groups: Tensor, padded: Mapping[str, Callable[[], Tensor]]) -> Tensor:
        """It gets the whole step at once. `padded` and the result are [samples, actions]."""
        facts, chosen = self.facts, step.samples.tolist()
        mask = torch.arange(int(step.lengths.max())) < step.lengths[:, None]

        def scores() -> dict[str, Tensor]:
            each = list(map(facts.source_values, chosen))
            return {s: torch.tensor([torch.nan if of[s] is None else of[s] for of in each]) for s in facts.sources}

        result = self.hook(
            {
                **padded,
                "mask": mask.clone,
                "groups": groups.clone,
                "columns": lambda: list(map(facts.columns, chosen)),
                "finish_reason": lambda: [facts.info[index].finish_reason for index in chosen],
                "scores": scores,
                "step": lambda: facts.step,
                "log_metric": lambda: facts.logger("advantage"),
            }
        )
        if not isinstance(result, Tensor) or result.shape not in (mask.shape, mask.shape[:1]):
            got = f"the shape {list(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
            raise UsageError(
                f"{self.hook.title} returned {got}. "
                "It must return a tensor shaped like `rewards`, or one number a sample."
            )
        result = result.detach().cpu().reshape(len(mask), -1).expand(mask.shape).double()
        if not result[mask].isfinite().all():
            raise UsageError(f"{self.hook.title} returned NaN or infinity. Look for a division by zero in it.")
        return result


@dataclass(frozen=True)
class CustomLoss:
    hook: Hook
    facts: StepFacts

    def __call__(self, actions: Actions, tensors: Mapping[str, Tensor | None], *, logs: bool) -> Tensor:
        """Once a sample, so that the result cannot depend on who shares the micro-batch."""
        sizes = actions.lengths.tolist()
        parts = {name: [None] * len(sizes) if flat is None else flat.split(sizes) for name, flat in tensors.items()}
        own = (dict(zip(parts, each, strict=True)) for each in zip(*parts.values(), strict=True))
        return torch.cat([self._of(i, each, logs) for i, each in zip(actions.samples.tolist(), own, strict=True)])

    def _of(self, index: int, tensors: Mapping[str, Any], logs: bool) -> Tensor:
        facts = self.facts
        result = self.hook(
            {
                **{name: partial(tensors.get, name) for name in tensors},
                "columns": lambda: facts.columns(index),
                "finish_reason": lambda: facts.info[index].finish_reason,
                "scores": lambda: facts.source_values(index),
                "step": lambda: facts.step,
                "log_metric": lambda: facts.logger("loss") if logs else lambda name, value: None,
            }
        )
        if not isinstance(result, Tensor) or result.shape != tensors["logp"].shape:
            raise UsageError(f"{self.hook.title} must return a tensor shaped like `logp`.")
        return result
