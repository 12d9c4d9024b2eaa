"""What a model can do here beyond transformers' own forward pass."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Abilities:
    """Separate facts, each proven on a miniature. Switching one off changes results only by rounding."""

    packing: bool = False  # off: samples are padded, and each computes its own prompt
    batched_decoding: bool = False  # off: a batch moves in lockstep, on transformers' attention
    own_cache: bool = False  # off: in lockstep, each token computes the whole sequence again
    tensor_parallelism: bool = False  # off: refused at parallel.tp > 1
    sequence_parallelism: bool = False  # off: parallel.sequence is refused
    fused_head: bool | None = None  # off: refused as a language model; None: checked when the weights are read
    loading_by_layer: bool = False  # off: transformers reads the whole model on every rank
    routing_replay: bool = False  # off: model.replay_routing is refused
    reasons: Mapping[str, str] = field(default_factory=dict)  # why each that the model could have is off

    def describe(self) -> list[str]:
        on = [name for name, value in vars(self).items() if value is True and name != "own_cache"]
        off: dict[str, list[str]] = {}
        for name, reason in self.reasons.items():
            off.setdefault(reason, []).append(name)
        return [f"on: {_words(on) or 'none'}", *(f"off: {_words(names)}, as {why}" for why, names in off.items())]


def _words(names: list[str]) -> str:
    return ", ".join(names).replace("_", " ")
