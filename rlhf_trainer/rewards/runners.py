"""Calling user code under a time limit.

Scorers time themselves with `signal.alarm`, which needs a main thread, and a thread that hangs cannot be stopped.
So user code runs on the main thread of a forked worker, which can be killed, or else on the trainer's own.
"""

import gc
import multiprocessing.util
import os
import pickle
import random
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.context import ForkContext, ForkProcess
from typing import Any, NoReturn

import pebble
import psutil

from rlhf_trainer.rewards.outcomes import CallFailed, NoAnswer, Outcome
from rlhf_trainer.supervision.countdown import Countdown
from rlhf_trainer.supervision.output import Output
from rlhf_trainer.supervision.signals import STOP_SIGNALS
from rlhf_trainer.types import Trajectory


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' class that reward schedules read."""

    global_step: int  # steps finished
    max_steps: int | None


Score = Callable[[list[Trajectory], TrainerState], list[Outcome]]  # raises CallFailed

_TICK_S = 0.1


def describe(error: BaseException) -> str:
    if isinstance(error, CallFailed):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    text = f"raised {type(error).__name__}: {error} ({own[-1].filename}, line {own[-1].lineno})"
    if "forked subprocess" in str(error):
        text += "; a function that uses the GPU needs in_process: true"
    return text


def too_slow(timeout_s: float) -> NoAnswer:
    return NoAnswer(f"gave no answer within reward.timeout_s ({timeout_s:g} s)")


class Worker:
    """Runs `score` in a process that lasts from call to call, and is replaced if it hangs or dies.

    The pebble pool lives in a fork server, itself forked before any weights load. A pool in the trainer would fork its
    replacements from there, which copies the weights and can crash on what the other threads hold.
    """

    def __init__(self, score: Score, timeout_s: float) -> None:
        self._lock = threading.Lock()
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            server = _fork(lambda: _serve(theirs, score, timeout_s))
        self.close = weakref.finalize(self, _end_server, server, os.getpid())

    def __call__(self, samples: list[Trajectory], state: TrainerState) -> list[Outcome]:
        with self._lock:
            try:
                self._pipe.send_bytes(pickle.dumps((samples, state)))  # bytes, which the server only passes on
                reply = self._pipe.recv()
            except (EOFError, OSError):
                raise CallFailed("lost the process that starts its workers") from None
        if isinstance(reply, CallFailed):
            raise reply
        return reply


class _ForkOnce(ForkContext):
    """Lets a pool start one worker.

    pebble would replace it from one of its own threads. Such a fork destroys the main thread's thread-locals, which
    are the trainer's, and can crash on them.
    """

    _forked = False

    def Process(self, **arguments: Any) -> ForkProcess:  # type: ignore[override]
        if self._forked:
            raise OSError  # which breaks the pool
        self._forked = True
        return ForkProcess(**arguments)


_score: Score  # set in the fork server and inherited by its workers, since closures cannot be pickled


def _serve(trainer: Connection, score: Score, timeout_s: float) -> NoReturn:
    global _score
    _score, seeded, server = score, random.getstate(), os.getpid()
    multiprocessing.current_process().daemon = False  # a daemon may start no process

    def prepare() -> None:
        _detach(server, seeded)
        multiprocessing.util.Finalize(None, _kill, [os.getpid()], exitpriority=0)  # what it started goes with it

    # A new pool for each worker: one that dies or stops reading between calls breaks its pool for good.
    while True:
        with pebble.ProcessPool(1, initializer=prepare, context=_ForkOnce()) as pool:
            pid = pool.schedule(os.getpid).result()
            (worker,) = (child for child in multiprocessing.active_children() if child.pid == pid)
            try:
                while True:
                    call = pool.schedule(_call, [trainer.recv_bytes(), timeout_s])
                    # pebble's own time limit starts only once the call is read, and it overlooks an exit code of 0.
                    limit = Countdown(timeout_s)
                    while wait([call], _TICK_S).not_done and worker.is_alive() and not limit.expired():
                        pass
                    trainer.send(call.result(0))
            except (TimeoutError, pebble.ProcessExpired, RuntimeError):
                code = worker.exitcode
                ended = CallFailed(f"ended its process (exit code {code})")
                trainer.send(too_slow(timeout_s) if code is None else ended)
            finally:
                pool.stop()
                _kill(pid)


