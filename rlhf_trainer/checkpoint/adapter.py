"""A run's LoRA adapters in peft's files, for `PeftModel.from_pretrained` on the model as it was first loaded."""

from copy import deepcopy
from pathlib import Path

import torch
from torch import Tensor

from rlhf_trainer.checkpoint.tensor_files import TensorFile
from rlhf_trainer.models.architecture import is_wrapper, path_of
from rlhf_trainer.models.experts import adapter_names, projections
from rlhf_trainer.models.lora import is_adapter, stored_name
from rlhf_trainer.models.network import Network, Reader


def save_adapter(network: Network, read: Reader, out: Path) -> None:
    spec, lora = network.spec, deepcopy(network.lora_config)
    assert lora is not None
    names = {
        stored_name(network.key(name)): name
        for name in network.shards
        if is_adapter(name) and ".lora_A_" not in name and ".lora_B_" not in name
    }
    if network.experts or is_wrapper(spec.hf_config):  # a short name would also match experts, or a vision tower
        lora.target_modules = sorted({key.partition(".lora_")[0] for key in names})
    targets = []
    for experts in network.experts:
        path = path_of(experts, network)
        adapted = [name for name in projections(experts) if hasattr(experts, adapter_names(name)[0])]
        for depth, name in enumerate(reversed(adapted)):  # peft wraps the module once for each
            targets.append(network.key(f"{path}.{name}"))
            for matrix, own in zip("AB", adapter_names(name), strict=True):
                names[f"{network.key(path)}.{'base_layer.' * depth}lora_{matrix}.weight"] = f"{path}.{own}"
    lora.target_parameters = targets or None
    lora.base_model_name_or_path, lora.task_type = spec.name, "CAUSAL_LM"
    if spec.head == "score":
        names["score.weight"], lora.modules_to_save, lora.task_type = "head.weight", ["score"], "SEQ_CLS"
    lora.save_pretrained(str(out))
    names = {f"base_model.model.{key}": name for key, name in names.items()}
    empty = {key: _flat(name, torch.empty(network.shards[name].shape, device="meta")) for key, name in names.items()}
    tensors = ((key, _flat(name, read(name, network.shards[name]))) for key, name in names.items())
    TensorFile(empty).write(out / "adapter_model.safetensors", tensors)


def _flat(name: str, values: Tensor) -> Tensor:
    """peft keeps all experts' matrices in one."""
    if values.dim() < 3:
        return values
    return values.flatten(0, 1) if ".lora_A" in name else values.permute(1, 2, 0).flatten(1)
