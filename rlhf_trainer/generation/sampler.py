"""Sampling over vocabulary shards, by Gumbel-max with noise that is a hash of (request, position, token id).

So a token never depends on the rank, the shard boundaries or the rest of the batch.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf_trainer.parallel.vocab import Vocabulary

_RADIX_BITS = 11  # so the 32 bits of a threshold take three rounds
_BLOCKS = 4  # of columns, since a histogram's temporaries take several times the memory of its logits


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 is greedy
    top_k: int | None = None
    top_p: float = 1.0

    @property
    def logprob_temperature(self) -> float:
        return self.temperature or 1.0

    @property
    def narrows(self) -> bool:
        return self.temperature > 0 and (self.top_k is not None or self.top_p < 1)


def _mix_(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finalizer, on wrapping int32; the masks make the shifts unsigned."""
    x ^= (x >> 16).bitwise_and_(0xFFFF)
    x *= 0x85EBCA6B - 2**32
    x ^= (x >> 13).bitwise_and_(0x7FFFF)
    x *= 0xC2B2AE35 - 2**32
    x ^= (x >> 16).bitwise_and_(0xFFFF)
    return x


def row_keys(seeds: Tensor, positions: Tensor) -> Tensor:
    """[rows, 2] int32, from int64 seeds and the position of the token to draw."""
    halves = torch.stack([seeds, seeds >> 32], dim=1).int()
    return _mix_(halves + _mix_(halves.flip(1) ^ positions.int()[:, None]))


def gumbel_noise(keys: Tensor, start: int, width: int) -> Tensor:
    """[rows, width] for the token ids from `start` on."""
    ids = torch.arange(start, start + width, dtype=torch.int32, device=keys.device)
    bits = _mix_(_mix_(ids ^ keys[:, :1]).add_(keys[:, 1:])).bitwise_and_(0x7FFFFFFF)
    # Small uniforms give the large noise, where float32 keeps all 31 bits: rare tokens keep their true chance.
    uniform = bits.float().add_(0.5).mul_(2.0**-31).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def best_candidates(logits: Tensor, keys: Tensor | None, start: int, floor: Tensor | None) -> Tensor:
    """[5, rows]: this shard's best noisy score, its id and its logit; then the largest logit and Σ exp(z − largest).

    Logits under `floor` cannot win. Without `keys` there is no noise.
    """
    scores = logits if keys is None else gumbel_noise(keys, start, logits.shape[1]).add_(logits)
    if floor is not None:
        scores = scores.masked_fill(logits < floor[:, None], -torch.inf)
    best, column = scores.max(-1)
    peak = logits.amax(-1)
    mass = (logits - peak[:, None]).exp_().sum(-1)
    return torch.stack([best, (column + start).float(), logits.gather(1, column[:, None])[:, 0], peak, mass])


def sample(logits: Tensor, keys: Tensor, sampling: Sampling, vocab: Vocabulary) -> tuple[Tensor, Tensor]:
    """Token ids, and their log-probs under the distribution before top-k and top-p."""
    floor = _lowest_allowed(logits, sampling, vocab) if sampling.narrows else None
    candidates = best_candidates
    if vocab.fast.sampling_kernel:
        from rlhf_trainer.kernels import sampling as kernel

        candidates = kernel.best_candidates
    own = candidates(logits, keys if sampling.temperature > 0 else None, vocab.start, floor)
    best, ids, chosen, peak, mass = vocab.axis.gather(own).unbind(1)  # each [ranks, rows]
    winner = best.argmax(0, keepdim=True)
    return ids.gather(0, winner)[0].long(), chosen.gather(0, winner)[0] - (peak + mass.log()).logsumexp(0)


def _lowest_allowed(logits: Tensor, sampling: Sampling, vocab: Vocabulary) -> Tensor | None:
    """For each row, the smallest logit that top-k and then top-p keep. Ties are kept."""
    search, floor = threshold, None
    if vocab.fast.sampling_kernel:
        from rlhf_trainer.kernels import thresholds

        search = thresholds.threshold
    if sampling.top_k is not None and sampling.top_k < vocab.size:
        floor = search(logits, None, None, sampling.top_k, vocab)
    if sampling.top_p < 1:
        floor = search(logits, vocab.axis.max_(logits.amax(-1)), floor, sampling.top_p, vocab)
    return floor


def threshold(logits: Tensor, peak: Tensor | None, floor: Tensor | None, target: float, vocab: Vocabulary) -> Tensor:
    """For each row, the largest t for which `target` logits are at least t.

    With the rows' `peak`, `target` is a share of the probability that is left at or above `floor`.
    A radix search: the ranks sum histograms, so nothing is sorted or gathered.
    """
    bins = 2**_RADIX_BITS
    found: Tensor | None = None
    missing: Tensor | float = target
    for shift in (2 * _RADIX_BITS, _RADIX_BITS, 0):
        histogram = logits.new_zeros(len(logits), bins, dtype=torch.float64)
        first = -bins // 2 if found is None else found * bins  # the first bin's leading bits, which have a sign
        for block in logits.chunk(_BLOCKS, dim=1):
            weights = torch.ones_like(block) if peak is None else (block - peak[:, None]).exp_().nan_to_num_(0.0)
            if floor is not None:
                weights *= block >= floor[:, None]
            digits = (_ordered(block.view(torch.int32)) >> shift).sub_(first)
            weights *= (digits >> _RADIX_BITS) == 0
            histogram.scatter_add_(1, digits.bitwise_and_(bins - 1).long(), weights.double())
        from_here_up = vocab.axis.sum_(histogram).flip(1).cumsum(1).flip(1)
        if found is None and peak is not None:
            missing = target * from_here_up[:, :1]
        digit = ((from_here_up >= missing).sum(1, keepdim=True) - 1).clamp_(min=0)
        missing = missing - (from_here_up - histogram).gather(1, digit)
        found = first + digit.int()
    assert found is not None
    return _ordered(found[:, 0]).view(torch.float32)


def _ordered(bits: Tensor) -> Tensor:
    """From a float's bits to an integer that sorts as the float does, or back."""
    return (bits >> 31).bitwise_and_(0x7FFFFFFF).bitwise_xor_(bits)
