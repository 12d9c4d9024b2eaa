"""The DeepSpeed backend: ZeRO stages 0 to 3 over the data-parallel ranks, on top of our tensor parallelism.

DeepSpeed partitions the weights and reduces the gradients. It then hands this rank's part of both to an optimizer,
which is ours, so that the norm, the clipping and the update are the same at every stage and under FSDP.
"""

import io
import logging
import math
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlhf_trainer.learner.adamw import ShardedAdamW
from rlhf_trainer.learner.backend import STATE_KINDS, Backend, Rates, StateKind, StatePiece, StateReader
from rlhf_trainer.learner.settings import Execution, Training
from rlhf_trainer.models.network import Reader, ShardedModule
from rlhf_trainer.parallel.mesh import Mesh
from rlhf_trainer.parallel.shards import even_spans
from rlhf_trainer.supervision import heartbeat

_BUCKET_VALUES = 5 * 10**7  # in one collective; DeepSpeed's defaults would allocate gigabytes for any model


@dataclass(frozen=True)
class _Piece:
    """This rank's run of one flattened parameter: `count` values from `first` on, which lie at `offset` in `master`."""

    master: Tensor
    offset: int
    first: int
    count: int

    def of(self, flat: Tensor) -> Tensor:
        """In the master weights, or in their gradient."""
        return flat.detach().view(-1)[self.offset : self.offset + self.count]

    def of_whole(self, whole: Tensor) -> Tensor:
        return whole.reshape(-1)[self.first : self.first + self.count]


class _Handover(torch.optim.Optimizer):
    """What DeepSpeed steps, once the reduced gradients are attached to its master weights."""

    on_step: Callable[[], None] | None = None  # None while DeepSpeed tries a step during its set-up

    def step(self, closure: Any = None) -> Any:
        if self.on_step:
            self.on_step()


class _Groups:
    """The mesh, in the form of DeepSpeed's `mpu`."""

    def __init__(self, mesh: Mesh) -> None:
        self.get_data_parallel_group = lambda: mesh.shard.group
        self.get_data_parallel_rank = lambda: mesh.shard.rank
        self.get_data_parallel_world_size = lambda: mesh.shard.size
        self.get_model_parallel_group = lambda: mesh.tp.group
        self.get_model_parallel_rank = lambda: mesh.tp.rank
        self.get_model_parallel_world_size = lambda: mesh.tp.size


