"""A model's weights as a stream of (name in the model's files, tensor), which never holds more than one layer."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from rlhf_trainer.checkpoint.tensor_files import block_rows
from rlhf_trainer.models.architecture import decoder_of, is_wrapper
from rlhf_trainer.models.experts import adapter_names, as_linear
from rlhf_trainer.models.lora import adapter_parts, base_name
from rlhf_trainer.models.network import Network, Reader
from rlhf_trainer.parallel.shards import Shard

UNTOUCHED = "untouched."  # before the key of a tensor that the network leaves out, such as a vision tower's


def stream_weights(
    network: Network, model: Any, read: Reader, max_bytes: int | None = None
) -> Iterator[tuple[str, Tensor]]:
    """What `model.save_pretrained` would store if it had the network's values, with adapters merged, in float32.

    `model` is the transformers model, and neither it nor `network` needs any weights. All values come from `read`, in
    the same order on every rank, so `read` may as well gather them from live learners. With `max_bytes`, a larger
    tensor comes as blocks of rows, one after another under its name, unless transformers stores it in another form.
    """
    sources = _sources(network, model)
    empty = {key: _empty_like(tensor) for key, tensor in model.state_dict().items() if key in sources}
    renamed = {id(tensor): name for name, tensor in revert_weight_conversion(model, empty).items()}

    def values(key: str, shard: Shard) -> Tensor:
        return _merged(network, read, sources[key], shard).to(empty[key].dtype)

    layers = defaultdict(list)
    for key in empty:
        layer = re.match(r".*?\.\d+\.", key)
        layers[layer and layer[0]].append(key)
    for keys in layers.values():
        converted = {}  # such as experts, which are one tensor in the model and many in its files
        for key in keys:
            like, whole = empty[key], Shard.whole(empty[key].shape)
            if id(like) not in renamed:
                converted[key] = values(key, whole)
            elif max_bytes is None or like.nbytes <= max_bytes:
                yield renamed[id(like)], values(key, whole)
            else:
                for start in range(0, len(like), rows := block_rows(like, max_bytes)):
                    yield renamed[id(like)], values(key, whole.narrow(0, start, start + rows))
        if converted:
            yield from revert_weight_conversion(model, converted).items()


def _sources(network: Network, model: Any) -> dict[str, str]:
    """For each tensor that the model stores, its name in the network. Of tied ones, only the first is stored."""
    first: dict[int, str] = {}
    for name, tensor in network.state_dict(keep_vars=True).items():
        first.setdefault(id(tensor), name)
    names = {base_name(name): name for name in first.values()}
    head = model.get_output_embeddings() if network.spec.head == "lm" else getattr(model, "score", None)
    parts = {"body": decoder_of(model)} | ({"head": head} if head is not None else {})
    paths = {module: f"{path}." if path else "" for path, module in model.named_modules()}
    held = {paths[module] + leaf for module in parts.values() for leaf in module.state_dict()}
    others = [key for key in model.state_dict() if key not in held] if is_wrapper(model.config) else []
    return {key: UNTOUCHED + key for key in others} | {
        key: names[f"{part}.{leaf}"]
        for part, module in parts.items()
        for leaf in module.state_dict()
        if f"{part}.{leaf}" in names and (key := paths[module] + leaf) not in (model._keys_to_ignore_on_save or ())
    }


def _empty_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=torch.float32 if tensor.is_floating_point() else tensor.dtype, device="meta")


def _merged(network: Network, read: Reader, name: str, shard: Shard) -> Tensor:
    values, (owner, _, leaf) = read(name, shard), name.rpartition(".")
    adapters = [f"{owner}.{part}" for part in adapter_names(leaf)]
    if adapters[0] in network.shards:
        experts: Any = network.get_submodule(owner)
        a, b = (read(part, Shard.along(network.shards[part].shape, 0, shard.spans[0])).float() for part in adapters)
        return values.float() + as_linear(experts, b @ a) * experts.adapter_scale
    if not name.endswith(".base_layer.weight"):
        return values
    path = name.removesuffix(".base_layer.weight")
    layer: Any = network.get_submodule(path)
    paths = {module: f"{path}.{inner}.weight" for inner, module in layer.named_modules()}
    down, up = (paths[module] for module in adapter_parts(layer)[1:])
    outputs, inputs = reversed(shard.spans) if layer.fan_in_fan_out else shard.spans
    b = read(up, Shard.along(network.shards[up].shape, 0, outputs))
    a = read(down, Shard.along(network.shards[down].shape, 1, inputs))
    (scale,) = layer.scaling.values()
    change = (b.float() @ a.float()) * scale
    return values.float() + (change.T if layer.fan_in_fan_out else change)
