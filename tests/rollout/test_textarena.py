"""examples/guess_the_number, against the real TextArena."""

import random
from pathlib import Path

import pytest

import rlhf_trainer
from rlhf_trainer.config.loader import load_config
from rlhf_trainer.usercode import load_object
from tests.support.plain import read_lines

EXAMPLE = Path(__file__).parents[2] / "examples" / "guess_the_number"


def new_game(seed):
    game = load_object(f"{EXAMPLE}/arena.py:Game", "example")()
    return game, game.reset("GuessTheNumber-v0", seed)


@pytest.mark.parametrize("seed", range(3))
def test_halving_wins_the_game_that_the_seed_decides(seed):
    new_game(99)  # imports the library
    state = random.getstate()
    (game, rules), low, high, done = new_game(seed), 1, 20, False
    assert "between 1 and 20" in rules and random.getstate() == state
    while not done:
        guess = (low + high) // 2
        hint, reward, done = game.step({"role": "assistant", "content": f"I say {guess}."})
        assert done or (hint, reward) in [(f"The target number is {word}.", 0) for word in ("lower", "higher")]
        low, high = (guess + 1, high) if "higher" in str(hint) else (low, guess - 1)
    assert (guess, reward) == (random.Random(seed).randint(1, 20), 1)


def test_a_second_turn_without_a_number_loses():
    game, _ = new_game(0)
    warning, *first = game.step({"role": "assistant", "content": "Hm."})
    assert "invalid move" in warning and first == [0, False]
    assert game.step({"role": "assistant", "content": "Hm."}) == (None, 0, True)


def rollout(folder, step, *overrides):
    small = [f"output_dir={folder}", f"steps={step}", "checkpoint.every=0", "logging.rollouts_every=1"]
    run = rlhf_trainer.train(load_config(EXAMPLE / "train.yaml", [*small, "rollout.prompts_per_step=1", *overrides]))
    return read_lines(run / "rollouts" / f"step_{step:06d}.jsonl")


def test_the_config_trains_on_the_game(tmp_path, tiny_model):
    model = tiny_model(max_position_embeddings=1024, stop_tokens=30)
    lines = rollout(tmp_path, 1, f"model.name={model}", "rollout.samples_per_prompt=2", "rollout.max_new_tokens=800")
    for line in lines:
        opening = "".join(line["tokens"][: line["action_mask"].index(1)])
        assert "You are playing Guess The Number." in opening and 0 <= line["score"] <= 1
    assert any("invalid move" in line["response"] or "target number" in line["response"] for line in lines)


@pytest.mark.slow
def test_the_real_model_guesses_and_gets_hints(tmp_path):
    lines = rollout(tmp_path, 2)
    assert any("The target number is" in line["response"] for line in lines)
    assert len({line["score"] for line in lines}) > 1
