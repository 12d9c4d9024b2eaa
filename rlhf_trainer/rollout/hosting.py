"""The threads on which episodes' environments live, from their building to their closing."""

import copy
import logging
import sys
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

from rlhf_trainer.errors import RunError
from rlhf_trainer.rollout.call_formats import Turn
from rlhf_trainer.rollout.environments import Reply
from rlhf_trainer.rollout.sessions import Session
from rlhf_trainer.supervision import heartbeat
from rlhf_trainer.supervision.countdown import Countdown
from rlhf_trainer.tracking.text import printable
from rlhf_trainer.types import Message

_log = logging.getLogger(__name__)

_IDLE_WAIT_S = 0.2
# For a call that is under way to return before `close` is called beside it. A second Ctrl-C leaves the process 1 s.
_GRACE_S, _SHORT_GRACE_S = 3.0, 0.25


class _Host:
    """One episode's thread."""

    def __init__(self, name: str, session: Session, answered: Callable[[Reply, Countdown], None]) -> None:
        self.session, self._answered = session, answered
        self.inbox: SimpleQueue[tuple[Message | None, Turn | None, Countdown] | None] = SimpleQueue()
        self._released = False
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def release(self) -> None:
        self._released = True
        self.inbox.put(None)

    def close_if_stuck(self, grace_s: float) -> None:
        """From another thread, since a plain call cannot be cancelled. Closing is often what ends it."""
        timer = threading.Timer(grace_s, self.session.close)
        timer.daemon = True
        timer.start()

    def _serve(self) -> None:
        self.session.build()
        if not self._released:
            self.session.reset()
        while (asked := self.inbox.get()) is not None and not self._released:
            message, turn, limit = asked
            self._answered(self.session.answer(message, turn), limit)
        self.session.close()


class EnvironmentPool:
    """An environment for each episode, each on a thread of its own. Any thread may close it.

    A fixed pool would let slow episodes queue up the others, and would move an environment between threads, which
    sqlite connections and the like forbid. The threads are daemons, so that one that hangs cannot keep the run alive.
    """

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._hosts: dict[int, _Host] = {}
        self._replies: SimpleQueue[tuple[int, Reply]] = SimpleQueue()
        self._deadlines: dict[int, Countdown] = {}
        self._adding, self._closed = threading.Lock(), False

    def open(self, episode: int, session: Session) -> None:
        """Build and reset its environment in the background."""

        def answered(reply: Reply, limit: Countdown) -> None:
            # Late is late even if a long prefill kept the main thread from noticing.
            self._replies.put((episode, self._too_slow() if limit.expired() else reply))

        with self._adding:
            self._check_open()
            self._hosts[episode] = _Host(f"episode-{episode}", session, answered)

    def ask(self, episode: int, message: Message | None, turn: Turn | None) -> None:
        """`poll` will give what `Session.answer` returns."""
        self._deadlines[episode] = limit = Countdown(self._timeout_s)
        self._hosts[episode].inbox.put((copy.copy(message), turn, limit))

    def poll(self, *, wait: bool) -> dict[int, Reply]:
        """The turns that were answered or ran out of time. With `wait`, sleeps a moment if there is none."""
        self._check_open()
        replies: dict[int, Reply] = {}
        try:
            while True:
                episode, reply = self._replies.get(block=wait and not replies, timeout=_IDLE_WAIT_S)
                if self._deadlines.pop(episode, None) is not None:  # else it came after its deadline
                    replies[episode] = reply
        except Empty:
            late = [episode for episode, limit in self._deadlines.items() if limit.expired()]
        for episode in late:
            del self._deadlines[episode]
            replies[episode] = self._too_slow()
            self.release(episode)
            self._hosts[episode].close_if_stuck(_SHORT_GRACE_S)
        return replies

    def release(self, episode: int) -> None:
        self._hosts[episode].release()

    def stop(self) -> None:
        """Releases every episode, and makes the thread that plays them fail."""
        with self._adding:
            self._closed = True
        for host in self._hosts.values():
            host.release()

    def close(self) -> None:
        """Returns when every environment is closed, or after the time limit."""
        self.stop()
        grace_s = _GRACE_S if isinstance(sys.exception(), Exception | None) else _SHORT_GRACE_S
        for host in self._unclosed_after(grace_s):
            host.close_if_stuck(0)
        late = self._unclosed_after(self._timeout_s)
        # No failure, since the episodes are over and their rewards are in.
        if failed := [host.session for host in self._hosts.values() if host.session.close_error or host in late]:
            why = failed[0].close_error or f"close took longer than reward.timeout_s ({self._timeout_s:g} s)"
            counted = f"{len(failed)} of {len(self._hosts)} environments may not be closed"
            _log.warning("%s", printable(f"{counted}, first that of {failed[0].origin}: {why}."))

    def _unclosed_after(self, seconds: float) -> list[_Host]:
        end = time.monotonic() + seconds
        for host in self._hosts.values():
            while (left := end - time.monotonic()) > 0 and not host.session.closed.wait(min(left, _IDLE_WAIT_S)):
                heartbeat.beat()
        return [host for host in self._hosts.values() if not host.session.closed.is_set()]

    def _check_open(self) -> None:
        if self._closed:
            raise RunError("The run has ended.")

    def _too_slow(self) -> Reply:
        return Reply(error=f"a turn took longer than reward.timeout_s ({self._timeout_s:g} s)")
