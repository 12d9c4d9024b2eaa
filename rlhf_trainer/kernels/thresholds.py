"""Top-k and top-p without a sort: a search that settles four bits of the lowest allowed logit in each pass."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 512
_PART = 2**14  # ids for each program of a row
_ROUNDS = 8


@triton.jit
def _ordered(bits):
    """From a float's bits to an integer that sorts as the float does, or back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit(do_not_specialize=["done"])
def search_kernel(logits, peak, floor, sums, out, width, amount, share, done, PARTS: tl.constexpr, BLOCK: tl.constexpr):
    """`sums` is [round, row, part, digit]: the weight at or above the bits found so far followed by that digit."""
    row, part, digits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, 16)
    sums += row * PARTS * 16
    a_round, cells = tl.num_programs(0) * PARTS * 16, tl.arange(0, PARTS)[:, None] * 16 + digits[None, :]
    found, wanted = tl.full((), -(2**31), tl.int32), tl.zeros((), tl.float32)
    for earlier in range(done):
        above = tl.sum(tl.load(sums + earlier * a_round + cells), 0)
        wanted = tl.where(earlier == 0, amount + share * tl.max(above, 0), wanted)
        found += tl.maximum(tl.sum((above >= wanted).to(tl.int32), 0) - 1, 0) << (28 - 4 * earlier)
    if out is not None:
        tl.store(out + row, _ordered(found).to(tl.float32, bitcast=True))
    else:
        bounds = found + (digits << (28 - 4 * done))
        totals = tl.zeros((16, BLOCK), tl.float32)
        for first in range(part * BLOCK, width, PARTS * BLOCK):
            columns = first + tl.arange(0, BLOCK)
            z = tl.load(logits + row * width + columns, mask=columns < width, other=float("-inf"))
            weights = (columns < width).to(tl.float32)
            if peak is not None:
                weights = tl.exp(z - tl.load(peak + row))
            if floor is not None:
                weights = tl.where(z < tl.load(floor + row), 0.0, weights)
            order = _ordered(z.to(tl.int32, bitcast=True))
            totals += tl.where(order[None, :] >= bounds[:, None], weights[None, :], 0.0)
        tl.store(sums + done * a_round + part * 16 + digits, tl.sum(totals, 1))


def threshold(logits: Tensor, peak: Tensor | None, floor: Tensor | None, target: float, vocab: Any) -> Tensor:
    """As in `generation.sampler`."""
    assert logits.dtype == torch.float32 and logits.is_contiguous()
    rows, width = logits.shape
    parts = triton.next_power_of_2(triton.cdiv(vocab.size, _PART))  # the same on all ranks, which add up their sums
    sums, out = logits.new_empty(_ROUNDS, rows, parts, 16), logits.new_empty(rows)
    goal = (float(target), 0.0) if peak is None else (0.0, target)
    for done in range(_ROUNDS):
        search_kernel[(rows, parts)](logits, peak, floor, sums, None, width, *goal, done, parts, BLOCK)
        vocab.axis.sum_(sums[done])
    search_kernel[(rows, 1)](logits, peak, floor, sums, out, width, *goal, _ROUNDS, parts, BLOCK)
    return out
