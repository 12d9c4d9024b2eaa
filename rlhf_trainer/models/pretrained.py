"""A whole model as transformers reads it, and what we say when its files and its config disagree."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, Mxfp4Config, PreTrainedConfig

from rlhf_trainer.errors import UsageError
from rlhf_trainer.models.architecture import decoder_of, empty_model, is_wrapper, keeps_towers
from rlhf_trainer.models.files import base_of, reading_weights, stored_tensors
from rlhf_trainer.models.network import transformers_attention
from rlhf_trainer.models.spec import ModelSpec

_REMEDY = "Fetch or save the model again, or correct config.json."
# Masks and frequencies, which older versions of transformers stored and newer ones compute.
_CONSTANT = re.compile(r"\b((attn|attention)\.(masked_)?bias|rotary_emb\.(inv_freq|cos_cached|sin_cached))$")
_LAYER = re.compile(r"((model|language_model|transformer|gpt_neox)\.)*(layers|h)\.(?P<number>\d+)\.")


def load_pretrained(kind: Any, spec: ModelSpec, **options: Any) -> tuple[Any, set[str], set[str]]:
    """The model, the tensors of its head that the files lack, and those in the files that it has no place for.

    `kind` is one of transformers' Auto classes. Nothing below the head is left to be drawn at random.
    """
    base = base_of(spec.name)
    with reading_weights(base):
        quantization = PreTrainedConfig.get_config_dict(base)[0].get("quantization_config") or {}
        if quantization.get("quant_method") == "mxfp4":
            options["quantization_config"] = Mxfp4Config(dequantize=True)
        model, found = kind.from_pretrained(
            base,
            attn_implementation=transformers_attention(spec),
            trust_remote_code=spec.trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are listed
            **options,
        )
    missing, unused = set(found["missing_keys"]), set(found["unexpected_keys"])
    if below := {key for key in missing if key.startswith(f"{model.base_model_prefix}.")}:
        raise missing_tensor(base, min(below))
    if found["mismatched_keys"]:
        raise wrong_shape(base, *min(found["mismatched_keys"]))
    if base != spec.name and _adapts_text_alone(model, spec.name):
        text = empty_model(model.config, spec.trust_remote_code, AutoModelForCausalLM)
        setattr(text, text.base_model_prefix, decoder_of(model))
        text.set_output_embeddings(model.get_output_embeddings())
        model.set_output_embeddings(_merge_adapter(text, spec.name, base).get_output_embeddings())
    elif base != spec.name:
        model = _merge_adapter(model, spec.name, base)
    return model, missing, unused


def missing_tensor(name: str, key: str) -> UsageError:
    return UsageError(f"The weights of {name} have no tensor {key}, which its config.json calls for. {_REMEDY}")


def wrong_shape(name: str, key: str, stored: Sequence[int], wanted: Sequence[int]) -> UsageError:
    return UsageError(
        f"In {name}, {key} has the shape {list(stored)}, but its config.json calls for {list(wanted)}. {_REMEDY}"
    )


def report_unused(spec: ModelSpec, keys: Collection[str], note: Callable[[str], None]) -> None:
    """Within a decoder's layers, a tensor too many means that the config describes another model.

    Elsewhere it may be another task's head, a layer for speculative decoding, or one that was cut off on purpose.
    """

    def listed(keys: Collection[str]) -> str:
        return ", ".join(sorted(keys)[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")

    def is_inside(key: str) -> bool:
        layer = _LAYER.match(key)
        return layer is not None and int(layer["number"]) < spec.text_config.num_hidden_layers

    keys = [key for key in keys if not _CONSTANT.search(key)]
    if spec.abilities.packing and (inside := list(filter(is_inside, keys))):
        raise UsageError(
            f"The weights of {spec.name} hold {listed(inside)}, for which its config.json has no place. "
            "Correct config.json, or save the model without them."
        )
    if keys:
        note(f"These tensors of {spec.name} are not used: {listed(keys)}.")


def _adapts_text_alone(model: Any, name: str) -> bool:
    """Whether the adapter was trained on transformers' causal LM of a multimodal model, which has other names."""
    config = model.config
    if not is_wrapper(config) or keeps_towers(config) or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return False
    return any(key.startswith("base_model.model.model.layers.") for key in stored_tensors(name))


def _merge_adapter(model: Any, name: str, base: str) -> Any:
    import peft

    def misfit(cause: str) -> UsageError:
        return UsageError(
            f"The adapter {name} does not fit its base model {base}: {cause}. Correct its adapter_config.json, "
            "or merge it into the model that it was trained on and name the result."
        )

    try:
        adapted = peft.PeftModel(model, peft.PeftConfig.from_pretrained(name))
        with reading_weights(name):
            found = adapted.load_adapter(name, adapted.active_adapter, torch_device="cpu")
    except (ValueError, KeyError) as error:
        raise misfit(str(error).rstrip(".")) from error
    if found.missing_keys:
        raise misfit(f"it has no tensor {min(found.missing_keys)}")
    if found.unexpected_keys:
        raise misfit(f"there is no place for its tensor {min(found.unexpected_keys)}")
    return adapted.merge_and_unload().eval()
