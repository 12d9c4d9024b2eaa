"""Layers, overrides, paths, messages and secrets."""

import glob
import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rlhf_trainer import Config, UsageError
from rlhf_trainer.config.keys import all_fields, dotted
from rlhf_trainer.config.loader import dump_config, load_config, public_dict, to_config
from rlhf_trainer.config.presets import PRESETS
from rlhf_trainer.config.rules import check_rules

BASE = "model: {name: owner/model}\ndata: {train: rows.jsonl}\nreward:\n  sources: [{builtin: length}]\n"


@pytest.fixture(autouse=True)
def working_dir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text=""):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")
    return name


def load(*overrides, text=BASE, **options):
    return load_config(write("run.yaml", text), overrides, **options)


def refusal(*overrides, text=BASE):
    with pytest.raises(UsageError) as caught:
        check_rules(load(*overrides, text=text))
    return str(caught.value)


@pytest.mark.parametrize(
    ("override", "key", "value"),
    [
        ("optimizer.lr=1e-6", "optimizer.lr", 1e-6),
        ("steps=010", "steps", 10),
        ("steps=1e3", "steps", 1000),
        ("advantage.whiten=no", "advantage.whiten", False),
        ("rollout.stop=[no, 1:30, '\\n', \"\\n\"]", "rollout.stop", ["no", "1:30", "\\n", "\n"]),
        ("output_dir=2025", "output_dir", "2025"),
        ("data.prompt_template={question} a=b: # c ", "data.prompt_template", "{question} a=b: # c "),
        ('data.system_prompt="a\\nb"', "data.system_prompt", "a\nb"),
        ("update.max_grad_norm=null", "update.max_grad_norm", None),
        ("model.lora.rank=8", "model.lora", {"rank": 8, "alpha": 32, "targets": "all-linear"}),
        ("model={dtype: float32}", "model.name", "owner/model"),
        ("optimizer.betas.1=0.95", "optimizer.betas", [0.9, 0.95]),
        ("reward.sources.0.weight=2", "reward.sources.0.weight", 2),
        ("reward.sources[0].weight=2", "reward.sources.0.builtin", "length"),
        ("reward.sources.0={model: a/b}", "reward.sources.0.builtin", None),
        ("reward.sources.1.builtin=gsm8k", "reward.sources.1.builtin", "gsm8k"),
        ("data.train.split=test", "data.train.0.split", "test"),
        ("data.chat_template_kwargs.enable_thinking=false", "data.chat_template_kwargs", {"enable_thinking": False}),
    ],
)
def test_overrides(override, key, value):
    found = public_dict(load(override))
    for part in key.split("."):
        found = found[int(part) if part.isdigit() else part]
    assert found == value


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("steps=true", "command line: steps cannot be true or false"),
        ("parallel.zero_stage=true", "parallel.zero_stage cannot be true or false"),
        ("optimizer.betas=[false, 0.9]", "optimizer.betas cannot be true or false"),
        ("optimizer.betas=[0.9]", "optimizer.betas"),
        ("steps=2.5", "steps must be a whole number, but is 2.5."),
        ("steps=1:30", "steps must be a whole number."),
        ("optimizer.lr=-1", "optimizer.lr must be greater than or equal to 0, but is -1."),
        ("optimizer.lr=nan", "optimizer.lr must be a finite number"),
        ("rollout.top_k=None", "For none, write null."),
        ("rollout.stop=[4]", "rollout.stop.0 must be text. Put it in quotes."),
        ("update.microbatch_tokens=big", "update.microbatch_tokens must be 'auto' or a whole number."),
        ("algorithm=GRPO", "Did you mean grpo?"),
        ("kl.loss_estimator=k1", "kl.loss_estimator must be 'k2' or 'k3'"),
        ("model=gpt2", "model is a section. Give it keys, as in model.name."),
        ("rollout.temprature=1", "unknown key rollout.temprature. Did you mean rollout.temperature?"),
        ("optimiser.lr=1", "unknown key optimiser. Did you mean optimizer?"),
        ("rollout.tp=2", "Did you mean parallel.tp?"),
        ("data.max_new_tokens=2", "Did you mean rollout.max_new_tokens or eval.max_new_tokens?"),
        ("learning_rate=1", "Did you mean critic.lr or optimizer.lr?"),
        ("reward.sources.0.wieght=1", "Did you mean reward.sources.0.weight?"),
        ("preference.zzz=1", "The keys here are: beta, margin."),
        ("reward.sources.2.weight=1", "reward.sources has 1 item(s), so there is no item 2"),
        ("steps", "Override 1 (steps) is not of the form key=value"),
    ],
)
def test_bad_overrides(override, message):
    assert message in refusal(override)


