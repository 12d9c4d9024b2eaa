"""The files of a model's folder or hub repository."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, Protocol

from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file, has_file

from rlhf_trainer.errors import UsageError, require_extra

SCORE_FILE = "score.safetensors"  # the score head of an architecture that transformers has no classifier for
ADAPTER_CONFIG = "adapter_config.json"
# In transformers' order of preference.
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_SMALL_TENSOR, _VALUES_AN_OPENING = 2**21, 2**23


class _LastFile:
    """Opening a file parses its header, which lists thousands of experts. Small tensors therefore share an opening."""

    def __init__(self) -> None:
        self._path, self._values = "", 0
        self._file: Any = None

    def open(self, path: str, values: int) -> Any:
        if path != self._path or self._values > _VALUES_AN_OPENING:
            self._file, self._path, self._values = safe_open(path, "pt"), path, 0
        self._values += values
        return self._file


@dataclass(frozen=True)
class InFile:
    """A tensor in a safetensors file, which is read only where it is sliced."""

    path: str
    key: str
    shape: tuple[int, ...]
    last: _LastFile

    def __getitem__(self, index: Any) -> Tensor:
        if (values := math.prod(self.shape)) <= _SMALL_TENSOR:
            return self.last.open(self.path, values).get_slice(self.key)[index].clone()
        # Opened anew each time, so that the file's pages do not pile up in this process.
        with safe_open(self.path, "pt") as file:
            return file.get_slice(self.key)[index]


class Stored(Protocol):
    """A tensor, or something that gives one where it is sliced."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, index: Any, /) -> Tensor: ...


def find_file(name: str, filename: str, *, download: bool = True) -> str | None:
    return cached_file(name, filename, local_files_only=not download, _raise_exceptions_for_missing_entries=False)


@contextmanager
def reading_weights(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, UnpicklingError, EOFError, RuntimeError, json.JSONDecodeError) as error:
        raise UsageError(f"Cannot read the weights of {name}: {error}") from error


def stored_tensors(name: str) -> dict[str, Stored]:
    """Every tensor in the weights files of `name`. Those of an adapter's folder are the adapter's own."""
    stored: dict[str, Stored] = {}
    last = _LastFile()
    with reading_weights(name):
        for path in _weights_files(name):
            if path.endswith(".bin"):  # mapped into memory, and never run as code
                stored |= {key: value for key, value in load_state_dict(path).items() if isinstance(value, Tensor)}
                continue
            with safe_open(path, "pt") as file:
                shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
            stored |= {key: InFile(path, key, shape, last) for key, shape in shapes.items()}
    return stored


def base_of(name: str) -> str:
    """The model that `name` is a peft adapter for, or else `name` itself."""
    try:
        if any(find_file(name, filename, download=False) for filename in _WEIGHTS):  # this spares asking the hub
            return name
        path = find_file(name, ADAPTER_CONFIG)
        if path is None or any(has_file(name, filename) for filename in _WEIGHTS):
            return name
    except OSError:  # whoever goes on to read the model says what is wrong with the name
        return name
    try:
        adapter = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON ({error}). Fix it, or fetch the adapter again.") from error
    method, task = adapter.get("peft_type"), adapter.get("task_type") or "CAUSAL_LM"
    if (method, task) != ("LORA", "CAUSAL_LM"):
        raise UsageError(
            f"{name} is a {method} adapter for {task}, and only LORA adapters for CAUSAL_LM are read here. "
            "Merge it into its base model with peft's merge_and_unload(), and name the result."
        )
    require_extra("peft", "lora", f"The adapter {name}")
    base = adapter.get("base_model_name_or_path")
    with suppress(OSError):
        if base and find_file(base, "config.json"):
            return base
    raise UsageError(
        f"{name} is an adapter, and no whole model is found at its base_model_name_or_path, {base}. "
        f"Correct that in {path}."
    )


def tokenizer_of(name: str) -> str:
    """Where the tokenizer of `name` is: an adapter may come without one."""
    base = base_of(name)
    return name if base == name or find_file(name, "tokenizer_config.json") else base


def processor_template(name: str) -> str | None:
    """Some multimodal models keep their chat template only in their processor's file, which no tokenizer reads."""
    try:
        path = find_file(name, "chat_template.json")
        return json.loads(Path(path).read_bytes())["chat_template"] if path else None
    except OSError:  # the hub cannot be reached
        return None
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"chat_template.json of {name} holds no template. Set model.chat_template.") from error


def _weights_files(name: str) -> list[str]:
    main = next(filter(None, (find_file(name, filename) for filename in _WEIGHTS + _ADAPTER_WEIGHTS)), None)
    paths = [main]
    if main and main.endswith(".json"):
        paths = [
            cached_file(name, file) for file in sorted(set(json.loads(Path(main).read_bytes())["weight_map"].values()))
        ]
    return [path for path in (*paths, find_file(name, SCORE_FILE)) if path]
