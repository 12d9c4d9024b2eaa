"""Each family's form of a tool call, in small templates written for these tests."""

import json
import re

import pytest

from rlhf_trainer.config import Config
from rlhf_trainer.config.loader import load_config
from rlhf_trainer.config.rules import check_rules
from rlhf_trainer.errors import UsageError
from rlhf_trainer.parallel.mesh import Mesh
from rlhf_trainer.rollout.episodes import Episodes
from rlhf_trainer.types import Prompt
from tests.rollout.test_episodes import Scripted, play_all
from tests.support.models import EOS, tiny_tokenizer


def note(text: str, count: int = 1, tags: list[str] | None = None, loud: bool = False):
    """Take a note.

    Args:
        text: What to note.
        count: How often.
        tags: Where to file it.
        loud: Whether to shout.
    """
    return repr((text, count, tags, loud))


def template(call, result="<tool>{{ m.content }}<eos>", before="", after="<eos>"):
    """`call` writes the call `c`, whose function is `f`. `before` and `after` enclose a turn's calls."""
    return (
        "<system>{{ tools | tojson }}<eos>{% for m in messages %}{% if m.tool_calls %}<assistant>" + before
        + "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}" + after
        + "{% elif m.role == 'tool' %}" + result + "{% else %}<{{ m.role }}>{{ m.content }}<eos>{% endif %}"
        "{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
    )  # fmt: skip


def each(argument, between=""):
    return "{% for k, v in f.arguments.items() %}" + argument + "{{ '" + between + "' if not loop.last }}{% endfor %}"


JSON, VALUE = "{{ f.arguments | tojson }}", "{{ v if v is string else v | tojson }}"
AFTER_A_CALL = "{% set asked = messages[:loop.index0] | selectattr('role', 'eq', 'assistant') | list | last %}"
STRICT = AFTER_A_CALL + "{{ raise_exception('Stray result') if not asked.tool_calls }}"
FORMS = {  # the template, and its special tokens
    "qwen": (template("<tool_call>{{ f | tojson }}</tool_call>"), "<tool_call> </tool_call>"),
    "llama": (template('{"name": "{{ f.name }}", "parameters": ' + JSON + "};", before="<|py|>"), "<|py|>"),
    "commas": (template("{{ f | tojson }}{{ ',' if not loop.last }}"), ""),
    "list": (template("{{ f | tojson }}{{ ', ' if not loop.last }}", before="[", after="]<eos>"), ""),
    "tagged_list": (
        template("{{ f | tojson }}{{ ', ' if not loop.last }}", before="<tool_calls>[", after="]</tool_calls><eos>"),
        "",
    ),
    "results_opened_after_a_call": (  # as DeepSeek's
        template("<tool_call>{{ f | tojson }}</tool_call>",
                 result="{{ '<results>' if loop.previtem.tool_calls }}<tool>{{ m.content }}<pad>"),
        "",
    ),
    "alternating_but_for_calls": (
        "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
        "{{ raise_exception('Alternate') if m.role != loop.cycle('user', 'assistant') }}{% endfor %}"
        + template("<tool_call>{{ f | tojson }}</tool_call>"),
        "",
    ),
    "llama_python": (
        template("{{ f.name }}(" + each("{{ k }}={{ v | tojson }}", ", ") + "){{ ', ' if not loop.last }}",
                 before="[", after="]<eos>"),
        "",
    ),
    "qwen_xml": (
        template("<tool_call>\n<function={{ f.name }}>\n" + each("<parameter={{ k }}>\n{{ v }}\n</parameter>\n")
                 + "</function>\n</tool_call>"),
        "",
    ),
    "glm": (
        template("<tool_call>{{ f.name }}" + each("<arg_key>{{ k }}</arg_key><arg_value>" + VALUE + "</arg_value>")
                 + "</tool_call>"),
        "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
    ),
    "mistral": (template("[TOOL_CALLS]{{ f.name }}[ARGS]" + JSON), "[TOOL_CALLS] [ARGS]"),
    "mistral_list": (
        template("{{ dict(f, id=c.id) | tojson }}{{ ', ' if not loop.last }}", before="[TOOL_CALLS][", after="]<eos>",
                 result="{{ raise_exception('No id') if not m.tool_call_id }}[{{ m.tool_call_id }}]{{ m.content }}"),
        "[TOOL_CALLS]",
    ),
    "deepseek": (
        template("<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}\n```json\n" + JSON
                 + "\n```<｜tool▁call▁end｜>"),
        "<｜tool▁call▁begin｜> <｜tool▁sep｜> <｜tool▁call▁end｜>",
    ),
    "deepseek_v3_1": (template("<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>" + JSON + "<｜tool▁call▁end｜>"), ""),
    "dsml": (
        template('<｜DSML｜invoke name="{{ f.name }}">'
                 + each('<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">' + VALUE
                        + "</｜DSML｜parameter>")
                 + "</｜DSML｜invoke>"),
        "｜DSML｜",
    ),
    "gemma": (
        template("<|tool_call>call:{{ f.name }}{{ '{' }}"
                 + each("""{{ k }}:{{ '<|"|>' + v + '<|"|>' if v is string else v | tojson }}""", ",")
                 + "}<tool_call|>", after="<|results>",
                 result=AFTER_A_CALL + "{{ m.name + ':' + m.content if asked.tool_calls }}"),
        '<|tool_call> <tool_call|> <|"|> <|results>',
    ),
    "gpt_oss": (
        template(" to=functions.{{ f.name }}<|channel|>commentary json<|message|>" + JSON
                 + "{{ '<|end|>' if not loop.last }}",
                 after="<|call|>", result=STRICT + "<tool>{{ m.content }}<|end|>"),
        "<|channel|> <|constrain|> <|message|> <|end|> <|call|>",
    ),
}  # fmt: skip
OWN_FORM = template("<|do|>{{ f.name }}" + each(" {{ k }}={{ v }}") + "<|done|>"), "<|do|> <|done|>"
QUESTION = [{"role": "user", "content": "Q"}]


