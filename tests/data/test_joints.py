"""Where one text goes on from another, a SentencePiece tokenizer neither gains nor loses a space."""

import pytest

from rlhf_trainer.config.schema import DataConfig
from rlhf_trainer.data.examples import load_examples
from rlhf_trainer.rollout.transcript import Transcript
from tests.support.models import CHAT_TEMPLATE, sentencepiece_tokenizer

USER, BEGUN = {"role": "user", "content": "q"}, {"role": "assistant", "content": "It is"}


@pytest.fixture(params=[False, True], ids=["first", "legacy"])
def words(request):
    return sentencepiece_tokenizer(legacy=request.param)


def transcript(words, stop=()):
    return Transcript(words, {words.eos_token_id}, stop, {}, None)


@pytest.mark.parametrize(
    ("prompt", "completion", "pieces"),
    [
        ("Q:", "b", ["b"]),
        ("Q:", " b", ["▁b"]),
        ("Q: ", "b", ["b"]),
        ("a", "b", ["b"]),
        ("", "b", ["▁b"]),
    ],
)
def test_a_completion_follows_its_prompt(prompt, completion, pieces, words):
    ((sample,),) = load_examples([{"prompt": prompt, "completion": completion}], DataConfig(), words, pairs=False)
    assert words.convert_ids_to_tokens(sample.response_ids) == [*pieces, "<eos>"]
    assert words.decode(sample.prompt_ids + sample.response_ids, skip_special_tokens=True) == prompt + completion


@pytest.mark.parametrize(("prompt", "text"), [("It is", " b a"), ([USER, BEGUN], " b a"), ("", "b a")])
def test_a_response_keeps_its_first_space(prompt, text, words):
    ids = words.convert_tokens_to_ids(["▁b", "▁a", ";"])
    assert transcript(words, [";"]).text(prompt, ids) == text


@pytest.mark.parametrize(("gap", "text"), [(":", " b"), (": ", "b")])
def test_a_turn_keeps_its_first_space_unless_the_template_writes_one(gap, text, words):
    words.chat_template = CHAT_TEMPLATE.replace("{{ message.content", gap + "{{ message.content").replace(
        "<assistant>", "<assistant>:"
    )
    assert transcript(words).text([USER], words.convert_tokens_to_ids(["▁b", "<eos>"])) == text


def test_an_observation_gains_no_space(words):
    plain = transcript(words).plain_observation([{"role": "user", "content": "b a"}])
    assert words.convert_ids_to_tokens(plain) == ["b", "▁a"]

    words.chat_template = "{% for m in messages %}{{ m.content }};{% endfor %}"
    ids = transcript(words).chat_observation([USER, BEGUN], 0, [{"role": "user", "content": "x<eos>y"}], [])
    assert words.convert_ids_to_tokens(ids) == list(";x<eos>y;")
