"""An MLP's `activation(gate) * up` in one pass. The backward pass computes the activation again."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024


@triton.jit
def gate_kernel(gate, up, out, d_out, d_up, width, gate_stride, up_stride, GELU: tl.constexpr, BLOCK: tl.constexpr):
    """`out` gets the product, or with `d_out` the gate's gradient."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, cells = columns < width, row * width + columns
    g = tl.load(gate + row * gate_stride + columns, mask=inside, other=0.0).to(tl.float32)
    u = tl.load(up + row * up_stride + columns, mask=inside, other=0.0).to(tl.float32)
    inner, slope = g, 1.0
    if GELU:  # its tanh form is also g * sigmoid(inner)
        inner, slope = 1.5957691216057308 * g * (1 + 0.044715 * g * g), 1.5957691216057308 * (1 + 0.134145 * g * g)
    share = tl.sigmoid(inner)
    if d_out is None:
        tl.store(out + cells, g * share * u, mask=inside)
    else:
        upstream = tl.load(d_out + cells, mask=inside, other=0.0).to(tl.float32)
        tl.store(out + cells, upstream * u * share * (1 + g * (1 - share) * slope), mask=inside)
        tl.store(d_up + cells, upstream * g * share, mask=inside)


def _launch(gate: Tensor, up: Tensor, *outputs: Tensor | None, gelu: bool) -> None:
    gate, up = (x.reshape(-1, x.shape[-1]) for x in (gate, up))
    assert gate.stride(1) == up.stride(1) == 1
    rows, width = gate.shape
    gate_kernel[(rows, triton.cdiv(width, BLOCK))](gate, up, *outputs, width, gate.stride(0), up.stride(0), gelu, BLOCK)


class Gate(torch.autograd.Function):
    """The activation is SiLU, or else the tanh form of GELU."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
        out = gate.new_empty(gate.shape)
        _launch(gate, up, out, None, None, gelu=gelu)
        ctx.save_for_backward(gate, up)
        ctx.gelu = gelu
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, None]:
        gate, up = ctx.saved_tensors
        d_gate, d_up = gate.new_empty(gate.shape), up.new_empty(up.shape)
        _launch(gate, up, d_gate, d_out.contiguous(), d_up, gelu=ctx.gelu)
        return d_gate, d_up, None