class Game:
    def __init__(self, chat_template, special="", response_template=None, **rollout):
        self.tokenizer = tiny_tokenizer()
        self.tokenizer.add_special_tokens({"additional_special_tokens": special.split()})
        self.tokenizer.chat_template, self.tokenizer.response_template = chat_template, response_template
        config = Config(model={"name": "m"}, rollout={"tools": [f"{__name__}:note"], "max_new_tokens": 5000} | rollout)
        self.episodes = Episodes(config.rollout, config.reward, Mesh(), self.tokenizer, {EOS}, {})

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def render(self, chat, cue=False):
        tools = self.episodes.offered_tools.schemas
        return self.tokenizer.apply_chat_template(chat, tools=tools, tokenize=False, add_generation_prompt=cue)

    def play(self, *turns):
        prompt = Prompt(self.encode(self.render(QUESTION, cue=True)), QUESTION, {}, "row 1")
        generator = Scripted(*map(self.encode, [*turns, "Done<eos>"]))
        return play_all(self.episodes, generator, [prompt], samples_per_prompt=1, seed=0)[0]

    def results(self, turn):
        return [message["content"] for message in self.play(turn).messages if message["role"] == "tool"]


@pytest.mark.parametrize("form", FORMS)
def test_an_episode_is_what_the_template_would_write(form):
    game, chat, turns = Game(*FORMS[form]), list(QUESTION), []
    first = {"text": "7", "count": 7, "tags": ["a", "b"], "loud": True}
    for batch in ([first, {"text": '  if x:\n    say("é")'}], [{"text": "true", "loud": False}]):
        calls = [
            {"id": f"abcdefg{len(chat)}{n}", "function": {"name": "note", "arguments": a}} for n, a in enumerate(batch)
        ]
        before = game.render(chat, cue=True)
        chat.append({"role": "assistant", "content": "", "tool_calls": calls})
        turns.append(game.render(chat).removeprefix(before))
        for call, arguments in zip(calls, batch, strict=True):
            chat.append({"role": "tool", "name": "note", "tool_call_id": call["id"], "content": note(**arguments)})
    sample = game.play(*turns)
    assert game.tokenizer.decode(sample.prompt_ids + sample.response_ids) == game.render(chat, cue=True) + "Done<eos>"
    assert sample.actions == len(game.encode("".join(turns) + "Done<eos>"))
    assert (sample.finish_reason, game.episodes.notes) == ("stop", [])


