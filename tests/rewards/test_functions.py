import asyncio
import os
import signal
import time
from copy import deepcopy

import numpy as np
import pytest
import torch

from rlhf_trainer.errors import UsageError
from tests.rewards.helpers import groups, named, open_rewards, sample, score

CHAT = [{"role": "user", "content": "Hi"}]
both_ways = pytest.mark.parametrize("give", [named, lambda function: function], ids=["worker", "in_process"])


def letters(completions):
    return [len(text) for text in completions]


def test_native_arguments():
    seen = {}

    def reward(**arguments):
        seen.update(arguments)
        return [1, 2]

    samples = [sample("ab", 0, tag="007"), sample("c", 1, CHAT, info={"n": [1]})]
    assert score(samples, reward, step=3, sections={"steps": 9})[0] == [1, 2]
    assert seen["prompts"] == ["Q:", CHAT]
    assert seen["completions"] == ["ab", [{"role": "assistant", "content": "c"}]]
    assert seen["completion_ids"] == [[97, 98, 257], [99, 257]]
    assert (seen["tag"], seen["info"]) == (["007", None], [None, {"n": [1]}])
    assert (seen["trainer_state"].global_step, seen["trainer_state"].max_steps) == (2, 9)


def scaled(completions, target, factor, key):
    return [factor * value + len(key) for value in target]


def test_kwargs_and_columns(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "abcde")
    source = named(scaled, kwargs={"factor": 10, "key": "k-${JUDGE_KEY}"}, columns={"target": "meta.value"})
    assert score([sample("a", Meta={"value": 4}, target=1000)], source)[0] == [47]


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": float(solution_str == ground_truth), "level": extra_info.get("level", 0), "pred": data_source}


async def compute_score_async(data_source, solution_str, ground_truth, extra_info=None):
    await asyncio.sleep(0)
    return compute_score(data_source, solution_str, ground_truth, extra_info)


@both_ways
@pytest.mark.parametrize("function", [compute_score, compute_score_async])
def test_verl_form(function, give):
    row = {"data_source": "gsm8k", "reward_model": {"ground_truth": "18"}, "label": "not this"}
    scores, metrics = score([sample("18", extra_info={"level": 3}, **row), sample("7", 1, **row)], give(function))
    name = function.__name__
    assert scores == [1, 0]
    assert metrics == {f"reward/{name}/mean": 0.5, f"reward/{name}/level/mean": 1.5, "reward/unscored": 0}


def compute_scores(data_sources, solution_strs, ground_truths, extra_infos, bonus):
    rows = zip(data_sources, solution_strs, ground_truths, extra_infos, strict=True)
    return [
        {"score": (text == truth) * info.get("worth", 1) + bonus, "n": len(name)} for name, text, truth, info in rows
    ]


def test_verl_batch_form():
    row = {"data_source": "sums", "reward_model": {"ground_truth": "18"}}
    samples = [sample("18", extra_info={"worth": 3}, **row), sample("18", 1, **row), sample("7", 2, **row)]
    scores, metrics = score(samples, named(compute_scores, kwargs={"bonus": 10}))
    assert (scores, metrics["reward/compute_scores/n/mean"]) == ([13, 11, 10], 4)


@pytest.mark.parametrize("wrap", [torch.tensor, np.array, list, lambda values: values[0]])
def test_openrlhf_form(wrap):
    calls = []

    def reward_func(queries, prompts, labels):
        calls.append((queries, prompts, labels))
        return {"rewards": wrap([2.0]), "scores": wrap([1.0]), "extra_logs": {"steps": wrap([5.0])}}

    samples = [sample("a .", answer=7), sample("b", answer=7)]
    scores, metrics = score(samples, reward_func, sections={"data": {"label_column": "answer"}})
    assert scores == [2, 2]
    assert calls == [(["<bos>Q:a .<eos>"], ["<bos>Q:"], [7]), (["<bos>Q:b<eos>"], ["<bos>Q:"], [7])]
    assert (metrics["reward/reward_func/steps/mean"], metrics["reward/reward_func/scores/mean"]) == (5, 1)


def test_async_calls_overlap_and_keep_their_loop_inside_a_notebook():
    loops, barrier = set(), asyncio.Barrier(3)

    async def meet(solution_str):
        loops.add(asyncio.get_running_loop())
        await barrier.wait()
        return 1

    async def notebook():
        with open_rewards(meet, timeout_s=20) as rewards:
            return [rewards.start(groups("a b", "c"), step).finish()["reward/meet/mean"] for step in (1, 2)]

    assert asyncio.run(notebook()) == [1, 1]
    assert len(loops) == 1


def logging_reward(completions, log_metric, log_extra):
    log_metric("calls", 4)
    log_extra("upper", [text.upper() for text in completions])
    return [{"score": 1, "half": len(text) / 2} for text in completions]


@both_ways
def test_logged_values(give):
    samples = groups("a bcd")
    _, metrics = score(samples, give(logging_reward))
    assert (metrics["reward/logging_reward/calls/mean"], metrics["reward/logging_reward/half/mean"]) == (4, 1)
    assert [one.reward_extras for one in samples] == [{"logging_reward/upper": "A"}, {"logging_reward/upper": "BCD"}]


def vandal(prompts, completions, completion_ids, items):
    sizes = []
    for values in zip(prompts, completions, completion_ids, items, strict=True):
        sizes.append(len(values[-1]))
        for value in values:
            value.clear()
    return sizes


