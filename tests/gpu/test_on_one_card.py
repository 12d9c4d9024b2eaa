"""What only a GPU can show. `make gpu-check` runs these, and the kernels' own tests."""

import math
from dataclasses import replace

import pytest
import torch

from rlhf_trainer import Config, train
from rlhf_trainer.generation.sampler import Sampling
from rlhf_trainer.kernels.paths import FastPaths
from rlhf_trainer.parallel.mesh import open_mesh
from rlhf_trainer.run.fast_paths import choose_fast_paths
from tests.generation.test_generation import assert_same
from tests.kernels.helpers import ALL, REQUESTS, TERM, generate, gradient, load, make_engine, microbatch
from tests.support.models import ARCHITECTURES, DENSE, HYBRIDS, MIXTURES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA; run `make gpu-check`")

ALL_IN_FLOAT32 = replace(ALL, flash_attention=False)


@pytest.fixture
def mesh():
    with open_mesh(1, 300) as opened:
        yield opened


@pytest.mark.parametrize("arch", [*ARCHITECTURES, *DENSE, *MIXTURES])
def test_every_probe_passes(mesh, tiny_model, arch):
    chosen, notes = choose_fast_paths(mesh, Config(model={"name": tiny_model(arch), "dtype": "bfloat16"}))
    assert chosen == ALL, notes


@pytest.mark.parametrize(
    ("arch", "sampling"), [("qwen3", Sampling(0.8)), ("mistral", Sampling(1.0, 40, 0.9)), ("gpt2", Sampling(0.0))]
)
@pytest.mark.parametrize("kept_tokens", [0, 10_000])
def test_graphs_draw_the_portable_tokens_before_and_after_an_update(mesh, tiny_model, arch, sampling, kept_tokens):
    actor = load(tiny_model(arch), mesh, fast=ALL_IN_FLOAT32)
    portable = load(tiny_model(arch), mesh)
    engines = make_engine(actor, kept_tokens=kept_tokens), make_engine(portable)
    # Enough sequences to shrink through several batch sizes.
    requests = [replace(REQUESTS[i // 8], id=i, seed=i) for i in range(40)]
    for _ in range(2):
        assert_same(*(generate(engine, sampling, requests) for engine in engines))
        portable.update([TERM], lr=0.01)
        for ours, theirs in zip(actor.network.parameters(), portable.network.parameters(), strict=True):
            ours.data = theirs.data.clone()  # at a new address


@pytest.mark.parametrize("arch", ["qwen3", "mistral", "gpt_neox", "gemma2"])
def test_a_fast_microbatch_is_as_near_to_float32_as_a_portable_one(mesh, tiny_model, arch):
    results = []
    for paths, dtype in ((FastPaths(), "float32"), (FastPaths(), "bfloat16"), (ALL, "bfloat16")):
        actor = load(tiny_model(arch), mesh, dtype, paths)
        results.append((microbatch(actor), gradient(actor)))
    for exact, portable, fast in zip(*results, strict=True):
        assert (fast - exact).norm() < 2 * (portable - exact).norm() < 0.2 * exact.norm()


@pytest.mark.parametrize("arch", ["qwen3", "gpt_oss", "deepseek_v3", *HYBRIDS])
def test_a_microbatch_never_waits_for_the_device(mesh, tiny_model, arch):
    actor = load(tiny_model(arch), mesh, "bfloat16", ALL)
    microbatch(actor)  # the first one compiles and connects
    torch.cuda.set_sync_debug_mode("error")
    try:
        stats = microbatch(actor)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert stats.isfinite().all()


def test_the_debug_recipe_learns(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    steps = []
    train("debug", callbacks=[lambda _, metrics: steps.append(metrics)])
    assert "The fast path" not in "".join(capsys.readouterr())
    assert all(math.isfinite(metrics["actor/grad_norm"]) for metrics in steps)
    assert steps[-1]["reward/counting/mean"] > steps[0]["reward/counting/mean"] + 0.2
