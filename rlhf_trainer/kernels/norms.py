"""RMS normalisation in one pass with what comes before and after it: a residual sum, and RoPE."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 2048  # values that a program holds at a time
_MOST_PROGRAMS = 1024  # in the backward pass, where each leaves a row of the weight's gradient


@triton.jit
def _swapped(DIM: tl.constexpr, BLOCK_DIM: tl.constexpr):
    """RoPE pairs the two halves of a head."""
    return ((tl.arange(0, BLOCK_DIM) + DIM // 2) % DIM)[None, :]


@triton.jit
def _load(cells, inside):
    return tl.load(cells, mask=inside, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["count"])
def forward_kernel(
    x,
    residual,
    weight,
    cos,
    sin,
    out,
    total,
    count,
    token_stride,
    eps,
    offset,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    ROWS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK_DIM)[None, :]
    others = _swapped(DIM, BLOCK_DIM)
    inside = (rows < count) & (columns < DIM)
    x += rows // HEADS * token_stride + rows % HEADS * DIM
    values = _load(x + columns, inside)
    if residual is not None:
        rounded = (values + _load(residual + rows * DIM + columns, inside)).to(total.dtype.element_ty)
        tl.store(total + rows * DIM + columns, rounded, mask=inside)
        values = rounded.to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / DIM + eps)
        values *= scale * (_load(weight + columns, columns < DIM) + offset)
    if cos is not None:
        partners, angles = _load(x + others, inside), rows // HEADS * DIM + columns
        if weight is not None:
            partners *= scale * (_load(weight + others, columns < DIM) + offset)
        partners = tl.where(columns < DIM // 2, -partners, partners)
        values = values * _load(cos + angles, inside) + partners * _load(sin + angles, inside)
    tl.store(out + rows * DIM + columns, values, mask=inside)


@triton.jit(do_not_specialize=["count"])
def backward_kernel(
    x,
    weight,
    cos,
    sin,
    d_out,
    d_total,
    d_x,
    d_weight,
    count,
    token_stride,
    eps,
    offset,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    ROWS: tl.constexpr,
):
    columns = tl.arange(0, BLOCK_DIM)[None, :]
    others = _swapped(DIM, BLOCK_DIM)
    weight_sums = tl.zeros((ROWS, BLOCK_DIM), tl.float32)
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        rows = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        inside, cells = (rows < count) & (columns < DIM), rows * DIM + columns
        gradient = _load(d_out + cells, inside)
        if cos is not None:
            angles = rows // HEADS * DIM
            partners = _load(d_out + rows * DIM + others, inside) * _load(sin + angles + others, inside)
            gradient *= _load(cos + angles + columns, inside)
            gradient += tl.where(columns < DIM // 2, partners, -partners)
        if weight is not None:
            values = _load(x + rows // HEADS * token_stride + rows % HEADS * DIM + columns, inside)
            scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / DIM + eps)
            values *= scale
            weight_sums += gradient * values
            gradient *= _load(weight + columns, columns < DIM) + offset
            gradient = scale * (gradient - values * (tl.sum(gradient * values, 1, keep_dims=True) / DIM))
        if d_total is not None:
            gradient += _load(d_total + cells, inside)
        tl.store(d_x + cells, gradient, mask=inside)
    if d_weight is not None:
        tl.store(d_weight + tl.program_id(0) * DIM + columns, tl.sum(weight_sums, 0, keep_dims=True), columns < DIM)


def kernel_shape(heads: int, dim: int) -> dict[str, int]:
    block = triton.next_power_of_2(dim)
    warps = min(max(block // 512, 4), 16)
    return {"HEADS": heads, "DIM": dim, "BLOCK_DIM": block, "ROWS": max(_TILE // block, 1), "num_warps": warps}


def normalize(
    x: Tensor,
    weight: Tensor | None,
    eps: float = 0.0,
    offset: float = 0.0,
    *,
    residual: Tensor | None = None,
    rotation: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`x + residual` at unit size, times `weight + offset`, and rotated; then that sum, if there is a residual.

    Without a weight nothing is scaled. `rotation` is RoPE's cosines and sines for `x` of [1, tokens, heads, dim].
    """
    assert residual is None or rotation is None
    cos, sin = (None, None) if rotation is None else (part.contiguous() for part in rotation)
    return _Normalize.apply(x, residual, weight, cos, sin, eps, offset)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Any, weight: Any, cos: Any, sin: Any, *numbers: float) -> Any:
        heads, dim = x.shape[-2] if x.dim() == 4 else 1, x.shape[-1]
        out, total = x.new_empty(x.shape), None
        x = x.reshape(-1, heads * dim)  # a part of a joined product stays where it is
        x = x if x.stride(1) == 1 else x.contiguous()
        if residual is not None:
            residual, total = residual.contiguous(), torch.empty_like(out)
        shape, count = kernel_shape(heads, dim), len(x) * heads
        tensors = (x, residual, weight, cos, sin, out, total)
        forward_kernel[(triton.cdiv(count, shape["ROWS"]),)](*tensors, count, x.stride(0), *numbers, **shape)
        normed, stride = (x, x.stride(0)) if total is None else (total, heads * dim)
        ctx.save_for_backward(None if weight is None else normed, weight, cos, sin)
        ctx.numbers, ctx.shape = (count, stride, *numbers), shape
        return out, total

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_total: Tensor | None) -> tuple[Tensor | None, ...]:
        programs = min(triton.cdiv(ctx.numbers[0], ctx.shape["ROWS"]), _MOST_PROGRAMS)
        d_x = d_out.new_empty(d_out.shape)
        parts = d_x.new_empty(programs, d_x.shape[-1], dtype=torch.float32) if ctx.needs_input_grad[2] else None
        upstream = d_out.contiguous(), None if d_total is None else d_total.contiguous()
        backward_kernel[(programs,)](*ctx.saved_tensors, *upstream, d_x, parts, *ctx.numbers, **ctx.shape)
        return d_x, None if d_total is None else d_x, None if parts is None else parts.sum(0), None, None, None, None
