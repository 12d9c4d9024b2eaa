"""A small model with every kind of layer that a large one has, in which each feature matters within a few tokens."""

import re
from contextlib import suppress
from copy import deepcopy
from typing import Any

import torch
from torch import nn

from rlhf_trainer.models.architecture import LOGIT_CAPS, decoder_of, empty_model, is_wrapper, repeated_layers
from rlhf_trainer.models.spec import EXPERTS_PER_TOKEN, head_dim_of

VOCABULARY = 263
_HEADS, _HEAD_DIM = 4, 32
_OF_A_HEAD = r"(?!mamba_).*(head_dim|head_size|rotary_dim|kv_channels)"
_MOST_PARAMETERS = 10**8
_SHALLOW = 8  # layers
_DEPTH = r"depth|(num|n)_(hidden_)?(layers?|blocks)|encoder_layers"
# The most that a setting may be, by its name.
_LIMITS = {
    r".*vocab_size.*": VOCABULARY,
    r".*_token_id|.*_index": 2,
    r".*(intermediate_size|intermediate_dim|ffn_dim|ffn_hidden_size|n_inner|d_ff|dff|mlp_dim).*|.*lora_rank": 24,
    r"(moe_)?(num|n)_(local_|routed_)?experts": 8,
    "|".join([*EXPERTS_PER_TOKEN, "n_group", "n_groups", "mamba_n_groups", "num_expert_group", "index_num_heads"]): 2,
    r"topk_group|first_k_dense_replace": 1,
    r"(sliding_|attention_)?window(_size)?|.*chunk_size|index_topk|floor_scale|linear_num_heads": 4,
    r"index_n_heads": 32,  # with few, their rectified scores would tie at zero
    r".*(d_state|state_size)|hidden_size_per_layer_input": 8,
    r"attn_logit_softcapping|swiglu_limit|clip_qkv": 1.0,
    "|".join(LOGIT_CAPS): 2.0,
}
# What the proof's samples need, even if the model itself has less.
_FIXED = {"vocab_size": VOCABULARY} | dict.fromkeys(("max_position_embeddings", "n_positions", "max_seq_len"), 512)