def test_every_mistake_is_listed_with_its_file_line_and_column():
    write("base.yaml", "model:\n  nmae: x\ndata:\n  train: {path: x.jsonl, splt: a}\n")
    assert refusal(text="extends: base.yaml\nrollout:\n    top_p: 2\n").splitlines() == [
        "base.yaml, line 2, column 3: unknown key model.nmae. Did you mean model.name?",
        "base.yaml, line 4, column 26: unknown key data.train.0.splt. Did you mean data.train.0.split?",
        "run.yaml, line 3, column 5: rollout.top_p must be less than or equal to 1, but is 2.",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no `key: value` lines"),
        ("seed: 1", "run.yaml: model.name is required"),
        (BASE + "optimizer.lr: 1", "write each section on its own line"),
        (BASE + "steps: 1\nepochs: 1", "set steps or epochs, not both"),
        ("extends: [a, b]", "line 1, column 1: extends takes the name of one file or recipe"),
        ("extends: gsm8k_po", "line 1, column 1: There is no file or recipe gsm8k_po. Did you mean gsm8k_ppo?"),
        ("extends: .", "is a folder"),
        ("extends: run.yaml", "in a circle (run.yaml → run.yaml)"),
    ],
)
def test_bad_files(text, message):
    assert message in refusal(text=text)


def test_extends_merges_sections_and_replaces_lists():
    write("base.yaml", BASE + "rollout: {stop: [a, b], top_k: 5}\nkl: {reward_coef: 1}")
    config = load("seed=2", text="extends: base.yaml\nseed: 1\nrollout: {stop: [c]}\nkl:\n  # reward_coef: 2\n")
    assert (config.seed, config.rollout.stop, config.rollout.top_k, config.kl.reward_coef) == (2, ["c"], 5, 1)
    assert config.output_dir == "runs/run"


def test_extends_finds_long_circles_and_limits_long_chains():
    for index in range(40):
        write(f"{index}.yaml", f"extends: {index + 1}.yaml")
    assert "limited to 32 files" in refusal(text="extends: 0.yaml")
    write("2.yaml", "extends: ./0.yaml")
    assert "0.yaml → 1.yaml → 2.yaml → 0.yaml" in refusal(text="extends: 0.yaml")


def test_a_later_length_replaces_an_inherited_one():
    def length(config):
        return config.steps, config.epochs

    assert length(load()) == (100, None)
    assert length(load("steps=3", text=BASE + "epochs: 2")) == (3, None)
    assert length(load("epochs=2", text=BASE + "steps: 3")) == (None, 2)
    assert length(load("epochs=2", text=dump_config(load()))) == (None, 2)
    write("base.yaml", BASE + "epochs: 2")
    assert length(load(text="extends: base.yaml\nsteps: 3")) == (3, None)
    assert "not both" in refusal("steps=3", "epochs=2")


def test_a_later_choice_retires_inherited_keys_but_not_its_own():
    text, notes = BASE + "critic: {lr: 0.1}\nkl: {target: 6, horizon: 50}", []
    config = load("algorithm=grpo", text=text, note=notes.append)
    check_rules(config)
    assert config == load("algorithm=grpo")
    assert notes[0] == "critic.lr from run.yaml, line 5, column 10 is left out: the estimator grpo has no critic."
    assert [note.split()[0] for note in notes] == ["critic.lr", "kl.target", "kl.horizon"]
    assert "critic.lr has no effect" in refusal("algorithm=grpo", "critic.lr=0.1")
    assert "critic.lr has no effect" in refusal("seed=1", text=text + "\nalgorithm: grpo")


