"""Keys and values that are taken from another sequence change no token."""

import numpy as np
import pytest

from rlhf_trainer.generation.engine import Engine
from rlhf_trainer.generation.sampler import Sampling
from rlhf_trainer.generation.scheduler import Scheduler, Stops
from rlhf_trainer.kernels.paths import PORTABLE, FastPaths
from rlhf_trainer.parallel.mesh import Mesh
from rlhf_trainer.types import Request
from tests.generation.test_generation import assert_same
from tests.kernels.helpers import load

SYSTEM = [256, *b"a system prompt that all of the prompts have"]
OBSERVATION = list(b"an observation")
PAGED = FastPaths(paged_cache=True, flash_attention=True)


def play(folder, fast, cache_tokens, turns, episodes):
    """All turns of all episodes, and the tokens that were prefilled. Episodes 0 and 1 have the same prompt."""
    histories, done = [[*SYSTEM, max(id, 1), 7] for id in range(episodes)], [[] for _ in range(episodes)]
    engine = Engine(load(folder, Mesh(), fast=fast), Stops((), (), str), cache_tokens)
    with engine.open(Sampling(), episodes, len(histories[0]) + turns * (3 + len(OBSERVATION))) as generator:
        ready = range(episodes)
        while ready or generator.busy:
            for id in ready:
                generator.submit(Request(id, histories[id], 2 + id % 2, seed=id, continues=True))
            ready = []
            for turn in generator.advance():
                done[turn.id].append(turn)
                histories[turn.id] = histories[turn.id] + turn.ids + OBSERVATION
                (ready.append if len(done[turn.id]) < turns else generator.forget)(turn.id)
        assert not generator._runner.parked
    return [turn for episode in done for turn in episode], generator.prefill_tokens


def play_without_reuse(monkeypatch, *arguments):
    with monkeypatch.context() as patch:
        patch.setattr(Scheduler, "_shared", lambda *_: 0)
        return play(*arguments)


@pytest.mark.parametrize("arch", ["mistral", "gpt_oss", "qwen3_next"])
def test_twenty_turns_prefill_little_more_than_the_prompt_and_the_observations(tiny_model, monkeypatch, arch):
    arguments = tiny_model(arch), PORTABLE, 10_000, 20 if arch == "mistral" else 3, 1
    (turns, prefilled), (expected, everything) = play(*arguments), play_without_reuse(monkeypatch, *arguments)
    assert_same(turns, expected)
    assert all(np.array_equal(one.routes, other.routes) for one, other in zip(turns, expected, strict=True))
    given = len(SYSTEM) + 2 + (len(turns) - 1) * len(OBSERVATION)
    assert prefilled == everything if arch == "qwen3_next" else given <= prefilled <= 1.1 * given


@pytest.mark.parametrize(
    ("fast", "cache_tokens", "roomy"),
    [(PORTABLE, 10_000, True), (PORTABLE, 280, False), (PAGED, 10_000, True), (PAGED, 130, False)],
)
def test_episodes_share_their_system_prompt_and_give_way_in_a_small_cache(
    tiny_model, monkeypatch, fast, cache_tokens, roomy
):
    if fast.paged_cache:
        pytest.importorskip("triton")
    folder = tiny_model("mixtral", num_attention_heads=2, num_key_value_heads=1)
    turns, prefilled = play(folder, fast, cache_tokens, 3, 3)
    expected, _ = play_without_reuse(monkeypatch, folder, PORTABLE, 10_000, 3, 3)
    assert_same(turns, expected)
    assert all(np.array_equal(one.routes, other.routes) for one, other in zip(turns, expected, strict=True))
    least = len(SYSTEM) + 2 * 2 + 3 * 2 * (1 + len(OBSERVATION))
    assert prefilled == least if roomy else prefilled > least
