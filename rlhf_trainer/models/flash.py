"""Packed attention as one launch of a flash attention kernel: which program takes which tokens."""

from collections.abc import Sequence
from functools import cache, cached_property, partial

import torch
from torch import Tensor

from rlhf_trainer.models.attention import PackedAttention
from rlhf_trainer.packing import Segment, upload

WIDEST_HEAD = 256  # past that, a tile outgrows the registers


class FlashAttention:
    """The segments that share a prefix must follow it directly, as `pack` lays them out."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._segments, self._device = segments, device
        self._portable = cache(partial(PackedAttention, segments, device))
        self.query_tiles = cache(partial(_query_tiles, segments, device))
        self.key_tiles = cache(partial(_key_tiles, segments, device))

    @cached_property
    def positions(self) -> Tensor:
        runs = [torch.arange(s.prefix_length, s.prefix_length + s.length, dtype=torch.int32) for s in self._segments]
        return upload(torch.cat(runs), self._device)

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
        from rlhf_trainer.kernels.attention import Attention

        if query.shape[-1] > WIDEST_HEAD:
            return self._portable()(layer, query, key, value, scale, window, softcap, sinks)
        return Attention.apply(query, key, value, sinks, self, scale, window, softcap)


# Both lists start with the tiles that have most to do, so that the short ones fill the gaps at the end.


def _query_tiles(segments: Sequence[Segment], device: torch.device, size: int) -> Tensor:
    """Each row is a tile's offset in its segment, and then the segment."""
    tiles = [(offset, *segment) for segment in segments for offset in range(0, segment.length, size)]
    tiles.sort(key=lambda tile: -tile[0] - tile[-1])
    return upload(torch.tensor(tiles, dtype=torch.int32), device)


def _key_tiles(segments: Sequence[Segment], device: torch.device, size: int) -> Tensor:
    """Each row is a tile's first token, its segment's end, and the end of the last segment that sees it."""
    ends = {}
    for start, length, prefix_start, prefix_length in segments:
        ends[start] = start + length
        if prefix_length:
            assert ends[prefix_start] == start
            ends[prefix_start] = start + length
    tiles = [(t, s.start + s.length, ends[s.start]) for s in segments for t in range(s.start, s.start + s.length, size)]
    tiles.sort(key=lambda tile: tile[0] - tile[2])
    return upload(torch.tensor(tiles, dtype=torch.int32), device)
