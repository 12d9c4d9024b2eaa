"""Threads that end a rank which cannot end itself: it has stalled, or waits for a rank that has failed."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import psutil
import torch

from rlhf_trainer.parallel.mesh import Mesh
from rlhf_trainer.supervision import heartbeat
from rlhf_trainer.supervision.countdown import LONGEST_PAUSE_S
from rlhf_trainer.supervision.failures import Failure, SharedStatus, during
from rlhf_trainer.supervision.signals import Signals

POLL_S = 0.25
CATCH_UP_S = 20.0  # for a slower rank to meet the same error by itself
UNWIND_S = 5.0  # for the run's thread to leave through its `finally` blocks
BULK_STAGES = ("load", "checkpoint", "export")  # library calls that may work for long without a beat


class Watchdog:
    """Watches the thread that enters it. `verdict` is set once the run has to end."""

    def __init__(
        self,
        mesh: Mesh,
        timeout_s: float,
        status: SharedStatus | None,
        signals: Signals,
        stage: Callable[[], str | None],
    ) -> None:
        self.verdict: Failure | None = None
        self.heard: Failure | None = None
        self._mesh = mesh
        self._timeout_s = timeout_s
        self._status = status
        self._signals = signals
        self._stage = stage
        self._end_at = self._others_beat = 0.0
        self._done = threading.Event()
        self._waking = threading.Lock()

    def __enter__(self) -> "Watchdog":
        self._watched = threading.get_ident()
        heartbeat.beat()
        # Two threads, since a call to the store blocks when the store's host has vanished.
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        self._listener = threading.Thread(target=self._listen, name="watchdog-store", daemon=True)
        self._listener.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._waking:  # no signal of ours may arrive after the handlers are restored
            self._done.set()
        self._listener.join(UNWIND_S)

    def withdraw_verdict(self) -> None:
        """The run's thread has left what it was stuck in, and needs time to save. It is watched as before."""
        heartbeat.beat()
        self.verdict = None

    def _watch(self) -> None:
        work, polled, idle_s = _Work(self._mesh.device), time.monotonic(), 0.0
        while not self._done.wait(POLL_S):
            if work.advanced() and self._stage() in BULK_STAGES:
                heartbeat.beat()
            now, arrived = time.monotonic(), self._signals.arrived()
            # Time spent suspended is no part of a stall.
            idle_s = min(idle_s + min(now - polled, LONGEST_PAUSE_S), now - max(heartbeat.last, self._others_beat))
            polled = now
            if arrived.count(signal.SIGINT) > 1:
                if not self._done.wait(1.0):  # the handler raises KeyboardInterrupt, if it gets to run
                    _exit("Ended by a second Ctrl-C.", 128 + signal.SIGINT)
            elif idle_s > self._timeout_s:
                self._end(self._stall())
            elif self.heard and (now > self._end_at or arrived):
                self._end(self.heard)

    def _listen(self) -> None:
        beat, progress = 0.0, 0
        while self._status is not None and not self._done.wait(POLL_S):
            try:
                made, beat = heartbeat.last != beat, heartbeat.last
                if progress != (progress := self._status.progress(made)):
                    self._others_beat = time.monotonic()
                failure, patience = self._status.first_failure(), CATCH_UP_S
            except RuntimeError:
                message = f"Lost contact with the first host {during(self._stage())}. Run the same command to resume."
                failure, patience = Failure(0, message), 1.0
            if failure:
                self._end_at = time.monotonic() + patience
                self.heard = failure
                return

    def _stall(self) -> Failure:
        frame = sys._current_frames().get(self._watched)
        rank = self._mesh.world.rank
        return Failure(
            rank,
            f"The run has stalled: nothing got done for {self._timeout_s:g} s, and rank {rank} is "
            f"{during(self._stage())}. If that much time is needed, raise parallel.timeout_s. It was at:\n"
            + "".join(traceback.format_stack(frame, limit=8)).rstrip(),
        )

    def _end(self, failure: Failure) -> None:
        with self._waking:
            if self._done.is_set():
                return
            self.verdict = failure
            self._signals.wake_main_thread()
        if not self._done.wait(UNWIND_S) and self.verdict:
            _exit(failure.message, 2 if failure.bad_input else 1)


class _Work:
    """Whether this process computes or moves data, as a download or a tokenizer does and a deadlock does not."""

    def __init__(self, device: torch.device) -> None:
        self._process, self._device = psutil.Process(), device
        self._last = self._read()

    def advanced(self) -> bool:
        before, self._last = self._last, self._read()
        seconds, cpu_seconds, moved = (new - old for new, old in zip(self._last, before, strict=True))
        return (cpu_seconds > 0.2 * seconds and not self._device_busy()) or moved > 100_000 * seconds

    def _device_busy(self) -> bool:
        """A process that waits for its GPU, as in a collective that hangs, keeps a core spinning."""
        with suppress(RuntimeError):  # a fault of the device, which the run's own thread reports
            return self._device.type == "cuda" and not torch.cuda.default_stream(self._device).query()
        return True

    def _read(self) -> tuple[float, float, float]:
        moved = 0
        with suppress(AttributeError, OSError, ValueError, psutil.Error):  # not every system counts them
            counters = self._process.io_counters()
            moved = counters.read_chars + counters.write_chars + counters.read_bytes
        return time.monotonic(), time.process_time(), moved


def _exit(message: str, code: int) -> NoReturn:
    # Not through sys.stderr, whose lock the stuck thread may hold.
    with suppress(OSError):
        os.write(2, f"\n{_printable(message)}\n".encode(errors="replace"))
    os._exit(code)


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
