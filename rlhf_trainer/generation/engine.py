"""Opens a generator on the actor's current weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rlhf_trainer.generation.lockstep import LockstepRunner
from rlhf_trainer.generation.model import InferenceModel
from rlhf_trainer.generation.paged_runner import PagedRunner
from rlhf_trainer.generation.runner import BatchedRunner, Runner
from rlhf_trainer.generation.sampler import Sampling
from rlhf_trainer.generation.scheduler import Scheduler, Stops
from rlhf_trainer.learner.learner import Scorer
from rlhf_trainer.types import Generator


class Engine:
    def __init__(self, actor: Scorer, stops: Stops, cache_tokens: int) -> None:
        self._actor, self._stops, self._cache_tokens = actor, stops, cache_tokens
        self._model = InferenceModel(actor.network, actor.mesh, actor.execution.fast)

    @property
    def exact_logprobs(self) -> bool:
        """In bfloat16, decoding rounds otherwise than a training pass does."""
        return self._actor.execution.dtype == torch.float32

    def count_flops(self, tokens: int, actions: int) -> None:
        self._actor.count_flops(tokens, actions)

    @contextmanager
    def open(self, sampling: Sampling, sequences: int, longest: int) -> Iterator[Generator]:
        """For about this many `sequences` on this rank, of at most `longest` tokens with their prompts.

        The weights are gathered once, so the ranks may finish at different times. They and the cache go on exit.
        """
        rows = max(min(sequences, self._cache_tokens // longest), 1)
        with self._model.using(self._actor.backend.weights()):
            runner: Runner
            if not self._actor.network.spec.abilities.batched_decoding:
                runner = LockstepRunner(self._model, sampling, rows)
            elif self._actor.execution.fast.paged_cache:
                runner = PagedRunner(self._model, sampling, sequences, longest, self._cache_tokens)
            else:
                runner = BatchedRunner(self._model, sampling, rows, longest)
            yield Scheduler(runner, self._stops, self._actor.execution.microbatch_tokens, self._actor.network.spec)
