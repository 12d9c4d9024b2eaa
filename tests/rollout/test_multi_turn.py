"""Episodes through the whole trainer."""

import itertools
import json
import time
from contextlib import ExitStack

import pytest

from tests.rollout.test_closing import Closing, assert_closed_once
from tests.servers.mock import MockServer, gloo_for_nccl
from tests.support import interruptions
from tests.support.processes import wait_until
from tests.support.runs import FULL_PPO, assert_matches_plain, scorer


class Echo:
    """Ends at uneven turns, and answers after uneven delays, so that the episodes rejoin the batch out of order."""

    def reset(self, prompt):
        self.turns_left = 1 + len(prompt) % 4

    def step(self, message):
        size = len(message["content"])
        time.sleep(size % 3 / 100)
        self.turns_left -= 1
        return "?" * (1 + size % 3), size % 4 / 4, self.turns_left == 0


class Unpaid(Echo):
    def step(self, message):
        observation, _, done = super().step(message)
        return observation, None, done


class Flaky(Echo):
    def step(self, message):
        if len(message["content"]) % 4 == 1:
            raise ConnectionError("the sandbox is down")
        return super().step(message)


EPISODES = FULL_PPO | {
    "data.chat": True,
    "rollout.environment": f"{__name__}:Echo",
    "rollout.samples_per_prompt": 2,
    "rollout.max_new_tokens": 30,
    "rollout.max_turns": 3,
    "reward.sources": [],
}


def test_observations_are_stepped_over_as_the_plain_trainer_does(lab):
    run = lab.run(EPISODES | {"rollout.environment": f"{__name__}:Unpaid", "reward.sources": [scorer("uneven")]})
    lines = run.rollout(1) + run.rollout(2)
    assert {line["finish_reason"] for line in lines} == {"stop", "length", "max_turns"}
    assert any(not all(line["action_mask"]) for line in lines)
    for line in lines:  # later turns were sampled from the very tokens that are trained on
        assert line["sampler_logprobs"] == pytest.approx(line["old_logprobs"], abs=1e-4)
    assert_matches_plain(run)


@pytest.mark.parametrize("layout", [{"tp": 2}, {"dp": 2}, pytest.param({"dp": 2, "tp": 2}, marks=pytest.mark.slow)])
def test_episodes_are_the_same_on_any_layout(lab, layout):
    lab.compare_layout(EPISODES, **layout)


def test_a_failed_episode_is_unscored_whatever_other_sources_say(lab):
    settings = {"rollout.environment": f"{__name__}:Flaky", "reward.on_error": "skip", "steps": 1}
    run = lab.run(EPISODES | settings | {"reward.sources": [{"builtin": "length"}]})
    unscored = [line for line in run.rollout(1) if line["score"] is None]
    assert 0 < len(unscored) < 10 and not any(line["minibatches"] for line in unscored)
    assert run.metrics[0]["reward/unscored"] == run.metrics[0]["reward/environment/errors"] == len(unscored)


class Dealer(Echo):
    """Opens with text, with a turn of its own, or not at all."""

    def reset(self, prompt):
        super().reset(prompt)
        return [None, " go", {"role": "user", "content": "on"}][len(prompt) % 3]


class Shuffler(Unpaid):
    """Each sample of a group gets another opening."""

    openings = itertools.cycle([None, "!", " two", {"role": "user", "content": "three"}])

    def reset(self, prompt):
        super().reset(prompt)
        return next(self.openings)


def sizes(prompts, completions):
    return [len(str(prompt)) / 50 + len(turns) for prompt, turns in zip(prompts, completions, strict=True)]


OPENED = EPISODES | {"rollout.environment": f"{__name__}:Dealer", "rollout.max_turn_tokens": 8}
SHUFFLED = OPENED | {"rollout.environment": f"{__name__}:Shuffler", "reward.sources": [scorer("uneven")]}