@pytest.mark.parametrize(("old", "new"), [("ppo", "grpo"), ("dapo", "ppo"), ("grpo", "dapo"), ("simpo", "sft")])
def test_another_algorithm_over_a_resolved_config_is_as_over_the_first_file(old, new):
    text = BASE.partition("reward")[0] if old == "simpo" else BASE + "update: {minibatches: 2}\n"
    text, notes = text + f"algorithm: {old}\nseed: 3", []
    resolved = dump_config(load(text=text))
    config = load(f"algorithm={new}", text=resolved, note=notes.append)
    check_rules(config)
    assert config == load(f"algorithm={new}", text=text)
    assert len(notes) == 1 and f"now have those of {new}" in notes[0]
    assert load(f"algorithm={new}", "optimizer.lr=5e-7", text=resolved).optimizer.lr == 5e-7


@pytest.mark.parametrize("off_policy", ["rollout.lag=1", "rollout.servers.0=http://host:8000"])
def test_a_lag_or_servers_switch_the_correction_on_unless_it_was_chosen(off_policy):
    def correction(*overrides, **options):
        return load(*overrides, **options).loss.sampler_correction

    off, notes = "loss.sampler_correction=null", []
    assert (correction(), correction(off_policy), correction(off_policy, off)) == (None, 2, None)
    assert correction(off_policy, text=BASE + "loss: {sampler_correction: null}") is None
    resolved = dump_config(load())
    assert correction(off_policy, text=resolved, note=notes.append) == 2
    assert len(notes) == 1 and notes[0].startswith("loss.sampler_correction from run.yaml")
    assert correction(off_policy, off, text=resolved) is None
    assert correction(off_policy, text=dump_config(load("loss.sampler_correction=3"))) == 3
    assert correction("rollout.lag=2", text=dump_config(load(off_policy, off))) is None


def test_an_estimator_that_overrules_the_algorithm_stays_and_is_pointed_out():
    edited = dump_config(load()).replace("algorithm: ppo", "algorithm: grpo")
    for text, overrides in [(BASE + "advantage: {estimator: gae}", ["algorithm=grpo"]), (edited, [])]:
        notes = []
        assert load(*overrides, text=text, note=notes.append).advantage.estimator == "gae"
        assert notes[0].startswith("advantage.estimator from run.yaml") and "is gae, where grpo" in notes[0]
    load("algorithm=grpo", "advantage.estimator=rloo", note=pytest.fail)


def test_paths_start_from_the_file_that_has_them(tmp_path):
    write("lab [1]/base/tiny/config.json")
    shard = write("lab [1]/base/shards/0.jsonl")
    write(
        "lab [1]/base/base.yaml",
        "model: {name: tiny, chat_template: chat.jinja}\ncritic: {name: owner/critic}\noutput_dir: out\n"
        "data: {train: [shards/*.jsonl, {path: openai/gsm8k}, gone.csv]}",
    )
    child = write(
        "lab [1]/child.yaml",
        "extends: base/base.yaml\nreference: {name: ./sft}\nrollout: {tools: ['../tools.py:add']}\n"
        "reward: {sources: [{function: 'r.py:f', kwargs: {model: a.csv}}, {function: 'package.module:f'}]}",
    )
    config, lab = load_config(child, ["data.eval=held/out.jsonl"]), tmp_path / "lab [1]"
    assert (config.model.name, config.model.chat_template) == (f"{lab}/base/tiny", f"{lab}/base/chat.jinja")
    assert (config.critic.name, config.reference.name) == ("owner/critic", f"{lab}/sft")
    assert glob.glob(config.data.train[0].path) == [str(tmp_path / shard)]
    assert [source.path for source in config.data.train[1:]] == ["openai/gsm8k", f"{lab}/base/gone.csv"]
    assert [source.function for source in config.reward.sources] == [f"{lab}/r.py:f", "package.module:f"]
    assert config.reward.sources[0].kwargs == {"model": "a.csv"}
    assert config.rollout.tools == [f"{tmp_path}/tools.py:add"]
    assert (config.data.eval[0].path, config.output_dir) == (f"{tmp_path}/held/out.jsonl", "out")
    assert load_config(write("out/config.yaml", dump_config(config))) == config


