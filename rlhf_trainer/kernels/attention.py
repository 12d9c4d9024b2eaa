"""Flash attention over packed segments, which reads a shared prompt where it lies. Scores are in units of log 2."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_LOG2_E = tl.constexpr(1.4426950408889634)


class Tiling(NamedTuple):
    """A program holds `TILE` tokens of one segment, and walks over those of the other side `STEP` at a time."""

    TILE: int
    STEP: int
    num_warps: int
    num_stages: int


def tilings(dim: int, dtype: torch.dtype) -> tuple[Tiling, Tiling, Tiling]:
    """For the output, the queries' gradient and the keys'. All fit the 99 KiB of shared memory that any card gives."""
    if dim * dtype.itemsize > 256:
        return Tiling(64, 32, 4, 1), Tiling(32, 32, 4, 1), Tiling(32, 32, 4, 1)
    return Tiling(64, 32, 4, 3), Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 3)  # the fastest of those on an H100


@triton.jit
def _cells(tokens, head, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr):
    return (tokens.to(tl.int64)[:, None] * HEADS + head) * DIM + tl.arange(0, BLOCK_DIM)[None, :]


@triton.jit
def _load(cells, real, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr):
    return tl.load(cells, mask=real[:, None] & (tl.arange(0, BLOCK_DIM) < DIM)[None, :], other=0.0)


@triton.jit
def _store(cells, values, real, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr):
    tl.store(cells, values, mask=real[:, None] & (tl.arange(0, BLOCK_DIM) < DIM)[None, :])


@triton.jit
def _scores(left, right, scale, softcap):
    """And their slope with respect to the scaled products."""
    products = tl.dot(left, tl.trans(right), input_precision="ieee")
    if softcap is not None:
        tanh = 2 * tl.sigmoid(products * (2 * scale / softcap)) - 1
        scores, slope = tanh * (softcap * _LOG2_E), 1 - tanh * tanh
    else:
        scores, slope = products * (scale * _LOG2_E), 1.0
    return scores, slope


@triton.jit
def queries_kernel(
    query,
    key,
    value,
    sinks,
    out,
    log_norm,
    d_out,
    d_query,
    delta,
    tiles,
    scale,
    window,
    softcap,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
):
    """A tile of queries walks over its keys: for the output, or with `d_out` for its gradient."""
    head, tile = tl.program_id(0), tiles + 5 * tl.program_id(1)
    offset, start, length = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    prefix_start, prefix = tl.load(tile + 3), tl.load(tile + 4)
    own = offset + tl.arange(0, TILE)
    real, positions = own < length, prefix + own
    cells, rows = _cells(start + own, head, HEADS, DIM, BLOCK_DIM), (start + own) * HEADS + head
    q = _load(query + cells, real, DIM, BLOCK_DIM)
    total = tl.zeros((TILE, BLOCK_DIM), tl.float32)
    peak, mass = tl.full((TILE,), -1e30, tl.float32), tl.zeros((TILE,), tl.float32)
    if d_out is not None:
        upstream = _load(d_out + cells, real, DIM, BLOCK_DIM)
        pull = tl.sum(upstream.to(tl.float32) * _load(out + cells, real, DIM, BLOCK_DIM).to(tl.float32), 1)
        tl.store(delta + rows, pull, mask=real)
        peak = tl.load(log_norm + rows, mask=real, other=0.0)

    end = prefix + tl.minimum(offset + TILE, length)
    low, diagonal = 0, (prefix + offset) // STEP * STEP
    if window is not None:
        low = tl.maximum(prefix + offset + 1 - window, 0) // STEP * STEP
    for on_diagonal in tl.static_range(2):
        for first in range(diagonal if on_diagonal else low, end if on_diagonal else diagonal, STEP):
            seen = first + tl.arange(0, STEP)
            tokens = seen + tl.where(seen < prefix, prefix_start, start - prefix)
            seen_cells = _cells(tokens, head // (HEADS // KV_HEADS), KV_HEADS, DIM, BLOCK_DIM)
            exists = seen < end if on_diagonal else tl.full((STEP,), True, tl.int1)
            k, v = _load(key + seen_cells, exists, DIM, BLOCK_DIM), _load(value + seen_cells, exists, DIM, BLOCK_DIM)
            scores, slope = _scores(q, k, scale, softcap)
            if on_diagonal:
                scores = tl.where(positions[:, None] >= seen[None, :], scores, float("-inf"))
            if window is not None:
                scores = tl.where(positions[:, None] - seen[None, :] < window, scores, float("-inf"))
            if d_out is None:
                higher = tl.maximum(peak, tl.max(scores, 1))
                weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
                peak, mass = higher, mass * decay + tl.sum(weights, 1)
                total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision="ieee")
            else:
                d_weights = tl.dot(upstream, tl.trans(v), input_precision="ieee")
                d_scores = tl.exp2(scores - peak[:, None]) * (d_weights - pull[:, None]) * slope
                total = tl.dot(d_scores.to(k.dtype), k, total, input_precision="ieee")

    if d_out is None:
        peak, mass = tl.where(real, peak, 0.0), tl.where(real, mass, 1.0)
        if sinks is not None:
            mass += tl.exp2(tl.load(sinks + head).to(tl.float32) * _LOG2_E - peak)
        tl.store(log_norm + rows, peak + tl.log2(mass), mask=real)
        _store(out + cells, total / mass[:, None], real, DIM, BLOCK_DIM)
    else:
        _store(d_query + cells, total * scale, real, DIM, BLOCK_DIM)


@triton.jit
def keys_kernel(
    query,
    key,
    value,
    log_norm,
    d_out,
    d_key,
    d_value,
    delta,
    positions,
    tiles,
    scale,
    window,
    softcap,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
):
    """A tile of keys walks over all the queries that see it, so no two programs add to one gradient."""
    kv_head, tile = tl.program_id(0), tiles + 3 * tl.program_id(1)
    start, stop, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    own = start + tl.arange(0, TILE)
    real, cells = own < stop, _cells(own, kv_head, KV_HEADS, DIM, BLOCK_DIM)
    k, v = _load(key + cells, real, DIM, BLOCK_DIM), _load(value + cells, real, DIM, BLOCK_DIM)
    d_k, d_v = tl.zeros((TILE, BLOCK_DIM), tl.float32), tl.zeros((TILE, BLOCK_DIM), tl.float32)
    if window is not None:
        own_positions = tl.load(positions + own, mask=real, other=0)
        end = tl.where(end == stop, tl.minimum(end, start + TILE + window), end)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    for step in range(tl.cdiv(end - start, STEP) * GROUP):
        head, tokens = kv_head * GROUP + step % GROUP, start + step // GROUP * STEP + tl.arange(0, STEP)
        exists, seeing = tokens < end, _cells(tokens, head, HEADS, DIM, BLOCK_DIM)
        q, upstream = _load(query + seeing, exists, DIM, BLOCK_DIM), _load(d_out + seeing, exists, DIM, BLOCK_DIM)
        norm = tl.load(log_norm + tokens * HEADS + head, mask=exists, other=0.0)
        pull = tl.load(delta + tokens * HEADS + head, mask=exists, other=0.0)
        scores, slope = _scores(k, q, scale, softcap)
        visible = tokens[None, :] >= own[:, None]
        if window is not None:
            visible &= tl.load(positions + tokens, mask=exists, other=0)[None, :] - own_positions[:, None] < window
        weights = tl.where(visible, tl.exp2(scores - norm[None, :]), 0.0)
        d_v = tl.dot(weights.to(q.dtype), upstream, d_v, input_precision="ieee")
        d_scores = weights * (tl.dot(v, tl.trans(upstream), input_precision="ieee") - pull[None, :]) * slope
        d_k = tl.dot(d_scores.to(q.dtype), q, d_k, input_precision="ieee")
    _store(d_key + cells, d_k * scale, real, DIM, BLOCK_DIM)
    _store(d_value + cells, d_v, real, DIM, BLOCK_DIM)


def kernel_shape(heads: int, kv_heads: int, dim: int) -> dict[str, int]:
    return {"HEADS": heads, "KV_HEADS": kv_heads, "DIM": dim, "BLOCK_DIM": max(triton.next_power_of_2(dim), 16)}


def _launch(kernel: Any, heads: int, tiling: Tiling, tiles: Tensor, tensors: tuple[Any, ...], options: Any) -> None:
    query, key = tensors[:2]
    shape = kernel_shape(query.shape[1], *key.shape[1:])
    kernel[(heads, len(tiles))](*tensors, tiles, *options, **shape, **tiling._asdict())


class Attention(torch.autograd.Function):
    """`layout` is a `models.flash.FlashAttention`, and `options` are the scale, the window and the soft-cap."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, *rest: Any) -> Tensor:
        layout, *options = ctx.rest = rest
        query, key, value = (x.contiguous() for x in (query, key, value))
        out, log_norm = torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)
        tiling = tilings(query.shape[2], query.dtype)[0]
        tensors = (query, key, value, sinks, out, log_norm)
        tiles = layout.query_tiles(tiling.TILE)
        _launch(queries_kernel, query.shape[1], tiling, tiles, (*tensors, None, None, None), options)
        ctx.save_for_backward(*tensors)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        layout, *options = ctx.rest
        query, key, value, sinks, out, log_norm = ctx.saved_tensors
        d_query, d_key, d_value, delta = map(torch.empty_like, (query, key, value, log_norm))
        d_out, (_, by_query, by_key) = d_out.contiguous(), tilings(query.shape[2], query.dtype)
        tensors = (query, key, value, None, out, log_norm, d_out, d_query, delta)
        _launch(queries_kernel, query.shape[1], by_query, layout.query_tiles(by_query.TILE), tensors, options)
        tensors = (query, key, value, log_norm, d_out, d_key, d_value, delta, layout.positions)
        _launch(keys_kernel, key.shape[1], by_key, layout.key_tiles(by_key.TILE), tensors, options)
        d_sinks = None if sinks is None else -((sinks - log_norm / _LOG2_E.value).exp() * delta).sum(0)
        return d_query, d_key, d_value, d_sinks, *[None] * len(ctx.rest)
