"""A run's learners as files: their shards, and what export needs beside them."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path

from transformers import GenerationConfig

from rlhf_trainer.checkpoint.shard_files import ShardWriter
from rlhf_trainer.data.tokenizer import Tokenizer
from rlhf_trainer.learner.backend import StateKind
from rlhf_trainer.learner.learner import Learner
from rlhf_trainer.learner.reference import MovingReference
from rlhf_trainer.models.files import base_of


class LearnerFiles:
    """To be written once. Making one is collective; its methods are not."""

    def __init__(
        self,
        learners: Mapping[str, Learner],
        tokenizer: Tokenizer,
        kinds: tuple[StateKind, ...],
        reference: MovingReference | None = None,
    ) -> None:
        self._specs = {role: learner.network.spec for role, learner in learners.items()}
        self._shards = {role: ShardWriter(each, each.backend.state(), kinds) for role, each in learners.items()}
        if reference:
            self._specs["reference"] = reference.network.spec
            self._shards["reference"] = ShardWriter(reference, reference.state(), ("weight",))
        self._tokenizer = tokenizer
        self.nbytes = sum(shards.nbytes for shards in self._shards.values())

    def snapshot(self) -> None:
        for shards in self._shards.values():
            shards.snapshot()

    def write_shared(self, folder: Path) -> None:
        """The small files, which one rank writes first."""
        self._tokenizer.save_pretrained(folder / "tokenizer")
        for role, spec in self._specs.items():
            spec.hf_config.save_pretrained(folder / role)
            (folder / role / "head.json").write_text(json.dumps({"head": spec.head}))
            self._shards[role].write_index(folder / role)
            try:
                generation = GenerationConfig.from_pretrained(base_of(spec.name))
            except OSError:  # the model has none
                continue
            generation.to_json_file(folder / role / "generation_config.json")

    def write_own(self, folder: Path, beat: Callable[[], None]) -> list[Path]:
        return [shards.write(folder / role, beat) for role, shards in self._shards.items()]
