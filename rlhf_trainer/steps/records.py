"""The lines of a rollout file, and of an evaluation's."""

from collections.abc import Iterator, Mapping

import numpy as np
from torch import Tensor

from rlhf_trainer.data.tokenizer import Tokenizer
from rlhf_trainer.parallel.mesh import Axis
from rlhf_trainer.rollout.source import Rollout
from rlhf_trainer.steps.experience import Experience, TokenRewards
from rlhf_trainer.steps.token_texts import TokenTexts
from rlhf_trainer.steps.updates import Epochs
from rlhf_trainer.tracking.folder import RolloutLine
from rlhf_trainer.tracking.rollout_files import NumberedLine


def rollout_lines(
    rollout: Rollout,
    batch: Experience,
    rewards: TokenRewards,
    epochs: Epochs,
    new_logprobs: Tensor | None,
    tokenizer: Tokenizer,
    peers: Axis,
) -> Iterator[NumberedLine]:
    """For this rank's samples, which it shares out with the `peers` that hold the same. Scored ones have numbers."""
    tensors = batch.tensors() | ({} if new_logprobs is None else {"new_logprobs": new_logprobs})
    places = [{index: number for number, indices in enumerate(epoch) for index in indices} for epoch in epochs]
    for index, line in _own_lines(rollout, tokenizer, peers):
        scored, span = index in places[0], batch.samples.action_span(index)
        numbers = {"sampler_logprobs": batch.sampler_logprobs[span]}
        if scored:
            numbers = {name: tensor[span] for name, tensor in tensors.items()}
            numbers["token_rewards"] = rewards.of(batch.samples.actions([index]))
            line["minibatches"] = [place[index] for place in places]
        yield index, _with_numbers(line, numbers)


def eval_lines(
    rollout: Rollout, ref_logprobs: Tensor | None, title: str, first_line: int, tokenizer: Tokenizer, peers: Axis
) -> Iterator[NumberedLine]:
    tensors = {"sampler_logprobs": rollout.logprobs} | ({} if ref_logprobs is None else {"ref_logprobs": ref_logprobs})
    for index, line in _own_lines(rollout, tokenizer, peers):
        numbers = {name: tensor[rollout.samples.action_span(index)] for name, tensor in tensors.items()}
        yield first_line + index, _with_numbers({"title": title} | line, numbers)


def _own_lines(rollout: Rollout, tokenizer: Tokenizer, peers: Axis) -> Iterator[NumberedLine]:
    token_texts = TokenTexts(tokenizer)
    for index, sample in list(rollout.own.items())[peers.rank :: peers.size]:
        _, prompt, response, mask = rollout.samples[index]
        line = {
            "group": sample.group,
            "prompt": tokenizer.decode(sample.prompt.ids),
            "response": sample.text,
            "prompt_ids": prompt,
            "response_ids": response,
            "tokens": token_texts(sample.response_ids),
            "finish_reason": sample.finish_reason,
            "versions": sample.versions,
            "score": sample.score,
            "rewards": sample.source_values,
            "minibatches": [],
            "action_mask": mask.astype(np.uint8),
        }
        yield index, line | ({"extras": sample.reward_extras} if sample.reward_extras else {})


def _with_numbers(line: RolloutLine, numbers: Mapping[str, Tensor]) -> RolloutLine:
    mask = line["action_mask"].astype(bool)
    return line | {name: _at_actions(mask, values) for name, values in numbers.items()}


def _at_actions(mask: np.ndarray, values: Tensor) -> np.ndarray:
    spread = np.full(len(mask), np.nan)  # written as null
    spread[mask] = values.numpy()
    return spread
