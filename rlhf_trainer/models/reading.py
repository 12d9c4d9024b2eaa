"""From a model's name to its spec."""

from transformers import AutoConfig

from rlhf_trainer.errors import UsageError
from rlhf_trainer.models.files import base_of
from rlhf_trainer.models.proof import find_abilities
from rlhf_trainer.models.spec import Head, ModelSpec


def read_spec(name: str, key: str, head: Head = "lm", *, trust_remote_code: bool = False) -> ModelSpec:
    """The model `name` as it is stored. Errors name `key`, the setting that it came from."""
    base = base_of(name)
    try:
        hf_config = AutoConfig.from_pretrained(base, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        remedy = "set model.trust_remote_code: true if you trust it" if "custom code" in cause else "check the name"
        raise UsageError(f"{key}: cannot read the config of {base}; {remedy}. ({cause})") from error
    if (getattr(hf_config, "quantization_config", None) or {}).get("quant_method") == "mxfp4":
        del hf_config.quantization_config  # its weights are read dequantized
    abilities = find_abilities(hf_config, trust_remote_code)
    spec = ModelSpec(name, hf_config, head, trust_remote_code=trust_remote_code, abilities=abilities)
    if base != name and spec.is_classifier:
        raise UsageError(
            f"{key}: {name} is an adapter for the classifier {base}. Merge the two with peft, and name the result."
        )
    if spec.has_value_head:
        hf_config.num_labels = 1  # OpenRLHF leaves transformers' default of 2
    return spec
