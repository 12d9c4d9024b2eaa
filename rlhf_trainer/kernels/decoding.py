"""Attention of one new token in each sequence over a paged cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_NO_WINDOW = 2**30
_PROGRAMS = 512  # about as many as keep a large card busy
_FEWEST_KEYS = 256  # for which a program of its own is worth it


@triton.jit
def _capped(scores, softcap):
    if softcap is not None:
        scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh
    return scores


@triton.jit
def attention_kernel(
    query,
    key,
    value,
    keys,
    values,
    table,
    positions,
    sinks,
    out,
    log_norm,
    query_stride,
    key_stride,
    value_stride,
    table_stride,
    scale,
    window,
    softcap,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
):
    """One program serves all query heads of one KV head, so the cache is read once.

    With `log_norm` it takes one of several parts of the context, and `combine_kernel` weighs their results.
    """
    row = tl.program_id(0).to(tl.int64)
    head, part, parts = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    table += row * table_stride
    position = tl.load(positions + row).to(tl.int32)
    dims = tl.arange(0, BLOCK_DIM)
    in_dim = dims < DIM
    members = tl.arange(0, BLOCK_GROUP)
    query_cells = (head * GROUP + members[:, None]) * DIM + dims[None, :]
    in_query = (members[:, None] < GROUP) & in_dim[None, :]
    q = tl.load(query + row * query_stride + query_cells, mask=in_query, other=0.0)

    new_key = tl.load(key + row * key_stride + head * DIM + dims, mask=in_dim, other=0.0)
    new_value = tl.load(value + row * value_stride + head * DIM + dims, mask=in_dim, other=0.0)
    slot = tl.load(table + position // PAGE) * PAGE + position % PAGE
    if part == 0:
        tl.store(keys + (slot * KV_HEADS + head) * DIM + dims, new_key, mask=in_dim)
        tl.store(values + (slot * KV_HEADS + head) * DIM + dims, new_value, mask=in_dim)

    # The running softmax starts from the new token, so the loop never reads what was just stored.
    own = _capped(tl.sum(q.to(tl.float32) * new_key.to(tl.float32)[None, :], 1) * scale, softcap)
    peak = tl.where(part == 0, own, -1e30)
    mass = tl.full((BLOCK_GROUP,), 1.0, tl.float32)
    total = tl.zeros((BLOCK_GROUP, BLOCK_DIM), tl.float32) + new_value.to(tl.float32)[None, :]
    low = tl.maximum(position + 1 - window, 0)
    span = tl.cdiv(position - low, parts * BLOCK_KEYS) * BLOCK_KEYS
    for first in range(low + part * span, tl.minimum(low + part * span + span, position), BLOCK_KEYS):
        seen = first + tl.arange(0, BLOCK_KEYS)
        earlier = seen < position
        slots = tl.load(table + seen // PAGE, mask=earlier, other=0) * PAGE + seen % PAGE
        cells = (slots[:, None] * KV_HEADS + head) * DIM + dims[None, :]
        stored = earlier[:, None] & in_dim[None, :]
        k = tl.load(keys + cells, mask=stored, other=0.0)
        v = tl.load(values + cells, mask=stored, other=0.0)
        scores = _capped(tl.dot(q, tl.trans(k), input_precision="ieee") * scale, softcap)
        scores = tl.where(earlier[None, :], scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - higher[:, None])
        decay = tl.exp(peak - higher)
        mass = mass * decay + tl.sum(weights, 1)
        total = total * decay[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        peak = higher
    if sinks is not None:
        sink = tl.load(sinks + head * GROUP + members, mask=members < GROUP, other=0.0).to(tl.float32)
        mass += tl.exp(tl.where(part == 0, sink - peak, float("-inf")))
    result = (row * parts + part) * KV_HEADS * GROUP
    tl.store(out + result * DIM + query_cells, total / mass[:, None], mask=in_query)
    if log_norm is not None:
        tl.store(log_norm + result + head * GROUP + members, peak + tl.log(mass), mask=members < GROUP)


@triton.jit
def combine_kernel(results, log_norm, out, PARTS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr):
    row, head, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    parts, dims = (row * PARTS + tl.arange(0, PARTS)) * heads + head, tl.arange(0, BLOCK_DIM)
    norms = tl.load(log_norm + parts)
    weights = tl.exp(norms - tl.max(norms, 0))
    values = tl.load(results + parts[:, None] * DIM + dims[None, :], mask=dims[None, :] < DIM, other=0.0)
    total = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + (row * heads + head) * DIM + dims, total, mask=dims < DIM)


def kernel_shape(heads: int, kv_heads: int, dim: int, page: int, dtype: torch.dtype) -> dict[str, int]:
    """`tl.dot` takes powers of two from 16 up. A block of keys is kept to 8 KiB of shared memory."""
    group, block_dim = heads // kv_heads, max(triton.next_power_of_2(dim), 16)
    return {
        "KV_HEADS": kv_heads,
        "GROUP": group,
        "DIM": dim,
        "PAGE": page,
        "BLOCK_GROUP": max(triton.next_power_of_2(group), 16),
        "BLOCK_DIM": block_dim,
        "BLOCK_KEYS": min(max(2**13 // (block_dim * dtype.itemsize), 16), 64),
        "num_warps": 1 if group <= 16 and block_dim <= 128 and dtype.itemsize == 2 else 4,
        "num_stages": 2,
    }


def paged_attention_(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: Tensor,
    table: Tensor,
    positions: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Stores each row's key and value at its position, and attends to the row's tokens up to there.

    `cache` is [key or value, pages, page size, kv heads, head_dim], and `table` has each row's pages in order.
    """
    assert cache.is_contiguous() and table.dtype == torch.int64 and table.stride(1) == 1
    query, key, value = (x if x[0].is_contiguous() else x.contiguous() for x in (query, key, value))
    (rows, heads, dim), kv_heads, page = query.shape, key.shape[1], cache.shape[2]
    reach = min(table.shape[1] * page, window or _NO_WINDOW)
    parts = min(triton.next_power_of_2(max(min(_PROGRAMS // (rows * kv_heads), reach // _FEWEST_KEYS), 1)), 32)
    results = out = query.new_empty(query.shape)
    log_norm = None
    if parts > 1:
        results, log_norm = (out.new_empty(rows, parts, heads, n, dtype=torch.float32) for n in (dim, 1))
    tensors = (query, key, value, cache[0], cache[1], table, positions.contiguous(), sinks, results, log_norm)
    strides = (x.stride(0) for x in (query, key, value, table))
    shape = kernel_shape(heads, kv_heads, dim, page, query.dtype)
    attention_kernel[(rows, kv_heads, parts)](*tensors, *strides, scale, window or _NO_WINDOW, softcap, **shape)
    if parts > 1:
        combine_kernel[(rows, heads)](results, log_norm, out, parts, dim, shape["BLOCK_DIM"])
    return out
