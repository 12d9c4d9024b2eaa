"""The tools of a run, and their answers to a turn's calls."""

import inspect
import json
import re
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

from rlhf_trainer.errors import UsageError
from rlhf_trainer.rollout.call_formats import Turn
from rlhf_trainer.rollout.call_parser import Call, CallParser
from rlhf_trainer.rollout.environments import awaited
from rlhf_trainer.types import Message
from rlhf_trainer.usercode import load_object

_CALL_FORM = '{"name": ..., "arguments": {...}}'
_CALL_ID = re.compile("[A-Za-z0-9]{9}")  # Mistral's templates repeat a call's id with its result, and take no other


class Tools:
    """The functions, and their schemas."""

    def __init__(self, references: Sequence[str], environment: type | None, timeout_s: float) -> None:
        from transformers.utils import get_json_schema

        self._timeout_s = timeout_s
        self._functions: dict[str, Callable[..., Any] | str] = {}  # a text names a method of the episode's environment
        self.schemas: list[dict[str, Any]] = []
        for reference in references:
            function, method = _load(reference, environment)
            try:
                schema = get_json_schema(function)
            except Exception as error:  # its exception classes are not public
                raise UsageError(
                    f"rollout.tools: cannot describe {reference} to the model ({error}). Give it type hints and a "
                    "docstring with an 'Args:' section that has a line for each parameter."
                ) from error
            name = schema["function"]["name"]
            if name in self._functions:
                raise UsageError(f"rollout.tools: two tools are called {name}. Rename one.")
            self._functions[name] = method or function
            self.schemas.append(schema)

    @property
    def names(self) -> list[str]:
        return list(self._functions)

    def answer_turn(self, parser: CallParser, allowed: Sequence[str], turn: Turn, environment: Any) -> list[Message]:
        """A result for each call. Mistakes are the policy's to see and learn from, so they are results too."""
        form = f"JSON of the form {_CALL_FORM}" if parser.reads_json else "complete, and in the form that was described"
        broken = {"role": "tool", "content": f"Error: a tool call must be {form}."}
        return [self._answer(call, allowed, environment) if call else broken for call in parser.calls(turn)]

    def _answer(self, call: Call, allowed: Sequence[str], environment: Any) -> Message:
        if call.name not in allowed:
            return {"role": "tool", "content": f"Error: no such tool. The tools are: {', '.join(allowed)}."}
        try:
            arguments = call.arguments
            if isinstance(arguments, str):  # as OpenAI's API writes them
                arguments = json.loads(arguments)
            if not isinstance(arguments, dict):
                raise TypeError("the arguments must be a JSON object")
            tool = self._functions[call.name]
            function = getattr(environment, tool) if isinstance(tool, str) else tool
            result = awaited(function(**arguments), self._timeout_s)
            content = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        except Exception as error:
            content = f"Error: {type(error).__name__}: {error}"
        message = {"role": "tool", "name": call.name, "content": content}
        return message | {"tool_call_id": str(call.id)} if _CALL_ID.fullmatch(str(call.id)) else message


def _load(reference: str, environment: type | None) -> tuple[Callable[..., Any], str | None]:
    """The function to describe, and for `file.py:Class.method` the method's name."""
    if "." not in reference.rpartition(":")[2] or ":" not in reference:
        return load_object(reference, "rollout.tools"), None
    owner, _, name = reference.rpartition(".")
    found = load_object(owner, "rollout.tools")
    if environment is None or found not in environment.__mro__:
        raise UsageError(f"rollout.tools: {reference} is a method. Set rollout.environment to its class, {owner}.")
    if name in ("reset", "step", "close") or not callable(method := getattr(environment, name, None)):
        raise UsageError(f"rollout.tools: {reference} must name a method of {owner} other than reset, step and close.")
    takes_self = inspect.isfunction(inspect.getattr_static(environment, name))
    return MethodType(method, environment) if takes_self else method, name
