"""LoRA adapters: peft's on linear layers, and our own on experts."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from rlhf_trainer.errors import UsageError
from rlhf_trainer.models.experts import adapter_names, as_linear, is_experts, projections

_ADAPTER = "default"


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    targets: Literal["all-linear"] | list[str]
    experts: bool = True  # False for a checkpoint that has no adapters on its experts


def add_adapters(body: nn.Module, lora: Lora) -> Any:
    """Freeze `body` and add empty adapters to it. Returns peft's config."""
    import peft

    linears = {path: module for path, module in body.named_modules() if isinstance(module, nn.Linear | Conv1D)}
    names = sorted({path.rpartition(".")[2] for path in linears})
    wanted = names if lora.targets == "all-linear" else lora.targets
    targets = [target for target in wanted if any(_names(target, path) for path in linears)]
    reached = set(targets)
    for path, module in body.named_modules():
        for name in projections(module) if lora.experts and is_experts(module) else ():
            names += [] if name in names else [name]
            if (used := _targets_of(f"{path}.{name}", wanted)) or lora.targets == "all-linear":
                _adapt_experts(module, name, lora)
                reached |= used
    for target in (target for target in wanted if target not in reached):
        raise UsageError(f"model.lora.targets: the model has no linear layer {target!r}. It has: {', '.join(names)}.")
    transposed = any(isinstance(module, Conv1D) for module in linears.values())
    config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets, fan_in_fan_out=transposed)
    if targets:  # given the model itself, peft would wrap the experts too, and compute each one's whole change
        peft.inject_adapter_in_model(config, nn.ModuleDict({"body": body}), _ADAPTER, low_cpu_mem_usage=True)
    for name, parameter in body.named_parameters():
        parameter.requires_grad_(is_adapter(name))
    return config


def _names(target: str, path: str) -> bool:
    return f".{path}".endswith(f".{target}")


def _targets_of(projection: str, targets: list[str]) -> set[str]:
    """The experts' gate and up projections are one tensor, which both names together also reach."""
    halves = {"gate_proj", "up_proj"} if projection.endswith(".gate_up_proj") else set()
    return {target for target in targets if _names(target, projection)} | (halves if halves <= set(targets) else set())


def _adapt_experts(experts: Any, projection: str, lora: Lora) -> None:
    count, outputs, inputs = as_linear(experts, getattr(experts, projection)).shape
    for name, shape in zip(adapter_names(projection), ((lora.rank, inputs), (outputs, lora.rank)), strict=True):
        experts.register_parameter(name, nn.Parameter(torch.empty(count, *shape, device="meta")))
    experts.adapter_scale = lora.alpha / lora.rank


def adapter_parts(module: Any) -> tuple[Any, Any, Any]:
    """A layer's own linear map, and its adapter's two, or None for those."""
    if not hasattr(module, "base_layer"):
        return module, None, None
    return module.base_layer, module.lora_A[_ADAPTER], module.lora_B[_ADAPTER]


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def base_name(name: str) -> str:
    """A parameter's name as it is without adapters."""
    return name.replace(".base_layer.", ".")


def stored_name(name: str) -> str:
    """An adapter parameter's name as peft stores it."""
    return name.replace(f".{_ADAPTER}.", ".")


@contextmanager
def adapters_off(network: nn.Module) -> Iterator[None]:
    # Scaling by zero keeps the order of module calls, on which the sharded backends prefetch.
    scales = {module: module.adapter_scale for module in network.modules() if is_experts(module)}
    try:
        for layer in _adapted(network):
            layer.set_scale(_ADAPTER, 0.0)
        for experts in scales:
            vars(experts)["adapter_scale"] = 0.0
        yield
    finally:
        for layer in _adapted(network):
            layer.set_scale(_ADAPTER, 1.0)
        for experts, scale in scales.items():
            vars(experts)["adapter_scale"] = scale


def _adapted(network: nn.Module) -> list[Any]:
    return [module for module in network.modules() if hasattr(module, "base_layer")]