def test_a_recipe_is_found_by_name_unless_a_file_has_it():
    Path("dpo").mkdir()
    assert (load_config("dpo").algorithm, load_config("dpo").output_dir) == ("dpo", "runs/dpo")
    assert load_config(write("lora", BASE)).model.lora is None


def test_the_python_forms_agree(tmp_path):
    judge = object()
    source = {"function": "r.py:f", "kwargs": {"judge": judge}}
    given = {"model": {"name": "a/b"}, "data": {"train": Path("x.csv")}, "reward": {"sources": [source]}}
    config = to_config(given | {"output_dir": tmp_path})
    assert config == to_config(Config(**given, output_dir=tmp_path)) == to_config(config)
    assert config.data.train[0].path == f"{tmp_path}/x.csv"
    assert config.reward.sources[0].kwargs["judge"] is judge
    assert public_dict(config)["reward"]["sources"][0]["kwargs"] == {"judge": "<object>"}
    with pytest.raises(UsageError, match="Did you mean seed"):
        to_config(given | {"sed": 1})
    with pytest.raises(UsageError, match="not int"):
        to_config(3)


@pytest.mark.parametrize("algorithm", PRESETS)
def test_a_resolved_config_loads_back_and_passes_the_rules(algorithm):
    config = load(f"algorithm={algorithm}", *(["teacher.name=a/b"] if algorithm == "distill" else []))
    again = load_config(write("runs/run/config.yaml", dump_config(config)))
    assert again == config
    check_rules(again)


def with_source(source):
    return to_config({"model": {"name": "a/b"}, "data": {"train": "x.csv"}, "reward": {"sources": [source]}})


@pytest.mark.parametrize(
    "source",
    [
        {"url": "https://ann:SESAME@host/score"},
        {"url": "https://ann:SESAME/#@x@host/score"},
        {"url": "https://host/score?a=1&sig=SESAME"},
        {"url": "https://host/score?SESAME=="},
        {"url": "https://host:80/score?user=ann@host&key=SESAME"},
        {"url": "https://SESAME@host/score"},
        {"url": "https://host/score#SESAME"},
        {"url": "${HOST}/score?key=SESAME"},
        {"url": "https://host", "headers": {"Authorization": "Bearer SESAME"}},
        {"url": "https://host", "headers": {"X-Team": "${TEAM} SESAME"}},
        *(
            {"function": "m:f", "kwargs": {name: "SESAME"}}
            for name in ["api_key", "apiKey", "HF_TOKEN", "token", "client_secret", "db-password", "auth", "key"]
        ),
        {"function": "m:f", "kwargs": {"judge_key": "x7SESAME", "judge_token": ["a", "SESAME"], "pass": "SESAME"}},
        {"function": "m:f", "kwargs": {"judges": [{"credentials": {"user": "SESAME"}}]}},
        {"function": "m:f", "kwargs": {"extra_headers": {"X-Team": "SESAME"}}},
        {"function": "m:f", "kwargs": {"database": "postgres://ann:SESAME@host/db"}},
        {"function": "m:f", "kwargs": {"login": "hf_SESAME" + "a" * 28}},
    ],
    ids=str,
)
def test_secrets_are_used_but_never_written(source):
    config = with_source(source)
    written = dump_config(config)
    assert "SESAME" in config.reward.sources[0].model_dump_json()
    assert "SESAME" not in written + json.dumps(public_dict(config))
    assert "${RLHF_REWARD_0_" in written
    again = load(text=written)
    check_rules(again)
    assert dump_config(again) == written


