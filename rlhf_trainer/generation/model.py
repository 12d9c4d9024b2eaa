"""A second, hook-free view of the actor, which borrows its weights for the length of a rollout."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlhf_trainer.generation.sampler import Sampling, row_keys, sample
from rlhf_trainer.kernels import few_rows
from rlhf_trainer.kernels.paths import FastPaths
from rlhf_trainer.models.experts import grouped_product
from rlhf_trainer.models.heads import LMHead
from rlhf_trainer.models.network import Network
from rlhf_trainer.parallel.mesh import Mesh


class InferenceModel:
    def __init__(self, actor: Network, mesh: Mesh, fast: FastPaths) -> None:
        self.mesh, self.fast = mesh, fast
        # Batched decoding packs its prompts and needs our attention function, whether or not training does.
        abilities = replace(actor.spec.abilities, packing=actor.spec.abilities.batched_decoding)
        # Adapters stay apart, as in training: merged in bfloat16, most of a young one would round away.
        self.network = Network(replace(actor.spec, trained=False, abilities=abilities), mesh.tp, fast)
        assert isinstance(self.network.head, LMHead)
        self.head = self.network.head
        self._products = self.head.products
        for experts in self.network.experts if fast.few_rows else ():
            experts.multiply = partial(few_rows.grouped, grouped_product)
        for path, buffer in actor.named_buffers():
            owner, _, leaf = path.rpartition(".")
            self.network.get_submodule(owner)._buffers[leaf] = buffer

    @contextmanager
    def using(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        self.network.assign(self.network, lambda name, _: nn.Parameter(weights[name], requires_grad=False))
        forwards = {module: module.forward for module in self.network.body.modules() if self._suits_kernel(module)}
        for module in forwards:
            module.forward = _with_kernel(module)
        if self._suits_kernel(self.head):
            self._products = _with_kernel(self.head)
        try:
            yield
        finally:
            for module, forward in forwards.items():
                module.forward = forward
            self._products = self.head.products
            self.network.assign(self.network, lambda _, p: nn.Parameter(p.to("meta"), requires_grad=False))

    def draw(self, hidden: Tensor, seeds: Tensor, positions: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
        """The tokens at `positions` and their log-probs, from the hidden states one position before."""
        logits = self.head.vocab.logits_(self._products(hidden), sampling.logprob_temperature)
        return sample(logits, row_keys(seeds, positions), sampling, self.head.vocab)

    def _suits_kernel(self, module: Any) -> bool:
        linear = type(module) in (nn.Linear, Conv1D, LMHead)
        return self.fast.few_rows and linear and module.weight.dtype == torch.float32


def _with_kernel(module: Any) -> Any:
    weight = module.weight.T if isinstance(module, Conv1D) else module.weight
    return few_rows.linear(weight, module.bias if getattr(module, "adds_bias", True) else None)
