"""Text from models and data sets, made safe to show."""

import re
import unicodedata

REPLACEMENT = "\ufffd"  # what a decoder gives for bytes that are no whole character

_NOT_PLAIN_ASCII = re.compile(r"[^ -~]")
_HIDDEN = {"Cc", "Cf", "Cs", "Zl", "Zp"}  # controls, bidi and other format marks, lone surrogates, line separators
_JOINERS = "\u200c\u200d"  # format marks too, but Persian, Indic scripts and emoji need them


def is_hidden(character: str) -> bool:
    return unicodedata.category(character) in _HIDDEN and character not in _JOINERS


def printable(text: str, *, keep: str = "") -> str:
    """`text` with each character that could steer a terminal or reorder a line spelt as its escape, bar `keep`."""

    def spell(match: re.Match[str]) -> str:
        character = match.group()
        return (
            character.encode("unicode_escape").decode() if is_hidden(character) and character not in keep else character
        )

    return _NOT_PLAIN_ASCII.sub(spell, text)


def shorten(text: str, limit: int) -> str:
    """Cuts the middle: the end of a prompt holds the question, and the end of a response the answer."""
    return text if len(text) <= limit else f"{text[: limit // 2]} [...] {text[-(limit // 2) :]}"


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value + 0.0:.3g}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.1f} min" if seconds < 3600 else f"{seconds / 3600:.1f} h"
