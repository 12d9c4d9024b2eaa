"""RMS normalisation in fewer passes over the activations than transformers' own, and with fewer of them kept."""

from inspect import unwrap
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm


def same_code(ours: Any, theirs: Any) -> bool:
    """Most models have a copy of Llama's code. Others, such as Gemma's, differ in more than the name."""
    first, second = (getattr(unwrap(function), "__code__", None) for function in (ours, theirs))
    return all(getattr(first, part, None) == getattr(second, part) for part in ("co_code", "co_names", "co_consts"))


def is_plain_rms_norm(module: nn.Module) -> bool:
    return same_code(type(module).forward, LlamaRMSNorm.forward)


def rms_norm(module: Any, hidden: Tensor) -> Tensor:
    weight, eps = module.weight, module.variance_epsilon
    if hidden.is_cpu and hidden.dtype == torch.float32 and torch.is_grad_enabled():
        return _RmsNorm.apply(hidden, weight, eps)
    return F.rms_norm(hidden, weight.shape, weight, eps)


class _RmsNorm(torch.autograd.Function):
    """torch has no fused kernel for the CPU, but layer norm's backward pass lacks only one term."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = hidden.square().mean(-1, keepdim=True).add_(eps).rsqrt_()
        ctx.save_for_backward(hidden, weight, scale)
        return (hidden * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight, scale = ctx.saved_tensors
        wanted, no_mean = [True, ctx.needs_input_grad[1], False], torch.zeros_like(scale)
        d_hidden, d_weight, _ = torch.ops.aten.native_layer_norm_backward(
            upstream, hidden, weight.shape, no_mean, scale, weight, None, wanted
        )
        centring = (upstream @ weight)[..., None].mul_(scale).div_(len(weight))  # which layer norm took away
        return d_hidden.add_(centring), d_weight, None
