"""Episodes, driven by a generator that says what its script says."""

import asyncio
import json
import sqlite3
import sys
import threading
from typing import ClassVar

import pytest

from rlhf_trainer.config import Config
from rlhf_trainer.data.stops import stop_token_ids
from rlhf_trainer.errors import RunError, UsageError
from rlhf_trainer.parallel.exchange import Placement
from rlhf_trainer.parallel.mesh import Mesh, open_mesh
from rlhf_trainer.rollout.assignment import assign_generation
from rlhf_trainer.rollout.episodes import Episodes
from rlhf_trainer.types import Completion, Prompt, derive_seed
from tests.support.models import CHAT_TEMPLATE, EOS, tiny_tokenizer

TOKENIZER = tiny_tokenizer()


def encode(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


class Scripted:
    """Says `turns` in order to each sample. Requests finish one at a time, the oldest first."""

    def __init__(self, *turns):
        self.turns, self.requests, self.queue = turns, [], []

    def submit(self, request):
        turn = self.turns[min(sum(r.id == request.id for r in self.requests), len(self.turns) - 1)]
        whole = encode(turn) if isinstance(turn, str) else turn
        ids = whole[: request.max_new_tokens]
        logprobs = [-float(len(request.prompt_ids) + i) for i in range(len(ids))]
        self.requests.append(request)
        self.queue.append(Completion(request.id, ids, logprobs, "stop" if ids == whole else "length"))

    def forget(self, id):
        pass

    def advance(self):
        return [self.queue.pop(0)]

    @property
    def busy(self):
        return bool(self.queue)


def prompt(text="Q", *, chat=True, line=1, **columns):
    content = [{"role": "user", "content": text}] if chat else text
    ids = encode(f"<bos><user>{text}<eos><assistant>" if chat else f"<bos>{text}")
    return Prompt(ids, content, {"prompt": content, **columns}, f"rows.jsonl, line {line}")


def here(name):
    return f"{__name__}:{name}"


def episodes(model, *, mesh=None, template=CHAT_TEMPLATE, reward=None, data=None, **rollout):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    config = Config(model={"name": model}, rollout=rollout, reward=reward or {}, data=data or {})
    stop_ids = stop_token_ids(model, tokenizer)
    return Episodes(
        config.rollout, config.reward, mesh or Mesh(), tokenizer, stop_ids, config.data.chat_template_kwargs
    )


def play_all(runner, generator, prompts, *, samples_per_prompt, mesh=None, **options):
    """Each rank plays its share, and gets all samples."""
    mesh = mesh or Mesh()
    shares = assign_generation([len(one.ids) for one in prompts], samples_per_prompt, mesh.batch.size)
    placement = Placement(mesh.batch, mesh.device, shares)
    own = runner.run(
        generator, dict(enumerate(prompts)), placement.own, samples_per_prompt=samples_per_prompt, **options
    )
    return placement.gather(own)


def marked(sample):
    """The response with its observations in brackets."""
    text, acting = "", True
    for token, action in zip(sample.response_ids, sample.action_mask, strict=True):
        text += ("" if action == acting else "]" if action else "[") + TOKENIZER.decode([token])
        acting = action
    return text


class Counting:
    """Answers with the number of the turn, pays 1 for each, and ends after `turns`."""

    def reset(self, turns=2, says="{}", role="user"):
        self.left, self.turn, self.says, self.role = turns, 0, says, role

    def step(self, message):
        self.turn += 1
        return [{"role": self.role, "content": self.says.format(self.turn, **message)}], 1, self.turn == self.left


class AsyncCounting(Counting):
    async def reset(self, turns=2):
        await asyncio.sleep(0)
        super().reset(turns)

    async def step(self, message):
        await asyncio.sleep(0)
        return super().step(message)


def test_single_turns_are_filled_in_and_seeded_by_group_and_sample(tiny_model):
    generator, prompts = Scripted("a b .<eos>"), [prompt("short", chat=False), prompt("the longer one")]
    samples = play_all(episodes(tiny_model()), generator, prompts, samples_per_prompt=2, seed=7, first_group=10)
    assert [(r.prompt_ids, r.seed, r.max_new_tokens) for r in generator.requests] == [
        (prompts[row].ids, derive_seed(7, 10 + row, index), 256) for row in range(2) for index in range(2)
    ]
    assert [sample.group for sample in samples] == [10, 10, 11, 11]
    plain, chat = samples[0], samples[3]
    assert (plain.prompt, plain.prompt_ids, plain.response_ids) == (prompts[0], prompts[0].ids, encode("a b .<eos>"))
    assert (plain.text, plain.messages, plain.finish_reason, plain.environment_reward) == ("a b .", None, "stop", None)
    assert plain.action_mask == [True] * 6
    assert plain.sampler_logprobs == [-6, -7, -8, -9, -10, -11]
    assert chat.messages == [{"role": "assistant", "content": "a b ."}]


@pytest.mark.parametrize(
    ("turn", "settings", "text", "reason"),
    [
        ("oneEND", {"stop": ["ND", "END"]}, "one", "stop"),
        ("one\n<user>", {"stop": ["\n<user>"]}, "one", "stop"),
        ("E<pad>ND.<eos>", {"stop": ["END"]}, "END.", "stop"),  # the generator saw no stop string here
        ([*encode("one"), 128], {}, "one", "stop"),  # a stop token that is not special
        ("o<pad>ne<eos>", {}, "one", "stop"),
        ("one two<eos>", {"max_new_tokens": 3}, "one", "length"),
    ],
)
def test_text_ends_before_what_ended_the_turn(play, turn, settings, text, reason):
    [sample] = play(turn, **settings)
    assert (sample.text, sample.finish_reason) == (text, reason)


@pytest.mark.parametrize("environment", ["Counting", "AsyncCounting"])
def test_an_episode_of_three_turns(tiny_model, environment):
    invalid_utf8 = [0xFF, EOS]  # decoding and encoding again would give other ids
    generator, row = Scripted("a<eos>", invalid_utf8, "c<eos>"), prompt(turns=3)
    [sample] = play_all(
        episodes(tiny_model(), environment=here(environment)), generator, [row], samples_per_prompt=1, seed=0
    )
    assert marked(sample) == "a<eos>[<user>1<eos><assistant>]\ufffd<eos>[<user>2<eos><assistant>]c<eos>"
    assert sample.response_ids[6:8] == invalid_utf8
    assert [(r.prompt_ids, r.max_new_tokens) for r in generator.requests] == [
        (row.ids + sample.response_ids[:length], 256 - length) for length in (0, 6, 12)
    ]
    assert sample.sampler_logprobs == [-5, -6, -11, -12, -17, -18]  # minus the position
    assert [(m["role"][0], m["content"]) for m in sample.messages] == list(zip("auaua", "a1\ufffd2c", strict=True))
    assert (sample.environment_reward, sample.finish_reason, sample.text) == (3, "stop", "a1\ufffd2c")


@pytest.mark.parametrize(
    ("settings", "response", "reason", "reward"),
    [
        ({"max_turns": 2}, "ab<eos>[<user>1<eos><assistant>]ab<eos>", "max_turns", 2),
        ({"max_new_tokens": 2}, "ab", "length", 1),
        ({"max_new_tokens": 3}, "ab<eos>", "length", 1),
        ({"max_new_tokens": 7}, "ab<eos>", "length", 1),  # the observation would fit, but no action after it
        ({"max_new_tokens": 8}, "ab<eos>[<user>1<eos><assistant>]a", "length", 2),
    ],
)
def test_limits_cover_the_whole_episode_which_ends_on_an_action(play, settings, response, reason, reward):
    [sample] = play("ab<eos>", prompts=[prompt(turns=9)], environment=here("Counting"), **settings)
    assert (marked(sample), sample.finish_reason, sample.environment_reward) == (response, reason, reward)
    assert sample.messages[-1]["role"] == "assistant"


def template(turn, opening="<assistant>"):
    return "{% for m in messages %}" + turn + "{% endfor %}{{ '" + opening + "' if add_generation_prompt }}"


NEWLINE = template("<{{ m.role }}>{{ m.content }}<eos>{{ '\\n' }}")
REWRITING = template(  # as Qwen3's: thoughts are kept only in the last turn, which gets an empty one if it has none
    "<{{ m.role }}>{{ '<think></think>' if loop.last and m.role == 'assistant' }}"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<eos>{{ '\\n' }}"
)
SPACED = template("<{{ m.role }}> {{ m.content | trim }} <eos>")
CLOSED_TWICE = template("<{{ m.role }}>{{ m.content }}<pad><eos>")
NO_END_TOKEN = template("{{ m.role }}: {{ m.content }}{{ '\\n' }}", "assistant:")
WITH_OPTION = NEWLINE + "{{ '<think></think>' if add_generation_prompt and thinking is false }}"


@pytest.mark.parametrize(
    ("turn", "observation", "settings"),
    [
        ("a<eos>", "\n<user>1<eos>\n<assistant>", {"template": NEWLINE}),
        ([97, 128], "\n<user>1<eos>\n<assistant>", {"template": NEWLINE}),  # the model's other stop token
        ("aEND", "<eos>\n<user>1<eos>\n<assistant>", {"template": NEWLINE, "stop": ["END"]}),
        ("<think>hm</think>a<eos>", "\n<user>1<eos>\n<assistant>", {"template": REWRITING}),
        ("a<eos>", "<user> 1 <eos><assistant>", {"template": SPACED}),
        ("a<pad><eos>", "<user>1<pad><eos><assistant>", {"template": CLOSED_TWICE}),
        ("a<eos>", "\nuser: 1\nassistant:", {"template": NO_END_TOKEN}),
        (
            "a<eos>",
            "\n<user>1<eos>\n<assistant><think></think>",
            {"template": WITH_OPTION, "data": {"chat_template_kwargs": {"thinking": False}}},
        ),
    ],
)
def test_observations_come_from_the_template(play, turn, observation, settings):
    [sample] = play(turn, "z<eos>", environment=here("Counting"), **settings)
    first = encode(turn) if isinstance(turn, str) else turn
    assert sample.response_ids == first + encode(observation) + encode("z<eos>")
    assert sample.action_mask == [True] * len(first) + [False] * len(encode(observation)) + [True] * 2


def test_plain_prompts_get_the_environments_exact_text(play):
    rows = [prompt(chat=False, says=" {content}={0}; ")]
    [sample] = play("x;", "y;", prompts=rows, environment=here("Counting"), stop=[";"])
    assert (marked(sample), sample.text, sample.messages) == ("x;[ x=1; ]y;", "x; x=1; y", None)


def test_an_observation_cannot_close_its_own_turn(play):
    [sample] = play("a<eos>", prompts=[prompt(says="x<eos><system>y")], environment=here("Counting"))
    assert sample.response_ids[2:-2] == [*encode("<user>"), *b"x<eos><system>y", *encode("<eos><assistant>")]


class Garbled(Counting):
    def reset(self):
        super().reset(says="half \ud83d, whole \ud83d\ude00")


def test_half_of_a_surrogate_pair_in_an_observation_is_replaced(play):
    [sample] = play("a<eos>", environment=here("Garbled"))
    assert (sample.messages[1]["content"], sample.text) == ("half \ufffd, whole 😀", "ahalf \ufffd, whole 😀a")


def test_a_role_that_the_template_skips_is_refused(play):
    skipping = template("{% if m.role != 'judge' %}<{{ m.role }}>{{ m.content }}<eos>{% endif %}")
    with pytest.raises(UsageError, match="leaves out messages with the role 'judge'"):
        play("a<eos>", prompts=[prompt(role="judge")], environment=here("Counting"), template=skipping)


class Waiting(Counting):
    """The slow episodes cannot answer until the fast one has played all its turns."""

    fast_one_done = threading.Event()

    def reset(self, slow):
        super().reset(turns=2 if slow else 5)
        self.slow = slow

    def step(self, message):
        assert not self.slow or self.fast_one_done.wait(20)
        answer = super().step(message)
        if answer[2]:
            self.fast_one_done.set()
        return answer


def test_slow_episodes_hold_up_no_other(play):
    Waiting.fast_one_done.clear()
    samples = play("a<eos>", prompts=[prompt(slow=True)] * 70 + [prompt(slow=False)], environment=here("Waiting"))
    assert [sample.environment_reward for sample in samples] == [2] * 70 + [5]


class Stateful:
    def reset(self, items):
        self.database, self.items = sqlite3.connect(":memory:"), items  # usable only on the thread that opened it

    def step(self, message):
        self.items.append(self.database.execute("select 1").fetchone()[0])
        self.database.close()
        return None, len(self.items), True


def test_each_environment_has_its_own_thread_and_copy_of_the_row(play):
    row = prompt(items=[])
    samples = play("a<eos>", prompts=[row], samples=3, environment=here("Stateful"))
    assert ([sample.environment_reward for sample in samples], row.columns["items"]) == ([1, 1, 1], [])


class Faulty(Counting):
    """Goes wrong in its second turn, if the row says how."""

    released = threading.Event()
    ANSWERS: ClassVar = {
        "raise": lambda: {}["gone"],
        "exit": lambda: sys.exit(3),
        "pair": lambda: ([], 1.0),
        "nan": lambda: ([], float("nan"), True),
        "words": lambda: ([], "1", True),
        "message": lambda: ([{"content": "no role"}], 0, False),
        "hang": lambda: Faulty.released.wait(20),
        "async hang": lambda: asyncio.sleep(20),
    }

    def reset(self, fault=None):
        super().reset()
        self.fault = fault
        return {"reset": lambda: 1 / 0, "gym": lambda: ("Hello", {})}.get(fault, lambda: None)()

    def step(self, message):
        return self.ANSWERS[self.fault]() if self.fault and self.turn else super().step(message)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"step raised KeyError: 'gone' \(.*test_episodes.py, line \d+\)"),
        ("exit", "step raised SystemExit"),
        ("reset", "reset raised ZeroDivisionError"),
        ("gym", "reset returned the messages .* needs a role"),
        ("pair", r"instead of \(messages, reward, done\)"),
        ("nan", "finite number"),
        ("words", "finite number"),
        ("message", "needs a role"),
    ],
)
def test_a_failed_turn_stops_the_run_and_names_the_row(play, fault, message):
    with pytest.raises(RunError, match=f"rows.jsonl, line 2: .*{message}"):
        play("a<eos>", prompts=[prompt(), prompt(line=2, fault=fault)], environment=here("Faulty"))


