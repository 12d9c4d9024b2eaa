"""The portable runner: batched decoding on any device, with a contiguous KV cache."""

from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from rlhf_trainer.generation.model import InferenceModel
from rlhf_trainer.generation.prefill import Prefill
from rlhf_trainer.generation.runner import Draws, Runner, SequenceState, draw_next, note_routes
from rlhf_trainer.generation.sampler import Sampling
from rlhf_trainer.models.cache import RowCache


class RowRunner(Runner):
    """Running sequence i has row i. A parked one is copied out, into what the rows leave of `cache_tokens`."""

    def __init__(self, model: InferenceModel, sampling: Sampling, rows: int, length: int, cache_tokens: int) -> None:
        super().__init__(reuses=not model.network.spec.is_recurrent)  # a state cannot be cut back to a prefix
        self._model, self._sampling, self._device = model, sampling, model.mesh.device
        self._cache, self._spare_tokens = RowCache(rows, length), cache_tokens - rows * length
        self._copies: dict[SequenceState, dict[int, Tensor]] = {}

    def room(self) -> int:
        return self._cache.rows - len(self.running)

    def prefill(self, groups: list[list[SequenceState]]) -> Draws:
        prefill = Prefill(self._model, groups)
        rows = list(accumulate(map(len, groups), initial=len(self.running)))
        prefixes = [self._held(first.source, first.reused) for first in prefill.firsts if first.source]
        make_pass = partial(self._cache.prefill, prefill.segments, rows[:-1], self._device, prefixes=prefixes)
        draws = prefill.run(make_pass, self._sampling)
        for group, row in zip(groups, rows, strict=False):
            if len(group) > 1:
                self._cache.copy_row(row, slice(row + 1, row + len(group)), group[0].length)
            for sequence in group:
                self.forget(sequence.request.id)
            self.running += group
        return draws

    @torch.inference_mode()
    def decode(self) -> Draws:
        ids, positions = torch.tensor([(s.ids[-1], s.length - 1) for s in self.running], device=self._device).T
        running = self._cache.decode(positions, max(sequence.length for sequence in self.running))
        hidden = self._model.network.hidden_states(ids, positions, running)
        note_routes(running.routes(), self.running)
        return draw_next(self._model, hidden, self.running, self._sampling)

    def park(self, sequence: SequenceState) -> None:
        if self.reuses and sum(each.length for each in (sequence, *self._copies)) <= self._spare_tokens:
            self._copies[sequence] = {n: x.clone() for n, x in self._held(sequence, sequence.length - 1).items()}
            self.parked[sequence.request.id] = sequence
        self.release(sequence)

    def forget(self, id: int) -> None:
        if sequence := self.parked.pop(id, None):
            del self._copies[sequence]

    def release(self, sequence: SequenceState) -> None:
        row, last = self.running.index(sequence), self.running.pop()
        if last is not sequence:
            self._cache.copy_row(len(self.running), slice(row, row + 1), last.length)
            self.running[row] = last

    def _held(self, sequence: SequenceState, length: int) -> dict[int, Tensor]:
        whole = self._copies.get(sequence) or self._cache.row(self.running.index(sequence))
        return {layer: stored[:, :length] for layer, stored in whole.items()}
