"""Packed attention as one call of variable-length flash attention."""

from collections.abc import Sequence
from functools import cache
from inspect import signature
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from rlhf_trainer.models.attention import PackedAttention, key_tokens
from rlhf_trainer.packing import Segment, upload

# The kernel has always taken fewer KV heads than query heads; since torch 2.12 one has to say so.
_GROUPED: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in signature(varlen_attn).parameters else {}


def suits_flash(head_dim: int) -> bool:
    return head_dim % 8 == 0 and head_dim <= 192  # past that, some cards have no backward pass


class FlashAttention:
    """Each segment is a sequence whose keys are its prefix's and then its own.

    The kernel lines a sequence's last query up with its last key, which is the mask that a prefix needs.
    """

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._portable = cache(lambda: PackedAttention(segments, device))
        queries = [segment.length for segment in segments]
        keys = [segment.prefix_length + segment.length for segment in segments]
        self._bounds = _bounds(queries, device), _bounds(keys, device)
        # Upper bounds will do, and 1 would select a variant of the kernel that is meant for decoding.
        self._longest = max(*queries, 2), max(*keys, 2)
        self._keys = None if keys == queries else upload(torch.cat([key_tokens(s) for s in segments]), device)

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
        if softcap is not None or sinks is not None or not suits_flash(query.shape[-1]):
            return self._portable()(layer, query, key, value, scale, window, softcap, sinks)
        key, value = (x.contiguous() if self._keys is None else x.index_select(0, self._keys) for x in (key, value))
        reach = (window - 1 if window and window < self._longest[1] else -1, 0)
        output = varlen_attn(
            query.contiguous(), key, value, *self._bounds, *self._longest, scale=scale, window_size=reach, **_GROUPED
        )
        assert isinstance(output, Tensor)
        return output


def _bounds(lengths: list[int], device: torch.device) -> Tensor:
    return upload(torch.tensor(list(accumulate(lengths, initial=0)), dtype=torch.int32), device)
