"""Keeping tokens and keys out of what is written down.

A secret is replaced by a `${NAME}` reference, so the written config runs again once that variable is set.
"""

import re
from collections.abc import Mapping
from typing import Any

_REFERENCE = r"\$\{[A-Za-z_][A-Za-z0-9_]*\}"
_ONLY_REFERENCES = re.compile(rf"((bearer|basic|token|(api.?)?key)[ =]+)?({_REFERENCE}:?)*", re.IGNORECASE)
_URL = re.compile(
    r"(?P<scheme>\w{1,20}://)?"
    r"((?P<user>[^/?#]*|[^/?#:\[]*:(?!\d+[/?#]|\$\{).*?)@(?![^/?#]*@))?"  # a password may hold an unescaped / ? # or @
    r"(?P<place>[^?#]*)([?#](?P<query>.*))?",
    re.DOTALL,
)
_URL_IN_TEXT = re.compile(r"\w{1,20}://\S+")
_KNOWN_TOKEN = re.compile(r"\b(hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|sk-[\w-]{20,}|AKIA[A-Z0-9]{16})")
# Under the first names any value is a secret. Under the second, such as max_token or gold_key, only some are.
_SECRET_NAME = re.compile(
    r"(secret|passw(or)?d|passphrase|credential|authorization|cookie|bearer|api_?key)s?$|(^|_)(auth|pwd)$|^token$"
    r"|(^|_)(secret|api|access|auth|bearer|private|refresh|session|client|app|admin|master|user|db|license|ssh|hf|hub"
    r"|openai|anthropic|github|wandb)_?(key|token|pass)$"
)
_DOUBTFUL_NAME = re.compile(
    r"secret|passw|passphrase|credential|authorization|cookie|bearer|apikey|(^|_)(pass|key)$|api_keys?(_|$)|token$"
)
# A column's name or a model's token: a few plain words, markup, or punctuation.
_ORDINARY_TEXT = re.compile(r"(?=.{0,24}$) ?([A-Z]|[A-Z]?[a-z]{1,12}([_.][a-z]{1,12})*|[<\[].*[>\]]|\W*)", re.DOTALL)
# Where the name or the value has one of these, even a plain word opens a door.
_ACCESS_WORD = re.compile(
    r"secret|passw|passphrase|credential|auth(?!or)|authoriz|cookie|bearer|api_?key|changeme|sign(ing|ature)|crypt|jwt"
    r"|hmac|login|server|service|proxy|endpoint|webhook|(\b|_)(api|bot|judge|grader|scorer|v?llm|sandbox)_"
)
_HARMLESS_NAME = re.compile(
    r"(^|_)((eos|bos|pad|unk|sep|stop|start|end|think|special|per)_token"
    r"|(answer|label|column|score|sort|prompt|response|text|reward)_key)$"
)
_HARMLESS_HEADERS = {"accept", "content-type", "user-agent"}


def without_secrets(data: dict[str, Any]) -> dict[str, Any]:
    """A resolved config's data with every secret replaced. Doing it twice changes nothing more."""
    sources = [
        source_without_secrets(source, f"REWARD_{index}") for index, source in enumerate(data["reward"]["sources"])
    ]
    files = {name: _free(data["data"][name], f"DATA_{name}") for name in ("train", "eval", "ptx")}
    hooks = {name: data[name] | {"kwargs": _free(data[name]["kwargs"], name)} for name in ("advantage", "loss")}
    return data | hooks | {"data": data["data"] | files, "reward": data["reward"] | {"sources": sources}}


def scrub(text: str) -> str:
    """`text` without the credentials of its URLs, or tokens of a well-known form."""
    return _text(text, "HIDDEN")


def is_withheld(value: Any) -> bool:
    """Whether a written config has one of our references in the place of this value."""
    return isinstance(value, str) and re.fullmatch(r"\$\{RLHF_(REWARD|DATA|ADVANTAGE|LOSS)_\w+\}", value) is not None


def source_without_secrets(source: dict[str, Any], name: str) -> dict[str, Any]:
    """A reward source's data with its secrets replaced by references whose names start with `name`."""
    return source | {
        **{kind: _url(source[kind], name) for kind in ("url", "judge") if source.get(kind)},
        "headers": _headers(source["headers"], name),
        "kwargs": _free(source["kwargs"], name),
    }


def _headers(headers: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {
        header: value if header.lower() in _HARMLESS_HEADERS else _hide(value, f"{name}_{header}")
        for header, value in headers.items()
    }


def _free(value: Any, name: str) -> Any:
    if isinstance(value, Mapping):
        return {key: _named(key, item, f"{name}_{key}") for key, item in value.items()}
    if isinstance(value, list):
        return [_free(item, f"{name}_{index}") for index, item in enumerate(value)]
    return _text(value, name) if isinstance(value, str) else value


def _named(key: str, value: Any, name: str) -> Any:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", key).lower()
    if words.endswith("headers") and isinstance(value, Mapping):
        return _headers(value, name)
    if words == "token" and isinstance(value, int) and _is_ordinary(words, value):  # a token's id
        return value
    doubtful = _DOUBTFUL_NAME.search(words) and not _HARMLESS_NAME.search(words) and not _is_ordinary(words, value)
    return _hide(value, name) if doubtful or _SECRET_NAME.search(words) else _free(value, name)


def _is_ordinary(words: str, value: Any) -> bool:
    if isinstance(value, list):
        return all(_is_ordinary(words, item) for item in value)
    if isinstance(value, int | float):
        return abs(value) < (10**6 if words.endswith("token") else 1000)  # a longer number may be a PIN
    is_name_or_token = words.endswith(("key", "token")) and isinstance(value, str)
    return is_name_or_token and bool(_ORDINARY_TEXT.fullmatch(value)) and not _ACCESS_WORD.search(f"{words} {value}")


def _text(text: str, name: str) -> str:
    text = _URL_IN_TEXT.sub(lambda found: _url(found[0], name), text)
    return _KNOWN_TOKEN.sub(lambda found: _hide(found[0], name), text)


def _url(url: str, name: str) -> str:
    parts = _URL.fullmatch(url)
    assert parts is not None
    user = "" if parts["user"] is None else _login(parts["user"], name) + "@"
    place = _KNOWN_TOKEN.sub(lambda found: _hide(found[0], name), parts["place"])
    query = "" if parts["query"] is None else "?" + "&".join(_parameter(p, name) for p in parts["query"].split("&"))
    return f"{parts['scheme'] or ''}{user}{place}{query}"


def _login(login: str, name: str) -> str:
    return login if re.fullmatch(_REFERENCE, login.partition(":")[2]) else _hide(login, f"{name}_LOGIN")


def _parameter(pair: str, name: str) -> str:
    key, _, value = pair.partition("=")
    return f"{key}={_hide(value, f'{name}_{key}')}" if value.strip("=") else _hide(pair, f"{name}_QUERY")


def _hide(value: Any, name: str) -> Any:
    if isinstance(value, Mapping):
        return {key: _hide(item, f"{name}_{key}") for key, item in value.items()}
    if isinstance(value, list):
        return [_hide(item, f"{name}_{index}") for index, item in enumerate(value)]
    if value is None or isinstance(value, bool) or _ONLY_REFERENCES.fullmatch(str(value)):
        return value
    return "${RLHF_" + re.sub("[^A-Z0-9]+", "_", name.upper()) + "}"
