"""A learner's state on disk, in a form that any layout can read.

Each rank writes the boxes that it holds into one safetensors file. An index says where each box of each parameter is,
so a reader opens only the files that overlap the part that it wants.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.numpy import save_file
from torch import Tensor

from rlhf_trainer.checkpoint import tensor_files
from rlhf_trainer.checkpoint.tensor_files import TensorFile, block_rows, read_box, read_header
from rlhf_trainer.errors import UsageError
from rlhf_trainer.learner.backend import STATE_KINDS, StateKind, StatePiece
from rlhf_trainer.learner.learner import Scorer
from rlhf_trainer.parallel.shards import Shard
from rlhf_trainer.supervision import heartbeat

_WRAPPED = "body.language_model."


class ShardWriter:
    """This rank's part of a model's state, to be written once. Making one is collective; its methods are not."""

    def __init__(self, model: Scorer, pieces: Iterable[StatePiece], kinds: tuple[StateKind, ...]) -> None:
        self._rank = model.mesh.world.rank
        self._shapes = {name: shard.shape for name, shard in sorted(model.network.shards.items())}
        self._tensors: dict[str, Tensor] = {}
        boxes = []
        for piece in pieces:
            for box, index in piece.shard.boxes() if piece.shard.owned else ():
                boxes.append((piece.name, box))
                self._tensors |= {_key(kind, piece.name, box): piece.tensors[kind][index] for kind in kinds}
        self._file = TensorFile({key: torch.empty(held.shape, device="meta") for key, held in self._tensors.items()})
        self.nbytes = sum(tensor.nbytes for tensor in self._tensors.values())

        # One array for each rank, since 512 ranks have some 400,000 boxes.
        numbers = {name: number for number, name in enumerate(self._shapes)}
        rows = np.zeros((len(boxes), 3 + 2 * max(map(len, self._shapes.values()))), np.int64)
        for row, (name, box) in zip(rows, boxes, strict=True):
            ends = [end for (span,) in box.spans for end in span]
            row[: 3 + len(ends)] = numbers[name], self._rank, self._file.offsets[_key("weight", name, box)], *ends
        self._rows = np.concatenate(model.mesh.world.gather_objects(rows))

    def snapshot(self) -> None:
        """Copy the state to host memory, so that training may go on while it is written."""
        for key, tensor in self._tensors.items():
            self._tensors[key] = tensor.to("cpu", copy=True)
            heartbeat.beat()

    def write_index(self, folder: Path) -> None:
        """For each parameter, a row for each box: the rank, the offset in its file, then each start and stop."""
        rows, names = self._rows[self._rows[:, 0].argsort(kind="stable")], list(self._shapes)
        tables = {}
        for table in np.split(rows, np.flatnonzero(np.diff(rows[:, 0])) + 1):
            name = names[table[0, 0]]
            tables[name] = table[:, 1 : 3 + 2 * len(self._shapes[name])].copy()
        save_file(tables, _index_path(folder), {name: json.dumps(self._shapes[name]) for name in tables})

    def write(self, folder: Path, beat: Callable[[], None]) -> Path:
        def blocks() -> Iterator[tuple[str, Tensor]]:
            for key in list(self._tensors):
                tensor = torch.atleast_1d(self._tensors.pop(key))  # a snapshot shrinks as it is written
                for block in tensor.split(block_rows(tensor, tensor_files.BLOCK_BYTES)):
                    yield key, block.float()  # a frozen model has the compute type
                    beat()

        self._file.write(path := _rank_path(folder, self._rank), blocks())
        return path


@dataclass(frozen=True)
class _Stored:
    path: Path
    offset: int
    shard: Shard


class ShardReader:
    def __init__(self, folder: Path, format_version: int) -> None:
        self._folder = folder
        self._index = _HeaderIndex(folder) if format_version == 1 else _Index(folder)
        self.names = self._index.names
        # Format 1 held a multimodal model whole where transformers has no class for its text alone.
        self._body = _WRAPPED if any(name.startswith(_WRAPPED) for name in self.names) else "body."

    @property
    def has_expert_adapters(self) -> bool:
        return any(".lora_A_" in name or ".lora_B_" in name for name in self.names)

    def read(self, kind: StateKind, name: str, shard: Shard) -> Tensor:
        name = name if name in self.names else name.replace("body.", self._body, 1)
        result, filled = torch.empty(shard.local_shape, dtype=torch.float32), 0
        for stored in self._index.find(kind, name, shard):
            for source, target in stored.shard.overlaps(shard):
                box = read_box(stored.path, stored.offset, stored.shard.local_shape, source)
                result[target] = box
                filled += box.numel()
                heartbeat.beat()
        if filled != result.numel():
            raise UsageError(
                f"{self._folder} has no {kind}/{name} of shape {list(shard.shape)}: it was saved from another model. "
                "Use that model's settings, or a new output_dir."
            )
        return result


class _Index:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with safe_open(_index_path(folder), "numpy") as file:
            self._shapes = {name: tuple(json.loads(shape)) for name, shape in file.metadata().items()}
            self._tables = {name: file.get_tensor(name) for name in self._shapes}
        self.names = set(self._shapes)

    def find(self, kind: StateKind, name: str, wanted: Shard) -> Iterator[_Stored]:
        if self._shapes.get(name) != wanted.shape:
            return
        rows = self._tables[name]
        for dim, spans in enumerate(wanted.spans):
            near = np.zeros(len(rows), bool)
            for start, stop in spans:
                near |= (rows[:, 2 + 2 * dim] < stop) & (start < rows[:, 3 + 2 * dim])
            rows = rows[near]
        for rank, offset, *ends in rows.tolist():
            box = Shard(wanted.shape, tuple((span,) for span in zip(ends[::2], ends[1::2], strict=True)))
            # A box's moments follow its weights.
            before = STATE_KINDS.index(kind) * torch.float32.itemsize * torch.Size(box.local_shape).numel()
            yield _Stored(_rank_path(self._folder, rank), offset + before, box)


class _HeaderIndex:
    """Format 1 has no index. Each file's metadata gives the spans, along one dimension, of each of its tensors."""

    def __init__(self, folder: Path) -> None:
        self._stored: dict[str, list[_Stored]] = defaultdict(list)
        for path in sorted(folder.glob("*.safetensors")):
            metadata, offsets = read_header(path)
            for key, text in metadata.items():
                place = json.loads(text)
                shape, spans = place["shape"], [(start, stop) for start, stop in place["spans"]]
                shard = Shard.along(shape, place["dim"], spans) if shape else Shard.whole(shape)
                self._stored[key].append(_Stored(path, offsets[key], shard))
        self.names = {key.partition("/")[2] for key in self._stored}

    def find(self, kind: StateKind, name: str, wanted: Shard) -> Iterator[_Stored]:
        return (stored for stored in self._stored[f"{kind}/{name}"] if stored.shard.shape == wanted.shape)


def _key(kind: StateKind, name: str, box: Shard) -> str:
    """Such as `weight/body.norm.weight[0:20]`."""
    return f"{kind}/{name}[{','.join(f'{start}:{stop}' for ((start, stop),) in box.spans)}]"


def _rank_path(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank:05d}.safetensors"


def _index_path(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.index.safetensors")