class DeepSpeedBackend(Backend):
    def __init__(self, network: ShardedModule, read: Reader, execution: Execution, training: Training) -> None:
        assert training.zero_stage is not None
        self._network, self._mesh = network, (mesh := execution.mesh)
        self._stage, self._dtype = training.zero_stage, execution.dtype
        deepspeed = _import_deepspeed(mesh)
        settings = _settings(execution, self._stage, sum(math.prod(s.shape) for s in network.shards.values()))
        # Stage 3 numbers parameters and modules by counters of the process, and wants all ranks' numbers to agree.
        deepspeed.zero.Init.param_id = max(mesh.world.gather_objects(deepspeed.zero.Init.param_id))
        for unit in [*network.layers(), network]:  # one at a time, so that at stage 3 no rank holds the whole model
            network.fill(unit, read, mesh.device, self._dtype)
            for parameter in unit.parameters():
                parameter.data = parameter.data.to(self._dtype)
            if self._stage == 3:
                deepspeed.zero.Init(
                    unit,
                    data_parallel_group=mesh.shard.group,
                    remote_device="cpu" if execution.offload else None,
                    config_dict_or_path=settings,
                    dtype=self._dtype,
                    mpu=_Groups(mesh),
                )
            heartbeat.beat()

        self._trained: dict[str, Any] = {name: p for name, p in network.named_parameters() if p.requires_grad}
        for name, parameter in self._trained.items():
            # DeepSpeed skips a step if its own norm is not finite, and that norm counts only marked shards.
            parameter.tensor_model_parallel = network.shards[name].owned
        self._handover = _Handover(self._trained.values(), {"lr": 0.0})
        with redirect_stdout(io.StringIO()):  # some of its optimizers print the memory in use
            self._engine = deepspeed.initialize(
                model=network, optimizer=self._handover, mpu=_Groups(mesh), config=settings, dist_init_required=False
            )[0]
        for number, module in enumerate(network.modules()):
            vars(module)["ds_id"] = number

        self._pieces = {name: self._locate(index, p) for index, (name, p) in enumerate(self._trained.items())}
        self._masters = {name: piece.of(piece.master) for name, piece in self._pieces.items()}
        partitioned = self._stage > 0 or mesh.shard.rank == 0
        counted = {name for name in self._trained if partitioned and network.shards[name].owned}
        self._optimizer = ShardedAdamW(self._masters, counted, training, mesh)
        if self._dtype != torch.float32:  # DeepSpeed made its master weights from the rounded ones
            for name, piece in self._pieces.items():
                self._masters[name].copy_(piece.of_whole(read(name, network.shards[name])))
                heartbeat.beat()

    def _locate(self, index: int, parameter: Any) -> _Piece:
        if self._stage == 3:
            zero = self._engine.optimizer
            group, offset, size = zero.grad_position[zero.get_param_id(parameter)]
            first = min(self._mesh.shard.rank * size, parameter.ds_numel)
            return _Piece(
                zero.fp32_partitioned_groups_flat[group], offset, first, min(size, parameter.ds_numel - first)
            )
        masters = self._handover.param_groups[0]["params"]
        if self._stage == 0:
            return _Piece(masters[index], 0, 0, parameter.numel())
        if (mapping := parameter._hp_mapping) is None:
            return _Piece(masters[0], 0, 0, 0)
        held = mapping.lp_fragment_address
        return _Piece(masters[0], mapping.hp_fragment_address.start, held.start, held.numel)

    def forward(self, *args: Any) -> Any:
        return self._engine(*args)

    def backward(self, loss: Tensor, last: bool) -> None:
        self._engine.backward(loss * self._mesh.shard.size)  # DeepSpeed averages over the ranks

    def step(self, rates: Rates) -> float:
        norm = math.nan  # where DeepSpeed has itself found the gradient not finite

        def update() -> None:
            nonlocal norm
            gradients = {name: p.of(p.master.grad) for name, p in self._pieces.items() if p.master.grad is not None}
            norm = self._optimizer.step(self._masters, gradients, rates, self.updates)

        self._handover.on_step = update
        self._engine.step()
        self._handover.on_step = None
        return norm

    def weights(self) -> dict[str, Tensor]:
        if self._stage < 3:
            return {name: parameter.detach() for name, parameter in self._network.named_parameters()}
        whole = {}
        parameter: Any
        for name, parameter in self._network.named_parameters():
            parts = self._mesh.shard.gather(parameter.ds_tensor.detach().to(self._mesh.device))
            whole[name] = parts.view(-1)[: parameter.ds_numel].view(parameter.ds_shape)
        return whole

    def state(self) -> Iterator[StatePiece]:
        for name, piece in self._pieces.items():
            start, stop = self._own_run(name)
            for shard in self._network.shards[name].flat_run(piece.first + start, piece.first + stop):
                run = slice(start, start := start + math.prod(shard.local_shape))
                tensors = {kind: self._held(kind)[name][run].view(shard.local_shape) for kind in STATE_KINDS}
                yield StatePiece(name, shard, tensors)

    @torch.no_grad()
    def restore(self, read: StateReader) -> None:
        self._engine.empty_partition_cache()
        for own in self.state():
            own.load(read)
        # What every rank keeps whole comes from the other ranks, so that each value leaves the disk once.
        for name, piece in self._pieces.items():
            for kind in STATE_KINDS if self._stage == 0 else ():
                self._held(kind)[name].copy_(self._gather(kind, name))
            if self._stage == 3:
                self._trained[name].ds_tensor[: piece.count].copy_(self._masters[name])
            else:
                whole = self._gather("weight", name) if self._stage else self._masters[name]
                self._trained[name].copy_(whole.view_as(self._trained[name]))
            heartbeat.beat()

    def master_weights(self) -> Iterator[StatePiece]:
        for name in self._pieces:
            shard = self._network.shards[name]
            yield StatePiece(name, shard, {"weight": self._gather("weight", name).view(shard.local_shape)})

    def _own_run(self, name: str) -> tuple[int, int]:
        """What this rank saves and reads of its piece: all of it, but at stage 0, where every rank has the same."""
        count, axis = self._pieces[name].count, self._mesh.shard
        return (0, count) if self._stage else even_spans(count, axis.size)[axis.rank]

    def _gather(self, kind: StateKind, name: str) -> Tensor:
        first, (start, stop) = self._pieces[name].first, self._own_run(name)
        # Adding to −0.0 changes no value, not even the sign of a zero.
        whole = torch.full((math.prod(self._network.shards[name].local_shape),), -0.0, device=self._mesh.device)
        whole[first + start : first + stop] = self._held(kind)[name][start:stop]
        return self._mesh.shard.sum_(whole)

    def close(self) -> None:
        self._engine.destroy()  # or its hooks would keep the model alive

    def _held(self, kind: StateKind) -> dict[str, Tensor]:
        return self._masters if kind == "weight" else self._optimizer.moments[kind]


def _import_deepspeed(mesh: Mesh) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", mesh.device.type)
    os.environ.setdefault("LOCAL_RANK", str(mesh.device.index or 0))
    quieten_deepspeed()
    # torch deprecates the names under which DeepSpeed calls these, and would say so at every call.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.(all_gather_into|reduce_scatter)_tensor`", FutureWarning)
    import deepspeed

    # On the CPU it would spend minutes compiling this, which training does not use.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def quieten_deepspeed() -> None:
    logging.getLogger("DeepSpeed").addFilter(_is_error)  # a level would be reset by the import


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def _settings(execution: Execution, stage: int, values: int) -> dict[str, Any]:
    zero: dict[str, Any] = {
        "stage": stage,
        "overlap_comm": False,
        "reduce_bucket_size": min(values // 32 + 1, _BUCKET_VALUES),  # every rank keeps one, undivided
        "allgather_bucket_size": _BUCKET_VALUES,
        "sub_group_size": 2**62,  # one hand-over an update, since the norm needs all of the gradient
        "stage3_prefetch_bucket_size": _BUCKET_VALUES,
        "stage3_max_live_parameters": 2 * _BUCKET_VALUES,
        "stage3_max_reuse_distance": 0,
        "stage3_param_persistence_threshold": 0,
    }
    if execution.offload:
        host = {"device": "cpu", "pin_memory": execution.mesh.device.type == "cuda"}
        zero |= {"offload_optimizer": host} | ({"offload_param": host} if stage == 3 else {})
    return {
        "train_micro_batch_size_per_gpu": 1,  # required, and used only in DeepSpeed's own logs
        "managed_gradient_accumulation": False,  # an update has any number of micro-batches
        "gradient_clipping": 0.0,
        "bf16": {"enabled": execution.dtype == torch.bfloat16},
        "data_types": {"grad_accum_dtype": "fp32"} if stage > 0 else {},  # stage 0 has no such buffer
        "communication_data_type": "fp32",
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": zero,
    }
