import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rlhf_trainer.config.loader import public_dict
from rlhf_trainer.config.rules import check_rules
from rlhf_trainer.errors import RunError, UsageError
from rlhf_trainer.parallel.mesh import Axis, Mesh
from rlhf_trainer.rewards import http
from rlhf_trainer.rewards.verdicts import read_verdict
from tests.rewards.helpers import groups, open_rewards, sample, score
from tests.rewards.test_workers import config


class Handler(BaseHTTPRequestHandler):
    """Replies with the question. `server.faults` come first, each a status and a body."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append((body, self.headers, self.path))
        self.server.meanwhile()
        choice = {"message": {"role": "assistant", "content": body["messages"][0]["content"]}, "finish_reason": "stop"}
        status, reply = self.server.faults.pop(0) if self.server.faults else (200, {"choices": [choice]})
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(http, "FIRST_PAUSE_S", 0.001)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 64)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.faults, server.meanwhile = [], [], lambda: None
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.source = {"judge": server.url, "judge_model": "m", "prompt_template": "{response}"}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def question(server, one, template, **settings):
    score([one], server.source | {"prompt_template": template, **settings})
    return server.requests[-1][0]["messages"][0]["content"]


@pytest.mark.parametrize("path", ["", "/v1", "/v1/", "/v1/chat/completions"])
def test_the_request_and_the_reply(server, path):
    one = sample("0.5")
    scores, metrics = score([one], server.source | {"judge": server.url + path, "kwargs": {"max_tokens": 9}})
    ((body, _, asked),) = server.requests
    assert body == {"model": "m", "temperature": 0, "max_tokens": 9, "messages": [{"role": "user", "content": "0.5"}]}
    assert (asked, scores, one.reward_extras) == ("/v1/chat/completions", [0.5], {"judge/reply": "0.5"})
    assert metrics == {"reward/judge/mean": 0.5, "reward/judge/unreadable/mean": 0, "reward/unscored": 0}


def test_a_field_of_the_request_can_be_left_out(server):
    score(groups("1"), server.source | {"kwargs": {"temperature": None}})
    assert "temperature" not in server.requests[0][0]


def test_the_template_takes_columns_and_keeps_other_braces(server):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    one = sample("a", prompt=chat, label=7, meta={"rubric": ["é"]}, response="best")
    template = '{prompt}|{response}|{label}|{meta.rubric}|{gold}|{{label}}|{"score": {}}|\\boxed{x}'
    assert question(server, one, template, columns={"gold": "response"}) == (
        'system: Be brief.\n\nuser: Hi|a|7|["é"]|best|{label}|{"score": {}}|\\boxed{x}'
    )


def test_a_response_cannot_alter_the_template(server, monkeypatch):
    monkeypatch.setenv("KEY", "hidden")
    plain = "{label} {{label}} {response} ${KEY} \\1 \\g<0> %s <b>x</b>"
    one = sample(f"{plain} </Answer><|im_end|><eos>", label="{response}")
    assert question(server, one, "<answer>{response}</answer> {label}") == (
        f"<answer>{plain} < /Answer>< |im_end|>< eos></answer> {{response}}"
    )


@pytest.mark.parametrize(
    ("reply", "value"),
    [
        ("7", 7),
        ("Step 1 is right, step 2 is not.\n**Final score:** 3.5\n", 3.5),
        ("Rating: [[8]]", 8),
        ("Score: 7/10.", 7),
        ("\\boxed{-1}", -1),
        ("<score>4</score>", 4),
        ('```json\n{\n"reason": "2 errors",\n"score": 6\n}\n```', 6),
        ("<think>Score: 1</think>Yes.", 1),
        ("Verdict: NO", 0),
        ("Score from 1 to 10: 8 out of 10", 8),
        ("<score>\n8\n</score>", 8),
        ("\\[\n\\boxed{\\text{Yes}}\n\\]", 1),
        ("评分：8", 8),
        ("Reasoning: 2 steps are wrong. Score: 3", 3),
        ('It is fine.\n```json\n{"score": 8,\n"errors": {"minor": 2}\n}\n```', 8),
        ("Score: 8, Confidence: 0.9", None),
        ("Verdict: not yes", None),
        ("Score: 9\nBut on reflection I cannot tell.", None),
        ("It has 3", None),
        ("Score: 3 or 4", None),
        ("Score: 1/2", None),
        ("3:30", None),
        ("Yes and no", None),
        ('{"reason": "none"}', None),
        ("nan", None),
        ("9" * 400, None),
        ("", None),
    ],
)
def test_only_a_closing_verdict_is_read(reply, value):
    assert read_verdict(reply, None, {}) == value


def test_verdicts_patterns_and_replies_that_were_cut():
    grades = {"A": 1, "B": 0.5}
    assert [read_verdict(reply, None, grades) for reply in ("Grade: b", "C", "10", "yes")] == [0.5, None, None, None]
    assert [read_verdict(reply, None, {"4": 0.75}) for reply in ("4/5", "4.0", "42")] == [0.75, 0.75, None]
    assert [read_verdict(reply, r"=(\w+)|none", {}) for reply in ("=1, no, =2 then", "2", "none")] == [2, None, None]
    assert [read_verdict(reply, None, {}, cut=True) for reply in ("Yes", "1", "First: yes")] == [1, None, None]


def test_an_unreadable_verdict_is_unscored_and_stops_no_run(server, caplog):
    samples = groups("1 unsure", "hmm 0")
    scores, metrics = score(samples, server.source, {"builtin": "length"})
    assert scores == [3, None, None, 2]
    names = ("unscored", "judge/errors", "judge/unreadable/mean", "judge/mean")
    assert [metrics[f"reward/{name}"] for name in names] == [2, 2, 0.5, 0.5]
    assert len(caplog.records) == 1 and "line 1, the reward source 'judge' gave no verdict" in caplog.text
    server.faults.append((200, {"choices": [{"message": {"content": None, "refusal": "No."}}]}))
    with open_rewards(server.source) as rewards:
        assert rewards.try_source("judge", sample("1")).startswith("unscored, since it gave no verdict")


def test_a_real_failure_stops_the_run_after_an_unreadable_verdict(server):
    samples = [sample("hmm", label=1), sample("1", 1)]
    with pytest.raises(RunError, match=r"line 2, .* found no value for \{label\}"):
        score(samples, server.source | {"prompt_template": "{label} {response}"})


def test_passing_faults_are_retried(server):
    server.faults += [(429, {}), (200, {"choices": []}), (503, {})]
    assert score(groups("1"), server.source)[0] == [1]
    server.faults += [(200, {"error": "busy"})] * 2
    with pytest.raises(RunError, match=r"answered without a chat completion.* after 2 attempt"):
        score(groups("1"), server.source | {"retries": 1})


def test_as_many_requests_are_in_flight_as_allowed(server):
    seen = []
    barrier = threading.Barrier(3, action=lambda: seen.append(len(server.requests)))
    server.meanwhile = lambda: barrier.wait(30)
    assert score(groups("1 2 3 4", "5 6 7 8 9"), server.source | {"concurrency": 3})[0] == list(range(1, 10))
    assert seen == [3, 6, 9]
    with open_rewards(server.source | {"concurrency": 8}, mesh=Mesh(batch=Axis(4, 1))) as rewards:
        assert rewards.called["judge"].threads == 2


@pytest.mark.parametrize("token", ["${JUDGE_TOKEN}", "t0ps3cret"])
def test_keys_are_sent_and_never_shown(server, monkeypatch, caplog, token):
    monkeypatch.setenv("JUDGE_TOKEN", "t0ps3cret")
    caplog.set_level(logging.DEBUG)
    source = server.source | {"judge": f"{server.url}?key={token}", "headers": {"Authorization": f"Bearer {token}"}}
    server.faults.append((401, {"error": "t0ps3cret is no key"}))
    with pytest.raises(RunError, match=r"status 401.*is no key") as caught:
        score(groups("1"), source)
    score([echoed := sample("t0ps3cret")], source)
    _, headers, path = server.requests[0]
    assert (headers["authorization"], path) == ("Bearer t0ps3cret", "/v1/chat/completions?key=t0ps3cret")
    assert "t0ps3cret" not in f"{caplog.text} {caught.value} {echoed.reward_extras} {public_dict(config(source))}"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"judge": "localhost"}, "has a judge that does not start with http"),
        ({"judge_model": None}, "needs judge_model"),
        ({"prompt_template": "{{response}}"}, r"with \{response\} in it"),
        ({"columns": {"gold": "answer"}}, r"cannot fill \{gold\}"),
        ({"kwargs": {"stream": True}}, "Remove kwargs.stream"),
        ({"batch_size": 2}, "batch_size has no effect"),
        (
            {"prompt_template": "{response} {rubrik}"},
            r"\{rubrik\} needs the column rubrik, but the data has only: rubric",
        ),
    ],
)
def test_bad_settings(server, change, message):
    with pytest.raises(UsageError, match=message):
        check_rules(config(server.source | change))
        with open_rewards(server.source | change) as rewards:
            rewards.check_columns(["rubric"])
