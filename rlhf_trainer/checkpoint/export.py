"""From a learner's shard files to a folder that plain transformers loads."""

import json
import shutil
from collections.abc import Iterable
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import lru_cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoConfig, GenerationConfig
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import logging as hf_logging

from rlhf_trainer.checkpoint import tensor_files
from rlhf_trainer.checkpoint.adapter import save_adapter
from rlhf_trainer.checkpoint.checkpoints import read_checkpoint
from rlhf_trainer.checkpoint.fingerprints import Fingerprints
from rlhf_trainer.checkpoint.folders import publish_folder
from rlhf_trainer.checkpoint.shard_files import ShardReader
from rlhf_trainer.checkpoint.stream import UNTOUCHED, stream_weights
from rlhf_trainer.checkpoint.tensor_files import TensorFile
from rlhf_trainer.config import Config
from rlhf_trainer.data.stops import stop_token_ids, turn_end_ids
from rlhf_trainer.data.tokenizer import load_tokenizer
from rlhf_trainer.errors import UsageError
from rlhf_trainer.models.architecture import empty_classifier, empty_model, is_wrapper
from rlhf_trainer.models.conversion import store_as
from rlhf_trainer.models.files import SCORE_FILE, base_of, find_file, stored_tensors
from rlhf_trainer.models.heads import VALUE_HEAD
from rlhf_trainer.models.lora import Lora
from rlhf_trainer.models.network import Network, Reader
from rlhf_trainer.models.proof import find_abilities
from rlhf_trainer.models.spec import ModelSpec
from rlhf_trainer.models.weights import InitialWeights, in_base_model
from rlhf_trainer.parallel.mesh import Mesh
from rlhf_trainer.parallel.shards import Shard

MAX_FILE_BYTES = 2 * 10**9  # but a larger tensor is not cut
_PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")


def export_checkpoint(checkpoint_dir: Path, out_dir: Path) -> None:
    checkpoint = read_checkpoint(checkpoint_dir)
    if out_dir.exists() and (not out_dir.is_dir() or any(out_dir.iterdir())):
        raise UsageError(f"{out_dir} exists and is not an empty folder. Export to a new one.")
    Fingerprints(**checkpoint.state.get("fingerprints", {})).check_exportable()
    publish_folder(
        out_dir, Mesh(), partial(export_learners, checkpoint.path, checkpoint.format_version, checkpoint.config)
    )


def export_learners(saved: Path, format_version: int, config: Config, out: Path) -> None:
    """In one process, which never holds more than a layer."""
    hf_logging.disable_progress_bar()
    trusted = config.model.trust_remote_code
    for role, target in (("actor", out), ("critic", out / "critic")):
        if (saved / role).is_dir():
            hf_config = AutoConfig.from_pretrained(saved / role, trust_remote_code=trusted)
            name = config.model.name if role == "actor" else config.critic.name or config.model.name
            files, lora = ShardReader(saved / role, format_version), config.model.lora
            if (
                format_version == 1
                and is_wrapper(hf_config)
                and "body.norm.weight" in files.names
                and not _has_weights(name)
            ):
                hf_config = hf_config.get_text_config()  # the vision tower was only in the model's own files
            spec = ModelSpec(
                name,
                hf_config,
                json.loads((saved / role / "head.json").read_text())["head"],
                lora=Lora(**lora.model_dump(), experts=files.has_expert_adapters) if role == "actor" and lora else None,
                frozen=tuple(config.model.freeze) if role == "actor" else (),
                grows=bool(config.model.added_tokens),
                random_init=config.model.random_init,
                seed=config.seed,
                trust_remote_code=trusted,
                abilities=find_abilities(hf_config, trusted),
            )
            tokenizer = load_tokenizer(str(saved / "tokenizer"), trust_remote_code=trusted)
            stops = stop_token_ids(str(saved / role), tokenizer)
            stops |= turn_end_ids(tokenizer, stops, config.data.chat_template_kwargs)
            read = _reader(network := Network(spec), files)
            _export(network, read, saved / role, tokenizer, stops, target)
            if VALUE_HEAD in files.names:  # a shared critic leaves as a model of its own, as any other does
                critic = Network(replace(spec, head="score", frozen=()))
                _export(critic, _with_value_head(read, files), saved / role, tokenizer, stops, out / "critic")


def _with_value_head(read: Reader, files: ShardReader) -> Reader:
    return lambda name, shard: files.read("weight", VALUE_HEAD, shard) if name == "head.weight" else read(name, shard)


def _export(network: Network, read: Reader, saved: Path, tokenizer: Any, stops: frozenset[int], out: Path) -> None:
    spec = network.spec
    out.mkdir(exist_ok=True)
    hf_config = deepcopy(spec.hf_config)
    hf_config.dtype = torch.float32
    if spec.head == "lm":
        model = stored_model(spec, hf_config)
        if (saved / "generation_config.json").exists():
            (out / "generation_config.json").write_bytes((saved / "generation_config.json").read_bytes())
        else:
            GenerationConfig.from_model_config(hf_config).save_pretrained(out)
        _list_stops(out / "generation_config.json", stops)
    else:
        model = _classifier(hf_config, spec.trust_remote_code)
        if model is None:  # transformers has none for this architecture, so the head goes beside the base model
            model = Network(replace(spec, lora=None, frozen=())).body
            model.config.value_head_prefix = "score"  # as OpenRLHF marks such a model
            save_file({"score.weight": read("head.weight", network.shards["head.weight"])}, out / SCORE_FILE)
        _separate_pad_from_eos(model, tokenizer, stops)
    _save_config(model, out)
    tokenizer.save_pretrained(out)
    if is_wrapper(model.config):
        _copy_processor(spec.name, out)
    empty = dict(stream_weights(network, model, lambda _, shard: torch.empty(shard.local_shape, device="meta")))
    save_weights(empty, stream_weights(network, model, read, tensor_files.BLOCK_BYTES), out)
    if spec.lora:
        save_adapter(network, read, out / "adapter")


