"""A transformers base model with one of our heads: the module that backends shard and call."""

import math
import re
from collections.abc import Callable, Sequence
from contextvars import copy_context
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers.activations import NewGELUActivation
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from rlhf_trainer.errors import UsageError
from rlhf_trainer.kernels.many_rows import take_over_products
from rlhf_trainer.kernels.paths import PORTABLE, FastPaths
from rlhf_trainer.models.architecture import decoder_of, empty_model, find_logit_transform, path_of, repeated_layers
from rlhf_trainer.models.attention import IMPLEMENTATION, PackedAttention
from rlhf_trainer.models.context import ContextShare
from rlhf_trainer.models.dispatch import spread_experts
from rlhf_trainer.models.experts import take_over_experts
from rlhf_trainer.models.flash import FlashAttention
from rlhf_trainer.models.heads import LMHead, Objective, Outputs, ScoreHead, both_heads
from rlhf_trainer.models.lora import add_adapters, base_name
from rlhf_trainer.models.norms import is_plain_rms_norm, rms_norm
from rlhf_trainer.models.passes import Attend, Pass, current
from rlhf_trainer.models.recurrence import PackedRecurrence, is_delta_net, take_over_delta_net
from rlhf_trainer.models.sharding import Shards, shard_body, vocabulary_shard
from rlhf_trainer.models.spec import ModelSpec
from rlhf_trainer.models.stages import StageEnd, keep_stage, stage_spans
from rlhf_trainer.packing import PackedBatch, Segment
from rlhf_trainer.parallel.mesh import Axis
from rlhf_trainer.parallel.shards import Shard, Span
from rlhf_trainer.parallel.vocab import Vocabulary

Reader = Callable[[str, Shard], Tensor]  # a parameter's name and a part of it -> the values
Observer = Callable[[PackedBatch, dict[int, Tensor]], None]  # this rank's tokens, and their experts in its layers

_ALONE = Axis()


class ShardedModule(nn.Module):
    """A module whose parameters start empty, to be filled one layer at a time with this rank's shards."""

    body: Any
    shards: dict[str, Shard]  # by name, because the backends replace the parameter objects
    spread: Sequence[nn.Module] = ()  # the modules of experts that expert parallelism has spread over the ranks

    def describe_shards(self, split: Shards, axis: Axis) -> None:
        self.shards = {}
        for name, parameter in self.named_parameters():
            path, _, leaf = name.rpartition(".")
            whole = Shard.whole(parameter.shape, owned=axis.rank == 0)
            self.shards[name] = split.get((self.get_submodule(path), leaf), whole)

    def layers(self) -> list[nn.Module]:
        """The repeated blocks: the units in which parameters are gathered and activations recomputed."""
        return repeated_layers(self.body)

    def spread_names(self) -> set[str]:
        spread = {parameter for module in self.spread for parameter in module.parameters()}
        return {name for name, parameter in self.named_parameters() if parameter in spread}

    def assign(self, within: nn.Module, make: Callable[[str, nn.Parameter], nn.Parameter]) -> None:
        """Replace each parameter under `within` by `make(name, parameter)`. Tied parameters stay tied."""
        names = {parameter: name for name, parameter in self.named_parameters()}
        made: dict[nn.Parameter, nn.Parameter] = {}
        for module in within.modules():
            for leaf, parameter in list(module.named_parameters(recurse=False)):
                if parameter not in made:
                    made[parameter] = make(names[parameter], parameter)
                module._parameters[leaf] = made[parameter]

    def fill(self, within: nn.Module, read: Reader, device: torch.device, dtype: torch.dtype) -> None:
        """Read what is still empty under `within`: trained parameters in float32, the others in `dtype`."""

        def make(name: str, parameter: nn.Parameter) -> nn.Parameter:
            if not parameter.is_meta:
                return parameter
            values = read(name, self.shards[name]).to(device, torch.float32 if parameter.requires_grad else dtype)
            return nn.Parameter(values, parameter.requires_grad)

        self.assign(within, make)
        if within is self:
            stored = self.stored_buffers()
            for path, module in self.named_modules():
                for leaf, buffer in list(module.named_buffers(recurse=False)):
                    name = f"{path}.{leaf}"
                    module._buffers[leaf] = (read(name, stored[name]) if name in stored else buffer).to(device)

    def stored_buffers(self) -> dict[str, Shard]:
        """Those that the model's files hold, such as a router's bias. Every rank has them whole."""
        return {
            f"{path}.{leaf}": Shard.whole(buffer.shape)
            for path, module in self.named_modules()
            for leaf, buffer in module.named_buffers(recurse=False)
            if leaf not in module._non_persistent_buffers_set
        }


