"""Where rewards, rollout files, checks and the run's summary find an opening observation."""

import pytest

from rlhf_trainer.config.loader import load_config
from rlhf_trainer.errors import RunError
from rlhf_trainer.parallel.exchange import Placement
from rlhf_trainer.parallel.mesh import Mesh
from rlhf_trainer.rollout.gathering import Share, gather_rollout
from rlhf_trainer.run.inputs import Inputs
from rlhf_trainer.samples import SampleBatch
from rlhf_trainer.steps.checks import Checks
from rlhf_trainer.tracking.typical import typical_rows
from rlhf_trainer.types import Sample
from tests.rollout.test_agents import Dealing, Opens, mine
from tests.rollout.test_episodes import TOKENIZER, prompt
from tests.support import interruptions
from tests.support.plain import read_lines

SEEN = {}


class Greets(Opens):
    def reset(self):
        return super().reset(" go")


def native(prompts, completions, completion_ids):
    SEEN["native"] = prompts[0], [message["role"] for message in completions[0]]
    return [[0.0] * len(ids) for ids in completion_ids]  # one for each action, or the run fails


def openrlhf(queries, prompts):
    SEEN["openrlhf"] = prompts[0], queries[0]
    return 0.0


def test_rewards_and_saved_lines_have_it_in_the_prompt_and_limits_count_it(tiny_model, tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "Q"}')
    sources = [f"{{function: '{__name__}:{name}', in_process: true}}" for name in ("native", "openrlhf")]
    folder = interruptions.train(
        tmp_path / "run",
        *[f"model.name={tiny_model(stop_tokens=1)}", "model.random_init=false", "data.chat=true", "steps=1"],
        *[f"data.train={rows}", f"data.eval={rows}", "eval.max_new_tokens=7", "checkpoint.every=0"],
        *[f"rollout.environment={__name__}:Greets", "rollout.max_new_tokens=8", "rollout.prompts_per_step=1"],
        f"reward.sources=[{', '.join(sources)}, {{builtin: length}}]",
        "reward.length_penalty={buffer_tokens: 2, factor: 0.5}",
        debug=True,
    )
    whole = "<bos><user>Q go<eos><assistant>"
    assert SEEN["native"] == ([{"role": "user", "content": "Q go"}], ["assistant"])
    assert SEEN["openrlhf"][0] == whole and SEEN["openrlhf"][1].startswith(whole)
    [trained, _] = read_lines(folder / "rollouts" / "step_000001.jsonl")
    [evaluated, *_] = read_lines(next(folder.glob("eval*/step_000001.jsonl")))
    for line, actions in ((trained, 3), (evaluated, 2)):
        assert line["prompt"] == TOKENIZER.decode(line["prompt_ids"] + line["response_ids"][:5]) == whole
        assert line["action_mask"] == [0] * 5 + [1] * actions and line["rewards"]["length"] == actions
    assert trained["score"] == 1 + 3 - 0.5


def gathered(samples):
    mesh, ids = Mesh(), list(range(len(samples)))
    return gather_rollout(Share.of(samples, ids), Placement(mesh.batch, mesh.device, [ids]), 0)


def test_debug_checks_allow_for_the_prompt_that_a_group_could_not_share(play):
    Dealing.openings = [None, "1"]
    samples = gathered(play("abcdefgh", samples=2, environment=mine("Dealing"), max_new_tokens=6)).samples
    assert sorted(samples.responses.lengths) == [6, 8]
    Checks(True, len(TOKENIZER), 6).samples("gen", samples)
    with pytest.raises(RunError, match=r"is longer than rollout\.max_new_tokens"):
        Checks(True, len(TOKENIZER), 5).samples("gen", samples)
    with pytest.raises(RunError, match="has no action token"):
        Checks(True, len(TOKENIZER), 5).samples("gen", SampleBatch.of([Sample(0, [1], [], [])]))


def test_the_summary_pairs_samples_that_had_the_same_opening(play):
    before, after = (
        gathered(play("a<eos>", prompts=[prompt(opening=text) for text in texts], environment=mine("Opens"))).examples()
        for texts in ("xy", "yx")
    )
    rows = typical_rows(before, after, 2)
    assert [[sample.prompt.content[0]["content"] for sample in row.values()] for row in rows] == [
        ["Qx", "Qx"],
        ["Qy", "Qy"],
    ]


@pytest.mark.parametrize(("environment", "warned"), [("null", True), (mine("Opens"), False)])
def test_rows_that_differ_only_in_their_openings_are_held_out(tmp_path, environment, warned):
    settings = [f"rollout.environment={environment}"]
    for split in ("train", "eval"):
        (tmp_path / f"{split}.jsonl").write_text(f'{{"prompt": "Play.", "label": "a", "opening": "{split}"}}')
        settings.append(f"data.{split}={tmp_path / split}.jsonl")
    inputs = Inputs(load_config("debug", settings), Mesh())
    inputs.close()
    assert any("not held out" in note for note in inputs.notes) == warned
