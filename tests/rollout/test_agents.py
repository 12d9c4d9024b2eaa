"""Openings, tools beside an environment, a row's own tools, and the limit on a turn, with a scripted policy."""

import json
import threading

import pytest

from rlhf_trainer.config.schema import DataConfig
from rlhf_trainer.data.prompts import load_prompts
from rlhf_trainer.errors import RunError, UsageError
from rlhf_trainer.rollout.gathering import Share
from rlhf_trainer.rollout.transcript import Transcript
from tests.rollout.test_episodes import (
    NEWLINE,
    NO_END_TOKEN,
    SPACED,
    TOKENIZER,
    TOOLS,
    Counting,
    Scripted,
    call,
    encode,
    episodes,
    here,
    marked,
    play_all,
    prompt,
    template,
)
from tests.support.models import CHAT_TEMPLATE, sentencepiece_tokenizer, tiny_tokenizer


def mine(name):
    return f"{__name__}:{name}"


def user(text):
    return {"role": "user", "content": text}


def calling(name, **arguments):
    return f"<tool_call>{call(name, **arguments)}</tool_call><eos>"


class Opens(Counting):
    def reset(self, opening, turns=1):
        super().reset(turns)
        return opening


class AsyncOpens(Opens):
    async def reset(self, opening):
        return super().reset(opening)


def load(rows, chat_template=CHAT_TEMPLATE, tools=None, tokenizer=None, **data):
    tokenizer = tokenizer or tiny_tokenizer()
    tokenizer.chat_template = chat_template
    return load_prompts(rows, DataConfig(**data), tokenizer, tools=tools)


def twice(runner, prompts, *turns, samples=1):
    """The first rollout draws a turn while reset runs, and later ones wait for it. Both must give the same."""
    first, second = (play_all(runner, Scripted(*turns), prompts, samples_per_prompt=samples, seed=0) for _ in "12")
    assert first == second
    return first


def before_the_first_turn(sample):
    return sample.prompt_ids + sample.response_ids[: sample.action_mask.index(True)]


BEGUN, SYSTEM = {"role": "assistant", "content": "So"}, {"role": "system", "content": "Play."}
LAST_USER_MARKED = template("{{ '!' if m.role == 'user' and loop.last }}<{{ m.role }}>{{ m.content }}<eos>")


@pytest.mark.parametrize("chat_template", [CHAT_TEMPLATE, NEWLINE, SPACED, NO_END_TOKEN, "<bos>" + LAST_USER_MARKED])
def test_an_opening_gives_the_tokens_of_a_row_that_holds_it(tiny_model, chat_template):
    cases = [
        ([user("Q ")], "go", [user("Q go")]),
        ([user("Q")], user("go"), [user("Q"), user("go")]),
        ([user("Q")], [BEGUN, user("go")], [user("Q"), BEGUN, user("go")]),
        ([SYSTEM], "go", [SYSTEM, user("go")]),
        ([user("Q"), BEGUN], "go", [user("Qgo"), BEGUN]),
        ("Q", " go", "Q go"),
        ("Q", [user(" g"), user("o")], "Q go"),
    ]
    prompts = list(load([{"prompt": row, "opening": opening} for row, opening, _ in cases], chat_template))
    runner = episodes(tiny_model(), environment=mine("AsyncOpens"), template=chat_template)
    expected = load([{"prompt": whole} for _, _, whole in cases], chat_template)
    for sample, bare, whole in zip(twice(runner, prompts, "a<eos>"), prompts, expected, strict=True):
        assert before_the_first_turn(sample) == sample.prompt.ids == whole.ids
        assert sample.prompt_ids and sample.prompt_ids == bare.ids[: len(sample.prompt_ids)]
        assert (sample.prompt.content, sample.text, sample.actions) == (whole.content, "a", 2)
        assert sample.sampler_logprobs == [-len(whole.ids), -len(whole.ids) - 1]  # drawn after the opening
        assert sample.environment_reward == 1  # step never saw the turn that was drawn without it


