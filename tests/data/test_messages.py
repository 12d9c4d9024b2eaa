"""Every form of a message reaches the model, or the run names what does not."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rlhf_trainer.config.schema import DataConfig
from rlhf_trainer.data.examples import encode_for_scoring, load_examples
from rlhf_trainer.data.prompts import load_prompts
from rlhf_trainer.errors import UsageError
from tests.data.test_examples import answer, chat, examples, shown, with_template

CALL = "{{ c.function.name }}{{ c.function.arguments | tojson }}"
ADD = {"name": "add", "arguments": {"a": 2}}
CALLED = '<user>q<eos><assistant>«add{"a": 2}<eos>»<tool>4<eos><assistant>«a<eos>»'


def template(*, content="{{ m.content }}", call=CALL, shows="true", tools="{{ tools | tojson if tools }}"):
    turn = "<{{ m.role }}>" + content + "{% for c in m.tool_calls %}" + call + "{% endfor %}<eos>"
    cue = "{{ '<assistant>' if add_generation_prompt }}"
    return with_template(tools + "{% for m in messages if " + shows + " %}" + turn + "{% endfor %}" + cue)


def tool_chat(result="tool", **turn):
    return [*chat("q"), {"role": "assistant", **turn}, {"role": result, "content": "4"}, *answer("a")]


def calls(**function):
    return tool_chat(tool_calls=[{"type": "function", "function": ADD | function}])


def notes(row, tokenizer):
    return load_examples([row], DataConfig(), tokenizer, pairs=False).notes


@pytest.mark.parametrize("call", [CALL, "{{ c.function.name + c.function.arguments }}", CALL.replace("| tojson", "")])
@pytest.mark.parametrize(
    "messages",
    [
        calls(),
        calls(arguments='{"a": 2}'),
        tool_chat(tool_calls=[ADD], content=None),
        tool_chat(tool_calls=json.dumps([{"name": "add", "parameters": {"a": 2}}])),
        tool_chat("function", function_call=ADD),
        [
            {"from": role, "value": value}
            for role, value in {"human": "q", "function_call": json.dumps(ADD), "observation": "4", "gpt": "a"}.items()
        ],
    ],
)
def test_each_form_of_a_call_under_each_kind_of_template(messages, call):
    assert examples({"messages": messages}, template(call=call, shows="m.role != 'function'")) == [CALLED]


@pytest.mark.parametrize(
    ("text", "call"), [('{"name":"add","arguments":{}}', ""), ("add(2)", CALL), ("[add(2)]", CALL)]
)
def test_sharegpts_call_stays_text_if_it_is_no_json_or_the_template_writes_none(text, call):
    turns = {"human": "q", "function_call": text, "observation": "4", "gpt": "a"}
    row, tokenizer = (
        {"messages": [{"from": role, "value": value} for role, value in turns.items()]},
        template(call=call),
    )
    assert examples(row, tokenizer) == [f"<user>q<eos><assistant>«{text}<eos>»<tool>4<eos><assistant>«a<eos>»"]
    assert load_prompts([row], DataConfig(), tokenizer)[0].content[1] == {"role": "assistant", "content": text}


def test_a_template_gets_the_ids_and_arguments_that_it_cannot_do_without():
    tokenizer = template(content="{{ m.tool_call_id }}{{ m.content }}", call="{{ c.id + ':' }}" + CALL)
    messages = tool_chat(tool_calls=[{"name": "f"}, ADD | {"id": "mine"}])
    messages.insert(3, {"role": "tool", "content": "5"})
    assert examples({"messages": messages}, tokenizer) == [
        '<user>q<eos><assistant>«c00001000:f{}mine:add{"a": 2}<eos>»'
        "<tool>c000010004<eos><tool>mine5<eos><assistant>«a<eos>»"
    ]


@pytest.mark.parametrize("named", [False, True])
def test_a_template_may_write_calls_only_where_there_are_tools(named):
    tokenizer = template(call="{% if tools %}" + CALL + "{% endif %}", tools="")
    if named:
        tokenizer.chat_template = {"default": template(call="").chat_template, "tool_use": tokenizer.chat_template}
    assert examples({"messages": calls(arguments='{"a": 2}'), "tools": [{"name": "add"}]}, tokenizer) == [CALLED]


def test_a_template_may_count_its_tools_even_if_there_are_none():
    tokenizer = template(tools="{{ tools | length }}")
    assert examples({"messages": chat("q", "a")}, tokenizer) == ["0<user>q<eos><assistant>«a<eos>»"]


def test_a_header_that_is_spaced_otherwise_before_a_call_is_not_trained():
    tokenizer = template()
    tokenizer.chat_template = tokenizer.chat_template.replace("<{{ m.role", "{{ ' ' if m.tool_calls }}<{{ m.role")
    assert examples({"messages": calls()}, tokenizer) == [CALLED.replace("<assistant>«add", " <assistant>«add")]


def test_empty_reasoning_opens_no_block_under_another_name():
    tokenizer = template(content="{{ '<t></t>' if 'reasoning' in m }}{{ m.content }}")
    row = {"messages": [*chat("q"), {"role": "assistant", "content": "a", "reasoning_content": ""}]}
    assert examples(row, tokenizer) == ["<user>q<eos><assistant>«a<eos>»"]


def test_a_template_that_takes_text_or_objects_gets_the_text_as_it_is():
    call = "{% set a = c.function.arguments %}{{ c.function.name }}{{ a if a is string else a | tojson }}"
    assert examples({"messages": calls(arguments='{"a":2}')}, template(call=call)) == [CALLED.replace(": 2", ":2")]


def test_arrow_adds_no_nulls_to_calls_or_tools_and_json_keeps_its_own(tmp_path):
    rows = [{"messages": calls(arguments={key: 2}), "tools": [{"name": "add", key: 1}]} for key in "ab"]
    pq.write_table(table := pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    data, tokenizer = DataConfig(train=str(tmp_path / "rows.parquet")), template()
    for source in (data.train, pytest.importorskip("datasets").Dataset(table)):
        (sample,) = load_examples(source, data, tokenizer, pairs=False)[0]
        assert shown(sample, tokenizer) == '[{"name": "add", "a": 1}]' + CALLED
    assert load_prompts(data.train, data, tokenizer)[0].columns == table.to_pylist()[0]
    assert examples({"messages": calls(arguments={"a": None})}, tokenizer) == [CALLED.replace("2", "null")]


@pytest.mark.parametrize("switch", [{"weight": 0}, {"weight": 0.0}, {"loss": False}, {"train": False}])
def test_a_turn_can_be_left_out_of_the_loss(switch):
    messages = chat("q", "a", "r", "b", "s", "c")
    messages[3] |= switch
    expected = "<user>q<eos><assistant>«a<eos>»<user>r<eos><assistant>b<eos><user>s<eos><assistant>«c<eos>»"
    assert examples({"messages": messages}, template()) == [expected]


@pytest.mark.parametrize(
    ("message", "settings", "expected"),
    [
        ({"role": "developer", "content": "x"}, {}, "<developer>x"),
        ({"role": "developer", "content": "x"}, {"shows": "m.role != 'developer'"}, "<system>x"),
        ({"role": "user", "content": [{"type": "input_text", "text": "x"}, "y"]}, {}, "<user>xy"),
        ({"role": "user", "content": "x"}, {"content": "{% for p in m.content %}{{ p.text }}{% endfor %}"}, "<user>x"),
        ({"role": "assistant", "thinking": "x"}, {"content": "{{ m.reasoning }}{{ m.content }}"}, "<assistant>x"),
    ],
)
def test_a_message_comes_in_the_form_that_the_template_reads(message, settings, expected):
    prompts = load_prompts([{"prompt": [message, *chat("q")]}], DataConfig(), tokenizer := template(**settings))
    assert (tokenizer.decode(prompts[0].ids), prompts.notes) == (expected + "<eos><user>q<eos><assistant>", [])


@pytest.mark.parametrize(
    ("messages", "settings", "error"),
    [
        (calls(), {"call": ""}, "leaves out a tool call of message 2"),
        (calls(), {"call": "{{ c.function.name }}"}, "leaves out a tool call of message 2"),
        (tool_chat(tool_calls=[ADD, ADD]), {"call": "{% if loop.first %}" + CALL + "{% endif %}"}, "a tool call"),
        ([{"role": "system", "content": "q"}, *chat("q", "a")], {"shows": "m.role != 'system'"}, "role 'system'"),
        (calls(arguments="{oops"), {}, "arguments are '{oops'"),
        (calls(arguments={"a": "\ud83d"}), {}, "surrogate"),
        (calls(name=None), {}, "Give it a `name`"),
        ([{"from": "function_call", "value": '{"name": "add"'}], {}, "message 1's function_call"),
        (tool_chat(content="a", weight=0.5), {}, "weight 0.5"),
        (chat([{"type": "image_url"}], "a"), {}, "type 'image_url'"),
    ],
)
def test_what_cannot_be_trained_as_written_is_refused(messages, settings, error):
    with pytest.raises(UsageError, match=f"row 1.*{error}"):
        notes({"messages": messages}, template(**settings))


@pytest.mark.parametrize(
    ("row", "settings", "note"),
    [
        ({"messages": tool_chat(content="a", reasoning_content="a")}, {}, "with reasoning"),
        ({"messages": chat("q", "<t>why</t>a")}, {"content": "{{ m.content.split('</t>')[-1] }}"}, "a part"),
        (
            {"messages": tool_chat(content="a", tool_calls=[ADD])},
            {"content": "{{ m.content if not m.tool_calls }}"},
            "text beside a tool call",
        ),
        ({"messages": tool_chat(content="add(2)", tool_calls=[ADD])}, {"call": ""}, "`tool_calls`"),
        ({"messages": calls(), "tools": [{"name": "add"}]}, {"tools": ""}, "with `tools`"),
        ({"prompt": "q", "completion": "a", "tools": [{"name": "add"}]}, {}, "plain text, whose `tools`"),
        ({"prompt": "q", "completion": "a", "system": "Be brief."}, {}, "`system` column"),
    ],
)
def test_what_is_left_out_is_named(row, settings, note):
    (line,) = notes(row, template(**settings))
    assert note in line and "row 1" in line


def test_trimming_and_escaping_lose_nothing():
    assert notes({"messages": chat(' "q"\n\\r ', " a\tb ")}, template(content="{{ m.content | trim | tojson }}")) == []


def test_scoring_takes_what_the_reward_models_template_writes():
    tokenizer = template(shows="m.role != 'system'")
    ids = encode_for_scoring(tokenizer, [{"role": "system", "content": "s"}, *chat("q")], "a", DataConfig())
    assert tokenizer.decode(ids) == "<user>q<eos><assistant>a<eos>"


def test_text_that_a_template_writes_after_the_results_is_trained_without_them():
    tokenizer = with_template(  # in the manner of Gemma 4
        "{% for m in messages %}{% if m.role != 'tool' %}<{{ m.role }}>"
        "{% if m.tool_calls %}{% set c = m.tool_calls[0] %}"
        + CALL
        + "<tool>{% if not loop.last %}{{ loop.nextitem.content }}<pad>{% endif %}{% endif %}"
        "{{ m.content + '<eos>' if m.content }}{% endif %}{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
    )
    row = {"messages": tool_chat(content="Done", tool_calls=[ADD])[:3]}
    assert examples(row, tokenizer) == ['<user>q<eos><assistant>«add{"a": 2}<tool>»4<pad>«Done<eos>»']


@pytest.mark.parametrize(
    ("own", "configured", "offered", "note"),
    [
        ([{"name": "a"}], None, "a", None),
        ('[{"name": "a"}]', [{"name": "a"}, {"name": "b"}], "ab", "rollout.tools_column"),
        ([{"name": "a"}], [{"name": "a"}], "a", None),
        ([{"name": "a"}, {"function": {"name": "c"}}], [{"name": "a"}], "ac", "rollout.tools lacks"),
        (["hammer"], None, "", "no JSON schemas"),
        ([{"hammers": 2}], None, "", "no JSON schemas"),
    ],
)
def test_a_rows_tools_are_offered_online(own, configured, offered, note):
    tokenizer = template(tools="{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}")
    prompts = load_prompts([{"prompt": chat("q"), "tools": own}], DataConfig(), tokenizer, tools=configured)
    assert tokenizer.decode(prompts[0].ids) == offered + "<user>q<eos><assistant>"
    assert [note in line for line in prompts.notes] == ([True] if note else [])
