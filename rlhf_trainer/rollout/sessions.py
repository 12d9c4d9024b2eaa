"""What answers the policy in one episode: its tools, its environment, or both."""

import copy
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rlhf_trainer.rollout.call_formats import Turn
from rlhf_trainer.rollout.environments import Reply, awaited, checked_opening, checked_step, describe
from rlhf_trainer.types import Message, Prompt
from rlhf_trainer.usercode import accepted_arguments


class Session:
    """No method raises, not even for sys.exit() in user code: a silent thread would look like a timeout."""

    def __init__(
        self,
        prompt: Prompt,
        environment: type | None,
        run_calls: Callable[[Turn, Any], list[Message]] | None,
        timeout_s: float,
    ) -> None:
        self.origin, self._row = prompt.origin, prompt.columns
        self._class, self._run_calls, self._timeout_s = environment, run_calls, timeout_s
        self._environment: Any = None
        self._close: Any = None
        self._of_reset: Reply | None = None  # its opening or its failure, until that is asked for
        self._closing = threading.Lock()  # never released, so that one thread closes
        self.closed = threading.Event()  # or there is nothing to close
        self.close_error: str | None = None

    def build(self) -> None:
        try:
            self._environment = self._class() if self._class else None
            self._close = getattr(self._environment, "close", None)
        except BaseException as error:
            self._of_reset = Reply(error=describe("reset", error))
        if not callable(self._close):
            self.closed.set()

    def reset(self) -> None:
        if self._environment is None or self._of_reset:
            return
        try:
            # A copy, because the samples of a group and later epochs share the row.
            columns = copy.deepcopy(accepted_arguments(self._environment.reset, self._row))
            self._of_reset = checked_opening(awaited(self._environment.reset(**columns), self._timeout_s))
        except BaseException as error:
            self._of_reset = Reply(error=describe("reset", error))

    def answer(self, message: Message | None, turn: Turn | None) -> Reply:
        """The tools answer the calls in `turn`, and otherwise the environment answers `message`.

        An opening comes first, in place of that: a turn that was drawn without it does not count.
        """
        if reply := self._of_reset:
            self._of_reset = None
            return reply
        if message is None:
            return Reply()
        try:
            if turn and self._run_calls and (results := self._run_calls(turn, self._environment)):
                return replace(checked_step((results, None, False)), from_tools=True)
            if self._environment is None:
                return Reply(done=True)
            return checked_step(awaited(self._environment.step(message), self._timeout_s))
        except BaseException as error:
            return Reply(error=describe("step", error))

    def close(self) -> None:
        """From any thread, and as often as may be."""
        if not callable(self._close):  # if it is still being built, its own thread comes here again
            self.closed.set()
        elif self._closing.acquire(blocking=False):
            try:
                awaited(self._close(), self._timeout_s)
            except BaseException as error:
                self.close_error = describe("close", error)
            self.closed.set()