def test_an_opening_may_share_a_token_with_the_prompt():

    tokenizer = sentencepiece_tokenizer()
    bare, whole = load([{"prompt": [user(text)]} for text in ("x a", "x ab a")], tokenizer=tokenizer)
    assert Transcript(tokenizer, {tokenizer.eos_token_id}, [], {}, None).opened(bare, "b a", []).ids == whole.ids


@pytest.mark.parametrize("side", ["left", "right"])
def test_an_opening_follows_a_truncated_prompt(tiny_model, side):
    rows = load([{"prompt": [user("abcdefghij")], "opening": "GO"}], max_prompt_tokens=7, overlong=f"truncate_{side}")
    [sample] = twice(episodes(tiny_model(), environment=mine("Opens")), list(rows), "a<eos>")
    assert before_the_first_turn(sample) == rows[0].ids[:-2] + encode("GO<eos><assistant>")


def test_an_opening_cannot_close_its_own_turn(play):
    [sample] = play("a<eos>", prompts=[prompt(opening="<eos>x")], environment=mine("Opens"))
    assert sample.response_ids == [*b"<eos>x", *encode("<eos><assistant>a<eos>")]


@pytest.mark.parametrize("nothing", [None, "", []])
def test_without_an_opening_the_first_turn_does_not_wait_for_reset(tiny_model, nothing):
    class Signalling(Scripted):
        def advance(self):
            Slow.drawn.set()
            return super().advance()

    runner, row = episodes(tiny_model(), environment=mine("Slow")), prompt(opening=nothing)
    for _ in range(2):
        Slow.drawn.clear()
        [sample] = play_all(runner, generator := Signalling("a<eos>"), [row], samples_per_prompt=1, seed=0)
        assert (sample.prompt, sample.prompt_ids, marked(sample), len(generator.requests)) == (
            row,
            row.ids,
            "a<eos>",
            1,
        )


class Slow(Opens):
    drawn = threading.Event()

    def reset(self, opening):
        assert self.drawn.wait(20)
        return super().reset(opening)


class Dealing(Opens):
    def reset(self):
        return super().reset(Dealing.openings.pop())


def test_a_group_shares_a_prompt_whatever_its_openings(tiny_model):
    Dealing.openings = [None, "1", "22", user("333")]
    runner, generator = episodes(tiny_model(), environment=mine("Dealing")), Scripted("a<eos>")
    samples = Share.of(play_all(runner, generator, [prompt()], samples_per_prompt=4, seed=0), [0] * 4).samples
    assert [sample.prompt_ids for sample in samples] == [encode("<bos><user>Q")] * 4
    openings = ("", "1", "22", "<eos><user>333")
    assert set(map(marked, samples)) == {f"[{text}<eos><assistant>]a<eos>" for text in openings}