def shrink(hf_config: Any, trust_remote_code: bool = False, *, real_heads: bool = False) -> Any:
    """The miniature's config. With `real_heads`, a head is as wide as in the model, which matters to a kernel."""
    config = deepcopy(hf_config)
    text = config.get_text_config()
    for part in (getattr(config, name, None) for name in config.sub_configs):
        if part is not None and part is not text:  # a tower, which never runs
            vars(part).update(dict.fromkeys(_depths(part), 1))
    _narrow(text, real_heads)
    lists = list(_by_layer(text))
    kinds = _layer_kinds(config, lists, trust_remote_code)
    needed = [kinds.index(kind) + 1 for kind in kinds]
    early = max([2, *needed[: len(needed) // 2]])  # what only the last layers have, a shallower model ends in too
    for depth in sorted(each for each in {early, 2 * early, max([2, *needed])} if each < len(kinds)):
        with suppress(Exception):  # some count their layers in ways of their own
            _keep_layers((shallow := deepcopy(config)).get_text_config(), depth)
            if set(_layer_kinds(shallow, lists, trust_remote_code)) >= set(kinds):
                return shallow
    return config


def random_model(config: Any, trust_remote_code: bool = False, seed: int = 0) -> Any:
    """On transformers' plainest code. Its own first weights, such as zero biases, would hide mistakes."""
    model = empty_model(config, trust_remote_code, attn_implementation="eager", experts_implementation="eager")
    used = nn.ModuleList([decoder_of(model), model.get_output_embeddings()] if is_wrapper(config) else [model])
    if sum(parameter.numel() for parameter in used.parameters()) > _MOST_PARAMETERS:
        raise NotImplementedError("it stays too large")
    generator = torch.Generator().manual_seed(seed)
    # Smaller norm weights keep a deep miniature from magnifying rounding.
    gain = min(_SHALLOW / max(len(repeated_layers(decoder_of(model))), 1), 1) ** 0.5
    for module in used.modules():
        for name, parameter in module.named_parameters(recurse=False):
            values = torch.randn(parameter.shape, generator=generator)
            if parameter.dim() > 1:
                values *= parameter.shape[-1] ** -0.5
            else:
                values = (0.3 * values + (name == "weight")) * gain
            module._parameters[name] = nn.Parameter(values)
        for name, buffer in module.named_buffers(recurse=False):
            if name.endswith("bias") and buffer.dim() == 1 and buffer.is_floating_point():  # a router's
                buffer += 0.1 * torch.randn(buffer.shape, generator=generator)
    model.tie_weights()
    return model.eval()


def _narrow(config: Any, real_heads: bool) -> None:
    overrides = _take_overrides(config)
    hidden, heads = config.hidden_size, getattr(config, "num_attention_heads", None)
    narrower, thinner, counts = min(hidden, 128), 1, {}
    if heads and not real_heads and head_dim_of(config) % _HEAD_DIM == 0:
        thinner = head_dim_of(config) // _HEAD_DIM
    if heads:
        kv_heads, few = getattr(config, "num_key_value_heads", None) or heads, min(heads, _HEADS)
        grouped = few if kv_heads == heads else min(kv_heads, 2 - few % 2)
        counts = {"num_attention_heads": few, "num_key_value_heads": grouped}
        if heads * head_dim_of(config) == hidden:
            narrower = few * head_dim_of(config) // thinner
    if key_heads := getattr(config, "linear_num_key_heads", None):
        counts |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2 * config.linear_num_value_heads // key_heads}
    inner = getattr(config, "mamba_d_ssm", None) or hidden * vars(config).get(
        "mamba_expand", vars(config).get("expand", 0)
    )

    def narrowed(name: str, value: Any) -> Any:
        if name in _FIXED and isinstance(value, int) and value > 0:
            return _FIXED[name]
        if (
            inner
            and isinstance(value, int)
            and (name in ("mamba_n_heads", "n_mamba_heads", "num_heads") or value == inner)
        ):
            return value * narrower // hidden  # a state-space layer's width is a multiple of the model's
        for pattern, limit in _LIMITS.items():
            if re.fullmatch(pattern, name):
                return _at_most(value, limit)
        if re.fullmatch(_OF_A_HEAD, name) and isinstance(value, int):
            return value // thinner
        is_width = re.search("size|dim|embd|embed|width|d_model", name) and "head" not in name
        return narrower if is_width and value == hidden else value

    for settings in (vars(config), *overrides.values()):
        settings.update({name: narrowed(name, value) for name, value in settings.items()})
    for name, count in counts.items():
        if getattr(config, name, None):
            with suppress(AttributeError):  # it follows from another
                setattr(config, name, count)
        for settings in (settings for settings in overrides.values() if name in settings):
            settings[name] = min(settings[name], count)
    _narrow_rope(getattr(config, "rope_parameters", None) or {}, thinner)
    if overrides:
        config.per_layer_config = overrides


def _narrow_rope(rope: dict[str, Any], thinner: int) -> None:
    for name in rope.keys() & {"short_factor", "long_factor"}:
        rope[name] = rope[name][::thinner]
    if rope.get("mrope_section"):
        rope["mrope_section"] = [size // thinner for size in rope["mrope_section"]]
    if rope.get("rope_type") == "yarn" and "original_max_position_embeddings" in rope:
        rope["original_max_position_embeddings"] = 8  # past which some models scale their queries


def _take_overrides(config: Any) -> dict[int, dict[str, Any]]:
    """The settings that single layers have of their own, which the config then no longer has."""
    if overrides := config.to_dict().get("per_layer_config"):
        config.per_layer_config = None
    return {int(layer): settings for layer, settings in (overrides or {}).items()}


def _at_most(value: Any, limit: float) -> Any:
    if isinstance(value, list):
        return [_at_most(item, limit) for item in value]
    return min(value, type(value)(limit)) if type(value) in (int, float) else value


def _by_layer(config: Any) -> dict[str, Any]:
    lists = {name: value for name, value in vars(config).items() if isinstance(value, list | tuple)}
    return {name: value for name, value in lists.items() if len(value) == config.num_hidden_layers}


def _depths(config: Any) -> list[str]:
    return [name for name, value in vars(config).items() if re.fullmatch(_DEPTH, name) and isinstance(value, int)]


def _keep_layers(config: Any, depth: int) -> None:
    synonyms = [name for name in _depths(config) if getattr(config, name) == config.num_hidden_layers]
    vars(config).update({name: value[:depth] for name, value in _by_layer(config).items()})
    overrides = {layer: settings for layer, settings in _take_overrides(config).items() if layer < depth}
    config.num_hidden_layers = depth
    vars(config).update(dict.fromkeys(synonyms, depth))
    if overrides:
        config.per_layer_config = overrides


def _layer_kinds(config: Any, by_layer: list[str], trust_remote_code: bool) -> list[str]:
    """For each layer, all that sets it apart but its number. `by_layer` names the settings with a value for each."""
    lists = [vars(config.get_text_config())[name] for name in by_layer]
    lists = [each for each in lists if list(each) != list(range(len(each)))]

    def kind(number: int, layer: nn.Module) -> str:
        settings = [
            (type(module), name, value)
            for module in layer.modules()
            for name, value in vars(module).items()
            if isinstance(value, int | str | None) and not re.search(f"idx|index|layer_(id|num)|{_DEPTH}", name)
        ]
        return repr([settings, [p.shape for p in layer.parameters()], [each[number : number + 1] for each in lists]])

    return [kind(*item) for item in enumerate(repeated_layers(decoder_of(empty_model(config, trust_remote_code))))]
