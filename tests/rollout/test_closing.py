"""Every environment is closed once, however its episode or the run ends."""

import asyncio
import threading
from contextlib import nullcontext
from typing import ClassVar

import pytest

from rlhf_trainer.errors import RunError
from rlhf_trainer.parallel.mesh import Axis
from rlhf_trainer.rollout import hosting
from rlhf_trainer.supervision.threads import in_background
from tests.rollout.test_episodes import Counting, Scripted, episodes, play_all, prompt
from tests.support.processes import wait_until


class Closing(Counting):
    built: ClassVar[list] = []

    def __init__(self):
        self.thread, self.closed_on, self.freed, self.stuck = threading.current_thread(), [], threading.Event(), False
        self.built.append(self)

    def reset(self, fault=None, turns=2):
        super().reset(turns)
        self.fault = fault
        self.go_wrong("reset")

    def step(self, message):
        self.go_wrong("step")
        return super().step(message)

    def close(self):
        self.closed_on.append(threading.current_thread())
        self.freed.set()
        self.go_wrong("close")

    def go_wrong(self, method):
        if self.fault == f"{method} raises":
            raise OSError("gone")
        if self.fault == f"{method} hangs":
            self.stuck = True
            (threading.Event() if method == "close" else self.freed).wait(20)


class AsyncClosing(Closing):
    async def close(self):
        await asyncio.sleep(0.01)
        super().close()


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(Closing, "built", [])


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(hosting, "_GRACE_S", 0.1)


def assert_closed_once(count):
    assert [len(environment.closed_on) for environment in Closing.built] == [1] * count  # by the time that it returned
    for environment in Closing.built:
        environment.thread.join(20)
    assert [len(environment.closed_on) for environment in Closing.built] == [1] * count


@pytest.mark.parametrize("name", ["Closing", "AsyncClosing"])
@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({}, "stop"),
        ({"max_turns": 1}, "max_turns"),
        ({"max_new_tokens": 3}, "length"),
        ({"max_turn_tokens": 1}, "length"),
    ],
)
def test_after_each_ending(play, name, settings, reason):
    samples = play("a<eos>", samples=3, environment=f"{__name__}:{name}", **settings)
    assert {sample.finish_reason for sample in samples} == {reason}
    assert_closed_once(3)
    assert name != "Closing" or all(each.closed_on == [each.thread] for each in Closing.built)


@pytest.mark.parametrize("on_error", ["stop", "skip"])
@pytest.mark.parametrize("fault", ["reset raises", "step raises", "reset hangs", "step hangs"])
def test_after_a_failure_of_its_own_or_another_episode(play, fault, on_error):
    rows = [prompt(turns=7), prompt(line=2, fault=fault)]
    reward = {"on_error": on_error, "timeout_s": 0.5 if "hangs" in fault else 60}
    with pytest.raises(RunError, match="line 2") if on_error == "stop" else nullcontext():
        play("a<eos>", prompts=rows, environment=f"{__name__}:Closing", reward=reward)
    assert_closed_once(2)


def test_on_an_interrupt_even_while_a_call_hangs(tiny_model):
    class Interrupted(Scripted):
        def advance(self):
            wait_until(lambda: len(Closing.built) == 2 and any(each.stuck for each in Closing.built))
            raise KeyboardInterrupt

    runner, rows = (
        episodes(tiny_model(), environment=f"{__name__}:AsyncClosing"),
        [prompt(), prompt(fault="reset hangs")],
    )
    with pytest.raises(KeyboardInterrupt):
        play_all(runner, Interrupted("a<eos>"), rows, samples_per_prompt=1, seed=0)
    assert_closed_once(2)


def test_when_the_run_ends_while_another_thread_plays(tiny_model, impatient):
    runner, rows = episodes(tiny_model(), environment=f"{__name__}:Closing"), {0: prompt(fault="step hangs")}

    def play():
        return runner.play(Scripted("a<eos>"), rows, [0, 1], 2, 0, 0, Axis(), 9)

    playing = in_background(play)
    wait_until(lambda: [each.stuck for each in Closing.built] == [True, True])
    runner.close()
    assert_closed_once(2)
    for late in (playing.result, play):
        with pytest.raises(RunError, match="The run has ended"):
            late()
    assert len(Closing.built) == 2


@pytest.mark.parametrize(("fault", "why"), [("close raises", "close raised OSError: gone"), ("close hangs", "longer")])
def test_closes_that_fail_are_reported_together_and_cost_no_sample(play, caplog, impatient, fault, why):
    rows, reward = [prompt(), prompt(line=7, fault=fault)], {"timeout_s": 0.5 if "hangs" in fault else 60}
    samples = play("a<eos>", prompts=rows, samples=3, environment=f"{__name__}:Closing", reward=reward)
    assert [sample.environment_reward for sample in samples] == [2] * 6
    assert [len(environment.closed_on) for environment in Closing.built] == [1] * 6
    [warning] = caplog.messages
    assert "3 of 6 environments may not be closed" in warning and "line 7" in warning and why in warning
