"""What the sandbox keeps from a response. Each program is bounded, and would pass if its limit did not hold."""

import os
import shutil
import signal
import socket
import time
import uuid
from contextlib import suppress

import psutil
import pytest

from rlhf_trainer.errors import UsageError
from rlhf_trainer.rewards.code import sandbox, scorer
from tests.rewards.helpers import open_rewards, sample, score
from tests.rewards.test_code import CODE, FUNCTION, results

TEST = "assert add(1, 2) == 3"
FORKS = """
import os, time
for _ in range({}):
    if os.fork() == 0:
        os.setsid()
        time.sleep(20)
        os._exit(0)
"""
WRITES = "for i in range({}):\n    with open(f'{}{{i}}', 'wb') as file:\n        file.write(bytes(2**20))"


@pytest.fixture
def sandboxed(monkeypatch):
    """Lists the living processes of this test's sandboxes, which have a mark in their command line."""
    mark = uuid.uuid4().hex
    monkeypatch.setattr(sandbox, "_DRIVER", f"{sandbox._DRIVER}# {mark}")
    return lambda: [one for one in psutil.process_iter(["cmdline"]) if mark in " ".join(one.info["cmdline"] or ())]


def run(*programs, **settings):
    return results([sample(f"{program}\n{FUNCTION}", test=TEST) for program in programs], CODE | settings)


def test_a_loop_runs_out_of_time_with_what_it_started(sandboxed):
    loop = "while time.process_time() < 8:\n    pass"
    assert run(FORKS.format(2) + loop, time_limit_s=1) == ["ran out of time"]
    assert sandboxed() == []


def test_the_clock_ends_a_sleeper_and_spares_a_response_that_has_cpu_time_left(sandboxed, monkeypatch):
    monkeypatch.setattr(sandbox, "CLOCK_FACTOR", 0)  # as on a host that is far too busy
    work = "import threading, time\ndef work():\n    while time.process_time() < 0.8: pass\n"
    work += "(thread := threading.Thread(target=work)).start()\nthread.join()"
    samples = [sample(f"{text}\n{FUNCTION}", test=TEST) for text in (f"{FORKS.format(2)}time.sleep(8)", work)]
    assert (results(samples, workers=2), sandboxed()) == (["ran out of time", "passed"], [])


def test_a_response_that_uses_up_the_calls_time_fails_no_call(sandboxed, monkeypatch):
    monkeypatch.setattr(scorer, "BUDGET_SHARE", 0.001)
    scores, metrics = score([sample(f"{FORKS.format(2)}time.sleep(8)\n{FUNCTION}", test=TEST)], CODE, timeout_s=200)
    assert (scores, metrics["reward/code/timed_out/mean"], sandboxed()) == ([0], 1, [])


def test_processes_are_limited_and_none_is_left(sandboxed):
    few, many = run(FORKS.format(sandbox.TASKS - 1), FORKS.format(30))
    assert few == "passed" and "BlockingIOError" in many
    assert sandboxed() == []


def test_memory_is_limited():
    assert run("bytearray(64 << 20)", "bytearray(400 << 20)", memory_limit_mb=256) == [
        "passed",
        "ended with MemoryError",
    ]


def test_files_and_output_are_limited_and_no_file_is_left():
    name = uuid.uuid4().hex
    small, large, loud, root, later = run(
        WRITES.format(1, name),
        WRITES.format(48, name),
        "for _ in range(48):\n    print('x' * 2**20)",
        WRITES.format(1, f"/dev/{name}"),
        "import os\nassert os.listdir() == []",
    )
    assert (small, later) == ("passed", "passed")
    assert "No space left" in large and "File too large" in loud and "Read-only file system" in root
    assert not any(os.path.exists(f"{folder}/{name}0") for folder in (".", "/tmp", "/dev"))


def test_the_users_files_environment_and_network_are_out_of_reach(tmp_path, monkeypatch):
    monkeypatch.setenv("PRIVATE_NOTE", "1")
    (tmp_path / "answers").write_text("3")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        read, source, written, variable, package, connected = run(
            f"open({str(tmp_path / 'answers')!r})",
            f"open({__file__!r})",
            f"open({str(tmp_path / 'new')!r}, 'w')",
            "import os\nos.environ['PRIVATE_NOTE']",
            "import psutil",
            f"import socket\nsocket.create_connection({listener.getsockname()}, 2)",
        )
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert all("FileNotFoundError" in result for result in (read, source, written))
    assert "KeyError" in variable and "ModuleNotFoundError" in package and "ConnectionRefusedError" in connected
    assert os.listdir(tmp_path) == ["answers"]


def until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def running(processes):
    """Whether the response has begun, which the driver forks."""
    return sum("-c" in one.info["cmdline"][:5] for one in processes) > 1


def test_closing_ends_a_sandbox_that_is_running(sandboxed):
    with open_rewards(CODE) as rewards:
        rewards.start([sample(f"{FORKS.format(2)}time.sleep(20)", test=TEST)], 1)
        until(lambda: running(sandboxed()))
    until(lambda: not sandboxed())


def test_a_schedulers_warning_fails_no_response(sandboxed):
    waits = "import signal, time\nfor _ in range(1000):\n    signal.sigpending() or time.sleep(0.01)"
    with open_rewards(CODE) as rewards:
        pending = rewards.start([one := sample(f"{waits}\n{FUNCTION}", test=TEST)], 1)
        until(lambda: running(sandboxed()))
        for process in sandboxed():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGTERM)
        pending.finish()
    assert one.score == 1


def test_without_a_working_sandbox_it_is_refused(tmp_path, monkeypatch):
    (tmp_path / "setpriv").symlink_to(shutil.which("setpriv"))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UsageError, match=r"reward.sources.0: .* bwrap is not on the PATH.* install bubblewrap"):
        open_rewards(CODE)
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2\nexit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(UsageError, match=r"could not start its sandbox \(bwrap: No permissions to create"):
        open_rewards(CODE)


def test_a_sandbox_that_does_not_limit_processes_is_refused(monkeypatch):
    monkeypatch.setattr(sandbox.Sandbox, "_limits", lambda self: [])
    with pytest.raises(UsageError, match="to 8 processes and threads, and a trial started 16"):
        open_rewards(CODE)
