"""The rollout engine against plain transformers, however its requests are batched."""

from functools import partialmethod

import pytest
import torch

from rlhf_trainer import Config
from rlhf_trainer.generation.engine import Engine
from rlhf_trainer.generation.sampler import Sampling
from rlhf_trainer.generation.scheduler import Stops
from rlhf_trainer.kernels.paths import PORTABLE, FastPaths
from rlhf_trainer.models.cache import Lockstep
from rlhf_trainer.parallel.mesh import Mesh, open_mesh
from rlhf_trainer.types import Request
from tests.support import plain
from tests.support.learners import load_scorer
from tests.support.models import ARCHITECTURES, OTHER_ARCHITECTURE, tiny_tokenizer

PROMPTS = [[256, *b"a rather long prompt"], [256], [256, *b"short"]]
REQUESTS = [Request(i, PROMPTS[i // 3], 12 - i % 2, seed=i) for i in range(9)]
STOP_TOKENS = frozenset(range(128, 150))


def generate(folder, *, mesh=None, cache_tokens=10_000, prefill_tokens=24, sampling=None, strings=(), fast=PORTABLE):
    config = Config(model={"name": folder})
    actor = load_scorer(config, mesh or Mesh(), prefill_tokens, fast)
    engine = Engine(actor, Stops(STOP_TOKENS, strings, tiny_tokenizer().decode), cache_tokens)
    done = []
    with engine.open(sampling or Sampling(0.8), len(REQUESTS), 33) as generator:
        for request in REQUESTS:
            generator.submit(request)
        while generator.busy:
            done += generator.advance()
    return sorted(done, key=lambda completion: completion.id)


def assert_same(completions, expected):
    assert [completion.ids for completion in completions] == [completion.ids for completion in expected]
    for ours, theirs in zip(completions, expected, strict=True):
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)


@pytest.mark.parametrize(
    "arch", [*ARCHITECTURES, "gemma2", "gpt_oss", "deepseek_v3", "qwen3_next", OTHER_ARCHITECTURE, "mamba"]
)
def test_log_probs_are_plain_ones_and_a_small_cache_changes_nothing(tiny_model, arch):
    model = plain.language_model(tiny_model(arch))
    completions = generate(tiny_model(arch))
    for request, completion in zip(REQUESTS, completions, strict=True):
        logits = model(torch.tensor([request.prompt_ids + completion.ids])).logits[0, len(request.prompt_ids) - 1 : -1]
        expected = (logits / 0.8).log_softmax(-1)[range(len(logits)), completion.ids]
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
        assert not STOP_TOKENS & set(completion.ids[:-1])
        assert completion.finish_reason == ("stop" if completion.ids[-1] in STOP_TOKENS else "length")
        assert completion.finish_reason == "stop" or len(completion.ids) == request.max_new_tokens
    assert len({len(completion.ids) for completion in completions}) > 2
    for rows in (2, 4):
        assert_same(generate(tiny_model(arch), cache_tokens=33 * rows), completions)


def _generate_with_the_kernel(folder, tp):
    with open_mesh(tp, 60) as mesh:
        return generate(folder, mesh=mesh, fast=FastPaths(few_rows=True))


@pytest.mark.parametrize(
    ("arch", "tp"), [("llama", 1), ("qwen2", 2), ("gpt2", 2), ("qwen3_moe", 2), (OTHER_ARCHITECTURE, 1)]
)
def test_the_few_rows_kernel_gives_the_same(ranks, tiny_model, arch, tp):
    assert_same(ranks.run(tp, _generate_with_the_kernel, tiny_model(arch), tp)[-1], generate(tiny_model(arch)))


def test_a_stop_string_ends_a_response_with_the_token_that_completes_it(tiny_model):
    free = generate(tiny_model())
    which, at = next(
        (c.id, t) for c in free for t in range(1, len(c.ids) - 2) if all(32 < token < 127 for token in c.ids[t : t + 2])
    )
    stopped = generate(tiny_model(), strings=[bytes(free[which].ids[at : at + 2]).decode()])[which]
    assert (stopped.ids, stopped.finish_reason) == (free[which].ids[: at + 2], "stop")


def test_a_model_on_its_own_attention_decodes_in_batches(tiny_model, monkeypatch):
    feed, rows = Lockstep.feed, []
    expected = generate(tiny_model(OTHER_ARCHITECTURE))
    monkeypatch.setattr(Lockstep, "feed", lambda self, ids: rows.append(len(ids)) or feed(self, ids))
    monkeypatch.setattr(
        Lockstep,
        "__init__",
        partialmethod(lambda self, body, _, build: build(self, body, False), build=Lockstep.__init__),
    )
    assert_same(generate(tiny_model(OTHER_ARCHITECTURE), prefill_tokens=64), expected)  # also without a cache
    assert min(rows) >= 3 and max(rows) > 3  # a group, and groups with other prompts
