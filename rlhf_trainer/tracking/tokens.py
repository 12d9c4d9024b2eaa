"""The tokens of a saved line. Earlier versions decoded each alone, which lost the characters that span several."""

import re
from itertools import groupby

from rlhf_trainer.tracking.folder import RolloutLine
from rlhf_trainer.tracking.text import REPLACEMENT

_PARTS = re.compile(f"{REPLACEMENT}+|[^{REPLACEMENT}]+")
_MULTI_BYTE = re.compile(r"[^\x00-\x7f]+")
_SPACES = re.compile(" *")


def token_texts(line: RolloutLine) -> list[str]:
    tokens = line.get("tokens") or [f"<{token_id}>" for token_id in line["response_ids"]]
    return _mend(tokens, line["response"]) if REPLACEMENT in "".join(tokens) else tokens


def _mend(tokens: list[str], response: str) -> list[str]:
    """Walks along both, and fills each gap in the tokens from the response."""
    parts = [(index, part) for index, token in enumerate(tokens) for part in _PARTS.findall(token)]
    runs = [list(run) for _, run in groupby(parts, key=lambda each: REPLACEMENT in each[1])]
    mended, at = [""] * len(tokens), 0
    for run, following in zip(runs, [*(run[0][1][0] for run in runs[1:]), " "], strict=True):
        texts = [part for _, part in run]
        if REPLACEMENT not in texts[0]:
            for text in texts:
                at = _after(text, response, at)
        elif stretch := _MULTI_BYTE.match(response, at, at + sum(map(len, texts))):
            lost = stretch[0][0] + stretch[0][1:].partition(following)[0]
            at += len(lost)
            if lost.strip(REPLACEMENT):  # where each character ended is not known, so they are spread evenly
                texts = [lost[n * len(lost) // len(run) : (n + 1) * len(lost) // len(run)] for n in range(len(run))]
        for (index, _), text in zip(run, texts, strict=True):
            mended[index] += text
    return mended


def _after(text: str, response: str, at: int) -> int:
    """The response lacks special tokens, and may differ in the spaces before a token."""
    if response.startswith(text, at):
        return at + len(text)
    spaces, word = _SPACES.match(response, at), text.lstrip(" ")
    return spaces.end() + len(word) if spaces and response.startswith(word, spaces.end()) else at
