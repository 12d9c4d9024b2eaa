"""From the hidden states of action tokens to a head's outputs and a loss."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlhf_trainer.packing import PackedBatch
from rlhf_trainer.parallel.vocab import TokenStatistics, Vocabulary, token_loss, token_statistics, wide_product
from rlhf_trainer.samples import Actions

VALUE_HEAD = "value_head.weight"  # of a critic that shares the actor's trunk


class WithValues(NamedTuple):
    """Of an LM head and a value head on one trunk."""

    logprobs: Tensor
    entropy: Tensor
    values: Tensor


Outputs = TokenStatistics | WithValues | Tensor  # a tensor has the scores or the values alone
MicrobatchLoss = Callable[[Any, Any], Tensor]  # (an index of some actions, their outputs) -> their share of the loss


@dataclass(frozen=True)
class Objective:
    """What a pass computes."""

    temperature: float = 1.0
    loss_for: Callable[[Actions], MicrobatchLoss] | None = None  # called once for each micro-batch
    tokenwise: bool = True  # False if the loss needs all tokens of a sample at once
    whole_groups: bool = False  # True if it needs all samples of a group at once
    value_loss_for: Callable[[Actions], MicrobatchLoss] | None = None  # of a shared critic; it is tokenwise
    values_only: bool = False  # a shared critic's, without the work of the LM head


def logprobs_or_scores(outputs: Outputs) -> Tensor:
    return outputs if isinstance(outputs, Tensor) else outputs.logprobs


def _loss(outputs: Outputs, batch: PackedBatch, objective: Objective) -> Tensor:
    if objective.loss_for and len(batch.actions):
        return objective.loss_for(batch.actions)(slice(None), outputs)
    # An empty micro-batch must still run the whole backward pass, for its collectives.
    return logprobs_or_scores(outputs).sum() * 0


class LMHead(nn.Module):
    output_shape = ()  # for one action

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None, vocab: Vocabulary) -> None:
        super().__init__()
        self.weight, self.bias, self.vocab = weight, bias, vocab

    def forward(self, hidden: Tensor, batch: PackedBatch, objective: Objective) -> tuple[TokenStatistics, Tensor]:
        inputs = (hidden, self.weight, self.bias, batch.labels, self.vocab, objective.temperature)
        if objective.loss_for is not None and objective.tokenwise:
            return token_loss(*inputs, objective.loss_for(batch.actions))
        stats = token_statistics(*inputs)
        return TokenStatistics(stats.logprobs.detach(), stats.entropy.detach()), _loss(stats, batch, objective)

    def products(self, hidden: Tensor) -> Tensor:
        return wide_product(hidden, self.weight.T, self.bias)


class ScoreHead(nn.Module):
    """A value or reward for each action, or a classifier's logits. Every tensor-parallel rank holds all of it."""

    def __init__(self, hidden_size: int, outputs: int) -> None:
        super().__init__()
        self.output_shape = (outputs,) if outputs > 1 else ()
        self.weight = nn.Parameter(torch.empty(outputs, hidden_size, device="meta"))

    def forward(self, hidden: Tensor, batch: PackedBatch, objective: Objective) -> tuple[Tensor, Tensor]:
        scores = (hidden.float() @ self.weight.float().T).squeeze(1)
        return scores.detach(), _loss(scores, batch, objective)


def both_heads(
    head: nn.Module, value_head: ScoreHead, hidden: Tensor, batch: PackedBatch, objective: Objective
) -> tuple[Outputs, Tensor]:
    """Each head is called in every pass, so that the backends always meet the same parameters."""
    values, value_loss = value_head(hidden, batch, Objective(loss_for=objective.value_loss_for))
    if objective.values_only:
        return values, value_loss + head(hidden[:0], replace(batch, labels=batch.labels[:0]), Objective())[1]
    stats, loss = head(hidden, batch, objective)
    return WithValues(stats.logprobs, stats.entropy, values), loss + value_loss
