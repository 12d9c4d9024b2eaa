"""The slow, obvious version of a model and its optimizer, which shares no code with the package.

Stock transformers in float64 (its norms and rotary tables stay float32), padded batches, full logits and autograd.
"""

import json
import math
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

OPTIONS = {"dtype": torch.float64, "attn_implementation": "eager", "experts_implementation": "eager"}


def language_model_class(name):
    return (
        AutoModelForImageTextToText
        if hasattr(AutoConfig.from_pretrained(name), "vision_config")
        else AutoModelForCausalLM
    )


def language_model(name):
    return language_model_class(name).from_pretrained(name, **OPTIONS).eval()


def with_adapter(model, folder):
    from peft import PeftModel

    return PeftModel.from_pretrained(model, folder, is_trainable=True).double().eval()


class _WithScore(torch.nn.Module):
    """For a shared critic, or an architecture that transformers has no classifier for."""

    def __init__(self, trunk):
        super().__init__()
        self.model = trunk
        self.score = torch.nn.Linear(self.model.config.hidden_size, 1, bias=False, dtype=torch.float64)
        torch.nn.init.zeros_(self.score.weight)

    @property
    def base_model(self):
        return self.model


def with_value_head(actor):
    """A critic on the actor's own trunk."""
    return _WithScore(actor.get_decoder()).eval()


def scalar_model(name):
    """A critic or reward model; a new head starts at zero."""
    if type(AutoConfig.from_pretrained(name)) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        model = _WithScore(AutoModel.from_pretrained(name, **OPTIONS).get_decoder())
        if (path := Path(name, "score.safetensors")).exists():
            model.score.weight.data.copy_(load_file(path)["score.weight"])
        return model.eval()
    model, found = AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=1, output_loading_info=True, **OPTIONS
    )
    if "score.weight" in found["missing_keys"]:
        torch.nn.init.zeros_(model.score.weight)
    return model.eval()


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def _padded(samples):
    """Padding comes last, where a causal model cannot see it. Masking it would give NaN under a sliding window."""
    return pad_sequence([torch.tensor(s["prompt_ids"] + s["response_ids"]) for s in samples], batch_first=True)


def action_positions(sample):
    """Where the action tokens are in prompt + response."""
    mask = sample.get("action_mask", [True] * len(sample["response_ids"]))
    return torch.tensor([len(sample["prompt_ids"]) + i for i, action in enumerate(mask) if action], dtype=torch.long)


def token_statistics(model, samples, temperature=1.0):
    """For each sample, the log-probs and the entropies of its action tokens."""
    batch = _padded(samples)
    distributions = (model(batch).logits / temperature).log_softmax(-1)
    logprobs, entropies = [], []
    for sample, ids, distribution in zip(samples, batch, distributions, strict=True):
        at = action_positions(sample)
        logprobs.append(distribution[at - 1, ids[at]])
        entropies.append(-(distribution.exp() * distribution).sum(-1)[at - 1])
    return logprobs, entropies


def next_token_loss(model, samples):
    return -torch.cat(token_statistics(model, samples)[0]).mean()


def _scalars(model, samples):
    return model.score(model.base_model(_padded(samples)).last_hidden_state)[..., 0]


def token_values(model, samples):
    return [row[action_positions(sample) - 1] for sample, row in zip(samples, _scalars(model, samples), strict=True)]


def final_scores(model, samples):
    rows = zip(samples, _scalars(model, samples), strict=True)
    return torch.stack([row[len(sample["prompt_ids"]) + len(sample["response_ids"]) - 1] for sample, row in rows])


class Texts:
    """Rows of plain strings in file order, each response tokenized apart from its prompt and ended by one EOS."""

    def __init__(self, config, sources):
        assert not config.data.shuffle
        self.tokenizer = AutoTokenizer.from_pretrained(config.model.name)
        self.rows = [row for source in sources for row in read_lines(source.path)]

    def samples(self, column, start, stop):
        rows = [self.rows[i % len(self.rows)] for i in range(start, stop)]
        return [
            {
                "prompt_ids": self.tokenizer.encode(row["prompt"]),
                "response_ids": self.tokenizer.encode(row[column] + self.tokenizer.eos_token, add_special_tokens=False),
            }
            for row in rows
        ]


class Optimizer:
    def __init__(self, model, config, lr, steps):
        self.model, self.settings, self.lr = model, config.optimizer, lr
        self.decay_steps = self.settings.decay_steps or steps
        self.max_norm = config.update.max_grad_norm or math.inf
        self.adamw = torch.optim.AdamW(
            model.parameters(),
            betas=self.settings.betas,
            eps=self.settings.eps,
            weight_decay=self.settings.weight_decay,
        )

    def add_head(self, weight, lr):
        self.adamw.add_param_group({"params": [weight], "peak": lr})

    def rate(self, step, peak):
        warmup = self.settings.warmup_steps
        if step <= warmup:
            return peak * step / warmup
        if self.settings.schedule == "constant":
            return peak
        x = min(1, (step - 1 - warmup) / (self.decay_steps - warmup))
        return peak * (1 - x if self.settings.schedule == "linear" else (1 + math.cos(math.pi * x)) / 2)

    def descend(self, loss, step, head_only=False):
        """One update; returns its metrics."""
        groups = self.adamw.param_groups
        trained = [p for group in groups[head_only:] for p in group["params"] if p.requires_grad]
        self.adamw.zero_grad()
        (loss + 0 * sum(p.sum() for p in trained)).backward(inputs=trained)  # an unused head has a gradient of 0
        norm = torch.nn.utils.clip_grad_norm_(trained, self.max_norm)
        for group in groups:
            group["lr"] = self.rate(step, group.get("peak", self.lr))
        self.adamw.step()
        return {"grad_norm": norm, "lr": self.rate(step, self.lr)}
