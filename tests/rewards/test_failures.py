import asyncio
import gc
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from rlhf_trainer.errors import RunError, UsageError
from rlhf_trainer.parallel.mesh import Mesh, open_mesh
from rlhf_trainer.supervision import countdown, heartbeat
from tests.rewards.helpers import groups, named, open_rewards, sample, score
from tests.support.processes import start


def swallow_everything():
    while True:
        with suppress(BaseException):
            time.sleep(60)


def zero_when_interrupted():
    with suppress(BaseException):
        time.sleep(600)
    return 0


FAULTS = {
    "raise": lambda: {}["missing"],
    "exit": lambda: sys.exit(0),
    "nan": lambda: float("nan"),
    "huge": lambda: 10**400,
    "text": lambda: "1",
    "tokens": lambda: [1.0],
    "keys": lambda: {"acc": 1},
    "sleep": lambda: time.sleep(600),
    "regex": lambda: re.match("(a+)+$", "a" * 80 + "b"),
    "zero": zero_when_interrupted,
    "swallow": swallow_everything,
    "die": lambda: os._exit(3),
}
TIMEOUT_S = 1.0  # long enough for a healthy call on a busy machine


def one(solution_str):
    return FAULTS.get(solution_str, lambda: len(solution_str))()


def batch(completions):
    return [one(text) for text in completions if text != "drop"]


async def one_async(solution_str):
    return await asyncio.sleep(600) if solution_str == "sleep" else one(solution_str)


@pytest.mark.parametrize("in_process", [False, True])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"raised KeyError: 'missing' \(.*test_failures.py, line \d+\)"),
        ("exit", "raised SystemExit"),
        ("nan", "returned nan, not a finite number"),
        ("huge", "returned 1000.*not a finite number"),
        ("text", "returned '1', not a finite number"),
        ("tokens", r"returned 1 per-token reward\(s\) for 7 action"),
        ("keys", 'returned a dict without "score"'),
        ("drop", r"returned 1 reward\(s\) for 2 sample"),
    ],
)
def test_a_fault_names_source_and_row(fault, message, in_process):
    with pytest.raises(RunError, match=f"On train.jsonl, line 2, the reward source 'judge' {message}"):
        score(groups("a b", f"c {fault}", "d e"), named(batch, name="judge", in_process=in_process))


@pytest.mark.parametrize(
    ("function", "fault", "in_process"),
    [
        (one, "swallow", False),
        (one, "regex", False),
        (one, "die", False),
        (one, "regex", True),
        (one, "zero", True),
        (one_async, "sleep", True),
        (one_async, "raise", False),
    ],
)
def test_scoring_goes_on_after_a_hang_or_a_crash(function, fault, in_process):
    source = named(function, name="f", in_process=in_process)
    scores, metrics = score(groups(f"a {fault}", "bb"), source, timeout_s=TIMEOUT_S, on_error="skip")
    assert scores == [1, None, 2]
    assert metrics == {"reward/f/mean": 1.5, "reward/f/errors": 1, "reward/unscored": 1}


def test_a_failure_leaves_the_sample_unscored_whatever_other_sources_say(caplog):
    samples = groups("a nan", "b raise", "cc")
    scores, metrics = score(samples, named(batch), {"builtin": "length"}, on_error="skip")
    assert (scores, metrics["reward/unscored"]) == ([3, None, None, None, 5], 3)
    assert "KeyError" in samples[2].reward_extras["batch/error"]
    assert [record.message.count("line 1, the reward source 'batch' returned nan") for record in caplog.records] == [1]


@pytest.mark.parametrize("in_process", [False, True])
def test_a_function_that_always_hangs_is_given_up(in_process):
    samples = groups(*["sleep sleep"] * 20)
    assert score(samples, named(one, in_process=in_process), timeout_s=0.1, on_error="skip")[0] == [None] * 40
    assert sum("taken to be down" not in one.reward_extras["one/error"] for one in samples) == 3