class Network(ShardedModule):
    """Of a multimodal model, the language model alone. It stays in eval mode for good, which turns dropout off."""

    def __init__(
        self,
        spec: ModelSpec,
        tp: Axis | None = None,
        fast: FastPaths = PORTABLE,
        *,
        sequence: bool = False,
        recompute: bool = False,
        cp: Axis = _ALONE,
        ep: Axis = _ALONE,
        pp: Axis = _ALONE,
    ) -> None:
        super().__init__()
        tp = tp or Axis()
        self.spec = spec
        self.packed_attention: Callable[[Sequence[Segment], torch.device], Attend]
        self.packed_attention = FlashAttention if fast.flash_attention else PackedAttention
        self._cp, self.token_multiple = cp, cp.size * (tp.size if sequence else 1)
        self.reports = cp.rank == 0 and pp.rank == pp.size - 1  # of the ranks that share a micro-batch, one does
        model = _empty_model(spec)
        self.body = decoder_of(model)
        self.paths = {"body": path_of(self.body, model), "head": path_of(model.get_output_embeddings(), model)}
        self.tied = any(key == f"{self.paths['head']}.weight" for key in model.all_tied_weights_keys)
        if fast.layer_kernels:
            from rlhf_trainer.models.fusion import fuse_layers

            fuse_layers(self.body, spec.abilities.packing)
        if fast.many_rows:
            take_over_products(self.body)
        self.experts = take_over_experts(self.body)
        self.head = _make_head(model, spec, tp, fast, self.tied)
        embedding = model.get_input_embeddings()
        if self.head.weight is embedding.weight and type(embedding) is nn.Embedding and tp.size == pp.size == 1:
            embedding.forward = partial(_embed_tied, embedding)  # type: ignore[method-assign]
        self.lora_config = add_adapters(self.body, spec.lora) if spec.lora else None
        if spec.lora and isinstance(self.head, LMHead):
            self.head.requires_grad_(False)
        self._freeze(spec.frozen)
        self.value_head = ScoreHead(self.head.weight.shape[1], 1) if spec.shares_critic else None
        if not spec.trained:
            self.requires_grad_(False)
        self.spread = self.experts if ep.size > 1 else []
        split = spread_experts(self.spread, ep, tp)
        split |= shard_body(self.body, spec, tp, sequence, split) if tp.size > 1 else {}
        if isinstance(self.head, LMHead):
            split |= {(self.head, leaf): vocabulary_shard(p.shape, tp) for leaf, p in self.head.named_parameters()}
        self.describe_shards(split, tp)
        self._own_layers = slice(None)
        self.active_sizes = self._active_sizes(tp)
        if pp.size > 1:  # `shards` goes on listing every stage's parameters
            span = self.stage_spans(pp.size)[pp.rank]
            keep_stage(self.body, self.head, span, pp)
            self._own_layers = slice(*span)
        for layer in self.layers() if recompute else ():
            layer.forward = partial(_recomputed, layer.forward)
        self.eval()

    def key(self, name: str) -> str:
        """What transformers calls this parameter or buffer in the whole model."""
        part, _, path = base_name(name).partition(".")
        return f"score.{path}" if part == "head" and self.spec.head == "score" else f"{self.paths[part]}.{path}"

    def layers(self) -> list[nn.Module]:
        """This stage's."""
        return super().layers()[self._own_layers]

    def stage_spans(self, stages: int) -> list[Span]:
        (body, head), layers = self.active_sizes, len(super().layers())
        return stage_spans(layers, stages, head * layers / body)

    def shape_between_layers(self, batch: PackedBatch) -> tuple[int, int, int]:
        return 1, len(batch.ids) // self.token_multiple, self.spec.text_config.hidden_size

    def forward(
        self, batch: PackedBatch, objective: Objective, observe: Observer | None = None, received: Tensor | None = None
    ) -> tuple[Outputs | None, Tensor]:
        """The statistics of the batch's action tokens, and their share of the loss.

        A pipeline's stage goes on from what it `received`. All but the last return None, and their hidden states.
        """
        if not self.spec.abilities.packing:
            hidden = self._padded_hidden_states(batch.ids, [segment.length for segment in batch.segments])
            return self._heads(hidden, batch, objective)
        device = batch.ids.device
        recur = PackedRecurrence(batch.segments, device) if self.spec.is_recurrent else None
        running = Pass(self.packed_attention(batch.segments, device), recur, received=received)
        if share := ContextShare(batch, self._cp) if self._cp.size > 1 else None:
            batch, objective, running = share.batch, share.objective(objective), share.across_ranks(running)
        running.replayed = batch.routes if self.spec.replay_routing else None
        try:
            hidden = self.hidden_states(batch.ids, batch.positions, running)
        except StageEnd as end:  # a frozen stage takes its turns in the backward pass too
            return None, end.hidden if end.hidden.requires_grad else end.hidden.detach().requires_grad_()
        finally:
            if observe and running.chosen:
                observe(batch, running.chosen)
        outputs, loss = self._heads(hidden, batch, objective)
        return share.join(outputs) if share else outputs, loss

    def hidden_states(self, ids: Tensor, positions: Tensor, running: Pass) -> Tensor:
        token = current.set(running)
        try:
            output = self.body(input_ids=ids[None], position_ids=positions[None], use_cache=False)
        finally:
            current.reset(token)
        return output.last_hidden_state.squeeze(0)

    def _heads(self, hidden: Tensor, batch: PackedBatch, objective: Objective) -> tuple[Outputs, Tensor]:
        inputs = hidden.index_select(0, batch.readers), batch, objective
        return self.head(*inputs) if self.value_head is None else both_heads(self.head, self.value_head, *inputs)

    def _active_sizes(self, tp: Axis) -> tuple[float, float]:
        """A tensor-parallel rank's share of the weights that a token is multiplied by: in all layers, and the head."""
        shapes = {parameter: self.shards[name].shape for name, parameter in self.named_parameters()}
        sizes = {p: math.prod(shape) * (len(shape) > 1) / tp.size for p, shape in shapes.items()}
        used = {p: self.spec.experts_per_token / module.count for module in self.experts for p in module.parameters()}
        in_layers = dict.fromkeys(parameter for layer in self.layers() for parameter in layer.parameters())
        return sum(sizes[p] * used.get(p, 1) for p in in_layers), sizes[self.head.weight]

    def _freeze(self, patterns: Sequence[str]) -> None:
        keys = {self.key(name): parameter for name, parameter in self.named_parameters(remove_duplicate=False)}
        for pattern in patterns:
            if not (matched := [key for key in keys if fnmatchcase(key, pattern)]):
                kinds = dict.fromkeys(re.sub(r"\.\d+\.", ".*.", key) for key in keys)
                raise UsageError(f"model.freeze: no parameter matches {pattern!r}. The model has: {', '.join(kinds)}.")
            for key in matched:
                keys[key].requires_grad_(False)
        if patterns and not any(parameter.requires_grad for parameter in keys.values()):
            raise UsageError("model.freeze leaves nothing to train. Remove a pattern, or make one narrower.")

    def _padded_hidden_states(self, ids: Tensor, lengths: list[int]) -> Tensor:
        """A row for each sample, padded on the right, which a causal model needs no mask for."""
        rows = pad_sequence(list(ids.split(lengths)), batch_first=True)
        output = self.body(input_ids=F.pad(rows, (0, -rows.shape[1] % self.token_multiple)), use_cache=False)
        return torch.cat([row[:n] for row, n in zip(output.last_hidden_state, lengths, strict=True)])