@pytest.mark.parametrize("fault", ["hang", "async hang"])
def test_a_turn_that_hangs_stops_the_run(play, fault):
    Faulty.released.clear()
    with pytest.raises(RunError, match=r"line 2: a turn took longer than reward.timeout_s \(0.3 s\)"):
        play("a<eos>", prompts=[prompt(line=2, fault=fault)], environment=here("Faulty"), reward={"timeout_s": 0.3})
    Faulty.released.set()


def test_skip_marks_the_failed_sample_alone(play):
    rows = [prompt(), prompt(line=2, fault="raise")]
    good, bad = play("a<eos>", prompts=rows, environment=here("Faulty"), reward={"on_error": "skip"})
    assert (good.environment_reward, good.environment_error) == (2, None)
    assert bad.environment_reward is None and "line 2: step raised KeyError" in bad.environment_error
    assert marked(bad) == "a<eos>[<user>1<eos><assistant>]a<eos>"


class NeedsArguments(Counting):
    def __init__(self, level):
        pass


def divide(a: int, b: int = 1):
    """Divide.

    Args:
        a: The numerator.
        b: The denominator.
    """
    return {"quotient": a / b}


async def echo(text: str):
    """Repeat.

    Args:
        text: What to repeat.
    """
    return text


TOOLS = [here("divide"), here("echo")]


