"""SFT, reward modelling, DPO and SimPO, written the obvious way."""

from copy import deepcopy

import torch
from torch.nn.functional import logsigmoid

from tests.support import plain


class PlainOffline:
    def __init__(self, config):
        self.config = config
        self.texts = plain.Texts(config, config.data.train)
        size, rows = config.data.batch_size, len(self.texts.rows)
        if config.epochs:
            self.spans = [(start, min(start + size, rows)) for start in range(0, rows, size)] * config.epochs
        else:
            self.spans = [(i * size, (i + 1) * size) for i in range(config.steps)]
        self.steps = len(self.spans)
        self.actor = (plain.scalar_model if config.algorithm == "reward" else plain.language_model)(config.model.name)
        self.reference = plain.language_model(config.reference.name or config.model.name)
        self.optimizer = plain.Optimizer(self.actor, config, config.optimizer.lr, self.steps)

    def step(self, step):
        if (every := self.config.reference.sync_every) and (step - 1) % every == 0:
            self.reference = deepcopy(self.actor)
        span = self.spans[step - 1]
        if self.config.algorithm == "sft":
            loss, metrics = plain.next_token_loss(self.actor, self.texts.samples("completion", *span)), {}
        else:
            loss, metrics = self.pair_loss(self.texts.samples("chosen", *span), self.texts.samples("rejected", *span))
        metrics["train/loss"] = loss.detach()
        metrics |= {f"actor/{key}": value for key, value in self.optimizer.descend(loss, step).items()}
        return {key: float(value) for key, value in metrics.items()}

    def pair_loss(self, chosen, rejected):
        margins = self.preference(chosen) - self.preference(rejected)
        beta, target = self.config.preference.beta, self.config.preference.margin
        logits = {"reward": margins, "dpo": beta * margins, "simpo": beta * margins - target}[self.config.algorithm]
        metrics = {"train/margin": margins.detach().mean(), "train/accuracy": (margins > 0).double().mean()}
        return -logsigmoid(logits).mean(), metrics

    def preference(self, samples):
        if self.config.algorithm == "reward":
            return plain.final_scores(self.actor, samples)
        logprobs, _ = plain.token_statistics(self.actor, samples)
        if self.config.algorithm == "simpo":
            return torch.stack([row.mean() for row in logprobs])
        reference, _ = plain.token_statistics(self.reference, samples)
        return torch.stack([row.sum() - ref.sum().detach() for row, ref in zip(logprobs, reference, strict=True)])
