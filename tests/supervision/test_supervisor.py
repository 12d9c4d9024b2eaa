"""Signals, stalls and errors, on one rank and on several, without a model."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, suppress
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch

from rlhf_trainer.checkpoint import folders
from rlhf_trainer.config.keys import types_at
from rlhf_trainer.errors import RunError, UsageError
from rlhf_trainer.parallel.mesh import Mesh, open_mesh
from rlhf_trainer.supervision import failures, heartbeat, supervisor, watchdog
from rlhf_trainer.supervision.supervisor import Interrupted, Supervisor
from tests.support.processes import run_apart, start, wait_until

FOREVER = 600


def supervised(mesh=None, timeout_s=120):
    return Supervisor(mesh or Mesh(), timeout_s)


def test_stages_nest_and_add_up(monkeypatch):
    ticks = iter(range(100))
    monkeypatch.setattr(supervisor.time, "perf_counter", lambda: next(ticks))
    with supervised() as run:
        with run.stage("eval"), run.stage("gen"):
            pass
        with run.stage("gen"):
            pass
    assert run.seconds == {"gen": 2, "eval": 3}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_waits_for_the_safe_point_and_handlers_are_restored(number, capsys):
    before = [signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGINT)]
    with pytest.raises(Interrupted) as stop, supervised() as run:
        assert not run.stop_requested()
        with run.stage("gen"):
            signal.raise_signal(number)
            signal.raise_signal(signal.SIGTERM)  # Slurm and torchrun each send one
        assert run.stop_requested()
        run.exit_interrupted(7, saved=True)
    assert stop.value.code == 143
    assert "after step 7" in capsys.readouterr().err
    assert [signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGINT)] == before
    assert signal.set_wakeup_fd(-1) == -1


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2])
@pytest.mark.parametrize("ignored", [False, True])
def test_other_signals_stop_the_run_unless_they_are_ignored(number, ignored):
    before = signal.signal(number, signal.SIG_IGN if ignored else signal.SIG_DFL)
    try:
        with supervised() as run, run.stage("gen"):
            signal.raise_signal(number)
            assert run.stop_requested() != ignored
    finally:
        signal.signal(number, before)


def test_a_signal_that_dumps_the_stacks_goes_on_doing_that(tmp_path):
    with open(tmp_path / "stacks", "w") as stacks:
        faulthandler.register(signal.SIGUSR1, stacks)
        try:
            with supervised() as run, run.stage("gen"):
                signal.raise_signal(signal.SIGUSR1)
                assert not run.stop_requested()
        finally:
            faulthandler.unregister(signal.SIGUSR1)
    assert "most recent call first" in (tmp_path / "stacks").read_text()


def test_a_closed_terminal_stops_the_run_and_a_signal_gives_the_exit_code():
    window, terminal = os.openpty()
    os.close(window)
    with (
        open(terminal, "w") as stream,
        redirect_stderr(stream),
        pytest.raises(Interrupted) as stop,
        supervised() as run,
    ):
        print("to nobody", file=sys.stderr, flush=True)
        assert run.stop_requested()
        signal.raise_signal(signal.SIGINT)
        assert run.stop_requested()
        run.exit_interrupted(7, saved=True)
    assert stop.value.code == 130


def test_a_second_ctrl_c_ends_at_once():
    with pytest.raises(KeyboardInterrupt), supervised() as run, run.stage("gen"):
        signal.raise_signal(signal.SIGINT)
        survived_the_first = run.stop_requested()
        signal.raise_signal(signal.SIGINT)
    assert survived_the_first


def test_a_signal_while_loading_ends_at_once():
    with pytest.raises(Interrupted) as stop, supervised() as run, run.stage("load"):
        signal.raise_signal(signal.SIGINT)
    assert stop.value.code == 130


def wait_in_child(started):
    started.set()
    time.sleep(FOREVER)


def test_ending_a_forked_worker_does_not_end_the_run():
    fork = multiprocessing.get_context("fork")
    with supervised() as run:
        worker = fork.Process(target=wait_in_child, args=(started := fork.Event(),), daemon=True)
        worker.start()
        started.wait()
        worker.terminate()
        worker.join(60)
        worker.kill()
        assert worker.exitcode == -signal.SIGTERM and not run.stop_requested()


def test_it_works_off_the_main_thread():
    def work():
        with supervised() as run, run.stage("gen"):
            return run.stop_requested()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() is False


@pytest.mark.parametrize("stage", ["reward", "load"])
def test_a_stall_names_its_stage_and_line(stage):
    message = rf"(?s)stalled.*stage {stage}.*parallel\.timeout_s.*time\.sleep\(FOREVER\)"
    with (
        pytest.raises(RunError, match=message),
        supervised(timeout_s=0.5) as run,
        run.stage(stage),
        suppress(Exception),
    ):
        time.sleep(FOREVER)


def test_a_stalled_run_gets_time_to_save(monkeypatch):
    def save():
        for _ in range(5):
            time.sleep(0.1)
            saved.append(heartbeat.beat())

    saved = []
    monkeypatch.setattr(watchdog, "UNWIND_S", 0.3)
    monkeypatch.setattr(watchdog, "_exit", lambda *_: saved.clear())
    with pytest.raises(RunError, match=r"stalled.*stage reward"), supervised(timeout_s=0.5) as run:
        try:
            with run.stage("reward"):
                time.sleep(FOREVER)
        except BaseException as error:
            run.save_after(error, 1, save)
            raise
    assert len(saved) == 5


def suspend_itself():
    watchdog.LONGEST_PAUSE_S = watchdog.POLL_S
    with supervised(timeout_s=1.5) as run, run.stage("adv"):
        os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(0.3)


def test_time_spent_suspended_is_no_stall(tmp_path):
    process = start(tmp_path / "log", {}, suspend_itself)
    try:
        wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED, 120)
        time.sleep(1.6)
    finally:
        os.kill(process.pid, signal.SIGCONT)
    process.join()
    assert process.exitcode == 0, (tmp_path / "log").read_text()


@pytest.mark.parametrize(("stage", "stalls"), [("load", False), ("reward", True)])
def test_work_without_beats_counts_only_in_bulk_stages(stage, stalls, tmp_path):
    stalled = False
    try:
        with supervised(timeout_s=1) as run, run.stage(stage):
            end = time.monotonic() + 2.5
            while time.monotonic() < end:
                (tmp_path / "download").write_bytes(bytes(100_000))
    except RunError:
        stalled = True
    assert stalled == stalls


@pytest.mark.parametrize("idle", [True, False])
def test_spinning_while_the_gpu_is_busy_is_no_work(monkeypatch, idle):
    monkeypatch.setattr(torch.cuda, "default_stream", lambda _: SimpleNamespace(query=lambda: idle))
    work = watchdog._Work(torch.device("cuda"))
    monkeypatch.setattr(work, "_read", lambda: tuple(a + b for a, b in zip(work._last, (1, 1, 0), strict=True)))
    assert work.advanced() == idle


def raise_cuda_error():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.mark.parametrize(
    ("stage", "allocate", "key"),
    [
        ("update_actor", lambda: torch.empty(2**60, dtype=torch.uint8), "model.activation_checkpointing"),
        ("gen", raise_cuda_error, "rollout.kv_cache_tokens"),
        ("load", lambda: bytearray(2**60), "parallel.tp"),
    ],
)
def test_out_of_memory_names_the_innermost_stage_and_the_keys(stage, allocate, key):
    message = f"Out of memory in the stage {stage}.*{key}"
    with pytest.raises(RunError, match=message), supervised() as run, run.stage("eval"), run.stage(stage):
        allocate()


def test_the_advice_names_only_keys_that_exist():
    words = {
        word.strip(",;").partition("=")[0] for remedy in failures.MEMORY_REMEDIES.values() for word in remedy.split()
    }
    keys = [tuple(word.split(".")) for word in words if "." in word]
    assert len(keys) > 5 and all(types_at(key) for key in keys) and not types_at(("update", "nonesuch"))


def signal_one_rank():
    with open_mesh(1, 60) as mesh:
        try:
            with supervised(mesh) as run:
                for step in range(1, 5):
                    if (step, mesh.world.rank) == (2, 1):
                        signal.raise_signal(signal.SIGINT)
                    if run.stop_requested():
                        run.exit_interrupted(step, saved=True)
        except Interrupted as stop:
            return step, stop.code


def test_a_signal_to_one_rank_stops_all_at_the_same_step(ranks):
    assert ranks.run(2, signal_one_rank) == [(2, 130)] * 2


def fail_alike():
    try:
        with open_mesh(1, 60) as mesh, supervised(mesh) as run, run.stage("load"):
            time.sleep(mesh.world.rank * (supervisor.LINGER_S + 0.5))
            raise KeyError("the same everywhere")
    except KeyError as error:
        return os.getpid(), error.args


def test_an_error_on_all_ranks_is_raised_as_it_is_even_by_a_slow_one(ranks):
    assert ranks.run(2, fail_alike) == [(pid, ("the same everywhere",)) for pid in ranks.run(2, os.getpid)]


def save_if_all_can():
    saved = []
    with open_mesh(1, 60) as mesh, supervised(mesh) as run:
        run.save_after(KeyError(), 1, lambda: saved.append(1))
        with mock.patch.object(supervisor, "MEET_S", 0.1):
            run.save_after(KeyError(), 2 + mesh.world.rank, lambda: saved.append("another step on each rank"))
            if not mesh.is_main:
                mesh.world.barrier()
            run.save_after(KeyError(), 4, lambda: saved.append("the other rank has given up"))
            if mesh.is_main:
                mesh.world.barrier()
    return saved


def test_ranks_save_after_an_error_only_if_all_come_with_the_same_step(ranks):
    assert ranks.run(2, save_if_all_can) == [[1], [1]]


def one_rank_works_for_long():
    with open_mesh(1, 2) as mesh, supervised(mesh, timeout_s=2) as run, run.stage("gen"):
        for _ in range(35 * mesh.world.rank):
            time.sleep(0.1)
            heartbeat.beat()
        return mesh.world.gather_objects(mesh.world.rank)


def test_waiting_for_a_rank_that_gets_on_is_no_stall(ranks):
    assert ranks.run(2, one_rank_works_for_long) == [[0, 1]] * 2


def be_quick():
    watchdog.CATCH_UP_S = watchdog.UNWIND_S = 1.0
    folders.WAIT_FOR_WRITERS_S = 0.2


def fail_on_one_rank(failing, error, stay):
    be_quick()
    with open_mesh(1, FOREVER) as mesh:
        try:
            with supervised(mesh, FOREVER) as run, run.stage("reward"):
                if mesh.world.rank == failing:
                    raise error
                mesh.world.barrier()
        except type(error):
            while stay and mesh.store.add("left", 0) == 0:  # sockets that stay open tell the peer nothing, as in NCCL
                time.sleep(0.1)
            raise


@pytest.mark.parametrize("failing", [0, 1])
def test_a_peer_shows_the_error_of_the_rank_that_failed(failing, tmp_path):
    ends = run_apart(tmp_path, 2, fail_on_one_rank, failing, ValueError("no such answer"), False)
    assert [end.code for end in ends] == [1, 1]
    assert "RunError" not in ends[failing].output
    assert f"Rank {failing} failed in the stage reward" in ends[1 - failing].output
    assert all("ValueError: no such answer" in end.output for end in ends)


def test_a_peer_that_is_stuck_in_a_collective_is_ended(tmp_path):
    peer, _ = run_apart(tmp_path, 2, fail_on_one_rank, 1, UsageError("bad \x1b[2J row"), True)
    assert (peer.code, peer.output.strip()) == (2, r"Rank 1 failed in the stage reward: bad \x1b[2J row")


def die_on_one_rank(dying, in_collective):
    be_quick()
    with open_mesh(1, FOREVER) as mesh, supervised(mesh, FOREVER) as run, run.stage("gen"):
        mesh.world.barrier()
        if mesh.world.rank == dying:
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)
        mesh.world.barrier() if in_collective else time.sleep(FOREVER)


@pytest.mark.parametrize(("dying", "in_collective"), [(1, True), (0, False)])
def test_a_killed_rank_is_noticed(dying, in_collective, tmp_path):
    peer = run_apart(tmp_path, 2, die_on_one_rank, dying, in_collective)[1 - dying]
    assert peer.code == 1 and "RunError: Lost contact" in peer.output and "in the stage gen" in peer.output


def stall_on_one_rank():
    be_quick()
    with open_mesh(1, 2) as mesh, supervised(mesh, 2) as run:
        with run.stage("reward"):
            time.sleep(FOREVER * mesh.world.rank)
        with run.stage("adv"):
            mesh.world.barrier()


def test_a_stall_on_one_rank_ends_all(tmp_path):
    waiting, stalled = run_apart(tmp_path, 2, stall_on_one_rank)
    assert (waiting.code, stalled.code) == (1, 1)
    assert "The run has stalled" in waiting.output and "rank 1 is in the stage reward" in stalled.output


def ctrl_c_twice_in_a_collective():
    def press_twice():
        for _ in range(2):
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGINT)

    with open_mesh(1, FOREVER) as mesh, supervised(mesh, FOREVER):
        if mesh.is_main:
            threading.Thread(target=press_twice).start()
            mesh.world.barrier()
        time.sleep(FOREVER)


def test_a_second_ctrl_c_ends_a_rank_that_is_in_a_collective(tmp_path):
    pressed, _ = run_apart(tmp_path, 2, ctrl_c_twice_in_a_collective)
    assert pressed.code == 130 and "second Ctrl-C" in pressed.output


def fill_the_disk_between_collectives(target):
    def write(folder):
        if mesh.is_main:
            raise OSError(28, os.strerror(28))
        mesh.world.sum_(torch.ones(1000))

    be_quick()
    with open_mesh(1, FOREVER) as mesh, supervised(mesh, FOREVER) as run, run.stage("export"):
        folders.publish_folder(target, mesh, write)


def test_a_full_disk_is_shown_by_ranks_that_wait_inside_the_write(tmp_path):
    for end in run_apart(tmp_path, 2, fill_the_disk_between_collectives, tmp_path / "final"):
        assert end.code == 1 and "on rank 0: the disk is full" in end.output
    assert not list(tmp_path.glob("*final*"))
