"""Attention of one new token in each sequence over a paged cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_NO_WINDOW = 2**30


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
    """One program serves all query heads of one KV head, so the cache is read once."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    table += row * table_stride
    position = tl.load(positions + row).to(tl.int32)
    dims = tl.arange(0, BLOCK_DIM)
    in_dim = dims < DIM
    members = tl.arange(0, BLOCK_GROUP)
    query_cells = ((row * KV_HEADS + head) * GROUP + members[:, None]) * DIM + dims[None, :]
    in_query = (members[:, None] < GROUP) & in_dim[None, :]
    q = tl.load(query + query_cells, mask=in_query, other=0.0)

    new_key = tl.load(key + (row * KV_HEADS + head) * DIM + dims, mask=in_dim, other=0.0)
    new_value = tl.load(value + (row * KV_HEADS + head) * DIM + dims, mask=in_dim, other=0.0)
    slot = tl.load(table + position // PAGE) * PAGE + position % PAGE
    tl.store(keys + (slot * KV_HEADS + head) * DIM + dims, new_key, mask=in_dim)
    tl.store(values + (slot * KV_HEADS + head) * DIM + dims, new_value, mask=in_dim)

    # The running softmax starts from the new token, so the loop never reads what was just stored.
    peak = _capped(tl.sum(q.to(tl.float32) * new_key.to(tl.float32)[None, :], 1) * scale, softcap)
    mass = tl.full((BLOCK_GROUP,), 1.0, tl.float32)
    total = tl.zeros((BLOCK_GROUP, BLOCK_DIM), tl.float32) + new_value.to(tl.float32)[None, :]
    for first in range(tl.maximum(position + 1 - window, 0), position, BLOCK_KEYS):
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
        mass += tl.exp(tl.load(sinks + head * GROUP + members, mask=members < GROUP, other=0.0).to(tl.float32) - peak)
    tl.store(out + query_cells, (total / mass[:, None]).to(q.dtype), mask=in_query)


def kernel_shape(heads: int, kv_heads: int, dim: int, page: int, dtype: torch.dtype) -> dict[str, int]:
    """`tl.dot` takes powers of two from 16 up. A block of keys is kept to 16 KiB of shared memory."""
    group, block_dim = heads // kv_heads, max(triton.next_power_of_2(dim), 16)
    return {
        "KV_HEADS": kv_heads,
        "GROUP": group,
        "DIM": dim,
        "PAGE": page,
        "BLOCK_GROUP": max(triton.next_power_of_2(group), 16),
        "BLOCK_DIM": block_dim,
        "BLOCK_KEYS": min(max(2**14 // (block_dim * dtype.itemsize), 16), 64),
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
    query, key, value, positions = (tensor.contiguous() for tensor in (query, key, value, positions))
    rows, heads, dim = query.shape
    out = torch.empty_like(query)
    tensors = (query, key, value, cache[0], cache[1], table, positions, sinks, out)
    shape = kernel_shape(heads, key.shape[1], dim, cache.shape[2], query.dtype)
    attention_kernel[(rows, key.shape[1])](*tensors, table.stride(0), scale, window or _NO_WINDOW, softcap, **shape)
    return out
