"""The texts of a line's tokens, as they are written and as those of earlier versions are read."""

from unittest.mock import Mock

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from rlhf_trainer.steps.token_texts import TokenTexts
from rlhf_trainer.tracking.tokens import token_texts
from tests.support.models import sentencepiece_tokenizer

TEXT = " It’s “good” 😀😀 , 你好世界。\n  é 👩\u200d🔬 ."
TEXTS = st.text(st.sampled_from(sorted({*TEXT, *"龘𠮷"})))


@pytest.fixture(scope="module")
def byte_level():
    """With merges that begin and end inside characters."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=280, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    tokenizer.train_from_iterator([TEXT, "世界 世畍 丗界 😁😂 😃"], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>")


@pytest.fixture(scope="module", params=["byte level", "byte fallback"])
def tokenizer(request, byte_level):
    return byte_level if request.param == "byte level" else sentencepiece_tokenizer()


def encode(tokenizer, text):
    """As in the middle of a sequence."""
    ids = tokenizer.encode(f"\n{text}", add_special_tokens=False)
    return ids[len(tokenizer.encode("\n", add_special_tokens=False)) :]


def whole(tokenizer, ids):
    letter = tokenizer.encode("a", add_special_tokens=False)
    return tokenizer.decode(letter + ids, clean_up_tokenization_spaces=False)[1:]


def as_released(tokenizer, ids):
    return [tokenizer.decode([token, token])[len(tokenizer.decode([token])) :] for token in ids]


@given(text=TEXTS | st.text(st.characters(codec="utf-8", exclude_characters="▁")))
@example(text=TEXT)
def test_tokens_join_up_to_the_text(tokenizer, text):
    ids = encode(tokenizer, f"x{text}")
    texts = TokenTexts(tokenizer)(ids)
    assert len(texts) == len(ids) and "".join(texts) == f"x{text}"


def test_a_character_belongs_to_its_last_token_and_only_cut_bytes_are_replaced(tokenizer):
    rare, word, texts = encode(tokenizer, "𠮷"), encode(tokenizer, "a b"), TokenTexts(tokenizer)
    assert texts(rare) == ["", "", "", "𠮷"]
    assert "".join(texts(rare + rare[:2])) == "𠮷\ufffd"
    assert "".join(texts(rare[:2] + word + rare[3:] + rare)) == "\ufffda b\ufffd𠮷"


@given(data=st.data())
def test_any_ids_read_as_the_tokenizer_reads_them(byte_level, data):
    ids = data.draw(st.lists(st.integers(0, len(byte_level)) | st.integers(256, 279)))
    assert "".join(TokenTexts(byte_level)(ids)) == whole(byte_level, ids)


def test_the_tokenizers_work_does_not_grow_with_the_text(tokenizer):
    ids, watched = encode(tokenizer, TEXT), Mock(wraps=tokenizer)
    TokenTexts(watched)(ids * 100)
    assert len(watched.mock_calls) <= 3 * len(set(ids))


@pytest.mark.parametrize("text", [TEXT, "😀", "好龘好 龘", "a𠮷\n𠮷é"])
@pytest.mark.parametrize("stripped", [False, True])
def test_a_released_versions_line_is_mended_from_its_response(tokenizer, text, stripped):
    tokens = as_released(tokenizer, encode(tokenizer, f"x {text}")[1:])
    response = text.lstrip() if stripped else f" {text}"
    mended = token_texts({"tokens": [*tokens, "<eos>"], "response": response})
    assert "".join(mended) == f" {text}<eos>"
    assert all(new == old for new, old in zip(mended, [*tokens, "<eos>"], strict=True) if "\ufffd" not in old)


@pytest.mark.parametrize(
    ("tokens", "response", "expected"),
    [
        (["a", "\ufffd", "\ufffd", "<tool>", "b", "\ufffd"], "aéb\ufffd", ["a", "", "é", "<tool>", "b", "\ufffd"]),
        (["a", "STOP", "\ufffd"], "a", ["a", "STOP", "\ufffd"]),
        (["", "é", "", "\ufffd", " a"], "\ufffd" * 4 + " a", ["", "é", "", "\ufffd", " a"]),
    ],
)
def test_what_the_response_cannot_tell_stays_as_it_is(tokens, response, expected):
    assert token_texts({"tokens": tokens, "response": response}) == expected
