"""Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.5, over packed samples."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from rlhf_trainer.models.attention import key_tokens
from rlhf_trainer.models.passes import current
from rlhf_trainer.packing import Segment, upload

_CHUNK = 64  # tokens; the delta rule pads to a multiple of this


def is_delta_net(module: nn.Module) -> bool:
    projects = hasattr(module, "in_proj_qkvz") or hasattr(module, "in_proj_z")
    return projects and type(module).__name__.endswith("GatedDeltaNet")


def take_over_delta_net(module: Any) -> None:
    """transformers' own forward would carry the state from one packed sample into the next."""
    module.forward = partial(_delta_net, module)
    module.conv1d.forward = partial(_convolve, module.conv1d)


def _delta_net(module: Any, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    """Numbers of heads come from the shapes, which tensor parallelism has cut."""
    running, x, dk, dv = current.get(), hidden_states.squeeze(0), module.head_k_dim, module.head_v_dim
    assert running.recur is not None
    group = module.num_v_heads // module.num_k_heads
    if hasattr(module, "in_proj_qkvz"):  # one key head's rows after another's
        sizes = [dk, dk, group * dv, group * dv]
        *parts, gate = module.in_proj_qkvz(x).view(len(x), -1, sum(sizes)).split(sizes, -1)
        mixed = torch.cat([part.flatten(1) for part in parts], 1)
        b, a = (part.flatten(1) for part in module.in_proj_ba(x).view(len(x), -1, 2 * group).chunk(2, -1))
    else:
        mixed, gate, b, a = module.in_proj_qkv(x), module.in_proj_z(x), module.in_proj_b(x), module.in_proj_a(x)
    windows = running.recur.windows(next(running.calls), mixed, module.conv_kernel_size)
    mixed, heads = ACT2FN[module.activation](module.conv1d(windows)), b.shape[1]
    query, key, value = mixed.split([heads // group * dk, heads // group * dk, heads * dv], 1)
    query, key = (part.unflatten(1, (-1, dk)).repeat_interleave(group, 1) for part in (query, key))
    decay = -module.A_log.float().exp() * F.softplus(a.float() + module.dt_bias)
    output = running.recur.scan(next(running.calls), query, key, value.unflatten(1, (-1, dv)), decay, b.sigmoid())
    return module.out_proj(module.norm(output.reshape(-1, dv), gate.reshape(-1, dv)).view(1, len(x), -1))


def _convolve(convolution: Any, windows: Tensor) -> Tensor:
    return (windows * convolution.weight.squeeze(1).T).sum(1)


def delta_step_(state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    """One token for each row of `state`, which is [rows, heads, key, value] in float32."""
    query, key = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query.float(), key.float()))
    state *= decay.exp()[..., None, None]
    change = (value - (key[..., None, :] @ state).squeeze(-2)) * beta[..., None]
    state.addcmul_(key[..., None], change[..., None, :])
    return ((query[..., None, :] @ state).squeeze(-2) * query.shape[-1] ** -0.5).to(value.dtype)


class PackedRecurrence:
    """A segment starts from the state in which its prefix ended, or from none."""

    def __init__(
        self, segments: Sequence[Segment], device: torch.device, keep: Callable[[int, Tensor], None] | None = None
    ) -> None:
        """`keep` gets each layer's state after each segment."""
        self._segments, self._device, self._keep = segments, device, keep
        self._blank = sum(segment.length for segment in segments)  # the index of a row of zeros
        self._windows: dict[int, Tensor] = {}
        buckets = defaultdict(list)  # prefixes first, and lengths within a factor of two
        for segment in segments:
            buckets[segment.prefix_length > 0, ((segment.length - 1) // _CHUNK).bit_length()].append(segment)
        self._buckets = [bucket for _, bucket in sorted(buckets.items())]
        self._rows = []
        for bucket in self._buckets:
            own = [torch.arange(segment.start, segment.start + segment.length) for segment in bucket]
            self._rows.append(nn.utils.rnn.pad_sequence(own, batch_first=True, padding_value=self._blank))
        tokens = torch.cat([rows.flatten() for rows in self._rows])
        self._tokens, self._outputs = upload(tokens, device), upload(tokens.argsort()[: self._blank], device)

    def windows(self, layer: int, x: Tensor, width: int) -> Tensor:
        if width not in self._windows:
            each = (
                F.pad(key_tokens(segment), (width - 1, 0), value=self._blank).unfold(0, width, 1)[-segment.length :]
                for segment in self._segments
            )
            self._windows[width] = upload(torch.cat(list(each)).flatten(), self._device)
        windows = _with_blank(x).index_select(0, self._windows[width]).unflatten(0, (-1, width))
        if self._keep:
            self._keep(layer, windows[[segment.start + segment.length - 1 for segment in self._segments]])
        return windows

    def scan(self, layer: int, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        # On a GPU, transformers hands this to flash-linear-attention where that is installed.
        from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule as delta_rule

        # Padding neither decays the state nor writes to it.
        sizes = [rows.numel() for rows in self._rows]
        inputs = (_with_blank(x).index_select(0, self._tokens).split(sizes) for x in (query, key, value, decay, beta))
        outputs = []
        states: dict[int, Tensor] = {}
        for bucket, *parts in zip(self._buckets, *inputs, strict=True):
            q, k, v, g, b = (part.unflatten(0, (len(bucket), -1)) for part in parts)
            first = torch.stack([states[s.prefix_start] for s in bucket]) if bucket[0].prefix_length else None
            output, last = delta_rule(
                q, k, v, g=g, beta=b, initial_state=first, output_final_state=True, use_qk_l2norm_in_kernel=True
            )
            outputs.append(output.flatten(0, 1))
            states |= {segment.start: state for segment, state in zip(bucket, last.unbind(), strict=True)}
        if self._keep:
            self._keep(layer, torch.stack([states[segment.start] for segment in self._segments]))
        return torch.cat(outputs).index_select(0, self._outputs)


def _with_blank(x: Tensor) -> Tensor:
    return torch.cat([x, torch.zeros_like(x[:1])])
