"""The text of each token of a response, such that they join up to the whole."""

import codecs
import re
from collections.abc import Sequence
from functools import cache

from rlhf_trainer.data.tokenizer import Tokenizer
from rlhf_trainer.tracking.text import REPLACEMENT

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class TokenTexts:
    """A character of several tokens belongs to the last of them. The tokenizer sees each id once."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._text = tokenizer, cache(self._read)
        self._fragments: dict[int, bytes] = {}  # the tokens met so far that hold a part of a character

    def __call__(self, ids: Sequence[int]) -> list[str]:
        texts, fragments = list(map(self._text, ids)), self._fragments
        if not fragments.keys().isdisjoint(ids):
            decoder = codecs.getincrementaldecoder("utf-8")("replace")
            for at, token in enumerate(ids):
                if token in fragments:
                    goes_on = at + 1 < len(ids) and ids[at + 1] in fragments
                    texts[at] = decoder.decode(fragments[token], final=not goes_on)
        return texts

    def _read(self, token: int) -> str:
        alone = self._decode([token])
        if REPLACEMENT in alone and (found := _bytes_of(self._tokenizer.convert_ids_to_tokens(token))):
            self._fragments[token] = found
        # Many tokenizers drop the space before a text's first token, so this reads the second of two.
        return self._decode([token, token])[len(alone) :]

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def _bytes_of(piece: str | bytes) -> bytes | None:
    """Decoding several tokens at once would not do: under byte fallback, one bad byte spoils all those beside it."""
    if isinstance(piece, bytes):  # tiktoken's
        return piece
    if match := _FALLBACK_BYTE.fullmatch(piece):
        return bytes.fromhex(match[1])
    alphabet = _byte_level_alphabet()
    return bytes(map(alphabet.__getitem__, piece)) if alphabet.keys() >= set(piece) else None


@cache
def _byte_level_alphabet() -> dict[str, int]:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {letter: byte for byte, letter in bytes_to_unicode().items()}