def stored_model(spec: ModelSpec, hf_config: Any) -> Any:
    """transformers' language model without weights, which knows the names of its tensors in files."""
    model = empty_model(hf_config, spec.trust_remote_code)
    if is_wrapper(hf_config) and _has_weights(base := base_of(spec.name)):
        store_as(model, stored_tensors(base))  # servers know a tower by its published names
    return model


def _reader(network: Network, files: ShardReader) -> Reader:
    """What was not trained comes from the model's own files."""
    initial = InitialWeights(network)
    trained = {name for name, parameter in network.named_parameters() if parameter.requires_grad}

    @lru_cache(1)  # a random tensor is drawn whole, so not again for each of its blocks
    def drawn(name: str, shape: tuple[int, ...]) -> Tensor:
        return initial(name, Shard.whole(shape))

    def read(name: str, shard: Shard) -> Tensor:
        if name.startswith(UNTOUCHED):
            key = name.removeprefix(UNTOUCHED)
            saved = in_base_model(key)  # format 1 may have it
            return files.read("weight", saved, shard) if saved in files.names else initial.untouched(key, shard)
        known = network.shards.get(name, shard)
        if known.shape[:1] < shard.shape[:1] and len(shard.shape) == 2:  # the embedding, with an added pad token
            padded, old = torch.zeros(shard.local_shape), known.narrow(0, *shard.spans[0][0])
            if rows := old.local_shape[0]:
                padded[:rows] = read(name, old)
            return padded
        if name in trained:
            return files.read("weight", name, shard)
        return shard.cut(drawn(name, shard.shape)) if network.spec.random_init else initial(name, shard)

    return read


def _classifier(hf_config: Any, trusted: bool) -> Any:
    """Of the language model alone, where transformers has none for the whole."""
    for config in (hf_config, hf_config.get_text_config()):
        config.num_labels = 1
        if hasattr(config, "value_head_prefix"):  # OpenRLHF looks for the head under this name
            config.value_head_prefix = "score"
        if (model := empty_classifier(config, trusted)) is not None:
            return model
    return None


def _copy_processor(name: str, out: Path) -> None:
    """What a server needs beside the tokenizer to prepare images."""
    for filename in _PROCESSOR_FILES:
        with suppress(OSError):  # a checkpoint may outlive the model's folder
            if path := find_file(base_of(name), filename):
                shutil.copyfile(path, out / filename)


def _has_weights(name: str) -> bool:
    try:
        return bool(stored_tensors(name))
    except UsageError:
        return False


def _list_stops(path: Path, stops: frozenset[int]) -> None:
    """`generate` and servers take their stop tokens from this file, and must stop where training did."""
    settings = json.loads(path.read_bytes())
    listed = settings.get("eos_token_id")
    listed = listed if isinstance(listed, list) else [] if listed is None else [listed]
    if missing := sorted(stops.difference(listed)):
        path.write_text(json.dumps(settings | {"eos_token_id": listed + missing}, indent=2) + "\n")


def _separate_pad_from_eos(model: Any, tokenizer: Any, stops: frozenset[int]) -> None:
    """transformers reads the score at the last token that is not padding, and our sequences end in EOS."""
    if tokenizer.pad_token_id is None or tokenizer.pad_token_id in stops:
        tokenizer.add_special_tokens({"pad_token": "<|score_pad|>"})
        embedding = model.get_input_embeddings()
        missing = tokenizer.pad_token_id + 1 - len(embedding.weight)
        if missing > 0:
            embedding.weight = nn.Parameter(F.pad(embedding.weight, (0, 0, 0, missing)))
            model.config.get_text_config().vocab_size = len(embedding.weight)
    model.config.get_text_config().pad_token_id = tokenizer.pad_token_id


def _save_config(model: Any, out: Path) -> None:
    model.config.dtype, model.config.architectures = "float32", [type(model).__name__]
    if model.is_remote_code():
        custom_object_save(model, out, config=model.config)
    elif not model.config.is_remote_code():  # a server that trusts remote code would look for files that are not here
        vars(model.config).pop("auto_map", None)
    model.config.save_pretrained(out)


def save_weights(empty: dict[str, Tensor], blocks: Iterable[tuple[str, Tensor]], out: Path) -> None:
    """`empty` has the shapes of the tensors, in the order in which their blocks come."""
    groups: list[dict[str, Tensor]] = []
    room = -1
    for name, tensor in empty.items():
        if tensor.nbytes > room:
            groups.append({})
            room = MAX_FILE_BYTES
        groups[-1][name] = tensor
        room -= tensor.nbytes
    if len(groups) == 1:
        TensorFile(empty).write(out / "model.safetensors", blocks)
        return
    files = {f"model-{number:05d}-of-{len(groups):05d}.safetensors": group for number, group in enumerate(groups, 1)}
    weight_map = {name: file for file, group in files.items() for name in group}
    for file, own in groupby(blocks, lambda block: weight_map[block[0]]):
        TensorFile(files[file]).write(out / file, own)
    index = {"metadata": {"total_size": sum(tensor.nbytes for tensor in empty.values())}, "weight_map": weight_map}
    (out / "model.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
