"""The runner for a model without batched decoding of ours: batches on transformers' own attention and cache."""

from dataclasses import dataclass

import torch

from rlhf_trainer.generation.model import InferenceModel
from rlhf_trainer.generation.runner import Draws, Runner, SequenceState, draw_next
from rlhf_trainer.generation.sampler import Sampling
from rlhf_trainer.models.cache import Lockstep


@dataclass
class _Batch:
    rows: Lockstep
    members: list[SequenceState]
    length: int = 0  # of every row


class LockstepRunner(Runner):
    """A batch starts at its shortest prompt, and the longer ones are fed a token at a time until they catch up.

    Nothing is padded, which recurrent layers would not forgive. A finished row idles until its whole batch is.
    """

    def __init__(self, model: InferenceModel, sampling: Sampling, rows: int) -> None:
        super().__init__()
        self._model, self._sampling, self._rows = model, sampling, rows
        self._batches: list[_Batch] = []

    def room(self) -> int:
        return self._rows - sum(len(batch.members) for batch in self._batches)

    def prefill(self, groups: list[list[SequenceState]]) -> Draws:
        sequences, network = [sequence for group in groups for sequence in group], self._model.network
        batches: list[_Batch] = []
        for sequence in sorted(sequences, key=lambda sequence: sequence.length):
            # Catching up may take as many steps as the response itself.
            if not batches or sequence.length - batches[-1].members[0].length > sequence.request.max_new_tokens:
                batches.append(_Batch(Lockstep(network.body, network.spec.abilities.own_cache), []))
            batches[-1].members.append(sequence)
        self._batches += batches
        self.running += sequences
        return self._advance(batches, sequences)

    def decode(self) -> Draws:
        return self._advance(self._batches, self.running)

    def release(self, sequence: SequenceState) -> None:
        self.running.remove(sequence)
        running = set(self.running)
        self._batches = [batch for batch in self._batches if not running.isdisjoint(batch.members)]

    def _advance(self, batches: list[_Batch], sequences: list[SequenceState]) -> Draws:
        draws: dict[SequenceState, list[tuple[int, float]]] = {sequence: [] for sequence in sequences}
        for batch in batches:
            start, batch.length = batch.length, batch.length + 1 if batch.length else batch.members[0].length
            ids = [(s.request.prompt_ids + s.ids)[start : batch.length] or s.ids[-1:] for s in batch.members]
            hidden = batch.rows.feed(torch.tensor(ids, device=self._model.mesh.device))
            if due := {row: s for row, s in enumerate(batch.members) if s in draws and s.length == batch.length}:
                drawn = draw_next(self._model, hidden[list(due)], list(due.values()), self._sampling)
                draws.update(zip(due.values(), drawn, strict=True))
        return list(draws.values())
