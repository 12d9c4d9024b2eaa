"""What a data-parallel backend does for a model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor

from rlhf_trainer.parallel.shards import Shard

StateKind = Literal["weight", "exp_avg", "exp_avg_sq"]
STATE_KINDS: tuple[StateKind, ...] = ("weight", "exp_avg", "exp_avg_sq")

# Puts a micro-batch on the device, and returns the network's arguments for it: its tokens and its loss function.
Microbatch = Callable[[], tuple[Any, ...]]


StateReader = Callable[[StateKind, str, Shard], Tensor]  # a parameter's name and a part of it -> the values


class Rates(NamedTuple):
    """An update's learning rates. A part that has None stays as it is, moments too, and counts in no norm."""

    model: float | None
    value_head: float | None = None  # of a shared critic


class Updates(NamedTuple):
    """The optimizer steps that each part has taken."""

    model: int = 0
    value_head: int = 0


@dataclass(frozen=True)
class StatePiece:
    """A part of a trained parameter, with its float32 master weights and moments as views of the live ones."""

    name: str
    shard: Shard
    tensors: dict[StateKind, Tensor]

    def load(self, read: StateReader) -> None:
        for kind, tensor in self.tensors.items():
            tensor.copy_(read(kind, self.name, self.shard))


class Backend(ABC):
    """Shards one network over the mesh's `shard` axis. Every method but `state` is collective."""

    changes = 0  # optimizer steps that have changed the state, or may have begun to
    updates = Updates()

    def score(self, microbatches: Sequence[Microbatch]) -> list[Any]:
        """Each micro-batch's outputs."""
        return [self.forward(*load())[0] for load in microbatches]

    def passes(self, microbatches: Sequence[Microbatch]) -> list[Any]:
        """The same, and their gradients are added up."""
        outputs = []
        for number, load in enumerate(microbatches, start=1):
            output, loss = self.forward(*load())
            self.backward(loss, number == len(microbatches))
            outputs.append(output)
        return outputs

    def accumulate(self, microbatches: Sequence[Microbatch]) -> list[Any]:
        """All `passes` of one update."""
        return self.passes(microbatches)

    def apply(self, rates: Rates) -> float:
        """The optimizer's `step` on what has been accumulated."""
        self.changes += 1
        norm = self.step(rates)
        self.changes -= not math.isfinite(norm) or rates == Rates(None)
        if math.isfinite(norm):
            self.updates = Updates(*(done + (lr is not None) for done, lr in zip(self.updates, rates, strict=True)))
        return norm

    @abstractmethod
    def forward(self, *args: Any) -> Any: ...

    @abstractmethod
    def backward(self, loss: Tensor, last: bool) -> None:
        """Add to the gradient, which is the sum over micro-batches and ranks. `last` marks an update's final call."""

    @abstractmethod
    def step(self, rates: Rates) -> float:
        """Clip, update and clear the gradient. Returns its norm; if that is not finite, nothing is updated."""

    @abstractmethod
    def weights(self) -> dict[str, Tensor]:
        """This rank's tensor-parallel shard of every parameter, in the compute type, for generation."""

    @abstractmethod
    def state(self) -> Iterator[StatePiece]:
        """This rank's part of the state. All ranks' owned pieces have each value once between them."""

    @abstractmethod
    def restore(self, read: StateReader) -> None:
        """Set the weights and moments, reading only the pieces that `state` gives."""

    def master_weights(self) -> Iterator[StatePiece]:
        """Of each trained parameter at least the part that FSDP would leave to this rank."""
        return self.state()

    def close(self) -> None:  # noqa: B027 - most backends hold nothing that outlives them
        """At an orderly end, while the process groups still exist."""
