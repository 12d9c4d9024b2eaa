"""Reading the verdict in a judge's reply."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rlhf_trainer.rewards.rows import cell

_WORDS = {"yes": 1.0, "no": 0.0}
_NUMBER = re.compile(r"([-+]?(?:\d{1,9}(?:\.\d+)?|\.\d+))(?: ?(?:/|out of) ?(?:5|10|100))?", re.ASCII)
_DRESSING = re.compile(r"\\(?:boxed|text(?:bf)?|[()\[\]])|</?\w+>|[*`$#\[\]{}\"']")
_COLON = re.compile(r"(?<!\d)[:：]|[:：](?!\d)")  # not that of a time or a ratio
_LISTED = re.compile(r"(?i)\s*([\d./]+|yes|no)[\s,;|.]+\w+( \w+)?\s*")  # between the colons of "Score: 8, Errors: 2"
_OBJECT_START = re.compile(r'\{\s*"')


def read_verdict(reply: str, pattern: str | None, verdicts: Mapping[str, float], *, cut: bool = False) -> float | None:
    """None unless the reply ends in a verdict. A number from the midst of its reasoning would be a guess."""
    values = {_meaning(word): value for word, value in (verdicts or _WORDS).items()}
    if cut:  # "1" may be the start of "10", but one token is enough for a word
        return values.get(_meaning(reply)) if reply.strip().isalpha() else None
    reply = reply.rpartition("</think>")[2]
    if pattern is None:
        verdict = _meaning(_last_statement(reply))
    else:
        matches = list(re.finditer(pattern, reply))
        verdict = _meaning(matches[-1][matches[-1].lastindex or 0] if matches else "")
    return verdict if isinstance(verdict, float) and not verdicts else values.get(verdict)


def _meaning(verdict: str) -> str | float:
    text = verdict.strip().casefold()
    return float(number[1]) if (number := _NUMBER.fullmatch(text)) else text


def _last_statement(reply: str) -> str:
    if (fields := _closing_object(reply.rstrip("` \r\n"))) is not None:
        found = cell(fields, "score", "verdict", "rating")
        return "" if found is None else str(found)
    *before, last = _COLON.split(_DRESSING.sub("", reply).strip().rpartition("\n")[2])
    is_one_of_several = len(before) > 1 and _LISTED.fullmatch(before[-1])
    return "" if is_one_of_several else last.strip().rstrip(".!。")


def _closing_object(text: str) -> dict[str, Any] | None:
    for start in _OBJECT_START.finditer(text) if text.endswith("}") else ():
        with suppress(ValueError, RecursionError):
            return dict(json.loads(text[start.start() :], strict=False))
    return None
