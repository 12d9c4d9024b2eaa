"""Running a sharded network over samples: scoring them, and learning from them."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf_trainer.errors import RunError
from rlhf_trainer.learner.backend import Backend, Microbatch, Rates
from rlhf_trainer.learner.fsdp import FsdpBackend
from rlhf_trainer.learner.pipeline import PipelineBackend
from rlhf_trainer.learner.routing import Routing
from rlhf_trainer.learner.settings import Execution, Training
from rlhf_trainer.models.heads import Objective, Outputs, logprobs_or_scores
from rlhf_trainer.models.lora import adapters_off
from rlhf_trainer.models.network import Network
from rlhf_trainer.models.spec import ModelSpec
from rlhf_trainer.models.weights import InitialWeights
from rlhf_trainer.packing import Bundle, fewest_microbatches, pack, plan_microbatches
from rlhf_trainer.parallel.exchange import sum_on_host_
from rlhf_trainer.samples import Actions, SampleBatch
from rlhf_trainer.supervision import heartbeat

MAX_SKIPPED_IN_A_ROW = 5


ShareOfOutputs = list[tuple[Actions, Outputs]]  # those of this rank's micro-batches, on the device
_Routes = Mapping[int, np.ndarray]  # the experts that the sampler chose, by sample


@dataclass(frozen=True)
class LossTerm:
    """One part of an update's loss."""

    samples: SampleBatch
    objective: Objective
    chosen: Sequence[int] | None = None  # the minibatch; by default all samples
    without_gradient: Collection[int] = ()  # those of it that can give none: they are only scored


@dataclass(frozen=True)
class Update:
    outputs: list[ShareOfOutputs]  # for each term
    grad_norm: float


def open_network(spec: ModelSpec, execution: Execution, *, recompute: bool = False) -> tuple[Network, InitialWeights]:
    """The empty network that the model's files call for, and their reader."""
    mesh, sequence = execution.mesh, execution.sequence_parallel
    build = partial(
        Network,
        tp=mesh.tp,
        cp=mesh.cp,
        ep=mesh.ep,
        pp=mesh.pp,
        fast=execution.fast,
        sequence=sequence,
        recompute=recompute,
    )
    network = build(spec)
    whole = network if mesh.pp.size == 1 else Network(spec)
    weights = InitialWeights(whole, execution.note)
    if weights.contradict_tie():
        execution.note(f"{spec.name} sets tie_word_embeddings, but stores a head of its own. That head is used.")
        network = build(spec.untied())
    if spec.abilities.reasons:
        execution.note(f"The abilities of {spec.name}. " + "; ".join(spec.abilities.describe()) + ".")
    own = {parameter for experts in whole.experts for parameter in experts.parameters()}
    if spec.lora and any(".experts." in name and p.dim() == 3 and p not in own for name, p in whole.named_parameters()):
        execution.note(f"The experts of {spec.name} are not in transformers' common form, so model.lora skips them.")
    return network, weights


def fsdp_backend(execution: Execution) -> type[FsdpBackend]:
    return FsdpBackend if execution.mesh.pp.size == 1 else PipelineBackend