def test_later_rollouts_draw_each_turn_once_and_a_group_together(tiny_model):
    runner, rows = episodes(tiny_model(), environment=mine("Opens")), [prompt(opening=text) for text in "xyz"]
    for generator in (Scripted("a<eos>"), Scripted("a<eos>")):
        play_all(runner, generator, rows, samples_per_prompt=4, seed=0)
    groups = [request.id // 4 for request in generator.requests]
    assert sorted(groups) == sorted([0, 1, 2] * 4) and groups == [group for group in groups[::4] for _ in range(4)]


@pytest.mark.parametrize(
    ("limit", "response", "reason"),
    [
        (5, "[go<eos><assistant>]a", "length"),
        (7, "[go<eos><assistant>]ab<eos>", "length"),
        (14, "[go<eos><assistant>]ab<eos>[<user>1<eos><assistant>]ab<eos>", "stop"),
    ],
)
def test_an_opening_counts_against_the_episodes_limit(tiny_model, limit, response, reason):
    runner = episodes(tiny_model(), environment=mine("Opens"), max_new_tokens=limit)
    [sample] = twice(runner, [prompt(opening="go", turns=2)], "ab<eos>")
    assert (marked(sample), sample.finish_reason, len(sample.response_ids)) == (response, reason, limit)
    assert not sample.text.startswith("go")


def test_an_opening_that_leaves_no_room_is_a_failure(tiny_model):
    rows = [prompt(opening="g"), prompt(line=2, opening="go"), prompt(line=3, opening=7)]
    settings = {"environment": mine("Opens"), "max_new_tokens": 4}
    with pytest.raises(RunError, match=r"line 2: the opening from reset has 4 tokens, which max_new_tokens \(4\)"):
        twice(episodes(tiny_model(), **settings), rows[:2], "a<eos>")
    good, *failed = twice(episodes(tiny_model(), reward={"on_error": "skip"}, **settings), rows, "a<eos>")
    assert good.environment_reward == 1
    assert [(marked(s), s.environment_reward, bool(s.environment_error)) for s in failed] == [
        ("a<eos>", None, True)
    ] * 2


@pytest.mark.parametrize(
    ("role", "chat_template", "message"),
    [
        ("judge", template("{% if m.role != 'judge' %}<{{ m.role }}>{{ m.content }}<eos>{% endif %}"), "drops"),
        ("user", LAST_USER_MARKED, "starts the chat with another token"),
    ],
)
def test_an_opening_that_the_template_cannot_take_is_refused(play, role, chat_template, message):
    rows = [prompt(opening={"role": role, "content": "go"})]
    with pytest.raises(UsageError, match=f"line 1, with the opening from reset: The chat template {message}"):
        play("a<eos>", prompts=rows, environment=mine("Opens"), template=chat_template)


@pytest.mark.parametrize(
    ("turns", "response", "reason", "reward"),
    [
        (["ab<eos>"], "ab<eos>[<user>1<eos><assistant>]ab<eos>", "stop", 2),  # the stop token is the last that fits
        (["abc<eos>"], "abc", "length", 1),
        (["a<eos>", "abcd"], "a<eos>[<user>1<eos><assistant>]abc", "length", 2),
    ],
)
def test_a_turn_over_its_limit_ends_the_episode(play, turns, response, reason, reward):
    [sample] = play(*turns, environment=here("Counting"), max_turn_tokens=3)
    assert (marked(sample), sample.finish_reason, sample.environment_reward) == (response, reason, reward)


def test_the_episodes_limit_holds_beside_a_turns(play):
    [sample] = play("ab<eos>", environment=here("Counting"), max_turn_tokens=3, max_new_tokens=8)
    assert (len(sample.response_ids), sample.finish_reason) == (8, "length")


class Shop:
    """Pays for what is in the basket, when the policy says "buy" or the episode ends on a call."""

    def reset(self):
        self.basket = 0

    async def add(self, count: int):
        """Put things in the basket.

        Args:
            count: How many.
        """
        self.basket += count
        return self.basket

    def step(self, message):
        return ("Buy?", None, False) if message["content"] == "hm" else (None, self.basket, True)


SHOP = {"environment": mine("Shop"), "tools": [mine("Shop.add"), here("echo")], "max_new_tokens": 999}


def test_tools_answer_calls_and_the_environment_the_other_turns(play):
    turns = calling("add", count=2), "hm<eos>", calling("echo", text="x"), calling("add", count=3), "buy<eos>"
    for sample in play(*turns, samples=2, **SHOP):
        answers = [(message["role"], message["content"]) for message in sample.messages[1::2]]
        assert answers == [("tool", "2"), ("user", "Buy?"), ("tool", "x"), ("tool", "5")]
        assert (sample.environment_reward, sample.finish_reason) == (5, "stop")


@pytest.mark.parametrize(
    ("limits", "reason", "reward"),
    [({"max_turns": 2}, "max_turns", 4), ({"max_new_tokens": len(encode(calling("add", count=2))) + 1}, "length", 2)],
)
def test_an_episode_that_ends_on_a_call_is_rewarded_and_the_call_runs_once(play, limits, reason, reward):
    [sample] = play(calling("add", count=2), **SHOP | limits)
    assert (sample.finish_reason, sample.environment_reward, sample.action_mask[-1]) == (reason, reward, True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"environment": None}, "is a method. Set rollout.environment to its class"),
        ({"environment": here("Counting")}, "is a method. Set rollout.environment to its class"),
        ({"tools": [mine("Shop.step")]}, "other than reset, step and close"),
        ({"tools": [mine("Shop.ad")]}, "must name a method"),
    ],
)
def test_a_method_must_be_one_of_the_environments(play, settings, message):
    with pytest.raises(UsageError, match=message):
        play("a<eos>", **SHOP | settings)