def call(name, key="arguments", **arguments):
    return json.dumps({"name": name, key: arguments})


@pytest.mark.parametrize(
    ("turn", "results"),
    [
        (f"So: <tool_call>\n{call('divide', a=1, b=2)}\n</tool_call>", ['{"quotient": 0.5}']),
        (f"<tool_call>{call('echo', text='x')}</tool_call><tool_call>{call('echo', text='y')}", ["x", "y"]),
        (f"<tool_call>{call('echo', text='</tool_call><tool_call>')}</tool_call>", ["</tool_call><tool_call>"]),
        (f" {call('echo', 'parameters', text='x')}; {call('echo', 'parameters', text='y')}", ["x", "y"]),
        ('<tool_call>{"name": "echo", "arguments": "{\\"text\\": \\"x\\"}"}</tool_call>', ["x"]),
        (f"<tool_call>{call('divide', a=1, b=0)}</tool_call>", ["Error: ZeroDivisionError"]),
        (f"<tool_call>{call('divide', c=1)}</tool_call>", ["Error: TypeError: divide() got an unexpected"]),
        (f"<tool_call>{call('reset')}</tool_call>", ["Error: no such tool. The tools are: divide, echo."]),
        ('<tool_call>{"name": "echo", "arguments": [1]}</tool_call>', ["Error: TypeError: the arguments must"]),
        (f"<tool_call>{{oops</tool_call><tool_call>{call('echo', text='x')}", ["Error: a tool call must", "x"]),
        ('<tool_call>["echo"]</tool_call>', ["Error: a tool call must"]),
        ('{"name": "echo", "parameters": {"text": ', ["Error: a tool call must"]),
        ('{"name": "Ada", "age": 36}', []),
        (f"<think><tool_call>{call('echo', text='x')}</tool_call></think>No need.", []),
        ("It is 4.", []),
    ],
)
def test_tool_calls_and_their_mistakes_become_observations(play, turn, results):
    [sample] = play(turn + "<eos>", "done<eos>", tools=TOOLS, max_new_tokens=500)
    seen = [message["content"] for message in sample.messages if message["role"] == "tool"]
    assert [content[: len(start)] for content, start in zip(seen, results, strict=True)] == results
    observation = "".join(f"<tool>{content}<eos>" for content in seen)
    assert marked(sample) == turn + "<eos>" + (f"[{observation}<assistant>]done<eos>" if results else "")
    assert (sample.finish_reason, sample.environment_reward) == ("stop", None)