class Scorer:
    """Every rank passes the same samples and gets the same result; the work is split over the data-parallel ranks."""

    def __init__(self, network: Network, backend: Backend, execution: Execution, *, adapters: bool = True) -> None:
        self.network, self.backend, self.execution, self.mesh = network, backend, execution, execution.mesh
        self._adapters = adapters
        self.flops = 0.0  # of useful work on this rank; whoever reports them resets them
        self.routing = Routing(network, self.mesh)
        self._body_size, self._head_size = network.active_sizes

    @classmethod
    def load_frozen(cls, spec: ModelSpec, execution: Execution) -> "Scorer":
        network, weights = open_network(replace(spec, trained=False), execution)
        return Scorer(network, fsdp_backend(execution)(network, weights, execution), execution)

    def without_adapters(self) -> "Scorer":
        """The base model, on the same weights."""
        return Scorer(self.network, self.backend, self.execution, adapters=False)

    def score(self, samples: SampleBatch, temperature: float = 1.0, whole_groups: bool = False) -> Tensor:
        """For each action its log-prob, or a score head's output, on the host."""
        objective = Objective(temperature, whole_groups=whole_groups)
        with nullcontext() if self._adapters else adapters_off(self.network):
            return self.gather(samples, self._infer(samples, range(len(samples)), objective))

    def statistics(self, samples: SampleBatch, temperature: float, names: Sequence[str]) -> dict[str, Tensor]:
        """These fields of the heads' outputs, from one pass and in the form that `score` gives."""
        values_only = list(names) == ["values"]
        share = self._infer(samples, range(len(samples)), Objective(temperature, values_only=values_only))
        return {
            name: self.gather(samples, share if values_only else [(each, getattr(of, name)) for each, of in share])
            for name in names
        }

    def gather(self, samples: SampleBatch, share: ShareOfOutputs) -> Tensor:
        """Collective: all ranks' outputs in the form that `score` gives."""
        whole = torch.zeros(samples.action_count, *self.network.head.output_shape)
        for actions, outputs in share:
            actions.put(whole, logprobs_or_scores(outputs).cpu())
        return sum_on_host_(whole, self.mesh.loss, self.mesh.device)

    def count_flops(self, tokens: int, actions: int, passes: float = 1) -> None:
        self.flops += 2.0 * passes * (tokens * self._body_size + actions * self._head_size)

    @torch.no_grad()
    def _infer(
        self, samples: SampleBatch, chosen: Sequence[int], objective: Objective, counted: bool = False
    ) -> ShareOfOutputs:
        plan, routes = self._plan(samples, chosen, objective)
        outputs = self.backend.score([partial(self._load, samples, b, routes, objective, 1, counted) for b in plan])
        reported = zip(plan, outputs, strict=True) if self.network.reports else ()
        return [(samples.actions(chain(*bundles)), output) for bundles, output in reported]

    def _plan(
        self, samples: SampleBatch, chosen: Sequence[int], objective: Objective
    ) -> tuple[list[list[Bundle]], _Routes]:
        """Collective: this rank's micro-batches."""
        mesh, share = self.mesh, self.network.spec.abilities.packing
        plans = plan_microbatches(
            samples,
            chosen,
            mesh.dp.size,
            self.execution.microbatch_tokens,
            whole_groups=objective.whole_groups,
            share=share,
            fewest=fewest_microbatches(mesh.pp.size),
        )
        return plans[mesh.dp.rank], self.routing.fetch(samples, plans) if chosen else {}

    def _load(
        self,
        samples: SampleBatch,
        bundles: Sequence[Bundle],
        routes: _Routes,
        objective: Objective,
        passes: int,
        counted: bool,
    ) -> tuple[Any, ...]:
        """The network's arguments for one micro-batch."""
        heartbeat.beat()
        batch = pack(samples, bundles, self.mesh.device, self.network.token_multiple, routes)
        actions = 0 if objective.values_only else len(batch.actions)
        self.count_flops(len(batch.ids), actions, passes / (self.mesh.cp.size * self.mesh.pp.size))
        return batch, objective, self.routing.count if counted else None


class Learner(Scorer):
    def __init__(self, spec: ModelSpec, execution: Execution, training: Training) -> None:
        network, weights = open_network(spec, execution, recompute=training.activation_checkpointing)
        backend: Backend
        if training.zero_stage is not None and spec.trained:
            from rlhf_trainer.learner.zero import DeepSpeedBackend

            backend = DeepSpeedBackend(network, weights, execution, training)
        else:
            backend = fsdp_backend(execution)(network, weights, execution, training)
        super().__init__(network, backend, execution)
        self.skipped_in_a_row = 0
        self.moved = False  # while False, the weights are exactly those that were loaded
        self._decays = training.weight_decay > 0

    @property
    def updates(self) -> int:
        return self.backend.updates.model

    def update(self, terms: Sequence[LossTerm], lr: float) -> Update:
        """One optimizer step on the sum of the terms."""
        return Update(self.accumulate(terms), self.apply(Rates(lr)))

    def accumulate(self, terms: Sequence[LossTerm]) -> list[ShareOfOutputs]:
        """The gradient of the terms, whose losses already have their global denominators. `apply` must follow."""
        shares: list[ShareOfOutputs] = []
        planned: list[tuple[int, list[Bundle]]] = []  # each micro-batch, with the index of its term
        microbatches: list[Microbatch] = []
        passes = 2 if self.network.lora_config else 3
        for number, term in enumerate(terms):
            scored_only = replace(term.objective, loss_for=None)
            shares.append(self._infer(term.samples, sorted(term.without_gradient), scored_only, counted=True))
            chosen = range(len(term.samples)) if term.chosen is None else term.chosen
            trained = [index for index in chosen if index not in term.without_gradient]
            plan, routes = self._plan(term.samples, trained, term.objective)
            # With no sample to train on the gradient is zero, and the optimizer still takes its step.
            for bundles in plan or [[]]:
                planned.append((number, bundles))
                microbatches.append(partial(self._load, term.samples, bundles, routes, term.objective, passes, True))
        outputs = self.backend.accumulate(microbatches)
        for (number, bundles), output in zip(planned, outputs, strict=True) if self.network.reports else ():
            shares[number].append((terms[number].samples.actions(chain(*bundles)), output))
        return shares

    def apply(self, rates: Rates) -> float:
        """Returns the gradient's norm; if that is not finite, the update is skipped."""
        norm = self.backend.apply(rates)
        applied = math.isfinite(norm)
        if applied and rates.model is not None:
            self.moved |= norm > 0 or self._decays
        self.skipped_in_a_row = 0 if applied else self.skipped_in_a_row + 1
        if self.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise RunError(
                f"The gradient of {self.network.spec.name} was not finite in {MAX_SKIPPED_IN_A_ROW} updates in a "
                "row. Try model.dtype=float32, lower the learning rate and set checkpoint.allow_changes=true, "
                "or run with --debug to find the stage."
            )
        return norm
