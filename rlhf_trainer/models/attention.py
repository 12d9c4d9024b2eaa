"""The one attention function that transformers calls, and attention over packed samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from rlhf_trainer.models.passes import current
from rlhf_trainer.packing import Segment, upload

IMPLEMENTATION = "rlhf_trainer"
_IGNORED = ("position_ids", "cache_position")  # the tensors that attention is given and has no use for
_BAND = 512  # queries; more than these never share a mask, which would grow with the square of their number
_BLOCK_SCORES = 2**26  # that exist at a time, where no fused kernel computes them


def _delegate(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **more: Any,
) -> tuple[Tensor, None]:
    others = [name for name, given in more.items() if isinstance(given, Tensor) and name not in _IGNORED]
    if others or attention_mask is not None:
        raise NotImplementedError(f"its attention takes {others[0] if others else 'a mask of its own'}")
    window = more["sliding_window"] if "sliding_window" in more else _masked_window(module)
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    if (width := value.shape[-1]) < key.shape[-1]:  # as in latent attention; the caches and kernels have one width
        value = F.pad(value, (0, key.shape[-1] - width))
    running, scale = current.get(), scaling or key.shape[-1] ** -0.5
    output = running.attend(next(running.calls), query, key, value, scale, window, softcap, s_aux)
    return output[None] if output.shape[-1] == width else output[None, ..., :width].contiguous(), None


def _masked_window(module: Any) -> int | None:
    """Some models tell only their mask of it."""
    config = getattr(module, "config", None)
    kinds = getattr(config, "layer_types", None)
    return getattr(config, "sliding_window", None) if not kinds or "sliding" in kinds[module.layer_idx] else None


AttentionInterface.register(IMPLEMENTATION, _delegate)


def plain_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    """With what torch's kernels lack. A sink takes its share of the softmax, and has no value."""
    scores = (query @ key.mT).to(torch.promote_types(query.dtype, torch.float32)) * scale
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    scores = scores + mask
    weights = scores.softmax(-1)
    if sinks is not None:
        weights = weights * (scores.logsumexp(-1, keepdim=True) - sinks).sigmoid()
    return weights.to(value.dtype) @ value


def _in_blocks(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, *rest: Any) -> Tensor:
    """A block of queries at a time, whose scores are computed again for the backward pass."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    rows = max(_BLOCK_SCORES // key.shape[:3].numel(), 1)
    blocks = [
        checkpoint(plain_attention, block, key, value, visible, *rest, use_reentrant=False, preserve_rng_state=False)
        for block, visible in zip(query.split(rows, 2), mask.split(rows, 2), strict=True)
    ]
    return torch.cat(blocks, 2)


def _masked(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    """Causal without a mask."""
    if mask is not None and (softcap is not None or sinks is not None):
        return _in_blocks(q, k, v, mask, scale, softcap, None if sinks is None else sinks[:, None, None])
    grouped = q.shape[1] != k.shape[1]
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=grouped)


def _in_bands(
    attend: Callable[..., Tensor], band: Tensor, window: int | None, segment: Segment, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    """A long segment's queries, some at a time, with only the keys that they see and a view of one small mask."""
    outputs, reach = [], band.shape[-1] - _BAND
    for number, block in enumerate(q[:, :, : segment.length].split(_BAND, 2)):
        first, rows = segment.prefix_length + number * _BAND, block.shape[2]
        low = max(first + 1 - window, 0) if window else 0
        mask = band[..., :rows, reach + low - first : reach + rows]
        mask = mask.clone() if mask.is_cuda else mask  # CUDA's kernel faults on a start that is not aligned
        outputs.append(attend(block, k[:, :, low : first + rows], v[:, :, low : first + rows], mask))
    return F.pad(torch.cat(outputs, 2), (0, 0, 0, q.shape[2] - segment.length))


def key_tokens(segment: Segment) -> Tensor:
    """The packed tokens that a segment attends to, in the order of their positions."""
    start, length, prefix_start, prefix_length = segment
    return torch.cat([torch.arange(prefix_start, prefix_start + prefix_length), torch.arange(start, start + length)])


