"""Which parameters of a layer tensor parallelism cuts, and where: from transformers' plan, and from their names."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import nn
from transformers.pytorch_utils import Conv1D

from rlhf_trainer.models.experts import ALIGNMENT, adapter_names, as_linear, is_experts, projections
from rlhf_trainer.models.lora import adapter_parts
from rlhf_trainer.models.recurrence import is_delta_net

Side = Literal["out", "in"]
Leaf = tuple[Any, str]  # a module, and the name of one of its own parameters

_STYLES: dict[str, Side] = {"colwise": "out", "packed_colwise": "out", "rowwise": "in"}
# For models without a plan, and for the layers whose whole output transformers' plan gathers.
_USUAL: dict[Side, str] = {
    "out": "q_proj k_proj v_proj qkv_proj c_attn q_b_proj kv_b_proj query_key_value "
    "gate_proj up_proj gate_up_proj input_linear c_fc fc1 dense_h_to_4h w1 w3",
    "in": "o_proj out_proj dense c_proj down_proj output_linear fc2 dense_4h_to_h w2",
}
_FUSED_QKV, _FUSED_GATE = ("qkv_proj", "c_attn"), ("gate_up_proj", "input_linear")


class Part(NamedTuple):
    """`size` neighbouring rows or columns, which go to the ranks in `units` equal pieces."""

    kind: Literal["head", "kv_head", "neuron"]
    size: int
    units: int


class Cut(NamedTuple):
    dim: int
    parts: tuple[Part, ...]  # fused projections lie one after another


@dataclass
class Block:
    """A child of a layer whose output is a sum over the ranks. What it does not cut, every rank holds."""

    module: Any
    heads: int = 0
    kv_heads: int = 0
    cuts: dict[Leaf, Cut] = field(default_factory=dict)
    last: list[Any] = field(default_factory=list)  # the modules whose outputs are the terms of that sum
    wide_norms: dict[Any, Part] = field(default_factory=dict)  # over all heads at once

    def head_part(self, size: int, kv: bool = False) -> Part:
        return Part("kv_head", size, self.kv_heads) if kv else Part("head", size, self.heads)

    def cut_linear(self, module: Any, side: Side, *parts: Part) -> None:
        linear, down, up = adapter_parts(module)
        dim = int((side == "in") != isinstance(linear, Conv1D))  # Conv1D stores its weight transposed
        others = {(linear, "bias"): 0, (up, "weight"): 0} if side == "out" else {(down, "weight"): 1}
        self.cut({(linear, "weight"): dim, **others}, *parts)
        self.last += [linear] if side == "in" else []

    def cut(self, dims: Mapping[Leaf, int], *parts: Part) -> None:
        self.cuts |= {leaf: Cut(dim, parts) for leaf, dim in dims.items() if getattr(*leaf, None) is not None}


def plan_layer(layer: nn.Module, config: Any) -> list[Block]:
    """The blocks that can be cut. `config` is the language model's."""
    declared = {
        re.sub(r"^.*?\*\.", "", path): _STYLES[style]
        for path, style in (getattr(config, "base_model_tp_plan", None) or {}).items()
        if style in _STYLES
    }
    blocks = []
    for name, child in layer.named_children():
        linears = {module: side for path, module in _linears(child, name) if (side := _side(path, declared))}
        names = {module: path.rpartition(".")[2] for path, module in child.named_modules()}
        if is_delta_net(child):
            blocks.append(_delta_net(child))
        elif any(isinstance(module, nn.Conv1d) for module in names):
            continue  # another kind of recurrence
        elif "Attention" in type(child).__name__ and set(linears.values()) == {"out", "in"}:
            blocks.append(_attention(child, linears, names, config))
        elif any(map(is_experts, names)) or (set(linears.values()) == {"out", "in"} and _has_only_matrices(child)):
            blocks.append(_feed_forward(child, linears, names))
    return blocks


def _linears(module: Any, path: str) -> list[tuple[str, Any]]:
    if isinstance(adapter_parts(module)[0], nn.Linear | Conv1D):
        return [(path, module)]
    return [found for name, child in module.named_children() for found in _linears(child, f"{path}.{name}")]


