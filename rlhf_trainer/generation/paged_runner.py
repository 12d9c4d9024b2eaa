"""The runner for GPUs. Its decode step has fixed shapes and feeds itself, so the host seldom waits for it."""

from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf_trainer.generation.graphs import Graphs
from rlhf_trainer.generation.model import InferenceModel
from rlhf_trainer.generation.pages import PAGE, SCRATCH_PAGE, PagedCache, pages_for, slots_of
from rlhf_trainer.generation.prefill import Prefill
from rlhf_trainer.generation.runner import Draws, Runner, SequenceState, note_routes
from rlhf_trainer.generation.sampler import Sampling
from rlhf_trainer.models.attention import key_tokens
from rlhf_trainer.models.passes import Attend, Pass
from rlhf_trainer.packing import upload

STEPS_PER_SYNC = 8  # decode steps between two reads by the host; what a sequence draws past its end is thrown away
_SMALLEST_BATCH = 16
_HEADROOM = 64  # steps for which all sequences must find pages before another starts, only to be evicted
_SPARE_ROWS = 256  # shared pages let more sequences run than the memory plan counts on; this bounds their logits


class PagedRunner(Runner):
    """A sequence gets its pages as it grows. When none is left, the latest to start leaves and is prefilled again."""

    def __init__(
        self,
        model: InferenceModel,
        sampling: Sampling,
        sequences: int,
        longest: int,
        cache_tokens: int,
        *,
        lasting: bool = False,
    ) -> None:
        """A `lasting` one serves many rollouts, so it captures all its graphs in the first."""
        super().__init__(reuses=True)
        self._model, self.sampling, self._device = model, sampling, model.mesh.device
        self.longest, self._width, self.lasting = longest, pages_for(longest), lasting
        self.rows = rows = max(min(sequences, cache_tokens // longest + _SPARE_ROWS), 1)
        self._cache = PagedCache(max(min(rows * self._width, cache_tokens // PAGE - 1), self._width))
        self._tables: dict[SequenceState, list[int]] = {}
        self._graphs = Graphs(self._device) if model.fast.cuda_graphs else None
        self._prepared: set[Sampling] = set()
        # All that a step reads and writes. A row is: last token, its position, the last position, the seed, the pages.
        self._state = torch.zeros(rows, 4 + self._width, dtype=torch.long, device=self._device)
        self._drawn = torch.zeros(rows, 2, device=self._device)  # token and log-prob
        self._routes: Tensor | None = None  # [rows, layers, k], if the model has experts

    def room(self) -> int:
        return self.rows - len(self.running)

    def admits(self, group: list[SequenceState], after: list[list[SequenceState]]) -> int:
        wanted = sum(self._lacks(sequence, _HEADROOM) for sequence in self.running) + _shared_pages(group)
        wanted += sum(_shared_pages(other) + len(other) * _own_pages(other) for other in after)
        if alone := not self.running and not after:  # the cache always holds one sequence
            self._forget_until(wanted + len(group) * _own_pages(group), but=group[0].source)
        return min(super().admits(group, after), max((self._cache.free_pages - wanted) // _own_pages(group), alone))

    def evict(self) -> list[SequenceState]:
        evicted, lacking = [], [self._lacks(sequence, STEPS_PER_SYNC) for sequence in self.running]
        self._forget_until(sum(lacking))
        while sum(lacking) > self._cache.free_pages:
            lacking.pop()
            evicted.append(self.running[-1])
            self.release(evicted[-1])
        for sequence, pages in zip(self.running, lacking, strict=True):
            self._cache.grow(self._tables[sequence], pages)
        return evicted

    def prefill(self, groups: list[list[SequenceState]]) -> Draws:
        prefill, cache = Prefill(self._model, groups), self._cache
        earlier = [(self._tables[first.source] if first.source else [], first.reused) for first in prefill.firsts]
        reads = np.concatenate([slots_of(table, 0, reused) for table, reused in earlier])
        kept = [cache.hold(table[: reused // PAGE]) for table, reused in earlier]
        for sequence in chain(*groups):  # their pages may be given out again at once: a layer reads before it writes
            self.forget(sequence.request.id)
        writes = []  # tokens among the keys, and their slots
        for group, segment, shared in zip(groups, prefill.segments, kept, strict=True):
            length, tokens, start = group[0].length, key_tokens(segment).numpy(), len(shared) * PAGE
            for sequence, table in zip(group, cache.reserve(shared, length, len(group)), strict=True):
                self._tables[sequence] = table
                writes.append(np.stack([tokens[start:], slots_of(table, start, length)]))
                start = length // PAGE * PAGE  # the first has filled the shared pages
            self.running += group
        sources, slots = upload(torch.from_numpy(np.concatenate(writes, 1)), self._device)
        reused = upload(torch.from_numpy(reads), self._device)

        def attend(packed: Attend, layer: int, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
            if len(reused):
                key, value = torch.cat([torch.stack([key, value]), cache.read(layer, reused)], 1)
            cache.write(layer, slots, key[sources], value[sources])
            return packed(layer, query, key, value, *rest)

        draws = prefill.run(lambda packed: Pass(partial(attend, packed)), self.sampling)
        if prefill.routes is not None and self._routes is None:
            self._routes = prefill.routes.new_zeros(self.rows, *prefill.routes.shape[1:])
        return draws

    def decode(self) -> Draws:
        if self.lasting and self.sampling not in self._prepared:
            self._prepared.add(self.sampling)
            self._state.zero_()
            for size in sorted(set(map(self._batch_size, range(1, self.rows + 1))), reverse=True):
                self._run(size)
        count = len(self.running)
        rows = self._batch_size(count)
        state = np.zeros((rows, 4 + self._width), dtype=np.int64)
        state[:, 4:] = SCRATCH_PAGE
        for row, sequence in zip(state, self.running, strict=False):
            values = [sequence.ids[-1], sequence.length - 1, _last_position(sequence), sequence.request.seed]
            row[: 4 + len(self._tables[sequence])] = values + self._tables[sequence]
        self._state[:rows] = upload(torch.from_numpy(state), self._device)

        steps = min(
            STEPS_PER_SYNC, max(sequence.request.max_new_tokens - len(sequence.ids) for sequence in self.running)
        )
        drawn = self._drawn.new_empty(count, steps, 2)
        routes = []
        for step in range(steps):
            self._run(rows)
            drawn[:, step] = self._drawn[:count]
            routes += [] if self._routes is None else [self._routes[:count].clone()]
        if routes:
            note_routes(torch.stack(routes, 1).flatten(0, 1), self.running)
        return [[(int(token), logprob) for token, logprob in draws] for draws in drawn.tolist()]

    def release(self, sequence: SequenceState) -> None:
        self.running.remove(sequence)
        self._cache.release(self._tables.pop(sequence))

    def park(self, sequence: SequenceState) -> None:
        self.running.remove(sequence)
        self.parked[sequence.request.id] = sequence

    def forget(self, id: int) -> None:
        if sequence := self.parked.pop(id, None):
            self._cache.release(self._tables.pop(sequence))

    def close(self) -> None:
        self._graphs = None
        self._cache.clear()

    def _forget_until(self, free_pages: int, but: SequenceState | None = None) -> None:
        """The latest to be parked go first, since the others will be back sooner."""
        for id, sequence in reversed(list(self.parked.items())):
            if self._cache.free_pages < free_pages and sequence is not but:
                self.forget(id)

    def _lacks(self, sequence: SequenceState, steps: int) -> int:
        return max(_pages(sequence, steps) - len(self._tables[sequence]), 0)

    def _batch_size(self, count: int) -> int:
        """Graphs come in few sizes, as each takes a capture: powers of two, and then multiples of 256."""
        padded = max(1 << (count - 1).bit_length(), _SMALLEST_BATCH) if count <= 256 else -(-count // 256) * 256
        return min(padded, self.rows) if self._graphs else count

    def _run(self, rows: int) -> None:
        if self._graphs:
            self._graphs.run(partial(self._step, rows), (rows, self.sampling))
        else:
            self._step(rows)

    def _step(self, rows: int) -> None:
        state = self._state[:rows]
        ids, positions, last, seeds = state[:, :4].T.contiguous()
        running = Pass(self._cache.decoder(state[:, 4:], positions))
        hidden = self._model.network.hidden_states(ids, positions, running)
        if self._routes is not None and (routes := running.routes()) is not None:
            self._routes[:rows] = routes
        tokens, logprobs = self._model.draw(hidden, seeds, positions + 1, self.sampling)
        # A sequence that is out of tokens stays at its last position, inside its own pages.
        state[:, :2] = torch.stack([tokens, torch.minimum(positions + 1, last)], dim=1)
        self._drawn[:rows] = torch.stack([tokens.float(), logprobs], dim=1)


def _shared_pages(group: list[SequenceState]) -> int:
    """The new ones that a starting group fills."""
    return group[0].length // PAGE - group[0].reused // PAGE


def _own_pages(group: list[SequenceState]) -> int:
    """That each sequence of a starting group soon needs beside those."""
    return max(max(_pages(member, _HEADROOM) for member in group) - group[0].length // PAGE, 1)


def _last_position(sequence: SequenceState) -> int:
    """That of its last token, whose keys nothing needs, so steps past its end may overwrite them."""
    return len(sequence.request.prompt_ids) + sequence.request.max_new_tokens - 1


def _pages(sequence: SequenceState, steps: int) -> int:
    """That it needs for this many more decode steps."""
    return pages_for(min(sequence.length - 1 + steps, _last_position(sequence) + 1))
