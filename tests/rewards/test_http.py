import datetime
import json
import logging
import socket
import ssl
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import AsyncMock

import httpx
import pytest

from rlhf_trainer.errors import RunError, UsageError
from rlhf_trainer.rewards import http
from tests.rewards.helpers import groups, open_rewards, sample, score


class Handler(BaseHTTPRequestHandler):
    """Scores by length. Some completions ask for a fault, and `server.statuses` come first."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append((body, self.headers, self.path))
        texts = body["completions"]
        status = self.server.statuses.pop(0) if self.server.statuses else 500 if "crash" in texts else 200
        rewards = [float("nan") if text == "nan" else len(text) for text in texts if text != "drop"]
        reply = json.dumps({"rewards": rewards, "extra_logs": {"sure": [0.5] * len(texts)}})
        if status != 200 or "html" in texts:
            reply = f"<p>No: {self.headers['authorization']} at {self.path}</p>"
        reply = self.server.bodies.pop(0) if self.server.bodies else reply
        self.send_response(status)
        if status == 429 and self.server.retry_after:
            self.send_header("Retry-After", self.server.retry_after)
        self.end_headers()
        with suppress(ConnectionError):
            while "trickle" in texts and not self.server.ended.wait(0.02):
                self.wfile.write(b" ")
            self.wfile.write(reply.encode())

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def quick_and_direct(monkeypatch):
    monkeypatch.setattr(http, "FIRST_PAUSE_S", 0.001)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.statuses, server.ended = [], [], threading.Event()
        server.retry_after, server.bodies = None, []
        server.url = f"http://127.0.0.1:{server.server_port}/score"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.ended.set()
        server.shutdown()


def test_the_request_and_the_reply(server):
    one = sample("ab", label=7, day=datetime.date(2020, 1, 2), gap=float("nan"))
    scores, metrics = score([one], {"url": server.url})
    assert (scores, metrics["reward/url/sure/mean"]) == ([2], 0.5)
    assert server.requests[0][0] == {
        "prompts": ["<bos>Q:"],
        "completions": ["ab"],
        "query": ["<bos>Q:ab<eos>"],
        "labels": [7],
        "rows": [{"prompt": "Q:", "label": 7, "day": "2020-01-02", "gap": None}],
    }


def test_batches_keep_groups_whole_where_they_fit(server):
    assert score(groups("a bb", "c", "d ee", "f g h iii"), {"url": server.url, "batch_size": 3})[0] == [
        *(1, 2, 1, 1, 2, 1, 1, 1, 3)
    ]
    sent = sorted(" ".join(body["completions"]) for body, *_ in server.requests)
    assert sent == ["a bb c", "d ee", "f g h", "iii"]


def test_passing_faults_are_retried(server):
    server.statuses += [503, 429]
    assert score(groups("ab"), {"url": server.url, "retries": 2})[0] == [2]
    assert len(server.requests) == 3


@pytest.mark.parametrize("body", ['{"rewards": [0', "<html>Back soon</html>", "", '{"error": "busy"}', "null"])
def test_a_garbled_reply_is_retried(server, body):
    server.bodies.append(body)
    assert score(groups("ab"), {"url": server.url, "retries": 1})[0] == [2]
    assert len(server.requests) == 2


def test_a_broken_tls_record_is_retried(server, monkeypatch):
    post, faults = httpx.AsyncClient.post, [ssl.SSLError("bad record mac")]

    async def flaky(*args, **options):
        if faults:
            raise faults.pop()
        return await post(*args, **options)

    monkeypatch.setattr(httpx.AsyncClient, "post", flaky)
    assert score(groups("ab"), {"url": server.url, "retries": 1})[0] == [2]


@pytest.mark.parametrize(
    ("retry_after", "pause"), [("7", 7), ("3.5", 3.5), ("900", 30), ("Fri, 01 Jan 2100 00:00:00 GMT", 30)]
)
def test_pauses_double_or_follow_retry_after(server, monkeypatch, retry_after, pause):
    monkeypatch.setattr("httpx_retries.retry.asyncio", clock := AsyncMock())
    server.statuses, server.retry_after = [500, 408, 429], retry_after
    assert score(groups("ab"), {"url": server.url, "retries": 3})[0] == [2]
    assert [call.args[0] for call in clock.sleep.await_args_list] == [http.FIRST_PAUSE_S, 2 * http.FIRST_PAUSE_S, pause]


def test_closing_ends_the_retries(server, monkeypatch):
    with open_rewards({"url": server.url, "retries": 5}) as rewards:
        monkeypatch.setattr(
            "httpx_retries.retry.asyncio", AsyncMock(**{"sleep.side_effect": lambda _: rewards.close()})
        )
        with pytest.raises(UsageError, match="was closed"):
            rewards.try_source("url", sample("crash"))
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("text", "statuses", "requests", "message"),
    [
        ("crash", [], 3, "answered with status 500.*after 3 attempt"),
        ("a", [404], 1, "answered with status 404"),
        ("a", [307], 1, "answered with status 307"),
        ("html", [], 3, "answered with something other than JSON.*after 3 attempt"),
        ("drop", [], 1, r"returned 0 reward\(s\) for 1"),
        ("nan", [], 1, "returned nan"),
    ],
)
def test_lasting_faults_stop_the_run(server, text, statuses, requests, message):
    server.statuses += statuses
    with pytest.raises(RunError, match=f"line 1, the reward source 'url' {message}"):
        score(groups(text), {"url": server.url, "retries": 2})
    assert len(server.requests) == requests


def test_the_time_limit_covers_a_reply_that_trickles(server):
    with pytest.raises(RunError, match=r"no answer within reward.timeout_s \(0.2 s\), after 2 attempt"):
        score(groups("trickle"), {"url": server.url, "retries": 1}, timeout_s=0.2)


def test_a_server_that_is_down():
    with socket.socket() as reserved, pytest.raises(RunError, match="could not be reached"):
        reserved.bind(("127.0.0.1", 0))
        score(groups("a"), {"url": f"http://127.0.0.1:{reserved.getsockname()[1]}", "retries": 1})


def test_skipping_loses_only_the_group_at_fault(server):
    scores, _ = score(groups("a b", "c crash", "dd"), {"url": server.url, "retries": 0}, on_error="skip")
    assert scores == [1, 1, None, None, 2]


@pytest.mark.parametrize(("text", "statuses"), [("trickle", []), ("html", []), ("a", [503] * 200)])
def test_a_dead_server_is_not_asked_for_each_group(server, text, statuses):
    server.statuses += statuses
    source = {"url": server.url, "retries": 0, "batch_size": 2}
    assert score(groups(*[text] * 100), source, timeout_s=0.3, on_error="skip")[0] == [None] * 100
    assert len(server.requests) <= 20  # two rounds of 8, and a few that start before the third failure is in


@pytest.mark.parametrize("token", ["${SCORER_TOKEN}", "t0ps3cret"])
def test_secrets_are_sent_and_never_shown(server, monkeypatch, caplog, token):
    monkeypatch.setenv("SCORER_TOKEN", "t0ps3cret")
    caplog.set_level(logging.DEBUG)
    source = {"url": f"{server.url}?key={token}", "headers": {"Authorization": f"Bearer {token}"}, "retries": 0}
    with pytest.raises(RunError, match=r"status 500.*No: ") as caught:
        score(groups("crash"), source)
    _, headers, path = server.requests[0]
    assert (headers["authorization"], path) == ("Bearer t0ps3cret", "/score?key=t0ps3cret")
    assert "/score" in caplog.text and "t0ps3cret" not in caplog.text + str(caught.value)


def test_bad_settings(server, monkeypatch):
    monkeypatch.setenv("WHERE", "no scheme")
    for source, message in [
        ({"url": "${WHERE}"}, "url is not a valid address"),
        ({"url": server.url, "headers": {"X-Key": "a\nb"}}, "headers.X-Key must be one line"),
    ]:
        with pytest.raises(UsageError, match=message):
            open_rewards(source)
