"""The fast paths inside the models, on the CPU, where Triton interprets."""

from dataclasses import replace

import numpy as np
import pytest
from torch.testing import assert_close

from rlhf_trainer.generation import paged_runner
from rlhf_trainer.generation.engine import Engine
from rlhf_trainer.generation.graphs import NoHostReads
from rlhf_trainer.generation.pages import PAGE, SCRATCH_PAGE, PagedCache
from rlhf_trainer.generation.sampler import Sampling
from rlhf_trainer.generation.scheduler import Stops
from rlhf_trainer.kernels.paths import PORTABLE, FastPaths
from rlhf_trainer.models import flash
from rlhf_trainer.parallel.mesh import Mesh, open_mesh
from rlhf_trainer.types import Request
from tests.generation.test_generation import assert_same
from tests.kernels.helpers import ALL, PROMPTS, REQUESTS, TERM, generate, gradient, load, make_engine, microbatch
from tests.support.models import ARCHITECTURES


class Uncaptured:
    """Runs each step afresh, under the rules of a graph: padded batches, and nothing read on the host."""

    def __init__(self, device):
        pass

    def run(self, step, key):
        with NoHostReads():
            step()


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    monkeypatch.setattr(paged_runner, "Graphs", Uncaptured)
    monkeypatch.setattr(paged_runner, "_SMALLEST_BATCH", 2)


@pytest.mark.parametrize("arch", ["mistral", "qwen3", "gpt_neox", "gemma3_text", "gemma2", "gpt_oss", "qwen3_next"])
def test_training_gets_the_same_statistics_and_gradient(tiny_model, arch):
    ours, theirs = (load(tiny_model(arch), Mesh(), fast=fast) for fast in (ALL, PORTABLE))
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
    ours, theirs = (generate(make_engine(load(folder, Mesh(), fast=fast))) for fast in (ALL, PORTABLE))
    assert_same(ours, theirs)
    assert [c.finish_reason for c in ours] == [c.finish_reason for c in theirs]
    assert all(np.array_equal(one.routes, other.routes) for one, other in zip(ours, theirs, strict=True))


def test_a_small_cache_keeps_its_budget_and_new_weights_are_used(tiny_model, monkeypatch):
    caches = []
    monkeypatch.setattr(paged_runner, "PagedCache", lambda pages: caches.append(PagedCache(pages)) or caches[-1])
    monkeypatch.setattr(PagedCache, "clear", lambda _: None)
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
    first, second = cache.reserve([], 2 * PAGE + 3, 2)
    cache.grow(second, 1)
    assert first[:2] == second[:2] and len({*first, *second} - {SCRATCH_PAGE}) == 5 and cache.free_pages == 4
    cache.release(first)
    assert not set(cache.reserve([], 5 * PAGE, 1)[0]) & set(second)
    cache.release(second)
    assert cache.free_pages == 4


def test_evicted_sequences_go_on_with_the_same_tokens_and_routes(tiny_model, monkeypatch):
    evicted, evict = [], paged_runner.PagedRunner.evict
    monkeypatch.setattr(paged_runner.PagedRunner, "evict", lambda self: evicted.append(evict(self)) or evicted[-1])
    monkeypatch.setattr(paged_runner, "_HEADROOM", paged_runner.STEPS_PER_SYNC)
    folder, requests = tiny_model("mixtral", num_hidden_layers=1), [Request(i, PROMPTS[2], 20, i) for i in range(3)]
    ours, theirs = (
        generate(Engine(load(folder, Mesh(), fast=fast), Stops((), (), str), 4 * PAGE), requests=requests)
        for fast in (FastPaths(paged_cache=True), PORTABLE)
    )
    assert any(evicted)
    assert_same(ours, theirs)
    assert all(np.array_equal(one.routes, other.routes) for one, other in zip(ours, theirs, strict=True))


def test_a_kept_engine_uses_new_weights_at_the_old_addresses_and_captures_nothing_new(tiny_model, monkeypatch):
    graphs = []  # for each step: which graph, and where the weights were

    class Noting(Uncaptured):
        def run(self, step, key):
            graphs.append((self, key, *(p.data_ptr() for p in engines[0]._model.network.parameters())))
            step()

    monkeypatch.setattr(paged_runner, "Graphs", Noting)
    fast = FastPaths(layer_kernels=True, paged_cache=True, cuda_graphs=True)
    actors = [load(tiny_model("qwen2", num_hidden_layers=1), Mesh(), fast=paths) for paths in (fast, PORTABLE)]
    engines = [make_engine(actor, kept_tokens=10_000) for actor in actors]
    assert_same(*(generate(engine, requests=[replace(r, max_new_tokens=2) for r in REQUESTS]) for engine in engines))
    first = set(graphs)
    for actor in actors:
        actor.update([TERM], lr=0.01)
    assert_same(*(generate(engine, requests=REQUESTS[1:2]) for engine in engines))
    assert set(graphs) == first and len(first) == 3


def _generate_on_two_ranks(folder):
    with open_mesh(2, 120) as mesh:
        fast = replace(ALL, cuda_graphs=False)
        return generate(make_engine(load(folder, mesh, fast=fast)))


def test_tensor_parallel_paged_generation(ranks, tiny_model):
    folder = tiny_model("qwen2")  # its one KV head is copied, and the ranks get three query heads and two
    for completions in ranks.run(2, _generate_on_two_ranks, folder):
        assert_same(completions, generate(make_engine(load(folder, Mesh()))))