def transformers_attention(spec: ModelSpec) -> str | None:
    """Which of transformers' own attention functions to use; its default one would ignore soft-capping."""
    return "eager" if getattr(spec.text_config, "attn_logit_softcapping", None) else None


def describe_vocabulary(spec: ModelSpec, size: int, tp: Axis, fast: FastPaths = PORTABLE) -> Vocabulary:
    scale, softcap = find_logit_transform(spec.hf_config)
    start = vocabulary_shard(torch.Size([size]), tp).spans[0][0][0]
    return Vocabulary(tp, size, start, scale, softcap, fast)


def _empty_model(spec: ModelSpec) -> Any:
    attention = IMPLEMENTATION if spec.abilities.packing else transformers_attention(spec)
    try:
        model = empty_model(spec.hf_config, spec.trust_remote_code, attn_implementation=attention)
    except ValueError as error:
        raise UsageError(f"{spec.name} is not a causal language model: {str(error).splitlines()[0]}") from error
    for module in list(decoder_of(model).modules()):
        for name, child in module.named_children():
            if isinstance(child, NewGELUActivation):  # the same function in one kernel instead of eight
                setattr(module, name, nn.GELU(approximate="tanh"))
        if is_plain_rms_norm(module):
            module.forward = partial(rms_norm, module)
        elif is_delta_net(module) and spec.abilities.packing:
            take_over_delta_net(module)
        elif getattr(module, "rope_type", None) == "longrope":
            _fix_frequencies(module, spec.long_rope)
    return model


def _fix_frequencies(rotary: Any, long: bool) -> None:
    """transformers picks them by the longest sequence in the batch, so a log-prob would depend on its neighbours."""
    length = rotary.config.rope_parameters["original_max_position_embeddings"] + long
    rotary.inv_freq = ROPE_INIT_FUNCTIONS["longrope"](rotary.config, None, seq_len=length)[0]
    rotary.rope_type = "default"


def _make_head(model: Any, spec: ModelSpec, tp: Axis, fast: FastPaths, tied: bool) -> LMHead | ScoreHead:
    linear = model.get_output_embeddings()
    if spec.head == "score":
        return ScoreHead(linear.weight.shape[1], spec.outputs)
    head = LMHead(linear.weight, linear.bias, describe_vocabulary(spec, len(linear.weight), tp, fast))
    if tied:
        head.weight = model.get_input_embeddings().weight
    return head


def _embed_tied(embedding: nn.Embedding, ids: Tensor) -> Tensor:
    """A sparse gradient is added to the head's dense one, which spares a CPU a second buffer of that size."""
    sparse = ids.is_cpu and embedding.weight.dtype == torch.float32
    return F.embedding(ids, embedding.weight, embedding.padding_idx, sparse=sparse)


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # The backward pass comes after `current` is reset.
    return checkpoint(copy_context().run, forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