def test_a_fault_that_no_single_row_shows_still_stops_the_run():
    with pytest.raises(RunError, match=r"returned 1 reward\(s\) for 3 sample\(s\), in a call on 3 rows"):
        score(groups("a", "b", "c"), lambda completions: [1.0])


def test_trying_a_broken_function_is_a_usage_error():
    with open_rewards(named(one)) as rewards, pytest.raises(UsageError, match="'one' raised KeyError"):
        rewards.try_source("one", sample("raise"))


def leaky(completions, api_key):
    raise ValueError(f"refused {api_key}")


@pytest.mark.parametrize("written", ["${JUDGE_KEY}", "sk-123456"])
def test_a_key_in_an_exception_is_hidden(monkeypatch, written):
    monkeypatch.setenv("JUDGE_KEY", "sk-123456")
    with pytest.raises(RunError, match="ValueError: refused") as caught:
        score(groups("a"), named(leaky, kwargs={"api_key": written}))
    assert "123456" not in str(caught.value)


@pytest.mark.parametrize("in_process", [False, True])
def test_a_hang_stops_the_run_and_waiting_counts_as_progress(in_process):
    mesh = Mesh()
    heartbeat.last = 0
    with pytest.raises(RunError, match=r"line 2, the reward source 'one' gave no answer within reward.timeout_s \(1 s"):
        score(groups("a", "sleep"), named(one, in_process=in_process), timeout_s=TIMEOUT_S, mesh=mesh)
    assert heartbeat.last > 0


def process_ids(completions):
    return [os.getpid(), subprocess.Popen(["sleep", "600"]).pid]


def assert_ended(process_id):
    deadline = time.monotonic() + 20
    with suppress(psutil.NoSuchProcess):
        while psutil.Process(process_id).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.02)


def test_closing_ends_the_worker_and_what_it_started():
    for process_id in score(groups("a b"), named(process_ids))[0]:
        assert_ended(int(process_id))


def test_a_worker_ends_when_the_trainer_is_killed():
    read, write = os.pipe()
    if (trainer := os.fork()) == 0:
        try:
            with open_rewards(named(process_ids)) as rewards:
                rewards.start(samples := groups("a b"), 1).finish()
                os.write(write, " ".join(str(int(one.score)) for one in samples).encode())
                os.kill(os.getpid(), signal.SIGKILL)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(trainer, 0)[1]) == -signal.SIGKILL
    for process_id in os.read(read, 100).split():
        assert_ended(int(process_id))
    os.close(read), os.close(write)


def own_id(completions):
    return [os.getpid()]


def suspending(completions, pid=None):
    """Suspends the process that keeps its time limit."""
    pid = pid or os.getppid()
    subprocess.run(["sh", "-c", f"kill -STOP {pid}; sleep 1.6; kill -CONT {pid}"], check=True)
    time.sleep(0.15)
    return [1.0]


def score_across_a_suspension():
    countdown.LONGEST_PAUSE_S = 0.2
    for source in (named(suspending), named(suspending, in_process=True, kwargs={"pid": os.getpid()})):
        assert score([sample("a")], source, timeout_s=1.5)[0] == [1]


def test_time_spent_suspended_is_no_time_out(tmp_path):
    process = start(tmp_path / "log", {}, score_across_a_suspension)
    process.join()
    assert process.exitcode == 0, (tmp_path / "log").read_text()


def test_a_worker_outlives_a_schedulers_warning():
    with open_rewards(named(own_id)) as rewards:
        worker = rewards.try_source("own_id", sample("a"))
        os.kill(int(worker), signal.SIGTERM)
        assert rewards.try_source("own_id", sample("a")) == worker


def test_a_worker_that_stops_reading_is_replaced():
    with open_rewards(named(own_id), timeout_s=0.5) as rewards:
        worker = rewards.try_source("own_id", sample("a"))
        os.kill(int(worker), signal.SIGSTOP)
        with pytest.raises(UsageError):
            rewards.try_source("own_id", sample("a", filler="x" * 300_000))
        assert rewards.try_source("own_id", sample("a")) != worker