def _side(path: str, declared: Mapping[str, Side]) -> Side | None:
    usual = (side for side, names in _USUAL.items() if path.rpartition(".")[2] in names.split())
    return declared.get(path) or next(usual, None)


def _has_only_matrices(module: nn.Module) -> bool:
    return all(parameter.dim() <= 2 for parameter in module.parameters())


def _width(module: Any, side: Side) -> int:
    linear = adapter_parts(module)[0]
    return linear.weight.shape[(side == "in") != isinstance(linear, Conv1D)]


def _attention(module: Any, linears: Mapping[Any, Side], names: Mapping[Any, str], config: Any) -> Block:
    """The numbers of heads may differ from layer to layer."""
    widths = {names[linear]: _width(linear, side) for linear, side in linears.items()}
    dim = next(filter(None, (getattr(module, name, None) for name in ("v_head_dim", "head_dim", "head_size"))), None)
    inner = next(widths[names[linear]] for linear, side in linears.items() if side == "in")
    heads = inner // dim if dim else config.num_attention_heads
    block = Block(module, heads, heads // getattr(module, "num_key_value_groups", 1))
    for linear, side in linears.items():
        size = widths[name := names[linear]]
        if name in _FUSED_QKV:
            kv = block.head_part((size - inner) // 2, kv=True)
            block.cut_linear(linear, side, block.head_part(inner), kv, kv)
        else:
            block.cut_linear(linear, side, block.head_part(size, kv=name in ("k_proj", "v_proj")))
    block.cut({(module, "sinks"): 0}, block.head_part(heads))
    for norm, name in names.items():
        if (match := re.fullmatch("([qk])_(layer)?norm", name)) and getattr(norm, "weight", None) is not None:
            part = block.head_part(len(norm.weight), kv=match[1] == "k")
            if norm.weight.dim() == 2:  # a row for each head
                block.cut({(norm, "weight"): 0}, part)
            elif part.units > 1 and part.size == widths.get(f"{match[1]}_proj"):
                block.wide_norms[norm] = part
    return block


def _delta_net(module: Any) -> Block:
    block = Block(module, module.num_v_heads, module.num_k_heads)
    key = block.head_part(module.key_dim, kv=True)
    mixed = (key, key, block.head_part(module.value_dim))
    for name, linear in _linears(module, ""):
        side: Side = "in" if name == ".out_proj" else "out"
        block.cut_linear(linear, side, *(mixed if name == ".in_proj_qkv" else [block.head_part(_width(linear, side))]))
    block.cut({(module.conv1d, "weight"): 0}, *mixed)
    block.cut({(module, "dt_bias"): 0, (module, "A_log"): 0}, block.head_part(block.heads))
    return block


def _feed_forward(module: Any, linears: Mapping[Any, Side], names: Mapping[Any, str]) -> Block:
    """Every rank has a slice of each expert, so no token travels."""
    block = Block(module)
    for linear, side in linears.items():
        count = 2 if names[linear] in _FUSED_GATE else 1
        size = _width(linear, side) // count
        block.cut_linear(linear, side, *[Part("neuron", size, size)] * count)
    for experts in filter(is_experts, names):
        first, last = projections(experts)
        size = as_linear(experts, getattr(experts, last)).shape[2]
        part = Part("neuron", size, size // ALIGNMENT if size % ALIGNMENT == 0 and size >= 512 else size)
        parts = [part]
        if experts.has_gate:
            parts = [part, part] if getattr(experts, "is_concatenated", True) else [part._replace(size=2 * size)]
        outputs, inputs = (2, 1) if experts.is_transposed else (1, 2)
        block.cut(
            {(experts, first): outputs, (experts, f"{first}_bias"): 1, (experts, adapter_names(first)[1]): 1}, *parts
        )
        block.cut({(experts, last): inputs, (experts, adapter_names(last)[0]): 2}, part)
        block.last.append(experts)
    return block
