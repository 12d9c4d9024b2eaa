"""Loading and calling the functions and classes that a config names."""

import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from rlhf_trainer.errors import UsageError

_PASSED = "<python>"


def callable_name(function: Callable[..., Any]) -> str:
    inner = function.func if isinstance(function, partial) else function
    return getattr(inner, "__name__", type(inner).__name__)


class PassedFunction(str):
    """A callable that stands in a config for a name. It is written down and compared as that name."""

    function: Callable[..., Any]

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "PassedFunction":
        passed = cls(f"{_PASSED}:{callable_name(function)}")
        passed.function = function
        return passed


def load_object(reference: str, key: str) -> Any:
    """The callable named by `file.py:name` or `package.module:name`; `key` is the config key, for errors."""
    if isinstance(reference, PassedFunction):
        return reference.function
    where, _, name = reference.rpartition(":")
    if where == _PASSED:
        raise UsageError(f"{key}: {name} was passed from Python. Pass it again, or name it as file.py:{name}.")
    if not where or not name:
        raise UsageError(f"{key}: write {reference!r} as file.py:name or package.module:name.")
    if where.endswith(".py") and not Path(where).is_file():
        raise UsageError(f"{key}: there is no file {where}.")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # as under `python -m` and torchrun
    try:
        module = _import_file(Path(where).resolve()) if where.endswith(".py") else importlib.import_module(where)
    except Exception as error:
        raise UsageError(f"{key}: importing {where} failed with {type(error).__name__}: {error}") from error
    found = getattr(module, name, None)
    if not callable(found):
        own = [n for n, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise UsageError(f"{key}: {where} has no function or class {name!r}. It defines: {', '.join(own) or 'none'}.")
    return found


def accepted_arguments(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `offered` that `function` can take by keyword."""
    parameters = inspect.signature(function).parameters
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return dict(offered)
    return {name: value for name, value in offered.items() if name in parameters}


def _import_file(path: Path) -> ModuleType:
    # Named by path and content: two files may share a stem, and a file may be edited between two runs of a notebook.
    name = f"{path.stem}_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # so that it can import its neighbours
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