@both_ways
def test_arguments_are_copies(give):
    samples = [sample("a", 0, deepcopy(CHAT), items=[1, 2]), sample("a")]
    samples[0].messages = [{"role": "assistant", "content": "a"}]
    samples[1].prompt = samples[0].prompt
    before = deepcopy([(one.prompt, one.messages, one.response_ids) for one in samples])
    assert score(samples, give(vandal))[0] == [2, 2]
    assert [(one.prompt, one.messages, one.response_ids) for one in samples] == before


def alarmed(solution_str):
    def ring(*_):
        raise TimeoutError

    previous = signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    try:
        time.sleep(60)
    except TimeoutError:
        return -1
    finally:
        signal.signal(signal.SIGALRM, previous)


@both_ways
def test_a_function_may_set_its_own_alarm(give):
    assert score(groups("a b"), give(alarmed))[0] == [-1, -1]


CALLS = []


def counting(completions):
    CALLS.append(None)
    return [len(CALLS)]


def test_a_worker_keeps_its_state_between_steps():
    with open_rewards(named(counting)) as rewards:
        assert [rewards.start(groups("a"), n).finish()["reward/counting/mean"] for n in (1, 2, 3)] == [1, 2, 3]


def waits_for_file(completions, path):
    while not os.path.exists(path):
        time.sleep(0.01)
    return [1]


def test_start_returns_before_the_function_does(tmp_path):
    with open_rewards(named(waits_for_file, kwargs={"path": str(tmp_path / "go")}), timeout_s=20) as rewards:
        pending = rewards.start(groups("a"), 1)
        (tmp_path / "go").touch()
        assert pending.finish()["reward/waits_for_file/mean"] == 1


def sometimes(completions):
    return [{"a": None, "bb": 1.0, "c": [1, 3]}[text] for text in completions]


def test_weights_offsets_none_and_per_token_rewards():
    samples = groups("a bb c")
    scores, metrics = score(samples, named(letters, weight=2, offset=-3), named(sometimes, weight=0.5), clip=3)
    assert ([one.raw_score for one in samples], scores) == ([-4, -1.5, -4], [-3, -1.5, -3])
    assert [one.token_scores for one in samples] == [None, None, [0.5, 1.5]]
    assert (metrics["reward/letters/mean"], metrics["reward/sometimes/mean"]) == (4 / 3, 2.5)

    scores, metrics = score(samples, named(sometimes, weight=10), clip=3)
    assert (scores, samples[2].token_scores, metrics["reward/unscored"]) == ([None, 3, 0], [10, 30], 1)


@pytest.mark.parametrize(
    ("buffer", "limit", "penalties"),
    [(4, 10, [0, 0, 1, 1.5, 2.25]), (None, 10, [0, 0, 0, 1, 2.25]), (None, 4, [0, 2, 2, 2, 2.25])],
)
def test_penalties(buffer, limit, penalties):
    samples = [sample("x" * (size - 1)) for size in (2, 6, 8, 9)] + [sample("x" * 10, finish_reason="length")]
    scores, _ = score(
        samples,
        lambda completions: [1] * len(completions),
        missing_eos_penalty=0.25,
        length_penalty={"buffer_tokens": buffer, "factor": 2},
        sections={"rollout": {"max_new_tokens": limit}},
    )
    assert scores == [1 - penalty for penalty in penalties]
    assert {one.raw_score for one in samples} == {1}


def test_environment_rewards_and_no_source():
    samples = groups("a b c")
    assert score(samples)[0] == [0, 0, 0]
    samples[0].environment_reward, samples[2].environment_error = 5, "step raised KeyError"
    options = {"on_error": "skip", "sections": {"rollout": {"environment": "env.py:Env"}}}
    assert score(samples, **options)[0] == [5, None, None]
    scores, metrics = score(samples, letters, **options)
    assert (scores, metrics["reward/environment/mean"]) == ([6, 1, None], 5)


def test_sources_get_distinct_names():
    with open_rewards(named(letters), named(letters), {"builtin": "length"}, lambda completions: [7]) as rewards:
        values = {name: rewards.try_source(name, sample("ab")) for name in rewards.called}
        assert values == {"letters": 2, "letters_2": 2, "length": 3, "lambda": 7}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda completions, answer: 0, "'answer' needs the column answer, but the data has only: prompt, topic"),
        (lambda solution_str, ground_truth: 0, "needs the column reward_model.ground_truth or label"),
        (lambda solution_strs, ground_truths: 0, "'ground_truths' needs the column reward_model.ground_truth or"),
        (lambda queries, prompts, labels: 0, "'labels' needs the column label"),
        (lambda completions, /: 0, "positional-only"),
        (named(letters, kwargs={"scale": 2}), "kwargs: the function has no argument 'scale'. It takes: completions"),
        (named(letters, columns={"completions": "text"}), "needs the column text"),
        (named(scaled, kwargs={"key": "${NOT_SET_ANYWHERE}"}), "NOT_SET_ANYWHERE, which is not set"),
        (named(letters, name="environment"), "'environment' is taken"),
        ({"builtin": "gsm8k"}, "only: prompt, topic. Set data.label_column"),
    ],
)
def test_mistakes_are_found_before_scoring(source, message):
    with pytest.raises(UsageError, match=message), open_rewards(source) as rewards:
        rewards.check_columns(["prompt", "topic"])
