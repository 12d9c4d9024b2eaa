"""The fast paths inside the models, on the CPU: Triton interprets, and plain torch stands in for flash attention."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from rlhf_trainer.generation import paged_runner
from rlhf_trainer.generation.graphs import NoHostReads
from rlhf_trainer.generation.pages import PAGE, SCRATCH_PAGE, PagedCache
from rlhf_trainer.generation.sampler import Sampling
from rlhf_trainer.kernels.paths import PORTABLE, FastPaths
from rlhf_trainer.models import flash
from rlhf_trainer.models.attention import PackedAttention
from rlhf_trainer.packing import Segment
from rlhf_trainer.parallel.mesh import Mesh, open_mesh
from tests.generation.test_generation import assert_same
from tests.kernels.helpers import REQUESTS, TERM, generate, gradient, load, make_engine, microbatch, plain_varlen
from tests.support.models import ARCHITECTURES

FAST = FastPaths(head_kernels=True, flash_attention=True, sampling_kernel=True, paged_cache=True, cuda_graphs=True)


class Uncaptured:
    """Runs each step afresh, under the rules of a graph: padded batches, and nothing read on the host."""

    def __init__(self, device):
        pass

    def run(self, step, rows):
        with NoHostReads():
            step(rows)


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    monkeypatch.setattr(flash, "varlen_attn", plain_varlen)
    monkeypatch.setattr(paged_runner, "Graphs", Uncaptured)
    monkeypatch.setattr(paged_runner, "_SMALLEST_BATCH", 2)


@pytest.mark.parametrize("window", [None, 1, 4, 11, 12])
@pytest.mark.parametrize(
    "segments",
    [
        [Segment(0, 1)],
        [Segment(0, 12), Segment(12, 1), Segment(13, 6)],
        [Segment(0, 2), Segment(2, 5), Segment(7, 1, 2, 5), Segment(8, 7, 2, 5), Segment(15, 3)],
    ],
)
def test_flash_attention_is_packed_attention(segments, window):
    tokens = sum(segment.length for segment in segments)
    values = torch.randn(tokens, 16, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    *inputs, upstream = values.requires_grad_().split([6, 2, 2, 6], dim=1)
    ours, theirs = (
        kind(segments, values.device)(0, *inputs, 0.3, window) for kind in (flash.FlashAttention, PackedAttention)
    )
    assert_close(ours, theirs)
    assert_close(torch.autograd.grad(ours, inputs, upstream), torch.autograd.grad(theirs, inputs, upstream))


@pytest.mark.parametrize("arch", ["mistral", "gpt_neox", "gemma2", "gpt_oss", "qwen3_next"])
def test_training_gets_the_same_statistics_and_gradient(tiny_model, arch):
    ours, theirs = (load(tiny_model(arch), Mesh(), fast=fast) for fast in (FAST, PORTABLE))
    assert ours.network.head.vocab.fast.head_kernels
    assert ours.network.packed_attention is flash.FlashAttention
    assert_close(microbatch(ours), microbatch(theirs), rtol=1e-4, atol=1e-4)
    assert_close(gradient(ours), gradient(theirs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("arch", [*ARCHITECTURES, "gpt_oss", "deepseek_v3", "qwen3_next"])
def test_a_microbatch_reads_nothing_on_the_host(tiny_model, arch):
    actor = load(tiny_model(arch), Mesh())
    with NoHostReads():
        stats = microbatch(actor)
        with pytest.raises(RuntimeError, match="on the host"):
            bool(stats[0, 0] > 0)


@pytest.mark.parametrize("arch", [*ARCHITECTURES, "gemma2", "gpt_oss", "deepseek_v3"])
def test_paged_generation_is_row_generation(tiny_model, arch):
    one_will_do = arch in ARCHITECTURES and arch != "mistral"
    folder = tiny_model(arch, num_hidden_layers=1) if one_will_do else tiny_model(arch)  # the interpreter is slow
    ours, theirs = (generate(make_engine(load(folder, Mesh(), fast=fast))) for fast in (FAST, PORTABLE))
    assert_same(ours, theirs)
    assert [c.finish_reason for c in ours] == [c.finish_reason for c in theirs]
    assert all(np.array_equal(one.routes, other.routes) for one, other in zip(ours, theirs, strict=True))


def test_a_small_cache_keeps_its_budget_and_new_weights_are_used(tiny_model, monkeypatch):
    caches = []
    monkeypatch.setattr(paged_runner, "PagedCache", lambda pages: caches.append(PagedCache(pages)) or caches[-1])
    actors = [load(tiny_model("qwen2"), Mesh(), fast=fast) for fast in (FastPaths(paged_cache=True), PORTABLE)]
    engines = [make_engine(actor, cache_tokens=7 * PAGE) for actor in actors]
    sampling = Sampling(0.9, top_k=40, top_p=0.9)
    assert_same(*(generate(engine, sampling, REQUESTS[1:3]) for engine in engines))
    for actor in actors:
        actor.update([TERM], lr=0.01)
    assert_same(*(generate(engine, sampling) for engine in engines))
    assert caches[-1].free_pages == 6 and [layer.shape[1] for layer in caches[-1]._layers.values()] == [7, 7]


def test_a_group_shares_its_full_prompt_pages_until_its_last_stream_ends():
    cache = PagedCache(9)
    first, second = cache.reserve(2 * PAGE + 3, [3 * PAGE, 3 * PAGE + 1])
    assert first[:2] == second[:2] and len({*first, *second} - {SCRATCH_PAGE}) == 5 and cache.free_pages == 4
    cache.release(first)
    assert not set(cache.reserve(0, [5 * PAGE])[0]) & set(second)
    cache.release(second)
    assert cache.free_pages == 4


def _generate_on_two_ranks(folder):
    with open_mesh(2, 120) as mesh:
        fast = FastPaths(sampling_kernel=True, paged_cache=True)
        return generate(make_engine(load(folder, mesh, fast=fast)))


def test_tensor_parallel_paged_generation(ranks, tiny_model):
    folder = tiny_model("qwen2")  # its one KV head is copied, and the ranks get three query heads and two
    for completions in ranks.run(2, _generate_on_two_ranks, folder):
        assert_same(completions, generate(make_engine(load(folder, Mesh()))))
