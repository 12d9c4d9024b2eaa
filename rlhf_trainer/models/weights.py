"""A network's first weights: from the model's files, or drawn from the seed."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from rlhf_trainer.models.architecture import decoder_of, embedding_of, empty_model, keeps_towers, language_model_class
from rlhf_trainer.models.conversion import Grown, by_model_key
from rlhf_trainer.models.files import ADAPTER_CONFIG, Stored, base_of, find_file, stored_tensors
from rlhf_trainer.models.heads import VALUE_HEAD
from rlhf_trainer.models.lora import base_name, is_adapter
from rlhf_trainer.models.network import Network, describe_vocabulary
from rlhf_trainer.models.pretrained import load_pretrained, missing_tensor, report_unused, wrong_shape
from rlhf_trainer.models.spec import ModelSpec, unsupported_head
from rlhf_trainer.parallel.mesh import Axis
from rlhf_trainer.parallel.shards import Shard
from rlhf_trainer.types import derive_seed

_HEAD = "head.weight"
_COMPARED_ROWS = 4096  # at a time


class InitialWeights:
    """A `Reader`. Where a model loads by layer, it reads only the shard that is asked for.

    Before the first read, each tensor of the network is matched with one in the files, and the reverse.
    """

    def __init__(self, network: Network, note: Callable[[str], None] = lambda text: None) -> None:
        self._spec, self._note, self._paths = network.spec, note, dict(network.paths)
        names = {parameter: name for name, parameter in network.named_parameters()}
        self._embedding, self._tied = names[embedding_of(network.body).weight], network.tied
        shards = network.shards | network.stored_buffers() | {_HEAD: network.shards[names[network.head.weight]]}
        stored = [name for name in shards if not is_adapter(name) and name != VALUE_HEAD]
        self._shapes = {base_name(name): shards[name].shape for name in stored}
        self._keys = {name: network.key(name) for name in self._shapes}
        self._built = {name: network.get_buffer(name) for name in network.stored_buffers()}
        # A draw is seeded by its place in transformers' causal LM, which for some models includes the vision tower.
        self._drawn_as = in_base_model(self._paths["body"]) if keeps_towers(network.spec.hf_config) else "body"

    def __call__(self, name: str, shard: Shard) -> Tensor:
        spec, name = self._spec, base_name(name)
        if (name == _HEAD and spec.head == "score" and self._head_is_new()) or ".lora_B" in name or name == VALUE_HEAD:
            return torch.zeros(shard.local_shape)
        if spec.random_init and name in self._built:
            return shard.cut(self._built[name])
        if is_adapter(name) or spec.random_init:
            return shard.cut(self._draw(name.replace("body", self._drawn_as, 1), shard.shape))
        return shard.cut(self._sources[name])

    def untouched(self, key: str, shard: Shard) -> Tensor:
        """A part of the model that the network leaves out, such as a vision tower, by transformers' name for it."""
        if self._spec.random_init:
            return shard.cut(self._draw(in_base_model(key), shard.shape))
        return shard.cut(self._source([key], shard.shape))

    def contradict_tie(self) -> bool:
        """Whether the config ties the head to the embedding, and the files hold other values for it."""
        if not self._tied or self._spec.head == "score" or self._spec.random_init:
            return False
        embedding, head = self._sources[self._embedding], self._sources[_HEAD]
        rows = head.shape[0]
        blocks = (slice(start, min(start + _COMPARED_ROWS, rows)) for start in range(0, rows, _COMPARED_ROWS))
        return embedding is not head and any(not embedding[b].float().equal(head[b].float()) for b in blocks)

    def _head_is_new(self) -> bool:
        spec = self._spec
        return not spec.is_classifier and (spec.random_init or _HEAD not in self._sources)

    def _draw(self, name: str, shape: tuple[int, ...]) -> Tensor:
        generator = torch.Generator().manual_seed(derive_seed(self._spec.seed, "init", name))
        if is_adapter(name):  # peft's distribution
            return torch.empty(shape).uniform_(-1, 1, generator=generator) / shape[-1] ** 0.5
        if len(shape) < 2:
            return torch.full(shape, float(name.endswith("weight")))
        spread = getattr(self._spec.text_config, "initializer_range", 0.02)
        return torch.empty(shape).normal_(0, spread, generator=generator)

    @cached_property
    def _sources(self) -> dict[str, Stored]:
        """By the network's names. A new score head has none."""
        spec, (stored, unused) = self._spec, self._files
        sources = {
            name: self._source(self._stored_keys(name), shape, spec.grows and self._holds_vocabulary(name))
            for name, shape in self._shapes.items()
            if name != _HEAD or spec.head == "lm" or spec.is_classifier or stored.keys() & self._stored_keys(name)
        }
        used = self._stored_keys(_HEAD) if spec.head == "score" else []
        # A score head takes the place of an LM head.
        left = [key for key in unused if key not in used and not key.startswith(f"{self._paths['head']}.")]
        report_unused(spec, left, self._note)
        return sources

    def _holds_vocabulary(self, name: str) -> bool:
        return name == self._embedding or (name.startswith("head.") and self._spec.head == "lm")

    def _source(self, keys: list[str], shape: tuple[int, ...], grows: bool = False) -> Stored:
        stored = self._files[0]
        if (key := next((key for key in keys if key in stored), None)) is None:
            raise missing_tensor(self._spec.name, keys[0])
        found = tuple(stored[key].shape)
        if grows and found[0] < shape[0] and found[1:] == shape[1:]:
            return Grown(stored[key], shape)
        if found != shape:
            raise wrong_shape(self._spec.name, key, found, shape)
        return stored[key]

    def _stored_keys(self, name: str) -> list[str]:
        """Of two tied tensors the files may hold either one, so each falls back on the other."""
        if name == _HEAD and self._spec.head == "score":
            return [f"{head}.weight" for head in _score_heads(self._spec)]
        twins = {self._embedding: f"{self._paths['head']}.weight", _HEAD: self._keys[self._embedding]}
        return [self._keys[name], *([twins[name]] if self._tied and name in twins else [])]

    @cached_property
    def _files(self) -> tuple[dict[str, Stored], set[str]]:
        """The stored tensors by transformers' names, and those of them for which the language model has no place."""
        spec = self._spec
        unchecked = spec.head == "lm" and spec.abilities.fused_head is None  # the check runs the whole model
        by_layer = spec.abilities.loading_by_layer and not unchecked and base_of(spec.name) == spec.name
        if not (by_layer and (stored := stored_tensors(spec.name))):
            return _read_whole(spec)
        model = empty_model(spec.hf_config, spec.trust_remote_code)
        found, unused = by_model_key(model, stored)
        others = {key for key in unused if key.partition(".")[0] not in _score_heads(spec)}
        if others and any(found.keys().isdisjoint(self._stored_keys(name)) for name in self._shapes if name != _HEAD):
            return _read_whole(spec)  # the model's own code may know them under other names
        if find_file(spec.name, ADAPTER_CONFIG, download=False):
            self._note(f"{spec.name} holds a whole model, so the adapter beside it is not applied.")
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        unexpected = {key for key in unused if not any(re.search(pattern, key) for pattern in ignored)}
        return found | {key: stored[key] for key in unused - others}, unexpected


