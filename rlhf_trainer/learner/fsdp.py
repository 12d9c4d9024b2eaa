"""The FSDP2 backend. One float32 rank without offload has nothing to shard, and runs the module as it is."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from rlhf_trainer.learner.adamw import ShardedAdamW
from rlhf_trainer.learner.backend import Backend, Microbatch, StateKind, StatePiece, StateReader
from rlhf_trainer.learner.memory import keeps_whole
from rlhf_trainer.learner.settings import Execution, Training
from rlhf_trainer.models.network import Reader, ShardedModule
from rlhf_trainer.parallel.shards import Shard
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
        self._sharded = mesh.shard.size > 1 or self._offload or (trained and self._dtype != torch.float32)
        self._reduce_once, self._gather_once = keeps_whole(network, execution) if self._sharded else (False, False)
        shard = self._sharder() if self._sharded else lambda unit: None
        for unit in [*network.layers(), network]:  # one at a time, so that no rank ever holds the whole model
            network.fill(unit, partial(self._read_own, read), mesh.device, self._dtype)
            shard(unit)
            heartbeat.beat()
        if mesh.shard.size > 1 and mesh.device.type == "cuda":  # each gather overlaps the layer before it
            units: list[Any] = [network, *network.layers()]
            for unit, following in pairwise(units):
                unit.set_modules_to_forward_prefetch([following])
        self._trained = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
        counted = {name for name in self._trained if network.shards[name].owned}
        if training is not None:
            self._optimizer = ShardedAdamW(self._local_weights(), counted, training, mesh)

    def _read_own(self, read: Reader, name: str, shard: Shard) -> Tensor:
        """With zeros for the rows that FSDP is about to drop, so that each value leaves the disk once."""
        if self._mesh.shard.size == 1 or name not in self._network.shards:
            return read(name, shard)
        first = self._mesh.shard.rank * self._rows(name)
        own = shard.narrow(0, first, first + self._rows(name))
        values = read(name, own) if own.local_shape[0] else torch.empty(own.local_shape)
        whole = values.new_zeros(shard.local_shape)
        whole[first : first + len(values)] = values
        return whole

    def _sharder(self) -> Callable[[Any], Any]:
        device, group = self._mesh.device, self._mesh.shard.group
        assert group is not None
        device_mesh = DeviceMesh.from_group(group, device.type)
        precision = MixedPrecisionPolicy(self._dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        offload = CPUOffloadPolicy(pin_memory=device.type == "cuda") if self._offload else OffloadPolicy()
        return lambda unit: fully_shard(
            unit, mesh=device_mesh, reshard_after_forward=True, mp_policy=precision, offload_policy=offload
        )

    def update(self, microbatches: Sequence[Microbatch], lr: float) -> tuple[list[Any], float]:
        with ExitStack() as afterwards:
            if self._gather_once:
                self._network.set_reshard_after_forward(False)
                afterwards.callback(self._network.set_reshard_after_forward, True)
            return super().update(microbatches, lr)

    def forward(self, *args: Any) -> Any:
        result = self._network(*args)
        if not self._trained and hasattr(self._network, "reset_iter_state"):
            self._network.reset_iter_state()  # FSDP lists every layer's forward until a backward, which never comes
        return result

    def backward(self, loss: Tensor, last: bool) -> None:
        if self._reduce_once:
            self._network.set_requires_gradient_sync(last)
        if self._gather_once:
            self._network.set_reshard_after_backward(last)
        (loss * self._mesh.shard.size).backward()  # FSDP averages over the ranks

    def step(self, lr: float) -> float:
        gradients = {name: _local(p.grad) for name, p in self._trained.items() if p.grad is not None}
        norm = self._optimizer.step(self._local_weights(), gradients, lr)
        for parameter in self._trained.values():
            parameter.grad = None
        return norm

    def weights(self) -> dict[str, Tensor]:
        return {name: self._gather(name, _local(p).to(self._dtype)) for name, p in self._network.named_parameters()}

    def state(self) -> Iterator[StatePiece]:
        for name, weight in self._local_weights().items():
            shard = self._network.shards[name]
            if self._mesh.shard.size > 1:
                first = self._mesh.shard.rank * self._rows(name)
                shard = shard.narrow(0, first, first + len(weight))
            if weight.numel():
                tensors: dict[StateKind, Tensor] = {kind: held[name] for kind, held in self._optimizer.moments.items()}
                yield StatePiece(name, shard, {"weight": weight, **tensors})

    @torch.no_grad()
    def restore(self, read: StateReader, updates: int) -> None:
        self._optimizer.updates = updates
        for piece in self.state():
            piece.load(read)

    def _local_weights(self) -> dict[str, Tensor]:
        # Plain tensors: DTensor's dispatch would cost more than the update of a small model.
        return {name: _local(parameter) for name, parameter in self._trained.items()}

    def _rows(self, name: str) -> int:
        """FSDP gives each rank this many rows, and the last ranks what is left."""
        return -(-self._network.shards[name].local_shape[0] // self._mesh.shard.size)

    def _gather(self, name: str, held: Tensor) -> Tensor:
        held = held.to(self._mesh.device)
        if self._mesh.shard.size == 1:
            return held
        padded = F.pad(held, (0, 0) * (held.dim() - 1) + (0, self._rows(name) - len(held)))
        return self._mesh.shard.gather(padded).flatten(0, 1)[: self._network.shards[name].local_shape[0]]


def _local(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
