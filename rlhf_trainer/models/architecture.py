"""A model in the class of transformers that it is stored as, and the part of it that reads text."""

from copy import deepcopy
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
)

LOGIT_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


def is_wrapper(hf_config: Any) -> bool:
    """Whether the language model sits inside a multimodal one."""
    return hf_config.get_text_config() is not hf_config and type(hf_config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def keeps_towers(hf_config: Any) -> bool:
    """Whether transformers' causal LM of this config is the multimodal model itself."""
    causal = is_wrapper(hf_config) and MODEL_FOR_CAUSAL_LM_MAPPING.get(type(hf_config), None)
    return bool(causal) and causal is MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(hf_config)]


def language_model_class(hf_config: Any) -> Any:
    return AutoModelForImageTextToText if is_wrapper(hf_config) else AutoModelForCausalLM


class _NothingDrawn(TorchFunctionMode):
    """Drawing a weight that has no values changes nothing, and takes most of the time to build a model."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__name__", None) in ("normal_", "uniform_", "kaiming_uniform_"):
            tensor = args[0] if args else kwargs["tensor"]
            if tensor.is_meta:
                return tensor
        return function(*args, **kwargs)


def empty_model(hf_config: Any, trust_remote_code: bool, kind: Any = None, **options: Any) -> Any:
    """With a copy of the config and no weights, but with its buffers. `kind` is one of transformers' Auto classes."""
    with init_empty_weights(include_buffers=False), _NothingDrawn():
        return (kind or language_model_class(hf_config)).from_config(
            deepcopy(hf_config), dtype=torch.float32, trust_remote_code=trust_remote_code, **options
        )


def empty_classifier(hf_config: Any, trust_remote_code: bool) -> Any:
    """None unless transformers has a classifier for it whose head is one matrix, as ours is."""
    try:
        model = empty_model(hf_config, trust_remote_code, AutoModelForSequenceClassification)
    except ValueError:
        return None
    head = [name for name, _ in model.named_parameters() if not name.startswith(f"{model.base_model_prefix}.")]
    return model if head == ["score.weight"] else None


def decoder_of(model: Any) -> Any:
    """The module from token ids to the last hidden states."""
    decoder = model.get_decoder() if is_wrapper(model.config) else model.base_model
    return decoder.model if hasattr(decoder, "lm_head") and hasattr(decoder, "model") else decoder


def embedding_of(decoder: Any) -> Any:
    try:
        return decoder.get_input_embeddings()
    except NotImplementedError:  # a mere shell around the decoder of an encoder-decoder model
        return decoder.decoder.get_input_embeddings()


def path_of(module: nn.Module, model: nn.Module) -> str:
    return next(path for path, other in model.named_modules() if other is module)


def repeated_layers(body: nn.Module) -> list[nn.Module]:
    """A tower inside the body may have more of them, so a list of blocks that is the body's own child comes first."""
    lists = [module for module in body.modules() if isinstance(module, nn.ModuleList)]
    own = [each for each in lists if each in body.children() and any(list(layer.children()) for layer in each)]
    return list(max(own or lists, key=lambda layers: sum(1 for _ in layers.modules()), default=[]))


def find_logit_transform(hf_config: Any) -> tuple[float, float | None]:
    """The scale and the soft-cap with which the fused head turns products into the model's logits."""
    config = hf_config.get_text_config()
    built_in = type(config).__module__.startswith("transformers.")

    def setting(name: str) -> Any:
        """A config.json may hold keys that the model's code never reads."""
        return getattr(config, name, None) if hasattr(type(config), name) or not built_in else None

    scale = (setting("logit_scale") or 1.0) * (setting("lm_head_multiplier") or 1.0)
    scale /= (setting("logits_scaling") or 1.0) * (setting("logits_mup_width_multiplier") or 1.0)
    return scale, next(filter(None, map(setting, LOGIT_CAPS)), None)
