"""A `judge` source against the real server. Its model is random, so the server is made to choose among verdicts."""

import httpx
import pytest

from rlhf_trainer.errors import RunError
from tests.rewards.helpers import groups, score

pytestmark = pytest.mark.vllm


@pytest.fixture
def judge(dense_server, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return {"judge": f"{dense_server.url}/v1", "judge_model": dense_server.model, "prompt_template": "{response}"}


def only(characters):
    """The tiny tokenizer's ids are bytes."""
    return {"max_tokens": 1, "allowed_token_ids": list(characters.encode())}


def test_the_verdicts_are_the_servers(judge):
    grades = dict(zip("abcdefghijklmnop", range(16), strict=True))
    samples, options = groups("one two three", "four 5 six!"), only("".join(grades))
    expected = []
    for one in samples:
        body = {"model": judge["judge_model"], "messages": [{"role": "user", "content": one.text}], "temperature": 0}
        reply = httpx.post(f"{judge['judge']}/chat/completions", json=body | options, timeout=120).json()
        expected.append(grades[reply["choices"][0]["message"]["content"]])
    assert score(samples, judge | {"verdicts": grades, "kwargs": options})[0] == expected


def test_a_number_counts_if_the_reply_ended_by_itself(judge):
    seven = only("7") | {"max_tokens": 5, "stop": "77", "include_stop_str_in_output": True}
    assert score(groups("a"), judge | {"kwargs": seven})[0] == [77]
    (one,) = groups("a")
    scores, metrics = score([one], judge | {"kwargs": only("7")})
    assert (scores, metrics["reward/judge/unreadable/mean"]) == ([None], 1)
    assert "before its token limit: '7'" in one.reward_extras["judge/error"]


def test_a_marker_in_a_response_reaches_the_model_as_text(judge):
    """As special tokens these would be 120, and fit the server's 512. As text they are 720."""
    with pytest.raises(RunError, match="status 400"):
        score(groups("<eos>" * 120), judge | {"kwargs": only("7")})
    assert score(groups("<eos>" * 60), judge | {"kwargs": only("a"), "verdicts": {"a": 1}})[0] == [1]


def test_a_wrong_model_is_named(judge):
    with pytest.raises(RunError, match=r"status 404.*absent"):
        score(groups("a"), judge | {"judge_model": "absent"})