def in_base_model(key: str) -> str:
    """From transformers' key of a multimodal model to its name in a network whose body is the whole base model."""
    return f"body.{key.partition('.')[2]}"


def _score_heads(spec: ModelSpec) -> tuple[str, ...]:
    if not spec.has_value_head:
        return ("score",)
    return getattr(spec.hf_config, "value_head_prefix", "value_head"), "score"


def _read_whole(spec: ModelSpec) -> tuple[dict[str, Stored], set[str]]:
    stock = spec.is_classifier and not spec.has_value_head
    kind = AutoModelForSequenceClassification if stock else language_model_class(spec.hf_config)
    model, missing, unused = load_pretrained(kind, spec, dtype=torch.float32)
    stored = {key: tensor for key, tensor in model.state_dict().items() if key not in missing}
    if spec.head == "score":
        heads = {key: t for key, t in stored_tensors(spec.name).items() if key.partition(".")[0] in _score_heads(spec)}
        return stored | heads, unused | heads.keys()
    if missing:
        raise missing_tensor(spec.name, min(missing))
    _check_head(model, spec)
    return stored, unused


@torch.no_grad()
def _check_head(model: Any, spec: ModelSpec) -> None:
    """The fused head must give the model's own logits, whatever its code does between the two."""
    ids, head = torch.arange(1, 5)[None], model.get_output_embeddings()
    vocab = describe_vocabulary(spec, len(head.weight), Axis())
    ours = vocab.logits_(head(decoder_of(model)(input_ids=ids).last_hidden_state), 1.0)
    theirs = model(input_ids=ids).logits
    if ours.shape != theirs.shape or not torch.allclose(ours, theirs, rtol=1e-4, atol=1e-4):
        raise unsupported_head(spec)