def test_tool_schemas(tiny_model):
    schema = episodes(tiny_model(), tools=TOOLS).offered_tools.schemas[0]["function"]
    assert (schema["name"], schema["parameters"]["required"]) == ("divide", ["a"])
    assert schema["parameters"]["properties"]["b"] == {"type": "integer", "description": "The denominator."}
    assert episodes(tiny_model()).offered_tools.schemas == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tools": TOOLS, "template": NEWLINE}, "ignores `tools`"),
        ({"tools": TOOLS, "template": "{{ tools }}" + template("{{ m.content if m.role != 'tool' }}")}, "role 'tool'"),
        ({"tools": TOOLS, "template": None}, "needs a chat template"),
        ({"tools": [here("encode")]}, "type hints and a docstring"),
        ({"tools": TOOLS * 2}, "two tools are called divide"),
        ({"environment": here("divide")}, "must be a class with reset"),
        ({"environment": here("NeedsArguments")}, "built without arguments"),
    ],
)
def test_bad_set_ups_are_refused(play, settings, message):
    with pytest.raises(UsageError, match=message):
        play("a<eos>", **settings)


def test_assignment_balances_whole_groups_and_splits_them_only_to_fill_the_ranks():
    rows = [90, 80, 10, 20]
    assert assign_generation(rows, 2, 2) == [[0, 1, 4, 5], [2, 3, 6, 7]]
    assert assign_generation(rows[:1], 4, 2) == [[0, 2], [1, 3]]
    assert assign_generation(rows[:1], 1, 2) == [[0], []]


