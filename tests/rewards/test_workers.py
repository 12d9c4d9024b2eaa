import asyncio
import multiprocessing
import os
import time
from types import SimpleNamespace

import pytest

from rlhf_trainer.checkpoint.settings import Launch, changed_settings
from rlhf_trainer.config.rules import check_rules
from rlhf_trainer.config.schema import Config
from rlhf_trainer.errors import RunError, UsageError
from rlhf_trainer.parallel.mesh import Axis, Mesh, open_mesh
from rlhf_trainer.rewards import builtins, workers
from tests.rewards.helpers import groups, named, open_rewards, sample, score
from tests.rewards.test_failures import batch, one

barrier = None  # the workers inherit it


@pytest.fixture
def four_at_once(monkeypatch):
    monkeypatch.setitem(globals(), "barrier", multiprocessing.get_context("fork").Barrier(4))


def meets(solution_str):
    barrier.wait(30)
    return os.getpid()


def meets_in_batches(completions):
    return [meets("")] * len(completions)


@pytest.mark.parametrize("source", [named(meets), named(meets_in_batches), {"builtin": "math"}])
def test_calls_run_at_once_in_as_many_processes(four_at_once, monkeypatch, source):
    monkeypatch.setitem(builtins._COMPARISONS, "math", lambda response, label: meets(response))
    scores, _ = score([sample("a", i // 2, label=1) for i in range(16)], source, workers=4)
    assert len(set(scores)) == 4


def against_the_group(completions, prompts, log_metric):
    log_metric("letters", sum(map(len, completions)) / len(completions))
    return [sum(map(len, (c for c, p in zip(completions, prompts, strict=True) if p == own))) for own in prompts]


def test_groups_stay_whole_and_metrics_are_those_of_one_worker():
    samples = [sample("a" * i, i // 3, prompt=str(i // 3)) for i in range(15)]
    scores, metrics = score(samples, named(against_the_group), workers=3)
    assert scores == [total for total in (3, 12, 21, 30, 39) for _ in range(3)]
    assert metrics == pytest.approx(score(samples, named(against_the_group))[1])


def skip_then_stop(tp, count):
    with open_mesh(tp, 120) as mesh:
        samples = groups("a bb", "c raise", "nan dd", "e drop", "fff g", "die h")
        sources = named(batch), named(one)
        skipped = score(samples, *sources, mesh=mesh, workers=count, on_error="skip")
        errors = mesh.batch.gather_objects([sample.reward_extras for sample in samples])
        with pytest.raises(RunError) as caught:
            score(samples, *sources, mesh=mesh, workers=count)
        return skipped, [max(extras, key=len) for extras in zip(*errors, strict=True)], str(caught.value)


def test_failures_are_those_of_one_worker_on_any_layout(ranks):
    (scores, _), errors, message = alone = skip_then_stop(1, 1)
    assert scores == [2, 4, None, None, None, 4, None, None, 6, 2, None, None]
    assert "exit code 3" in errors[10]["one/error"] and message.startswith("On train.jsonl, line 2, ")
    assert skip_then_stop(1, 3) == alone
    assert ranks.run(4, skip_then_stop, 2, 4) == [alone] * 4


def fails_last(completions, note):
    """The call on the first rows fails only after that on the last ones has returned its NaN."""
    if "nan" in completions:
        open(note, "w").close()
    elif "raise" in completions and len(completions) > 1:
        while not os.path.exists(note):
            time.sleep(0.01)
        time.sleep(0.1)
    return batch(completions)


def test_the_first_row_at_fault_is_named_and_not_the_quickest(tmp_path):
    source = named(fails_last, kwargs={"note": str(tmp_path / "note")})
    with pytest.raises(RunError, match=r"line 2, .* raised KeyError"):
        score(groups("a", "raise", "b", "nan"), source, workers=2)


@pytest.mark.parametrize(
    ("on_host", "tp", "shares"), [(8, 1, [2, 2, 2, 2]), (7, 2, [4, 3]), (1, 1, [1, 1, 1, 1]), (6, 4, [6]), (6, 8, [6])]
)
def test_the_scoring_ranks_of_a_host_divide_its_workers(monkeypatch, on_host, tp, shares):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    meshes = [Mesh(tp=Axis(tp, 0), world=Axis(16, rank)) for rank in range(8, 12, tp)]
    assert [workers.own_workers(on_host, mesh) for mesh in meshes] == shares


async def waits(solution_str):
    await asyncio.sleep(0)
    return os.getpid()


def test_an_async_function_keeps_one_worker_and_a_note_says_so():
    assert len(set(score(groups("a b", "c d"), named(waits), workers=4)[0])) == 1
    with open_rewards(named(waits), workers=4) as rewards:
        assert rewards.notes[0].startswith("reward.workers has no effect")


@pytest.mark.parametrize(
    ("source", "count", "said"), [(named(one), 1, 1), (named(one), 3, 0), (one, 1, 0), ({"builtin": "length"}, 1, 0)]
)
def test_a_run_says_once_that_more_workers_would_help(monkeypatch, caplog, source, count, said):
    monkeypatch.setattr(workers, "LEAST_WAIT_S", 0)
    monkeypatch.setattr(workers, "LEAST_SHARE", 0)
    with open_rewards(source, workers=count) as rewards:
        for step in (1, 2):
            rewards.start(groups("a b c"), step).finish()
    assert caplog.text.count("raise reward.workers from 1") == len(caplog.records) == said


@pytest.mark.parametrize(("waited", "elapsed", "said"), [(2, 5, False), (3, 100, False), (3, 20, True)])
def test_a_short_wait_is_not_worth_a_word(monkeypatch, caplog, waited, elapsed, said):
    monkeypatch.setattr(workers, "time", SimpleNamespace(monotonic=iter([1, 1 + elapsed / 2, 1 + elapsed]).__next__))
    advice = workers.Advice(1)
    advice.start()
    advice.add("f", waited)
    advice.add("f", waited)
    assert ("waited 6 s of the last 20 s" in caplog.text) == bool(caplog.records) == said


def config(source, **reward):
    return Config(model={"name": "a/b"}, data={"train": "a.csv"}, reward={"sources": [source], **reward})


def test_workers_may_differ_on_resume_and_must_have_work():
    assert changed_settings(Launch(config(named(one)), "."), Launch(config(named(one), workers=8), ".")) == []
    check_rules(config(named(one), workers=8))
    for source in (named(one, in_process=True), {"builtin": "length"}):
        with pytest.raises(UsageError, match=r"reward\.workers has no effect"):
            check_rules(config(source, workers=8))
