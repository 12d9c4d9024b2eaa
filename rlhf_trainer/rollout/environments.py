"""Loading a user's environment, calling it, and checking what it answers."""

import asyncio
import functools
import inspect
import json
import math
import threading
import traceback
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlhf_trainer.data.messages import Content
from rlhf_trainer.data.rows import listing
from rlhf_trainer.errors import UsageError
from rlhf_trainer.types import Message
from rlhf_trainer.usercode import load_object

_STEP_FORM = "(messages, reward, done)"


@dataclass(frozen=True)
class Reply:
    """An environment's answer to one turn, or in `error` why there is none."""

    messages: list[Message] = field(default_factory=list)
    reward: float | None = None
    done: bool = False
    error: str | None = None
    opening: Content | None = None  # what reset returned
    from_tools: bool = False  # so the environment has not seen the turn


def load_environment(reference: str) -> type:
    found = load_object(reference, "rollout.environment")
    if not inspect.isclass(found) or not all(callable(getattr(found, name, None)) for name in ("reset", "step")):
        raise UsageError(
            f"rollout.environment: {reference} must be a class with reset(**row) and step(message) -> {_STEP_FORM}."
        )
    try:
        inspect.signature(found).bind()
    except TypeError as error:
        raise UsageError(
            f"rollout.environment: {reference} is built without arguments ({error}). Take the row's columns in reset."
        ) from error
    return found


def check_reset(environment: Any, columns: Collection[str]) -> None:
    reset = inspect.signature(environment.reset).parameters.values()
    for parameter in list(reset)[inspect.isfunction(inspect.getattr_static(environment, "reset")) :]:  # but for self
        named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if named and parameter.default is parameter.empty and parameter.name not in columns:
            raise UsageError(
                f"rollout.environment: reset needs the column {parameter.name!r}, and the data has {listing(columns)}. "
                "Rename the argument, or give it a default."
            )


def awaited(result: Any, timeout_s: float) -> Any:
    """The result of a plain or async call. Blocks, so it is for an episode's own thread."""
    if not inspect.isawaitable(result):
        return result
    with _LOOP_LOCK:
        loop = _event_loop()
    return asyncio.run_coroutine_threadsafe(asyncio.wait_for(result, timeout_s), loop).result()


_LOOP_LOCK = threading.Lock()


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    # One for the process: users keep clients and semaphores in their modules, and those belong to one loop.
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="environments", daemon=True).start()
    return loop


class _BadAnswer(Exception):
    pass


def checked_opening(answer: Any) -> Reply | None:
    if answer is None:
        return None
    opening = _copied(answer) if isinstance(answer, str) else _messages(answer, "reset")
    return Reply(opening=opening) if opening else None


def checked_step(answer: Any) -> Reply:
    if not isinstance(answer, tuple | list) or len(answer) != 3:
        raise _BadAnswer(f"step returned {answer!r:.80} instead of {_STEP_FORM}")
    messages, reward, done = answer
    messages = _messages(messages, "step")
    if reward is not None and not (hasattr(reward, "__float__") and math.isfinite(float(reward))):
        raise _BadAnswer(f"step returned the reward {reward!r:.80}; it must be a finite number or None")
    return Reply(messages, None if reward is None else float(reward), bool(done))


def _messages(messages: Any, method: str) -> list[Message]:
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    elif isinstance(messages, dict):
        messages = [messages]
    elif messages is None:
        messages = []
    if not isinstance(messages, list | tuple) or not all(map(_is_message, messages)):
        raise _BadAnswer(
            f"{method} returned the messages {messages!r:.80}; each needs a role and a content, both text, "
            "or the observation may be a single string"
        )
    return _copied(messages)


def _copied(value: Any) -> Any:
    """Through JSON: the copy goes to other ranks, and the environment may go on changing its own."""
    text = json.dumps(value, default=str, ensure_ascii=False)
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # no tokenizer takes a lone surrogate
    return json.loads(text)


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and isinstance(item.get("role"), str) and isinstance(item.get("content"), str)


def describe(method: str, error: BaseException) -> str:
    if isinstance(error, _BadAnswer):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = "" if Path(frame.filename).parent == Path(__file__).parent else f" ({frame.filename}, line {frame.lineno})"
    return f"{method} raised {type(error).__name__}: {error}{where}"