@dataclass
class _Bucket:
    """Segments of similar size, padded to one shape for a single call."""

    segments: list[Segment] = field(default_factory=list)
    queries: int = 0
    keys: int = 0
    area: int = 0
    masks: dict[int | None, Tensor] = field(default_factory=dict)

    def try_add(self, segment: Segment) -> bool:
        keys = segment.prefix_length + segment.length
        shape = max(self.queries, segment.length), max(self.keys, keys)
        area = self.area + segment.length * keys
        padded = (len(self.segments) + 1) * shape[0] * shape[1]
        if self.segments and padded > 1.25 * area + 4096:  # the constant is about the cost of another call
            return False
        self.segments.append(segment)
        (self.queries, self.keys), self.area = shape, area
        return True

    def is_causal(self, window: int | None) -> bool:
        """Whether it needs no mask of its own. Padding keys come after every real query, so none sees them."""
        return (window is None or window >= self.keys) and not any(s.prefix_length for s in self.segments)

    def mask(self, window: int | None, like: Tensor) -> Tensor:
        if window not in self.masks:
            first = torch.tensor([segment.prefix_length for segment in self.segments])
            position = (first[:, None] + torch.arange(self.queries)).clamp(max=self.keys - 1)
            distance = position[:, None, :, None] - torch.arange(self.keys)
            hidden = (distance < 0) | (distance >= (window or self.keys))
            self.masks[window] = like.new_zeros(hidden.shape).masked_fill_(upload(hidden, like.device), -torch.inf)
        return self.masks[window]

    def band(self, window: int | None, like: Tensor) -> Tensor:
        """The mask of `_BAND` queries over as many keys as they could see, which end with their own."""
        if window not in self.masks:
            reach = min(window or self.keys, self.keys) - 1
            hidden = like.new_full((1, 1, _BAND, reach + _BAND), -torch.inf)
            self.masks[window] = hidden.tril(-1) + hidden.triu(reach + 1)
        return self.masks[window]


class PackedAttention:
    """Attention within the segments of one micro-batch, on any device."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._buckets = [_Bucket()]
        for segment in sorted(segments, key=lambda s: (s.prefix_length > 0, -s.prefix_length - s.length)):
            if not self._buckets[-1].try_add(segment):
                self._buckets.append(_Bucket())
                self._buckets[-1].try_add(segment)
        queries, keys, rows = [], [], {}
        row = 0
        for bucket in self._buckets:
            for segment in bucket.segments:
                seen = key_tokens(segment)
                queries.append(F.pad(seen[segment.prefix_length :], (0, bucket.queries - segment.length)))
                keys.append(F.pad(seen, (0, bucket.keys - len(seen))))
                rows[segment] = torch.arange(row, row + segment.length)
                row += bucket.queries
        self._queries, self._keys = upload(torch.cat(queries), device), upload(torch.cat(keys), device)
        self._outputs = upload(torch.cat([rows[segment] for segment in segments]), device)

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
        # One gather and one split for all buckets: slicing each would cost a full-size gradient apiece.
        queries = query.index_select(0, self._queries).split([len(b.segments) * b.queries for b in self._buckets])
        key_sizes = [len(b.segments) * b.keys for b in self._buckets]
        keys, values = (x.index_select(0, self._keys).split(key_sizes) for x in (key, value))
        outputs = []
        for bucket, *parts in zip(self._buckets, queries, keys, values, strict=True):
            q, k, v = (x.unflatten(0, (len(bucket.segments), -1)).transpose(1, 2) for x in parts)
            attend = partial(_masked, scale=scale, softcap=softcap, sinks=sinks)
            if softcap is None and sinks is None and bucket.is_causal(window):
                output = attend(q, k, v, None)
            elif bucket.queries > _BAND:
                rows = zip(bucket.segments, q.split(1), k.split(1), v.split(1), strict=True)
                output = torch.cat([_in_bands(attend, bucket.band(window, query), window, *row) for row in rows])
            else:
                output = attend(q, k, v, bucket.mask(window, query))
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._outputs)
