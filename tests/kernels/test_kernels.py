"""The Triton kernels against plain torch: on a GPU if one is visible, and else in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from rlhf_trainer.generation import sampler
from rlhf_trainer.kernels import attention, decoding, gates, head, norms, sampling, thresholds
from rlhf_trainer.models.attention import PackedAttention
from rlhf_trainer.models.flash import FlashAttention
from rlhf_trainer.packing import Segment
from rlhf_trainer.parallel import vocab
from rlhf_trainer.parallel.mesh import Axis

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTHS = [1, 263, 2 * head.BLOCK + 5]


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


@pytest.mark.parametrize("width", WIDTHS)
def test_row_statistics_and_gradient(width):
    logits = 5 * noise(5, width) + torch.linspace(-200, -190, width, device=DEVICE)  # the peak keeps rising
    labels = torch.tensor([0, width // 2, width - 1, -1, width], device=DEVICE)
    assert_close(head.row_statistics(logits, labels), vocab.row_statistics(logits, labels), rtol=1e-5, atol=1e-5)
    rest = (labels, logits.logsumexp(1), noise(5, 2, seed=1).abs()[:, 1], noise(2, 5, seed=2).T, torch.float32)
    assert_close(head.logit_gradient_(logits.clone(), *rest), vocab.logit_gradient_(logits.clone(), *rest))


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(("noisy", "floored"), [(True, False), (True, True), (False, False)])
def test_the_sampler_draws_the_same_tokens(width, noisy, floored):
    logits, rows = noise(6, width).round(), torch.arange(6, device=DEVICE)  # rounded, so that greedy meets ties
    keys = sampler.row_keys(rows * (2**60 + 977), rows) if noisy else None
    floor = (logits.amax(1) + 1 - rows) if floored else None  # the first row has no candidate on this shard
    ours, theirs = (module.best_candidates(logits, keys, 150_000, floor) for module in (sampling, sampler))
    assert ours[1].tolist() == theirs[1].tolist()
    assert_close(ours, theirs, rtol=1e-5, atol=1e-5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_broken_logits_give_a_valid_id_and_no_log_prob():
    logits = noise(2, 263)
    logits[0], logits[1, 7] = torch.nan, torch.inf
    _, ids, _, _, mass = sampling.best_candidates(logits, None, 0, None)
    assert all(0 <= token < 263 for token in ids.tolist()) and mass.isnan().all()


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(2, 2, 4), (6, 2, 24), (17, 1, 128)])
@pytest.mark.parametrize(("window", "fewest_keys"), [(None, 256), (1, 256), (70, 256), (None, 32), (100, 32)])
def test_paged_attention(heads, kv_heads, dim, window, fewest_keys, monkeypatch):
    monkeypatch.setattr(decoding, "_FEWEST_KEYS", fewest_keys)  # the fewer, the more programs share a context
    positions, page = [0, 16, 95, 143], 16
    keys, values = noise(2, 4, 144, kv_heads, dim)
    query = noise(4, heads, dim, seed=1)
    table = torch.randperm(40, generator=torch.Generator().manual_seed(0)).view(4, 10).to(DEVICE)[:, 1:]

    def cache_of(lengths):
        cache = torch.full((2, 40, page, kv_heads, dim), torch.nan, device=DEVICE)
        for row, length in enumerate(lengths):
            t = torch.arange(length, device=DEVICE)
            cache[:, table[row, t // page], t % page] = torch.stack([keys[row, t], values[row, t]])
        return cache

    cache, at = cache_of(positions), torch.tensor(positions, device=DEVICE)
    new = keys[range(4), at], values[range(4), at]
    output = decoding.paged_attention_(query, *new, cache, table, at, 0.2, window)
    assert_close(cache, cache_of([position + 1 for position in positions]), equal_nan=True, rtol=0, atol=0)
    for row, position in enumerate(positions):
        seen = slice(max(position + 1 - (window or 999), 0), position + 1)
        k, v = (x[row, seen].repeat_interleave(heads // kv_heads, dim=1) for x in (keys, values))
        weights = (0.2 * torch.einsum("hd,khd->hk", query[row], k)).softmax(1)
        assert_close(output[row], torch.einsum("hk,khd->hd", weights, v), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("width", [1, 263, 2**14 + 5])
@pytest.mark.parametrize("search", [thresholds.threshold, sampler.threshold])
def test_thresholds_are_those_of_a_sort(width, search):
    logits, whole = 3 * noise(2, width), vocab.Vocabulary(Axis(), width, 0)
    logits[1] = logits[1].round() - 20.5  # all negative, with many ties
    falling, k = logits.sort(descending=True).values, min(width, 40)
    assert search(logits, None, None, k, whole).equal(falling[:, k - 1])
    for floor in (None, falling[:, k - 1].clone()):
        allowed = falling if floor is None else falling.masked_fill(falling < floor[:, None], -torch.inf)
        needed = (allowed.double().softmax(1).cumsum(1) < 0.8).sum(1, keepdim=True)
        assert search(logits, logits.amax(1), floor, 0.8, whole).equal(falling.gather(1, needed)[:, 0])


def assert_same_function(ours, theirs, *inputs):
    results = []
    for function in (ours, theirs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        output = function(*leaves)
        results.append([output, *torch.autograd.grad(output, leaves, noise(*output.shape, seed=9))])
    assert_close(*results, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("window", "softcap", "sinks"), [(None, None, False), (1, None, False), (70, None, True), (None, 1.5, True)]
)
@pytest.mark.parametrize(
    "segments",
    [
        [Segment(0, 1)],
        [Segment(0, 2), Segment(2, 70), Segment(72, 1, 2, 70), Segment(73, 140, 2, 70), Segment(213, 150)],
    ],
)
def test_flash_attention_is_packed_attention(segments, window, softcap, sinks):
    inputs = noise(sum(segment.length for segment in segments), 8, 24).split([4, 2, 2], dim=1)

    def attend(kind):
        layout = kind(segments, torch.device(DEVICE))
        return lambda query, key, value, *more: layout(0, query, key, value, 0.3, window, softcap, *more)

    assert_same_function(attend(FlashAttention), attend(PackedAttention), *inputs, *[noise(4, seed=1)] * sinks)


@pytest.mark.parametrize(("tokens", "dim"), [(1, 8), (70, 36), (3, 2100)])
def test_a_norm_with_its_residual(tokens, dim, monkeypatch):
    monkeypatch.setattr(norms, "_MOST_PROGRAMS", 2)
    assert_same_function(
        lambda x, residual, weight: torch.stack(norms.normalize(x, weight, 0.1, 1.0, residual=residual)),
        lambda x, residual, weight: torch.stack([F.rms_norm(x + residual, [dim], weight + 1, 0.1), x + residual]),
        *noise(2, 1, tokens, dim),
        noise(dim, seed=1),
    )


@pytest.mark.parametrize("dim", [6, 128])
@pytest.mark.parametrize("normed", [False, True])
def test_rope_with_the_norm_of_a_head(dim, normed):
    rotation = tuple(noise(2, 1, 7, dim, seed=2))

    def plain(x, *weight):
        x = F.rms_norm(x, [dim], *weight, 0.1) if weight else x
        return apply_rotary_pos_emb(x, x, *rotation, unsqueeze_dim=2)[0]

    def fused(x, weight=None):
        return norms.normalize(x, weight, 0.1, rotation=rotation)[0]

    assert_same_function(fused, plain, noise(1, 7, 5, dim)[:, :, 1:4], *[noise(dim, seed=1)] * normed)


@pytest.mark.parametrize("gelu", [False, True])
def test_the_gate(gelu):
    assert_same_function(
        lambda both: gates.Gate.apply(*both.chunk(2, -1), gelu),
        lambda both: (
            (F.gelu(both[..., :1030], approximate="tanh") if gelu else F.silu(both[..., :1030])) * both[..., 1030:]
        ),
        3 * noise(1, 3, 2060),
    )


def test_every_kernel_compiles_for_sm_90(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.kernels.compile"]
    built = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert built.returncode == 0, built.stderr
    modules = (attention, decoding, gates, head, norms, sampling, thresholds)
    kernels = {name for module in modules for name in vars(module) if name.endswith("_kernel")}
    assert set(built.stdout.split()) == kernels
