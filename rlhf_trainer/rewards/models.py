"""Classifiers and reward models, each fed text through its own tokenizer."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from rlhf_trainer.config.rewards import RewardSource
from rlhf_trainer.config.schema import DataConfig
from rlhf_trainer.data.chat import encode_rendered, opening_ids, render_chat
from rlhf_trainer.data.examples import encode_for_scoring
from rlhf_trainer.data.tokenizer import load_tokenizer
from rlhf_trainer.errors import UsageError
from rlhf_trainer.learner.settings import Execution
from rlhf_trainer.parallel.exchange import gather_rows
from rlhf_trainer.parallel.mesh import Mesh
from rlhf_trainer.rewards.outcomes import Outcome, read_one
from rlhf_trainer.rewards.rows import completion_of
from rlhf_trainer.types import Message, Trajectory

if TYPE_CHECKING:
    from rlhf_trainer.learner.classifier import Classifier
    from rlhf_trainer.models.spec import ModelSpec

_POSITIONS_START_AT_TWO = ("roberta", "camembert", "mpnet", "longformer")


class RewardModel:
    def __init__(
        self, source: RewardSource, key: str, template_kwargs: dict[str, Any], trust_remote_code: bool
    ) -> None:
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL
        from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES as MASKED

        from rlhf_trainer.models.files import tokenizer_of

        assert source.model is not None
        self._tokenizer = load_tokenizer(tokenizer_of(source.model), trust_remote_code=trust_remote_code)
        # The prompt already has its system turn, and is already a chat if it is to be one.
        self._data = DataConfig(chat_template_kwargs=template_kwargs)
        self._spec = _read_spec(source.model, key, trust_remote_code)
        settings = self._spec.hf_config
        self._output = _output_index(source, key, settings)
        self._labelled = source.label is not None
        self._independent = settings.num_labels == 1 or settings.problem_type == "multi_label_classification"
        self._decoder = settings.model_type in CAUSAL and settings.model_type not in MASKED
        self._limit = _length_limit(settings, self._tokenizer, decoder=self._decoder)
        self._classifier: Classifier | None = None

    def load(self, execution: Execution) -> None:
        from rlhf_trainer.learner.classifier import Classifier

        self._classifier = Classifier(self._spec, execution)

    def score(self, samples: Sequence[Trajectory], mesh: Mesh) -> list[Outcome]:
        """Collective. Each rank tokenizes its own samples, and then all ranks run the model on all of them."""
        assert self._classifier is not None, "call load_models() first"
        encoded: dict[int, tuple[list[int], bool]] = {}
        outcomes: dict[int, Outcome] = {}
        for i, sample in enumerate(samples):
            try:
                encoded[i] = self._encode(sample)
            except UsageError as error:  # its template may refuse what the policy wrote
                outcomes[i] = Outcome(error=f"could not read the sample: {str(error).rstrip('.')}")
        shares = gather_rows([ids for ids, _ in encoded.values()], np.int32, mesh.batch, mesh.device)
        if any(shares):
            logits = self._classifier.logits(list(chain(*shares))).split(list(map(len, shares)))[mesh.batch.rank]
            if self._labelled:
                logits = logits.sigmoid() if self._independent else logits.softmax(-1)
            for (i, (_, cut)), value in zip(encoded.items(), logits[:, self._output].tolist(), strict=True):
                outcomes[i] = replace(read_one(value, samples[i]), numbers={"truncated": float(cut)})
        return [outcomes[i] for i in range(len(samples))]

    def _encode(self, sample: Trajectory) -> tuple[list[int], bool]:
        """The tokens, and whether they lost their start. The end is kept, because it holds the response."""
        tokenizer, prompt, response = self._tokenizer, sample.prompt.content, completion_of(sample)
        if not tokenizer.chat_template and not isinstance(prompt, str):
            prompt, response = _flatten(prompt) + "\n\n", _flatten(response)
        if self._decoder:
            ids = encode_for_scoring(tokenizer, prompt, response, self._data)
        elif isinstance(prompt, str):
            ids = tokenizer(f"{prompt}{response}", verbose=False)["input_ids"]
        else:
            assert not isinstance(response, str)
            ids = encode_rendered(tokenizer, render_chat(tokenizer, prompt + response, add_generation_prompt=False))
        self._spec.check_token(max(ids, default=0), "it")
        if len(ids) <= self._limit:
            return ids, False
        opening = opening_ids(tokenizer)
        kept = len(opening) if ids[: len(opening)] == opening else 0
        return ids[:kept] + ids[len(ids) - self._limit + kept :], True


def _flatten(turns: str | list[Message]) -> str:
    return turns if isinstance(turns, str) else "\n\n".join(str(t["content"]) for t in turns if t.get("content"))


def _read_spec(name: str, key: str, trust_remote_code: bool) -> "ModelSpec":
    from rlhf_trainer.models.reading import read_spec

    spec = read_spec(name, f"{key}.model", "score", trust_remote_code=trust_remote_code)
    kinds = spec.hf_config.architectures or []
    scores = spec.has_value_head or any("SequenceClassification" in kind for kind in kinds)
    if kinds and not scores and not trust_remote_code:
        raise UsageError(
            f"{key}.model: {name} is a {kinds[0]}, which has no head that scores a text. "
            "Name a classifier or a reward model, or train one with algorithm: reward."
        )
    return spec


def _output_index(source: RewardSource, key: str, settings: Any) -> int:
    labels = {label: int(index) for index, label in settings.id2label.items()}
    if source.label in labels:
        return labels[source.label]
    if settings.num_labels == 1:
        if source.label is None:
            return 0
        remedy = f"Leave label out for its raw score; its one label is {next(iter(labels))}."
    else:
        remedy = f"Set label to one of: {', '.join(labels)}."
    problem = f"has {settings.num_labels} classes" if source.label is None else f"has no label {source.label!r}"
    raise UsageError(f"{key}: {source.model} {problem}. {remedy}")


def _length_limit(settings: Any, tokenizer: Any, *, decoder: bool) -> int:
    positions = getattr(settings, "max_position_embeddings", None)
    if not positions or positions < 0:
        return tokenizer.model_max_length
    if any(family in settings.model_type for family in _POSITIONS_START_AT_TWO):
        positions -= 2
    return positions if decoder else min(positions, tokenizer.model_max_length)
