import pytest

from rlhf_trainer.errors import UsageError
from rlhf_trainer.rewards.decoding import Decoder
from tests.rewards import helpers
from tests.rewards.helpers import open_rewards, sample, score
from tests.support.models import tiny_tokenizer


@pytest.fixture(autouse=True)
def long_tokens(monkeypatch):
    words = tiny_tokenizer()
    words.add_tokens(["\n\n7", ">7"])
    monkeypatch.setattr(helpers, "tokenizer", lambda: words)


def episode(text, *parts):
    """`parts` are turns and observations by turns."""
    one = sample(text)
    pieces = [helpers.tokenizer().encode(part, add_special_tokens=False) for part in parts]
    one.response_ids = [token for piece in pieces for token in piece]
    one.action_mask = [i % 2 == 0 for i, piece in enumerate(pieces) for _ in piece]
    return one


def stops(*strings):
    return {"sections": {"rollout": {"stop": list(strings)}}}


@pytest.mark.parametrize(
    ("parts", "query"),
    [
        (["42\n\n7"], "42\n"),
        (["42</a>7"], "42</a>"),
        (["é。"], "é。"),
        (["42<eos>"], "42<eos>"),
        (["1\n\n7", "ok\n\n7", "2</a>7"], "1\nok\n\n72</a>"),
        (["1\n", "", "23"], "1\n23"),
    ],
)
def test_a_query_holds_nothing_beyond_a_stop_string(parts, query):
    seen = []
    score([episode("", *parts)], lambda queries: seen.extend(queries) or 0, **stops("\n", "</a>", "。"))
    assert seen == [f"<bos>Q:{query}"]


def test_nor_do_the_earlier_turns_of_the_text():
    one = episode("1\n\n7ok2", "1\n\n7", "ok<eos>", "2\n\n7")
    assert Decoder(helpers.tokenizer(), ["\n"]).trim(one.text, one, skip_special=True) == "1\nok2"


@pytest.mark.parametrize(
    ("pattern", "scores"),
    [(r"^\d+<\/a>$", [1, 0, 0]), ("</a>7", [0, 0, 0]), (r"42\n", [0, 1, 0]), ("42$", [1, 1, 1]), (r"\D", [0, 0, 0])],
)
def test_a_pattern_that_spells_out_the_stop_string_sees_it(pattern, scores):
    samples = [episode("42", response) for response in ("42</a>7", "42\n\n7", "42<eos>")]
    assert score(samples, {"builtin": "regex", "pattern": pattern}, **stops("</a>", "\n"))[0] == scores


def test_a_tag_that_functions_will_miss_is_named():
    with open_rewards(lambda completions: [0], {"builtin": "length"}, **stops("</a>", "\n")) as rewards:
        (note,) = rewards.notes
    assert "that 'lambda' will score end before the stop string ('</a>')" in note
    with open_rewards(lambda completions: [0], **stops("\n")) as rewards:
        assert rewards.notes == []
    with open_rewards(lambda completion_ids: [0], **stops("</a>")) as rewards:
        assert rewards.notes == []


def test_strict_gsm8k_is_refused_where_it_could_never_score():
    with pytest.raises(UsageError, match=r"rollout\.stop ends each response at '###'"):
        open_rewards({"builtin": "gsm8k", "strict": True}, **stops("###"))
