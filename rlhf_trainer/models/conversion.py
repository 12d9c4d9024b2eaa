"""From the tensors in a model's files to those of its modules, without reading any of them before it is sliced."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from rlhf_trainer.models.files import Stored

_Collected = Mapping[str, Sequence[Stored]]  # by the pattern that their names match
_STACKING = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])
_AVERAGED_ROWS = 4096  # at a time


def by_model_key(model: Any, stored: Mapping[str, Stored]) -> tuple[dict[str, Stored], set[str]]:
    """By the keys of the model's state, under transformers' own rules. Also the stored names that have no place."""
    stored, keys = _dequantized(stored), model.state_dict()
    renamings, converters = _by_kind(get_model_conversion_mapping(model))
    found, unused = {}, set()
    collected: dict[str, dict[str, list[Stored]]] = defaultdict(lambda: defaultdict(list))
    for name in sorted(stored, key=dot_natural_key):
        key, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, keys)
        if key not in keys:
            key, pattern = rename_source_key(name, [], [], model.base_model_prefix, keys)
        if key not in keys:
            unused.add(name)
        elif pattern is None:
            found[key] = stored[name]
        else:
            collected[key][pattern].append(stored[name])
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    for key, parts in collected.items():
        converter = by_pattern[next(iter(parts))]
        if [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations] in _STACKING:
            found[key] = _Stacked([parts[pattern] for pattern in converter.source_patterns if pattern in parts])
        else:
            convert = partial(_convert, model, converter, key, parts)
            found |= {name: _Converted(convert, name, tensor.shape) for name, tensor in convert(meta=True).items()}
    return found, unused


def store_as(model: Any, names: Iterable[str]) -> None:
    """Make `model` save its tensors in the form of files with these names, as it would had it loaded them."""
    transforms, keys = get_model_conversion_mapping(model), model.state_dict()
    for name in names:
        rename_source_key(name, *_by_kind(transforms), model.base_model_prefix, keys)
    model._weight_conversions = [each for each in transforms if each.was_used()]


def _by_kind(transforms: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    return renamings, [each for each in transforms if isinstance(each, WeightConverter)]


def _slices(index: Any, shape: Sequence[int]) -> list[slice]:
    given = () if index is ... else index if isinstance(index, tuple) else (index,)
    whole = (*given, *[slice(None)] * (len(shape) - len(given)))
    return [slice(*part.indices(size)[:2]) for part, size in zip(whole, shape, strict=True)]


@dataclass(frozen=True)
class _Stacked:
    """Experts that are stored one by one. Their gate and up projections are two `parts`, one above the other."""

    parts: Sequence[Sequence[Stored]]

    @property
    def shape(self) -> tuple[int, ...]:
        rows = sum(part[0].shape[0] for part in self.parts)
        return min(map(len, self.parts)), rows, *self.parts[0][0].shape[1:]

    def __getitem__(self, index: Any) -> Tensor:
        experts, rows, *rest = _slices(index, self.shape)
        blocks, first = [], 0
        for part in self.parts:
            own = slice(max(rows.start - first, 0), min(rows.stop - first, part[0].shape[0]))
            if own.start < own.stop:
                blocks.append(torch.stack([expert[own, *rest] for expert in part[experts]]))
            first += part[0].shape[0]
        return torch.cat(blocks, 1)


@dataclass(frozen=True)
class _Converted:
    """Any other conversion is left to transformers, and reads the whole of this one tensor."""

    convert: Any
    key: str
    shape: tuple[int, ...]

    def __getitem__(self, index: Any) -> Tensor:
        return self.convert(meta=False)[self.key][index]


def _convert(model: Any, converter: Any, key: str, parts: _Collected, meta: bool) -> dict[str, Tensor]:
    converter = deepcopy(converter)
    for pattern, sources in parts.items():
        for source in sources:
            tensor = torch.empty(source.shape, device="meta") if meta else source[...]
            converter.add_tensor(key, key, pattern, partial(torch.as_tensor, tensor))
    results = converter.convert(key, model=model, config=model.config)
    return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}


@dataclass(frozen=True)
class _Mxfp4:
    """gpt-oss's experts: blocks of 32 four-bit values, each with a power of two as its scale."""

    blocks: Stored  # [experts, outputs, inputs / 32, 16]
    scales: Stored

    @property
    def shape(self) -> tuple[int, ...]:
        experts, outputs, blocks, width = self.blocks.shape
        return experts, 2 * blocks * width, outputs

    def __getitem__(self, index: Any) -> Tensor:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        experts, inputs, outputs = _slices(index, self.shape)
        each = ((slice(expert, expert + 1), outputs) for expert in range(experts.start, experts.stop))
        return torch.cat([convert_moe_packed_tensors(self.blocks[own], self.scales[own])[:, inputs] for own in each])


def _dequantized(stored: Mapping[str, Stored]) -> dict[str, Stored]:
    result = dict(stored)
    for name in (name.removesuffix("_blocks") for name in stored if name.endswith("_blocks")):
        if f"{name}_scales" in stored:
            result[name] = _Mxfp4(result.pop(f"{name}_blocks"), result.pop(f"{name}_scales"))
    return result


@dataclass(frozen=True)
class Grown:
    """An embedding or a head with rows for added tokens. As the mean of the others, they disturb the model least."""

    stored: Stored
    shape: tuple[int, ...]

    @cached_property
    def _mean(self) -> Tensor:
        rows = self.stored.shape[0]
        blocks = (self.stored[start : min(start + _AVERAGED_ROWS, rows)] for start in range(0, rows, _AVERAGED_ROWS))
        return (torch.stack([block.double().sum(0) for block in blocks]).sum(0) / rows).float()

    def __getitem__(self, index: Any) -> Tensor:
        rows, *rest = _slices(index, self.shape)
        old = self.stored.shape[0]
        parts = [self.stored[rows.start : min(rows.stop, old), *rest].float()] if rows.start < old else []
        added = rows.stop - max(rows.start, old)
        return torch.cat(parts + [self._mean[None, *rest] for _ in range(added)])
