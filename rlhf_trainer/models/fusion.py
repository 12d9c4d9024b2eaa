"""Puts fused kernels in place of the parts of transformers' layers that are known to compute the same."""

from collections.abc import Callable
from functools import cache, partial
from inspect import signature, unwrap
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
from transformers.integrations.moe import _default_apply_gate
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaMLP, apply_rotary_pos_emb
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention

from rlhf_trainer.kernels.gates import Gate
from rlhf_trainer.kernels.norms import normalize
from rlhf_trainer.models.norms import same_code

_ROPE = "apply_rotary_pos_emb"


def fuse_layers(body: nn.Module, packed: bool) -> None:
    """RoPE is fused only in a `packed` model, whose batch is one row."""
    norms = {module for module in body.modules() if _fuse_norm(module)}
    module: Any
    for module in body.modules():
        forward = unwrap(type(module).forward)
        if "forward" in vars(module):  # already ours
            continue
        if same_code(forward, LlamaDecoderLayer.forward) and module.post_attention_layernorm in norms:
            module.forward = partial(_layer, module)
        elif same_code(forward, LlamaMLP.forward) and (gate := _fused_gate(module.act_fn)):
            module.forward = partial(_mlp, module, gate)
        elif getattr(type(module), "_apply_gate", None) is _default_apply_gate and (gate := _fused_gate(module.act_fn)):
            module._apply_gate = lambda both, gate=gate: gate(*both.chunk(2, dim=-1))
        elif packed and _ROPE in forward.__code__.co_names and _is_plain_rope(rope := forward.__globals__.get(_ROPE)):
            if same_code(forward, Qwen3Attention.forward) and {module.q_norm, module.k_norm} <= norms:
                module.forward = partial(_rotate_in_norms, module, _with_rope(forward, lambda q, k, *_: (q, k)))
            else:
                module.forward = partial(_with_rope(forward, partial(_rotate, rope)), module)


def _noise(*shape: int) -> Tensor:
    return 3 * torch.arange(1.0, 1 + torch.Size(shape).numel()).sin().view(shape)


def _agrees(compute: Callable[[], Any], expected: Any) -> bool:
    try:
        torch.testing.assert_close(compute(), expected)
    except Exception:  # it takes other arguments, or computes something else
        return False
    return True


def _fuse_norm(module: Any) -> bool:
    """Told by what it computes, since many models spell it in their own way. Gemma's adds 1 to its weight."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not isinstance(eps, float) or list(module.state_dict()) != ["weight"] or module.weight.dim() != 1:
        return False
    if len(signature(type(module).forward).parameters) != 2:
        return False
    weight, rows = _noise(len(module.weight)).cos(), _noise(2, len(module.weight)) * torch.tensor([[1.0], [eps**0.5]])
    own = cache(lambda: functional_call(module, {"weight": weight}, rows))
    for offset in (0.0, 1.0):
        if _agrees(own, F.rms_norm(rows, weight.shape, weight + offset, eps)):
            module.forward, module.rotation = partial(_norm, module, eps, offset), None
            return True
    return False


def _norm(module: Any, eps: float, offset: float, hidden: Tensor, residual: Tensor | None = None) -> Any:
    if hidden.dim() == 4 and hidden.stride(1) < hidden.stride(2):  # the heads come first, but only in name
        return _norm(module, eps, offset, hidden.transpose(1, 2)).transpose(1, 2)
    normed, total = normalize(hidden, module.weight, eps, offset, residual=residual, rotation=module.rotation)
    return normed if total is None else (normed, total)


def _layer(layer: Any, hidden_states: Tensor, **options: Any) -> Tensor:
    attended, _ = layer.self_attn(hidden_states=layer.input_layernorm(hidden_states), **options)
    normed, hidden = layer.post_attention_layernorm(attended, hidden_states)
    return hidden + layer.mlp(normed)


def _fused_gate(activation: Any) -> Callable[[Tensor, Tensor], Tensor] | None:
    x = _noise(16)
    for gelu, expected in ((False, F.silu(x)), (True, F.gelu(x, approximate="tanh"))):
        if _agrees(lambda: activation(x), expected):
            return lambda gate, up, gelu=gelu: Gate.apply(gate, up, gelu)  # type: ignore[misc]
    return None


def _mlp(mlp: Any, gate: Callable[[Tensor, Tensor], Tensor], hidden: Tensor) -> Tensor:
    return mlp.down_proj(gate(mlp.gate_proj(hidden), mlp.up_proj(hidden)))


@cache
def _is_plain_rope(rope: Any) -> bool:
    inputs = (*_noise(2, 1, 2, 3, 8), *_noise(2, 1, 3, 8).cos())
    return _agrees(lambda: rope(*inputs), apply_rotary_pos_emb(*inputs))


def _with_rope(forward: Any, rope: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of the function that calls ours. Other models of the process keep transformers' own."""
    names = forward.__globals__ | {_ROPE: rope}
    copy = FunctionType(forward.__code__, names, argdefs=forward.__defaults__, closure=forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


def _rotate(plain: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *more: Any, **options: Any) -> Any:
    if more or options or cos.shape != (len(query), *query.shape[2:]):  # such as a part of each head
        return plain(query, key, cos, sin, *more, **options)
    return tuple(normalize(x.transpose(1, 2), None, rotation=(cos, sin))[0].transpose(1, 2) for x in (query, key))


def _rotate_in_norms(module: Any, forward: Any, *args: Any, position_embeddings: Any, **options: Any) -> Any:
    module.q_norm.rotation = module.k_norm.rotation = position_embeddings
    try:
        return forward(module, *args, position_embeddings=position_embeddings, **options)
    finally:
        module.q_norm.rotation = module.k_norm.rotation = None
