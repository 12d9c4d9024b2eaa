"""What a model is, known from its config alone, and whether it can run on a layout."""

from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from rlhf_trainer.errors import UsageError
from rlhf_trainer.models.abilities import Abilities
from rlhf_trainer.models.architecture import empty_classifier
from rlhf_trainer.models.lora import Lora

Head = Literal["lm", "score"]

EXPERTS_PER_TOKEN = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")


def head_dim_of(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


@dataclass(frozen=True)
class ModelSpec:
    name: str
    hf_config: Any
    head: Head = "lm"
    outputs: int = 1  # of a score head
    shares_critic: bool = False  # whether a value head sits beside the LM head
    lora: Lora | None = None
    trained: bool = True  # False: it gets no master weights, gradients or moments
    frozen: tuple[str, ...] = ()  # patterns of the names of parameters that are not trained
    replay_routing: bool = False
    long_rope: bool = False  # whether sequences may be longer than `short_context`
    grows: bool = False  # whether the files may have fewer rows of vocabulary than the config
    random_init: bool = False
    seed: int = 0
    trust_remote_code: bool = False
    abilities: Abilities = field(kw_only=True)

    @property
    def text_config(self) -> Any:
        """The language model's. Where layers have settings of their own, with the first one's."""
        config = self.hf_config.get_text_config()
        return config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config

    @property
    def head_dim(self) -> int:
        return head_dim_of(self.text_config)

    @property
    def is_recurrent(self) -> bool:
        return "linear_attention" in (getattr(self.text_config, "layer_types", None) or ())

    @property
    def experts_per_token(self) -> int:
        counts = (getattr(self.text_config, name, None) for name in EXPERTS_PER_TOKEN)
        return next((count for count in counts if isinstance(count, int)), 1)

    @property
    def short_context(self) -> int | None:
        """Under longrope, the length past which the model has other rotary frequencies."""
        rope = getattr(self.text_config, "rope_parameters", None) or {}
        return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None

    @property
    def is_classifier(self) -> bool:
        """Whether the stored weights end in a score head rather than an LM head."""
        return self._stored_as("ForSequenceClassification") or self.has_value_head

    @property
    def has_value_head(self) -> bool:
        """Whether it is stored in OpenRLHF's way: a base model and one linear output, in no class of transformers."""
        config = self.hf_config
        marked = hasattr(config, "value_head_prefix") or hasattr(config, "normalize_reward")
        return (
            (marked or config.architectures in (["RewardModel"], ["CriticModel"]))
            and not self._stored_as("ForSequenceClassification", "ForCausalLM")
            and "AutoModelForSequenceClassification" not in (getattr(config, "auto_map", None) or ())
        )

    @property
    def scores_as_decoder(self) -> bool:
        """Whether a reward model runs as our own networks do. Under longrope, transformers picks its frequencies."""
        packs = self.abilities.packing and self.is_classifier and self.short_context is None
        return self.has_value_head or (packs and empty_classifier(self.hf_config, self.trust_remote_code) is not None)

    @property
    def context(self) -> int | None:
        """The longest sequence, where the model states one."""
        limit = getattr(self.text_config, "max_position_embeddings", None)
        rope = getattr(self.text_config, "rope_parameters", None) or {}
        if limit and rope.get("rope_type") == "yarn" and rope.get("factor"):
            return max(limit, int(rope["factor"] * rope.get("original_max_position_embeddings", limit)))
        return limit

    def untied(self) -> "ModelSpec":
        """The same model with a head of its own."""
        hf_config = deepcopy(self.hf_config)
        hf_config.tie_word_embeddings = hf_config.get_text_config().tie_word_embeddings = False
        return replace(self, hf_config=hf_config)

    def with_vocabulary(self, size: int) -> "ModelSpec":
        """The same model with at least `size` rows in its embedding and its head."""
        hf_config = deepcopy(self.hf_config)
        hf_config.get_text_config().vocab_size = max(size, self.text_config.vocab_size)
        return replace(self, hf_config=hf_config, grows=True)

    def check_token(self, token: int, where: str) -> None:
        """A tokenizer may know more tokens than the model does, which is harmless until one of them is used."""
        rows = getattr(self.text_config, "vocab_size", None)
        if rows is not None and token >= rows:
            raise UsageError(
                f"{where} holds the token with id {token}, but the embedding of {self.name} has only {rows} rows. "
                "List the token in model.added_tokens, or use the tokenizer that the model came with."
            )

    def _stored_as(self, *endings: str) -> bool:
        return any(name.endswith(endings) for name in self.hf_config.architectures or ())


def check_layout(spec: ModelSpec, tp: int, sequence: bool = False) -> None:
    """Refuse, by name, what we would otherwise compute wrongly."""
    name, hf_config, abilities = spec.name, spec.text_config, spec.abilities
    if getattr(spec.hf_config, "quantization_config", None):
        raise UsageError(f"{name} is quantized. Use its unquantized weights.")
    if hf_config.is_encoder_decoder or getattr(hf_config, "add_cross_attention", False):
        raise UsageError(f"{name} has an encoder or cross-attention. Use a causal language model.")
    if spec.head == "lm" and abilities.fused_head is False:
        raise unsupported_head(spec)
    if tp > 1 and not abilities.tensor_parallelism:
        why = _why(spec, "tensor_parallelism")
        raise UsageError(f"{name} is a {hf_config.model_type} model, which trains at parallel.tp=1 only{why}.")
    if tp > 1 and sequence and not abilities.sequence_parallelism:
        raise UsageError(f"{name} needs parallel.sequence=false{_why(spec, 'sequence_parallelism')}.")
    if tp > 1 and (heads := getattr(hf_config, "num_attention_heads", tp)) < tp:
        raise UsageError(f"{name} has {heads} attention heads, so parallel.tp can be at most that.")
    if spec.replay_routing and not abilities.routing_replay:
        why = _why(spec, "routing_replay") or ", as it has no experts in transformers' common form"
        raise UsageError(f"model.replay_routing does not work with {name}{why}. Remove it.")


def _why(spec: ModelSpec, ability: str) -> str:
    return f", as {spec.abilities.reasons[ability]}" if ability in spec.abilities.reasons else ""


def unsupported_head(spec: ModelSpec) -> UsageError:
    return UsageError(
        f"{spec.name} ({spec.hf_config.model_type}) cannot be trained here{_why(spec, 'fused_head')}. "
        "Either it is not causal, or it transforms its logits in a way that the fused head does not cover."
    )


@dataclass(frozen=True)
class ModelSpecs:
    actor: ModelSpec
    critic: ModelSpec | None
    reference: ModelSpec | None  # None also where it is the actor without its adapters
    teacher: ModelSpec | None

    def all(self) -> list[ModelSpec]:
        return [spec for spec in (self.actor, self.critic, self.reference, self.teacher) if spec]