def assert_trains_on_what_was_sampled(run):
    lines = run.rollout(1) + run.rollout(2)
    assert any(not line["action_mask"][0] for line in lines)
    for line in lines:
        assert line["sampler_logprobs"] == pytest.approx(line["old_logprobs"], abs=1e-4)
        assert len(line["tokens"]) == len(line["response_ids"])
        assert max(len(list(turn)) for acts, turn in itertools.groupby(line["action_mask"]) if acts) <= 8
    assert_matches_plain(run)


def test_openings_that_differ_within_a_group_are_stepped_over(lab):
    run = lab.run(SHUFFLED)
    assert_trains_on_what_was_sampled(run)
    pairs = zip(run.rollout(2)[::2], run.rollout(2)[1::2], strict=True)
    assert any(one["action_mask"].index(1) != other["action_mask"].index(1) for one, other in pairs)


def test_the_experts_of_a_turn_that_was_drawn_without_its_opening_are_not_replayed(lab):
    one_update = {"update.ppo_epochs": 1, "update.minibatches": 1}  # the plain trainer replays nothing
    run = lab.run(SHUFFLED | one_update | {"model.name": lab.model("mixtral"), "model.replay_routing": True})
    assert_trains_on_what_was_sampled(run)
    assert run.metrics[0]["moe/routing_agreement"] == 1


@pytest.mark.parametrize("layout", [{"tp": 2}, pytest.param({"dp": 2, "tp": 2}, marks=pytest.mark.slow)])
def test_openings_are_the_same_on_any_layout(lab, layout):
    lab.compare_layout(OPENED, **layout)


@pytest.mark.slow
def test_openings_of_a_group_that_is_spread_over_ranks(lab):
    lab.compare_layout(OPENED | {"rollout.prompts_per_step": 1, "steps": 3}, dp=2)


def test_openings_through_a_server(lab):
    with ExitStack() as stack:
        stack.callback((server := MockServer(lab.model())).die)
        settings = SHUFFLED | {"rollout.servers": [server.url]}
        assert_trains_on_what_was_sampled(lab.run(settings, patch=gloo_for_nccl))


class Lingering(Closing):
    """Hangs on any row but the first to be drawn."""

    def reset(self, prompt):
        super().reset(None if prompt == "first" else "step hangs")


def test_an_interrupted_run_closes_the_episodes_that_a_server_was_playing(lab, tmp_path, monkeypatch):
    def fail(*_):
        wait_until(lambda: sum(each.stuck for each in Closing.built) == 2)
        raise KeyboardInterrupt

    monkeypatch.setattr(Closing, "built", [])
    rows = [{"prompt": "first"}, {"prompt": "second"}]
    with ExitStack() as stack:
        stack.callback((server := MockServer(lab.model())).die)
        settings = [f"model.name={lab.model()}", "model.random_init=false", f"rollout.servers=[{server.url}]"]
        settings += [f"rollout.environment={__name__}:Lingering", "rollout.prompts_per_step=1", "rollout.lag=1"]
        settings += ["data.shuffle=false", "data.eval=null"]
        with gloo_for_nccl(), pytest.raises(KeyboardInterrupt):
            interruptions.train(tmp_path, *settings, dataset=rows, callbacks=[fail])
        assert_closed_once(4)


def test_pending_openings_are_resumed_with_the_prompts_that_rewards_get(lab, tmp_path):
    sources = "reward.sources=" + json.dumps([{"function": f"{__name__}:sizes", "in_process": True}])
    settings = [f"rollout.environment={__name__}:Dealer", "data.chat=true", "rollout.max_new_tokens=24", sources]
    settings += ["rollout.lag=1", "rollout.prompts_per_step=3", "optimizer.decay_steps=2", "update.ppo_epochs=1"]
    settings += [f"model.name={lab.model()}", "model.random_init=false"]
    interruptions.train(tmp_path / "resumed", *settings, "steps=1")
    assert '"opened"' in next(tmp_path.glob("resumed/checkpoints/*/pending/*/*.json")).read_text()
    folders = [interruptions.train(tmp_path / name, *settings, "steps=2") for name in ("resumed", "unbroken")]
    interruptions.assert_same_up_to_rounding(*folders)