@pytest.mark.parametrize(
    ("form", "turn", "results"),
    [
        ("qwen", 'So <tool_call>{"name": "note", "arguments": {"text": "x", "count": "2"}}', ["('x', '2'"]),
        ("qwen_xml", "<tool_call>note</tool_call>", ["Error: a tool call must be complete"]),
        ("qwen_xml", "<function=note></function></think>No need.", []),
        ("glm", "<tool_call>other</tool_call>", ["Error: no such tool"]),
        ("glm", "<tool_call>note</tool_call>", ["Error: TypeError: note() missing"]),
        ("mistral", '[TOOL_CALLS]note[ARGS]{"text": ', ["Error: a tool call must"]),
        ("mistral", '[THINK][TOOL_CALLS]note[ARGS]{}[/THINK][TOOL_CALLS]note[ARGS]{"text": "x"}', ["('x', 1"]),
        ("mistral", "[TOOL_CALLS]note[ARGS]" + "[" * 2000, ["Error: a tool call must"]),
        ("mistral_list", '[TOOL_CALLS][3, {"name": "note", "arguments": {"text": "x"}, "id": 0}]', ["Error", "('x'"]),
        ("llama_python", "[1] is the source.", []),
        ("list", '[{"answer": 4}]', []),
        ("gemma", "<|tool_call>note<tool_call|>", ["Error: a tool call must"]),
        (
            "gpt_oss",
            "<|channel|>analysis<|message|>Use to=functions.note<|end|><assistant>"
            '<|channel|>commentary to=functions.note <|constrain|>json<|message|>{"text": "x"}',
            ["('x', 1"],
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_a_policy_writes_and_no_template_does(form, turn, results):
    seen = Game(*FORMS[form]).results(turn + "<eos>")
    assert [content[: len(start)] for content, start in zip(seen, results, strict=True)] == results


def test_the_tokenizers_response_template_is_used():
    calls = {"open_pattern": r"<\|do\|>(?P<name>\w+)", "close": "<|done|>", "repeats": True, "content": "kv-lines"}
    calls["content_args"] = {"line_sep": " ", "kv_sep": "="}
    calls["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    own = {"start_anchor": "<assistant>", "fields": {"tool_calls": calls, "thought": {"open": "(", "close": ")"}}}
    game = Game(*OWN_FORM, response_template=own)
    assert game.results("(<|do|>note<|done|>)<|do|>note text=7 count=7<|done|><eos>") == [note("7", 7)]


def parse(text, tools):
    assert tools[0]["function"]["name"] == "note" and "<eos>" not in text
    calls = re.findall(r"<\|do\|>(\w+)(.*?)<\|done\|>", text)
    return [{"name": name, "arguments": dict(pair.split("=") for pair in rest.split())} for name, rest in calls]


def test_an_unknown_form_needs_a_parser():
    with pytest.raises(UsageError, match=r"writes a tool call as .<\|do\|>note text=hello .*rollout\.tool_parser"):
        Game(*OWN_FORM)
    game = Game(*OWN_FORM, tool_parser=f"{__name__}:parse")
    assert game.results("<|do|>note text=7 count=7<|done|><eos>") == [note("7", 7)]
    assert game.results("<|do|>note 7<|done|><eos>")[0].startswith("Error: a tool call must")
    assert game.results("Seven.<eos>") == []


@pytest.mark.parametrize(
    ("chat_template", "parser", "message"),
    [
        (FORMS["glm"][0], f"{__name__}:parse", r"tool_parser must return \[\{.name.: .note.*it returned \[\]"),
        (FORMS["glm"][0], "json:loads", "it raised TypeError"),
        (
            template("{{ raise_exception('No calls') }}"),
            "auto",
            r"fails on a tool call \(No calls\).*rollout\.tool_parser",
        ),
        (
            template("{{ f | tojson }}", STRICT + "<tool>{{ m.content }}<eos>", after=""),
            "auto",
            "no stop token between",
        ),
    ],
    ids=["finds_nothing", "raises", "template_raises", "no_stop"],
)
def test_what_cannot_work_is_refused(chat_template, parser, message):
    with pytest.raises(UsageError, match=message):
        Game(chat_template, tool_parser=parser)


def test_a_parser_is_taken_on_trust_if_the_template_fails_on_calls():
    game = Game(template("{{ raise_exception('No calls') }}"), tool_parser=f"{__name__}:parse")
    assert game.results("<|do|>note text=x<|done|><eos>") == [note("x")]
    assert "is not checked" in game.episodes.notes[0]


@pytest.mark.parametrize("arguments", [each("{{ k }}={{ v }}", ", "), each("{{ k }}={{ v | tojson }}")])
def test_a_template_may_spell_pythons_form_worse_than_its_model(arguments):
    game = Game(template("[{{ f.name }}(" + arguments + ")]"))
    assert game.results('[note(text="a b", count=2)]<eos>') == [note("a b", 2)]


def test_tools_may_be_listed_in_a_system_message_only():
    listing = "{{ tools | tojson if messages[0].role == 'system' }}"
    game = Game(FORMS["mistral"][0].replace("{{ tools | tojson }}", listing))
    assert game.results('[TOOL_CALLS]note[ARGS]{"text": "x"}<eos>') == [note("x")]


class Answering:
    def reset(self):
        pass

    def step(self, message):
        return [{"role": "tool", "content": "4"}], 0.0, False


def test_an_environments_result_is_not_lost_for_want_of_a_stop():
    unstopped = template("{{ f | tojson }}", STRICT + "<tool>{{ m.content }}<eos>", after="")
    with pytest.raises(UsageError, match="no stop token between"):
        Game(unstopped, tools=[], environment=f"{__name__}:Answering").play("Call<eos>")


def test_arguments_go_as_text_to_a_template_that_wants_text():
    game = Game(template("{{ '[TOOL_CALLS]' + f.name + '[ARGS]' + f.arguments }}"))
    assert game.results('[TOOL_CALLS]note[ARGS]{"text": "x"}<eos>') == [note("x")]


def test_a_template_without_calls_gets_json_and_a_note():
    game = Game(template(""))
    assert game.results(json.dumps({"name": "note", "arguments": {"text": "x"}}) + "<eos>") == [note("x")]
    assert "rollout.tool_parser" in game.episodes.notes[0]


def test_the_key_is_a_path_and_needs_tools(tmp_path):
    (file := tmp_path / "run.yaml").write_text("extends: debug\nrollout: {tools: [t.py:f], tool_parser: p.py:parse}")
    assert load_config(file).rollout.tool_parser == f"{tmp_path.resolve()}/p.py:parse"
    for overrides, message in [
        (["rollout.tools=[t.py:f]", "rollout.tool_parser=hermes"], "must be auto"),
        (["rollout.tool_parser=p.py:parse"], "there are no tools"),
    ]:
        with pytest.raises(UsageError, match=message):
            check_rules(load_config("debug", overrides))
