import json
from contextlib import closing

import pytest

from rlhf_trainer.cli.check import _try_rewards
from rlhf_trainer.config.loader import to_config
from rlhf_trainer.config.rules import check_rules
from rlhf_trainer.errors import UsageError
from rlhf_trainer.parallel.mesh import Mesh
from rlhf_trainer.rewards.selection import takes
from rlhf_trainer.run.inputs import Inputs
from rlhf_trainer.run.start import train
from tests.rewards.helpers import named, sample, score
from tests.rewards.test_models import scored

FILES = {
    "sums": [{"prompt": f"{i} + 1?", "task": "sums", "label": i + 1} for i in range(2)],
    "poems": [{"prompt": f"Poem {i}", "task": "poems", "lines": i + 2} for i in range(2)],
    "held_out": [{"prompt": "Add.", "task": "code", "test_list": ["assert add(1, 2) == 3"]}],
}


def verses(completions, lines):
    return [float(count) for count in lines]


SUMS = {"builtin": "gsm8k", "where": {"task": "sums"}}
POEMS = named(verses, where={"task": ["poems"]})
CODE = {"builtin": "code", "where": {"task": "code"}}


@pytest.fixture
def mixture(tmp_path, tiny_model):
    for name, rows in FILES.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = [str(tmp_path / f"{name}.jsonl") for name in FILES]

    def config(*sources):
        settings = {"model": {"name": tiny_model()}, "algorithm": "grpo", "output_dir": str(tmp_path / "out")}
        rollout = {"max_new_tokens": 4, "prompts_per_step": 4, "samples_per_prompt": 2}
        data = {"train": files[:2], "eval": files[2], "shuffle": False}
        made = to_config(settings | {"steps": 1, "rollout": rollout, "data": data, "reward": {"sources": [*sources]}})
        check_rules(made)
        return made

    return config


@pytest.mark.parametrize(
    ("where", "taken"),
    [
        ({"task": "a"}, True),
        ({"Task": ["b", "a"], "info.level": 3}, True),
        ({"task": "a", "info.level": 4}, False),
        ({"task": " A"}, True),
        ({"task": "a."}, False),
        ({"year": "2024"}, False),
        ({"year": 2024, "hard": True}, True),
        ({"info.level": "3"}, True),
        ({"absent": None, "blank": None}, True),
        ({"task": None}, False),
        ({"absent": "None"}, False),
    ],
)
def test_which_rows_are_taken(where, taken):
    assert takes(where, {"task": "a", "info": {"level": 3}, "year": "2024.0", "hard": "TRUE", "blank": ""}) is taken


def test_a_source_is_not_called_on_other_rows():
    samples = [sample("7", 0, task="sums", label=7), sample("a", 1, task="poems", lines=3), sample("b", 2, task="x")]
    scores, metrics = score(samples, SUMS, POEMS)  # each would fail on another's row
    assert scores == [1, 3, None]
    assert [one.source_values for one in samples] == [{"gsm8k": 1}, {"verses": 3}, {}]
    assert metrics == {"reward/gsm8k/mean": 1, "reward/verses/mean": 3, "reward/unscored": 1}


def test_a_model_takes_its_rows_even_if_a_rank_has_none(tiny_model, ranks):
    model = {"model": tiny_model("llama", head="score")}
    samples = [sample("abcd"[: i + 1], i, odd=i % 2) for i in range(4)]
    every, _ = scored(samples, model)
    for scores, _ in ranks.run(2, scored, samples, model | {"where": {"odd": 1}}):
        assert scores == pytest.approx([None, every[1], None, every[3]], abs=1e-6)


def test_a_mixture_with_different_columns_trains(mixture):
    out = train(mixture(SUMS, POEMS, CODE))
    lines = [json.loads(line) for line in (out / "rollouts" / "step_000001.jsonl").read_text().splitlines()]
    assert [line["score"] for line in lines[4:]] == [2, 2, 3, 3] and {line["score"] for line in lines[:4]} <= {0, 1}
    metrics = {k: v for line in (out / "metrics.jsonl").read_text().splitlines() for k, v in json.loads(line).items()}
    assert (metrics["reward/verses/mean"], metrics["eval/score/mean"]) == (2.5, 0)


def test_check_tries_each_source_on_a_row_that_it_takes(mixture, capsys):
    config = mixture(SUMS, POEMS, CODE)
    with closing(Inputs(config, Mesh())) as inputs:
        _try_rewards(config, inputs)
    tried = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
    assert [(name, value, file.rpartition("/")[2]) for name, value, _, file, *_ in tried] == [
        ("gsm8k:", "0.0", "sums.jsonl,"),
        ("verses:", "2.0", "poems.jsonl,"),
        ("code:", "0.0", "held_out.jsonl,"),
    ]


def test_evaluation_alone_accepts_sources_for_the_training_rows(mixture, tiny_model):
    with closing(Inputs(mixture(SUMS, POEMS, CODE), Mesh(), evaluated=tiny_model())) as inputs:
        assert inputs.train.columns == ["prompt", "task", "test_list"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            SUMS | {"where": {"tsak": "sums"}},
            "sources.0.where names the column 'tsak', but the data has only: .*'task'",
        ),
        (SUMS | {"where": {"task": "sum"}}, "where matches no row. In the data, task has 'sums', 'poems', 'code'"),
        (SUMS | {"where": {"task": "sums", "lines": 2}}, "where matches no row"),
        (SUMS | {"where": {"task": []}}, "needs a value or a list of values for where.task"),
        (SUMS | {"where": {"task": ["sums", "poems"]}}, "poems.jsonl, line 1: the built-in gsm8k found no label"),
        (CODE | {"where": {"task": "poems"}}, "poems.jsonl, line 1: the built-in code found no tests"),
        (POEMS | {"where": {"task": "sums"}}, "needs the column lines, but the data has only: prompt, task, label"),
    ],
)
def test_mistakes_are_found_before_weights_load(mixture, source, message):
    with pytest.raises(UsageError, match=message):
        Inputs(mixture(source), Mesh())


def test_values_and_rows_that_are_left_over_get_a_word(mixture, caplog):
    with closing(
        Inputs(mixture(SUMS | {"where": {"task": ["sums", "peoms"]}}, {"builtin": "length"}), Mesh())
    ) as inputs:
        assert any(note.startswith("data.train: 2 rows left out by every `where`") for note in inputs.notes)
    assert "reward.sources.0.where takes no row whose task is 'peoms'." in caplog.text