NAMES = "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
TOOLS_BEFORE_EACH_QUESTION = template(
    "{% if m.role == 'user' %}" + NAMES + "{% endif %}<{{ m.role }}>{{ m.content }}<eos>"
)


@pytest.fixture
def by_row(tiny_model):
    def run(values, *turns, column="may_use", **settings):
        chat_template = TOOLS_BEFORE_EACH_QUESTION
        runner = episodes(tiny_model(), tools=TOOLS, tools_column=column, template=chat_template, **settings)
        rows = load(
            [{"prompt": [user("Q")], "May use": value} for value in values], chat_template, runner.offered_tools
        )
        runner.check_columns(rows.columns)
        return play_all(runner, Scripted(*turns), list(rows), samples_per_prompt=1, seed=0)

    return run


def test_a_row_is_shown_its_own_tools_and_may_call_only_those(by_row):
    schema = {"type": "function", "function": {"name": "echo"}}
    echo = [["echo"], "echo", '["echo"]', [schema], json.dumps([schema]), [{"name": "echo"}]]
    cases = [
        *((value, "echo;", "x") for value in echo),
        (["divide"], "divide;", "Error: no such tool. The tools are: divide."),
        *((value, "divide;echo;", "x") for value in ("echo, divide", None)),
        *((value, "", None) for value in ([], "")),
    ]
    samples = by_row([value for value, _, _ in cases], calling("echo", text="x"), "done<eos>")
    for sample, (value, shown, result) in zip(samples, cases, strict=True):
        assert TOKENIZER.decode(sample.prompt_ids) == shown + "<user>Q<eos><assistant>", value
        assert [m["content"] for m in sample.messages[1:2]] == ([result] if result else []), value


def test_a_template_that_repeats_the_tools_repeats_the_rows(by_row):
    [sample] = by_row([["echo"]], "a<eos>", environment=here("Counting"))
    assert marked(sample) == "a<eos>[echo;<user>1<eos><assistant>]a<eos>"


@pytest.mark.parametrize(
    ("value", "column", "message"),
    [
        (["ecko"], "may_use", r"'May use'.*no tool 'ecko'. Did you mean echo\?"),
        ([3], "may_use", "expected a list of tools' names"),
        ('["echo"', "may_use", "Write it as JSON"),
        (["echo"], "can_use", "rollout.tools_column is 'can_use', and the data has 'prompt', 'May use'"),
    ],
)
def test_a_bad_choice_of_tools_is_refused(by_row, value, column, message):
    with pytest.raises(UsageError, match=message):
        by_row([value], "a<eos>", column=column)


def test_no_column_chooses_tools_unless_it_is_named(tiny_model):
    runner = episodes(tiny_model(), tools=TOOLS)
    plain, named = load(
        [{"prompt": "Q", "tools": tools} for tools in (None, ["divide"])], tools=runner.offered_tools, chat=True
    )
    [sample] = play_all(runner, Scripted(calling("echo", text="x"), "a<eos>"), [named], samples_per_prompt=1, seed=0)
    assert (named.ids, sample.messages[1]["content"]) == (plain.ids, "x")