@pytest.mark.parametrize(
    "source",
    [
        {"url": "https://${USER}:${WORD}@host:8000/score?key=${KEY}"},
        {"url": "https://ann:${WORD}@host/judge@v2"},
        {"url": "http://[::1]:8000/judge@v2"},
        {"url": "${URL}", "headers": {"Authorization": "Bearer ${TOKEN}", "Content-Type": "application/json"}},
        {"function": "m:f", "kwargs": {"api_key": "${KEY}", "max_tokens": 5, "eos_token": "</s>", "answer_key": "a"}},
        {"function": "m:f", "kwargs": {"pass": 0.5, "max_token": 32768, "gold_key": "final_answer", "key": "label"}},
        {"function": "m:f", "kwargs": {"yes_token": " Yes", "close_token": ["</a>", "####"], "secret_number": 7}},
    ],
    ids=str,
)
def test_references_and_ordinary_values_are_written_as_they_are(source):
    assert load(text=dump_config(with_source(source))) == with_source(source)


def test_a_secret_that_looks_plain_is_known_by_its_name():
    kwargs = dict.fromkeys(["api_key", "hf_token", "token", "password", "pass", "db_pass", "openai_key"], "sesame")
    kwargs |= dict.fromkeys(["secret_signing_key", "judge_key", "oauth_token", "bot_token", "vllm_key"], "sesame")
    kwargs["team_key"] = "sesamesecret"
    written = dump_config(with_source({"function": "m:f", "kwargs": kwargs | {"pwd": 777, "door_pass": 7777}}))
    assert "sesame" not in written
    assert "${RLHF_REWARD_0_PWD}" in written and "${RLHF_REWARD_0_DOOR_PASS}" in written


@pytest.mark.parametrize(
    ("overrides", "line"),
    [
        ([], "kl: {target: SESAME}"),
        ([], "kl: {target: 'SESAME"),
        ([], "kl: SESAME: x"),
        ([], "kl: {url:https://ann:SESAME@host}"),
        (["reward.sources.0.headers=SESAME"], ""),
        (["reward.sources.0.headers.Authorization=Bearer", "SESAME"], ""),
        (["reward.sources.0.headers={A: SESAME"], ""),
        (["reward.sources.0={url: 'ann:SESAME@host'}"], ""),
    ],
)
def test_messages_do_not_repeat_secrets(overrides, line):
    assert "SESAME" not in refusal(*overrides, text=BASE + line)


KEYS = [dotted(key) for key, _ in all_fields()]
VALUES = [
    *["0", "1", "2", "-1", "0.5", "1e-6", "1e999", "9" * 400, ".inf", "true", "no", "null", "", "auto", "grpo", "sft"],
    *[
        "a/b",
        "~x/*.csv",
        "f.py:g",
        "[]",
        "{}",
        "[1]",
        "[a]",
        "[{}]",
        "[null]",
        "{a: [b]}",
        "[",
        "'\\0'",
        '"\\0"',
        '"\\ud800"',
    ],
]


@settings(derandomize=True, deadline=None, database=None, max_examples=300, suppress_health_check=list(HealthCheck))
@given(
    st.lists(
        st.tuples(st.sampled_from([*KEYS, "extends", "x.0"]), st.sampled_from(VALUES) | st.text(max_size=4)), max_size=3
    ),
    st.booleans(),
)
def test_any_settings_give_a_config_that_loads_back_or_a_message(pairs, in_file):
    text, overrides = BASE, [f"{key}={value}" for key, value in pairs]
    if in_file and pairs:
        (key, value), overrides = pairs[0], overrides[1:]
        for part in reversed(key.split(".")):
            value = f"[{value}]" if part == "0" else f"{{{part}: {value}}}"
        write("base.yaml", BASE)
        text = f"extends: base.yaml\n{value[1:-1]}"
    try:
        config = load(*overrides, text=text)
        check_rules(config)
    except UsageError as error:
        assert str(error).endswith((".", "?"))
        return
    again = load_config(write("elsewhere/config.yaml", dump_config(config)))
    assert public_dict(again) == public_dict(config)
    check_rules(again)
