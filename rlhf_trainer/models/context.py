"""Context parallelism. Each rank has a run of a micro-batch's tokens; to attend, it trades them for some whole heads.

Every rank then attends over all tokens, so the work is even, and packing, shared prompts and windows are as ever.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf_trainer.models.heads import MicrobatchLoss, Objective, Outputs
from rlhf_trainer.models.passes import Attend, Pass, Recur
from rlhf_trainer.models.sharding import share_heads
from rlhf_trainer.packing import PackedBatch, upload
from rlhf_trainer.parallel.collectives import exchange, sum_parts
from rlhf_trainer.parallel.mesh import Axis
from rlhf_trainer.parallel.shards import Span, even_spans
from rlhf_trainer.samples import Actions


class ContextShare:
    """A rank's tokens, and the actions that they predict. `batch` keeps the segments and `actions` of the whole."""

    def __init__(self, whole: PackedBatch, axis: Axis) -> None:
        self._axis, self._count = axis, len(whole.actions)
        start, stop = even_spans(len(whole.ids), axis.size)[axis.rank]
        own = np.flatnonzero((start <= whole.host_readers) & (whole.host_readers < stop))
        self._own = upload(torch.from_numpy(own), whole.ids.device)
        self.batch = replace(
            whole,
            ids=whole.ids[start:stop],
            positions=whole.positions[start:stop],
            readers=whole.readers[self._own] - start,
            labels=whole.labels[self._own],
            routes=None if whole.routes is None else whole.routes[start:stop],
        )

    def across_ranks(self, running: Pass) -> Pass:
        recur = running.recur and _Recurrence(running.recur, self._axis)
        return replace(running, attend=_Attention(running.attend, self._axis), recur=recur)

    def objective(self, whole: Objective) -> Objective:
        """A loss that needs whole samples is computed on every rank, and gives each the gradient of its own actions."""

        def own_share(loss_for: Callable[[Actions], MicrobatchLoss] | None, tokenwise: bool) -> Any:
            def wrapped(actions: Actions) -> MicrobatchLoss:
                assert loss_for is not None
                loss = loss_for(actions)
                if tokenwise:
                    return lambda rows, outputs: loss(self._own[rows], outputs)
                return lambda _, outputs: loss(slice(None), self.join(outputs))

            return loss_for and wrapped

        losses = own_share(whole.loss_for, whole.tokenwise), own_share(whole.value_loss_for, True)
        return replace(whole, loss_for=losses[0], value_loss_for=losses[1])

    def join(self, outputs: Outputs) -> Any:
        """Collective: the outputs of all ranks' actions."""
        if not isinstance(outputs, Tensor):
            return type(outputs)(*self.join(torch.stack(outputs, 1)).unbind(1))
        placed = outputs.new_zeros(self._count, *outputs.shape[1:]).index_copy(0, self._own, outputs)
        return sum_parts(placed, self._axis) if self._count else placed


def _to_heads(tensors: Sequence[Tensor], spans: Sequence[Sequence[Span]], axis: Axis) -> list[Tensor]:
    """From [own tokens, heads, …] to [all tokens, own heads, …]. `spans` has each rank's heads of each tensor."""
    sizes = [[stop - start for start, stop in each] for each in spans]
    parts = [x.transpose(0, 1)[slice(*span)] for each in spans for x, span in zip(tensors, each, strict=True)]
    own = sizes[axis.rank]
    arrived = exchange(torch.cat(parts), axis, list(map(sum, sizes)), [sum(own)] * axis.size)
    return [x.transpose(1, 2).flatten(0, 1).contiguous() for x in arrived.unflatten(0, (axis.size, -1)).split(own, 1)]


def _to_tokens(x: Tensor, spans: Sequence[Span], axis: Axis) -> Tensor:
    rows = x.unflatten(0, (axis.size, -1)).transpose(1, 2).flatten(0, 1)
    arrived = exchange(rows, axis, [x.shape[1]] * axis.size, [stop - start for start, stop in spans])
    return arrived.transpose(0, 1).contiguous()


@dataclass(frozen=True)
class _Attention:
    inner: Attend
    axis: Axis

    def __call__(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        axis = self.axis
        shares = [share_heads(query.shape[1], key.shape[1], Axis(axis.size, rank)) for rank in range(axis.size)]
        q, k, v = _to_heads((query, key, value), [(share.query, share.kv, share.kv) for share in shares], axis)
        sinks = None if sinks is None else sinks[slice(*shares[axis.rank].query)]
        output = self.inner(layer, q, k, v, scale, window, softcap, sinks)
        return _to_tokens(output, [share.query for share in shares], axis)


@dataclass(frozen=True)
class _Recurrence:
    inner: Recur
    axis: Axis

    def windows(self, layer: int, x: Tensor, width: int) -> Tensor:
        """Its channels are as independent as heads are."""
        windows = self.inner.windows(layer, self._own_heads(x), width)
        return _to_tokens(windows.mT, even_spans(x.shape[1], self.axis.size), self.axis).mT

    def scan(self, layer: int, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        output = self.inner.scan(layer, *map(self._own_heads, (query, key, value, decay, beta)))
        return _to_tokens(output, even_spans(value.shape[1], self.axis.size), self.axis)

    def _own_heads(self, x: Tensor) -> Tensor:
        return _to_heads([x], [[span] for span in even_spans(x.shape[1], self.axis.size)], self.axis)[0]