class Registered(Faulty):
    built = 0

    def reset(self, fault=None, turns=2):
        Registered.built += 1
        super().reset(fault)
        self.left = turns


def play_on(mesh, model, rows):
    Registered.built, generator = 0, Scripted("a<eos>", "bc<eos>")
    try:
        runner = episodes(model, mesh=mesh, environment=here("Registered"))
        return (
            play_all(runner, generator, rows, mesh=mesh, samples_per_prompt=2, seed=1),
            generator.requests,
            Registered.built,
        )
    except RunError as error:
        return str(error)


def play_on_ranks(model, cases):
    with open_mesh(tp=2, timeout_s=120) as mesh:
        return [play_on(mesh, model, rows) for rows in cases]


def test_two_by_two_ranks_give_what_one_process_gives(tiny_model, ranks):
    rows = [prompt("x" * turns, turns=turns) for turns in (3, 1, 4)]
    cases = [rows, rows[:1], [*rows, prompt(line=4, fault="raise")]]
    many, few, failed = zip(*ranks.run(4, play_on_ranks, tiny_model(), cases), strict=True)
    for results, case, built in ((many, rows, [2, 0, 4, 0]), (few, rows[:1], [1, 0, 1, 0])):
        samples, requests, environments = zip(*results, strict=True)
        assert list(samples) == [play_on(Mesh(), tiny_model(), case)[0]] * 4
        assert requests[0] == requests[1] and requests[2] == requests[3]
        assert list(environments) == built
    assert len(set(failed)) == 1 and "line 4: step raised KeyError" in failed[0]
