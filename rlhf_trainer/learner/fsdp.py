"""The FSDP2 backend. One float32 rank without offload has nothing to shard, and runs the module as it is."""

from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from rlhf_trainer.learner.adamw import ShardedAdamW
from rlhf_trainer.learner.backend import Backend, Microbatch, Rates, StatePiece, StateReader
from rlhf_trainer.learner.memory import keeps_whole
from rlhf_trainer.learner.settings import Execution, Training
from rlhf_trainer.models.network import Network, Reader, ShardedModule
from rlhf_trainer.parallel.mesh import Axis, Mesh
from rlhf_trainer.parallel.shards import Shard, Span, even_spans
from rlhf_trainer.supervision import heartbeat


class FsdpBackend(Backend):
    def __init__(
        self, network: ShardedModule, read: Reader, execution: Execution, training: Training | None = None
    ) -> None:
        """A frozen network needs no `training`."""
        self._network: Any = network
        self._mesh = mesh = execution.mesh
        self._dtype, self._offload = execution.dtype, execution.offload
        trained = any(parameter.requires_grad for parameter in network.parameters())
        self._spread = network.spread_names()
        shared = max(mesh.shard.size, mesh.replicas.size, mesh.expert_shard.size if self._spread else 1) > 1
        self._sharded = shared or self._offload or (trained and self._dtype != torch.float32)
        reduce_once, gather_once = keeps_whole(network, execution)  # on all ranks: stages may differ in `_sharded`
        self._reduce_once, self._gather_once = self._sharded and reduce_once, self._sharded and gather_once
        units: list[list[Any]] = []  # each layer with its spread experts, which have other ranks to be sharded over
        for unit in [*network.layers(), network]:  # one at a time, so that no rank ever holds the whole model
            network.fill(unit, partial(self._read_own, read), mesh.device, self._dtype)
            experts = [] if unit is network else [module for module in unit.modules() if module in network.spread]
            for module in [*experts, unit] if self._sharded else ():
                self._shard(module, mesh.shard if module is unit else mesh.expert_shard)
            units.append([unit, *experts])
            heartbeat.beat()
        if shared and mesh.device.type == "cuda":  # each gather overlaps the layer before it
            for (unit, *_), following in pairwise([units[-1], *units[:-1]]):
                unit.set_modules_to_forward_prefetch(following)
        self._parameters = dict(network.named_parameters())  # the shards, even while a failed pass has them gathered
        self._trained = {name: parameter for name, parameter in self._parameters.items() if parameter.requires_grad}
        self._owned = {name for name in network.shards if self._owns(name)}
        if training is not None:
            self._optimizer = ShardedAdamW(self._local_weights(), self._owned, training, mesh)

    def _owns(self, name: str) -> bool:
        return self._network.shards[name].owned and self._mesh.replicas.rank == 0

    def _read_own(self, read: Reader, name: str, shard: Shard) -> Tensor:
        """With zeros for the rows that FSDP is about to drop, so that each value leaves the disk once."""
        if self._axis(name).size == 1 or name not in self._network.shards:
            return read(name, shard)
        first, last = self._spans(name)[self._axis(name).rank]
        own = shard.narrow(0, first, last)
        values = read(name, own) if own.local_shape[0] else torch.empty(own.local_shape)
        whole = values.new_zeros(shard.local_shape)
        whole[first:last] = values
        return whole

    def _shard(self, unit: Any, axis: Axis) -> None:
        device, device_mesh = self._mesh.device, _device_mesh(self._mesh, axis)
        precision = MixedPrecisionPolicy(self._dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        offload = CPUOffloadPolicy(pin_memory=device.type == "cuda") if self._offload else OffloadPolicy()
        fully_shard(unit, mesh=device_mesh, reshard_after_forward=True, mp_policy=precision, offload_policy=offload)

    def accumulate(self, microbatches: Sequence[Microbatch]) -> list[Any]:
        with ExitStack() as afterwards:
            if self._gather_once:
                self._network.set_reshard_after_forward(False)
                afterwards.callback(self._network.set_reshard_after_forward, True)
            return self.passes(microbatches)

    def forward(self, *args: Any) -> Any:
        result = self._network(*args)
        if not (self._trained or torch.is_grad_enabled()) and hasattr(self._network, "reset_iter_state"):
            self._network.reset_iter_state()  # FSDP lists every layer's forward until a backward, which never comes
        return result

    def backward(self, loss: Tensor, last: bool, gradient: Tensor | None = None) -> None:
        """With a `gradient`, `loss` is what a later stage of the pipeline took."""
        mesh = self._mesh
        if self._reduce_once:
            self._network.set_requires_gradient_sync(last)
        elif mesh.replicas.size > 1:  # they are the ones on other hosts
            self._network.set_requires_all_reduce(last)
        if self._gather_once:
            self._network.set_reshard_after_backward(last)
        # FSDP averages over the ranks.
        (loss * (mesh.shard.size * mesh.replicas.size) if gradient is None else loss).backward(gradient)

    def gradients(self) -> dict[str, Tensor]:
        """To be taken once an update."""
        gradients = {name: _local(p.grad) for name, p in self._trained.items() if p.grad is not None}
        for name in self._spread & gradients.keys():  # their average is over other ranks
            gradients[name] *= self._mesh.expert_shard.size / self._mesh.shard.size
        return gradients

    def step(self, rates: Rates) -> float:
        norm = self._optimizer.step(self._local_weights(), self.gradients(), rates, self.updates)
        for parameter in self._trained.values():
            parameter.grad = None
        return norm

    def weights(self) -> dict[str, Tensor]:
        weights, mesh = {}, self._mesh
        for name, parameter in self._network.named_parameters():
            held = _gather(_local(parameter).to(mesh.device, self._dtype), self._spans(name), self._axis(name))
            if name in self._spread:
                spans = even_spans(self._network.shards[name].shape[0], mesh.ep.size)
                held = self._whole_shards[name].cut(_gather(held, spans, mesh.ep))
            weights[name] = held
        return weights

    def state(self) -> Iterator[StatePiece]:
        for piece in self.pieces(self._trained):
            piece.tensors.update({kind: held[piece.name] for kind, held in self._optimizer.moments.items()})
            yield piece

    def pieces(self, names: Container[str]) -> Iterator[StatePiece]:
        """This rank's part of these parameters, trained or not, without moments."""
        for name, parameter in self._parameters.items():
            if name in names and (weight := _local(parameter)).numel():
                shard = replace(self._network.shards[name], owned=name in self._owned)
                if self._axis(name).size > 1:
                    shard = shard.narrow(0, *self._spans(name)[self._axis(name).rank])
                yield StatePiece(name, shard, {"weight": weight})

    @torch.no_grad()
    def restore(self, read: StateReader) -> None:
        for piece in self.state():
            piece.load(read)

    def _local_weights(self) -> dict[str, Tensor]:
        # Plain tensors: DTensor's dispatch would cost more than the update of a small model.
        return {name: _local(parameter) for name, parameter in self._trained.items()}

    @cached_property
    def _whole_shards(self) -> dict[str, Shard]:
        """Those of the network under tensor parallelism alone."""
        return Network(self._network.spec, self._mesh.tp).shards

    def _axis(self, name: str) -> Axis:
        return self._mesh.expert_shard if name in self._spread else self._mesh.shard

    def _spans(self, name: str) -> list[Span]:
        """FSDP gives each rank equally many rows, and the last ranks what is left."""
        rows, ranks = (*self._network.shards[name].local_shape, 1)[0], self._axis(name).size
        return list(pairwise(min(rank * -(-rows // ranks), rows) for rank in range(ranks + 1)))


def _device_mesh(mesh: Mesh, axis: Axis) -> DeviceMesh:
    groups: list[Any] = [mesh.replicas.group, axis.group]
    if mesh.replicas.size == 1:
        return DeviceMesh.from_group(groups[1], mesh.device.type)
    column, row = (torch.tensor(dist.get_process_group_ranks(group)) for group in groups)
    ranks = column[:, None] + row - mesh.world.rank
    return DeviceMesh.from_group(groups, mesh.device.type, ranks, mesh_dim_names=("replicas", "shard"))


def _gather(held: Tensor, spans: Sequence[Span], axis: Axis) -> Tensor:
    """From each rank's rows to all. The first rank has the most."""
    if axis.size == 1:
        return held
    parts = axis.gather(F.pad(held, (0, 0) * (held.dim() - 1) + (0, spans[0][1] - len(held))))
    if parts.shape[0] * parts.shape[1] == spans[-1][1]:
        return parts.flatten(0, 1)
    return torch.cat([part[: stop - start] for part, (start, stop) in zip(parts, spans, strict=True)])


def _local(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
