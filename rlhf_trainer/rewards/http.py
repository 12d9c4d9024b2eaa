"""Posting JSON with retries and without showing secrets, and the scorer behind a `url`."""

import asyncio
import json
import logging
import re
import ssl
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl

import httpx
from httpx_retries import Retry, RetryTransport

from rlhf_trainer.config.rewards import RewardSource
from rlhf_trainer.errors import UsageError
from rlhf_trainer.rewards.decoding import Decoder
from rlhf_trainer.rewards.outcomes import CallFailed, NoAnswer, Outcome, read_batch
from rlhf_trainer.rewards.rows import GROUND_TRUTH, cell
from rlhf_trainer.rewards.runners import TrainerState, too_slow
from rlhf_trainer.rewards.secrets import Secrets
from rlhf_trainer.types import Trajectory

FIRST_PAUSE_S = 0.5
LONGEST_PAUSE_S = 30.0
_JSON = {"content-type": "application/json"}
_BROKEN = (httpx.HTTPError, ssl.SSLError)  # httpx passes on a TLS error that strikes after the handshake
_UNAVAILABLE = (408, 429, 502, 503, 504)  # unlike a 500, these say nothing about the rows that were sent


class _Garbled(NoAnswer):
    """A reply that claims success, and was cut off or came from a proxy."""


class _Retry(Retry):
    def parse_retry_after(self, retry_after: str) -> float:
        """The standard has whole seconds and dates, but servers send decimals too."""
        return float(retry_after) if re.fullmatch(r"\d*\.\d+", retry_after) else super().parse_retry_after(retry_after)


class Endpoint(httpx.AsyncBaseTransport):
    def __init__(
        self,
        source: RewardSource,
        key: str,
        kind: str,
        timeout_s: float,
        secrets: Secrets,
        content: str,
        has_content: Callable[[Any], bool],
    ) -> None:
        """`kind` is the source's key that has the address. A reply without `content` is retried."""
        self._timeout_s, self._secrets = timeout_s, secrets
        self._content, self._has_content = content, has_content
        self._closed = False
        self._retry = _Retry(
            total=source.retries,
            allowed_methods=["POST"],
            status_forcelist=[408, 429, *range(500, 600)],
            retry_on_exceptions=[TimeoutError, *_BROKEN, _Garbled],
            backoff_factor=FIRST_PAUSE_S / 2,
            backoff_jitter=0,
            max_backoff_wait=LONGEST_PAUSE_S,
        )
        self._headers = {n: v.strip() for n, v in secrets.expand(source.headers, f"{key}.headers").items()}
        try:
            self.url = httpx.URL(secrets.expand(getattr(source, kind), f"{key}.{kind}").strip())
        except httpx.InvalidURL:
            self.url = httpx.URL()
        if self.url.scheme not in ("http", "https") or not self.url.host:
            raise UsageError(f"{key}.{kind} is not a valid address. Write it as http://HOST:PORT/PATH.")
        for name, value in self._headers.items():
            if not ((name + value).isascii() and (name + value).isprintable()):
                raise UsageError(f"{key}.headers.{name} must be one line of ASCII text.")
            for part in (value, value.rpartition(" ")[2]):  # the token of "Bearer TOKEN" may be echoed alone
                secrets.add(part)
        for value in (self.url.username, self.url.password, *dict(parse_qsl(self.url.query.decode())).values()):
            secrets.add(value)
        self._tls = httpx.create_ssl_context()
        logging.getLogger("httpx").addFilter(self._hide)  # it logs every URL

    def post(self, fields: dict[str, Any]) -> Any:
        # Rows may hold dates and NaN, which JSON lacks.
        body = json.dumps(json.loads(json.dumps(fields, default=str), parse_constant=lambda _: None)).encode()
        request = httpx.Request("POST", "", content=body)  # without the URL, as retries log it
        attempts = self._retry.total + 1
        try:
            response = asyncio.run(RetryTransport(self, self._retry).handle_async_request(request))
        except TimeoutError:
            failure: CallFailed = too_slow(self._timeout_s)
        except _BROKEN as error:
            failure = NoAnswer(f"could not be reached ({type(error).__name__}: {error})")
        except _Garbled as error:
            failure = error
        else:
            if response.is_success:
                return response.json()
            kind = NoAnswer if response.status_code in _UNAVAILABLE else CallFailed
            failure = kind(f"answered with status {response.status_code}: {self._excerpt(response)}")
            attempts = response.extensions["retry"].attempts_made + 1
        raise type(failure)(f"{failure}, after {attempts} attempt(s)")

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        """One attempt. httpx limits each read, not the whole request, so a trickling server would never time out."""
        if self._closed:
            raise CallFailed("was closed")
        async with asyncio.timeout(self._timeout_s), httpx.AsyncClient(headers=_JSON, verify=self._tls) as client:
            response = await client.post(self.url, content=request.content, headers=self._headers, timeout=None)
        if response.is_success:
            self._check_body(response)
        return response

    def close(self) -> None:
        self._closed = True
        logging.getLogger("httpx").removeFilter(self._hide)

    def _check_body(self, response: httpx.Response) -> None:
        try:
            reply = response.json()
        except (ValueError, RecursionError):
            raise _Garbled(f"answered with something other than JSON: {self._excerpt(response)}") from None
        if not self._has_content(reply):
            raise _Garbled(f"answered without {self._content}: {self._excerpt(response)}")

    def _excerpt(self, response: httpx.Response) -> str:
        return repr(self._secrets.hide(response.text)[:200])

    def _hide(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = self._secrets.hide(record.getMessage()), ()
        return True


class HttpScorer:
    """The request holds OpenRLHF's fields, so its reward servers work as they are."""

    def __init__(
        self, source: RewardSource, key: str, label_column: str, decoder: Decoder, timeout_s: float, secrets: Secrets
    ) -> None:
        self._label_column, self._decoder = label_column, decoder
        self.endpoint = Endpoint(source, key, "url", timeout_s, secrets, "a list of rewards", _has_list)

    def score(self, samples: list[Trajectory], state: TrainerState) -> list[Outcome]:
        prompts, queries = zip(*map(self._decoder.query, samples), strict=True)
        fields = {
            "prompts": prompts,
            "completions": [sample.text for sample in samples],
            "query": queries,
            "labels": [cell(sample.prompt.columns, self._label_column, GROUND_TRUTH) for sample in samples],
            "rows": [dict(sample.prompt.columns) for sample in samples],
        }
        return read_batch(self.endpoint.post(fields), samples)


def _has_list(reply: Any) -> bool:
    return any(isinstance(part, list) for part in (reply.values() if isinstance(reply, dict) else [reply]))
