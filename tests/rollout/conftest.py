import pytest

from tests.rollout.test_episodes import Scripted, episodes, play_all, prompt


@pytest.fixture
def play(tiny_model):
    def run(*turns, prompts=None, samples=1, **settings):
        runner = episodes(tiny_model(stop_tokens=1), **settings)
        return play_all(runner, Scripted(*turns), prompts or [prompt()], samples_per_prompt=samples, seed=0)

    return run