def test_a_worker_that_is_killed_between_calls_is_replaced():
    with open_rewards(named(own_id)) as rewards:
        worker = rewards.try_source("own_id", sample("a"))
        os.kill(int(worker), signal.SIGKILL)
        assert_ended(int(worker))
        with pytest.raises(UsageError, match=r"ended its process \(exit code -9\)"):
            rewards.try_source("own_id", sample("a"))
        assert rewards.try_source("own_id", sample("a")) != worker


@pytest.mark.parametrize("code", [0, 3])
def test_a_worker_that_exits_is_not_waited_for(code):
    with pytest.raises(RunError, match=rf"ended its process \(exit code {code}\)"):
        score(groups(str(code)), named(exits), timeout_s=600)


def exits(solution_str):
    os._exit(int(solution_str))


def parent_id(solution_str):
    return one(solution_str) and os.getppid()


def test_a_replacement_is_not_forked_from_the_trainer():
    (before, _, after), _ = score(groups("a die b"), named(parent_id), on_error="skip")
    assert before == after != os.getpid()


def exits_on_a_signal(completions):
    signal.signal(signal.SIGUSR1, lambda *_: os._exit(0))
    return [os.getpid()]


def test_a_workers_end_leaves_the_trainers_thread_locals_alone(tmp_path):
    class Fragile:  # a fork from another thread destroys it, which an extension's object may not survive
        def __del__(self, home=os.getpid()):  # noqa: B008
            if os.getpid() != home:
                (tmp_path / "destroyed").touch()

    local = threading.local()
    local.kept = Fragile()
    with open_rewards(named(exits_on_a_signal)) as rewards:
        worker = int(rewards.try_source("exits_on_a_signal", sample("a")))
        os.kill(worker, signal.SIGUSR1)
        assert_ended(worker)
        time.sleep(0.5)  # several of the pool's looks at its worker
        assert not (tmp_path / "destroyed").exists()
        with pytest.raises(UsageError, match=r"ended its process \(exit code 0\)"):
            rewards.try_source("exits_on_a_signal", sample("a"))
        assert rewards.try_source("exits_on_a_signal", sample("a")) != worker


def spins(solution_str):
    Path(solution_str).write_text(str(os.getpid()))
    one("regex")


def test_closing_ends_a_worker_in_the_middle_of_a_call(tmp_path):
    note = tmp_path / "pid"
    with open_rewards(named(spins), timeout_s=600) as rewards:
        rewards.start([sample(str(note))], 1)
        while not (note.exists() and note.read_text()):
            time.sleep(0.02)
    assert_ended(int(note.read_text()))


def test_a_trainer_that_is_a_daemon_has_workers_too(monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    assert score(groups("abc"), named(one))[0] == [3]


def skip_then_stop(tp):
    with open_mesh(tp, 120) as mesh:
        samples = groups("a bb", "c raise", "nan dd", "e drop", "fff g")
        skipped = score(samples, named(batch), one, mesh=mesh, on_error="skip")
        with pytest.raises(RunError) as caught:
            score(groups("a", "b sleep", "c"), named(one), mesh=mesh, timeout_s=TIMEOUT_S)
        return skipped, str(caught.value)


@pytest.mark.parametrize(("size", "tp"), [(3, 1), (4, 2)])
def test_failures_are_the_same_on_every_rank_and_layout(ranks, size, tp):
    (scores, _), message = alone = skip_then_stop(1)
    assert scores == [2, 4, None, None, None, 4, None, None, 6, 2]
    assert message.startswith("On train.jsonl, line 2, the reward source 'one' gave no answer")
    assert ranks.run(size, skip_then_stop, tp) == [alone] * size


def collects(completions):
    gc.collect()
    return [1]


def test_a_worker_leaves_the_trainers_garbage_alone():
    class Fragile:  # like a process group, whose destructor joins threads that a worker lacks
        def __del__(self, home=os.getpid()):  # noqa: B008
            if os.getpid() != home:
                os._exit(9)

    gc.disable()
    try:
        garbage = Fragile()
        garbage.itself = garbage
        del garbage
        assert score(groups("a"), named(collects))[0] == [1]
    finally:
        gc.enable()
