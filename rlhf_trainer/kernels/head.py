"""The head's row statistics and logit gradient, each in one pass over a chunk's logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 4096


@triton.jit
def statistics_kernel(logits, labels, out, rows, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    logits += row * width
    peak = tl.load(logits)
    mass = tl.zeros((), tl.float32)
    moment = tl.zeros((), tl.float32)
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        inside = columns < width
        z = tl.load(logits + columns, mask=inside, other=float("-inf"))
        higher = tl.maximum(peak, tl.max(z, 0))
        shift = peak - higher
        shifted = z - higher
        weights = tl.exp(shifted)
        moment = (moment + mass * shift) * tl.exp(shift) + tl.sum(weights * tl.where(inside, shifted, 0.0), 0)
        mass = mass * tl.exp(shift) + tl.sum(weights, 0)
        peak = higher
    label = tl.load(labels + row)
    tl.store(out + row, peak)
    tl.store(out + rows + row, mass)
    tl.store(out + 2 * rows + row, moment)
    tl.store(out + 3 * rows + row, tl.load(logits + label, mask=(label >= 0) & (label < width), other=0.0))


@triton.jit
def gradient_kernel(logits, labels, log_norm, entropy, upstream, out, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    cells = row * width + columns
    d_logp = tl.load(upstream + 2 * row)
    d_entropy = tl.load(upstream + 2 * row + 1)
    logp = tl.where(inside, tl.load(logits + cells, mask=inside) - tl.load(log_norm + row), 0.0)
    gradient = -tl.exp(logp) * (d_logp + d_entropy * (logp + tl.load(entropy + row)))
    tl.store(out + cells, gradient + tl.where(columns == tl.load(labels + row), d_logp, 0.0), mask=inside)


def row_statistics(logits: Tensor, labels: Tensor) -> Tensor:
    """As in `parallel.vocab`."""
    assert logits.dtype == torch.float32 and logits.is_contiguous()
    rows, width = logits.shape
    out = logits.new_empty(4, rows)
    statistics_kernel[(rows,)](logits, labels.contiguous(), out, rows, width, BLOCK=BLOCK, num_warps=8)
    return out


def logit_gradient_(
    logits: Tensor, labels: Tensor, log_norm: Tensor, entropy: Tensor, upstream: Tensor, dtype: torch.dtype
) -> Tensor:
    """As in `parallel.vocab`."""
    assert logits.dtype == torch.float32 and logits.is_contiguous()
    rows, width = logits.shape
    for_each_row = (tensor.contiguous() for tensor in (labels, log_norm, entropy, upstream))
    out = logits if dtype == logits.dtype else torch.empty_like(logits, dtype=dtype)
    gradient_kernel[(rows, triton.cdiv(width, BLOCK))](logits, *for_each_row, out, width, BLOCK=BLOCK, num_warps=8)
    return out