def _call(request: bytes, timeout_s: float) -> list[Outcome] | CallFailed:
    # Ends an orphan that spins without releasing the GIL, which its watching thread cannot.
    signal.setitimer(signal.ITIMER_VIRTUAL, min((timeout_s + 1) * (os.cpu_count() or 1), 1e8))
    try:
        return _score(*pickle.loads(request))
    except BaseException as error:
        return CallFailed(describe(error))
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _fork(work: Callable[[], NoReturn]) -> int:
    parent, seeded = os.getpid(), random.getstate()
    collecting = gc.isenabled()
    gc.disable()
    if (pid := os.fork()) == 0:
        try:
            gc.freeze()  # collecting the trainer's garbage, such as a process group, would abort the worker
            gc.enable()
            _detach(parent, seeded)
            work()
        finally:
            os._exit(1)
    if collecting:
        gc.enable()
    return pid


def _detach(parent: int, seeded: tuple[Any, ...]) -> None:
    """Drop what a worker must not share with the trainer, and end it when its parent ends."""
    random.setstate(seeded)  # a fork reseeds, which would undo the user's seed
    os.setsid()  # its own group, so that one signal also ends what it starts
    signal.set_wakeup_fd(-1)
    _on_stop_signals(lambda *_: None)  # a scheduler's warning reaches every process, and the step must still finish
    os.register_at_fork(after_in_child=lambda: _on_stop_signals(signal.SIG_DFL))
    # The inherited streams may be locked by a thread that no longer exists.
    sys.stdout, sys.stderr = (Output(os.fdopen(fd, "w", buffering=1, closefd=False)) for fd in (1, 2))
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP's pool does not survive a fork

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(2 * _TICK_S)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def _on_stop_signals(handler: Any) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, handler)


def _kill(pid: int) -> None:
    for kill in (os.killpg, os.kill):  # it may not have its own group yet
        with suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)


def _end_server(pid: int, parent: int) -> None:
    if os.getpid() == parent:  # other workers inherit this finalizer
        with suppress(psutil.Error, ChildProcessError):
            for process in (pid, *(worker.pid for worker in psutil.Process(pid).children())):
                _kill(process)
            os.waitpid(pid, 0)


class _Expired(KeyboardInterrupt):
    """Passes through `except Exception`, and through an event loop."""


class MainThread:
    """Runs `score` here, where it can use the GPU and the caller's objects; a signal interrupts it when time is up."""

    def __init__(self, score: Score, timeout_s: float, beat: Callable[[], None]) -> None:
        self._score, self._timeout_s, self._beat = score, timeout_s, beat

    def __call__(self, samples: list[Trajectory], state: TrainerState) -> list[Outcome]:
        running, expired, done = True, False, threading.Event()
        limit = Countdown(self._timeout_s)

        def interrupt(*_: object) -> None:
            nonlocal expired
            if not limit.expired():
                self._beat()
            elif running:
                expired = True
                raise _Expired

        def watch() -> None:
            while not done.wait(_TICK_S):
                if not limit.expired():
                    self._beat()
                else:  # again and again, in case it is caught
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)

        # SIGALRM is the user's. The thread ends a wait; the CPU timer ends code that keeps the GIL, such as a regex.
        previous = {number: signal.signal(number, interrupt) for number in (signal.SIGURG, signal.SIGVTALRM)}
        signal.setitimer(signal.ITIMER_VIRTUAL, _TICK_S, _TICK_S)
        threading.Thread(target=watch, daemon=True).start()
        try:
            try:
                outcomes = self._score(samples, state)
            finally:
                running = False
        except BaseException as error:
            if expired:
                raise too_slow(self._timeout_s) from None
            if isinstance(error, KeyboardInterrupt):
                raise
            raise CallFailed(describe(error)) from error
        finally:
            done.set()
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            for number, handler in previous.items():  # a signal still on its way must not end the process
                signal.signal(number, handler or signal.SIG_IGN)
        if limit.expired():  # it may have caught the interruption and returned 0
            raise too_slow(self._timeout_s)
        return outcomes
