import pytest

from rlhf_trainer.cli.trace import command
from rlhf_trainer.errors import UsageError
from tests.tracking.samples import HOSTILE, SPELT, log_steps, pair_line, sample_line


@pytest.fixture
def traced(tmp_path, capsys):
    def run(lines, **options):
        log_steps(tmp_path, [1, 2, 3], lines=lines)
        capsys.readouterr()
        command(tmp_path, **options)
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    return run


def test_the_table_has_the_numbers_of_the_file(traced):
    others = [sample_line(group=1, score=9.0), sample_line(score=None), sample_line(score=-1.0)]
    shown = traced([*others, sample_line("a\n")], step=1, sample=3)
    assert shown[0] == "Step 1, sample 3 of 0 to 3"
    assert "group 0 scores: - -1.0000 [0.7500]" in shown
    assert shown[-5] == "pos token mask sampler old ref kl reward value adv return"
    assert shown[-3:] == [
        r"2 'a\n' 1 -1.0001 -1.0000 -1.2500 0.2500 -0.0125 0.3000 2.0000 0.6000",
        "3 ' seen' 0 - - - - - - - -",
        "4 ' end' 1 -0.5000 -0.5000 -0.1250 -0.3750 0.7688 0.4000 -1.0000 0.7000",
    ]


def test_columns_that_the_algorithm_lacks_are_left_out(traced):
    line = {key: value for key, value in sample_line().items() if key not in ("values", "returns", "ref_logprobs")}
    shown = traced([line])
    assert shown[0].startswith("Step 3,")
    assert "pos token mask sampler old reward adv" in shown


def test_the_teacher_and_a_reward_functions_extras(traced):
    shown = traced([sample_line(teacher_logprobs=[-3.0, None, -4.0], extras={HOSTILE: HOSTILE})])
    assert f"{SPELT}: {SPELT}" in shown
    assert dict(zip(shown[-5].split(), shown[-3].split(), strict=True))["teacher"] == "-3.0000"


def test_the_entropy_and_a_character_that_an_earlier_version_split(traced):
    shown = traced([sample_line(entropy=[2.5, None, 1.5], tokens=["a", "\ufffd", "\ufffd"], response="aé")])
    last = dict(zip(shown[-5].split(), shown[-1].split(), strict=True))
    assert (last["token"], last["entropy"]) == ("'é'", "1.5000")


def test_a_pair(traced):
    assert traced([pair_line(HOSTILE)])[2:] == [
        f"chosen: good {SPELT}",
        f"rejected: bad {SPELT}",
        "chosen_logratio: 0.5000",
        "rejected_logratio: -0.2000",
        "margin: 0.7000",
    ]


@pytest.mark.parametrize(
    ("lines", "options", "message"),
    [
        ([sample_line()], {"step": 2}, "Choose --step from 1, 3"),
        ([sample_line()], {"sample": 1}, "from 0 to 0"),
        ([sample_line()], {"sample": -1}, "from 0 to 0"),
        ([], {}, "no rollout files"),
        ([{"other": 1}], {}, "Cannot read .*step_000003"),
    ],
)
def test_bad_requests(traced, lines, options, message):
    with pytest.raises(UsageError, match=message):
        traced(lines, **options)


def test_the_folder_above_a_run_points_to_the_run(tmp_path):
    log_steps(tmp_path / "first", [1])
    with pytest.raises(UsageError, match=r"such as .*first"):
        command(tmp_path)
