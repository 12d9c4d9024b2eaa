"""The runner for GPUs. Its decode step has fixed shapes and feeds itself, so the host seldom waits for it."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf_trainer.generation.graphs import Graphs
from rlhf_trainer.generation.model import InferenceModel
from rlhf_trainer.generation.pages import PAGE, SCRATCH_PAGE, PagedCache, pages_for
from rlhf_trainer.generation.runner import Draws, Runner, SequenceState, draw_next, note_routes
from rlhf_trainer.generation.sampler import Sampling
from rlhf_trainer.models.passes import Pass
from rlhf_trainer.packing import Segment, upload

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
        self._model, self.sampling, self._device = model, sampling, model.mesh.device
        self.longest, self._width, self.lasting = longest, pages_for(longest), lasting
        self.rows = rows = max(min(sequences, cache_tokens // longest + _SPARE_ROWS), 1)
        self._cache = PagedCache(max(min(rows * self._width, cache_tokens // PAGE - 1), self._width))
        self._tables: dict[SequenceState, list[int]] = {}
        self._graphs = Graphs(self._device) if model.fast.cuda_graphs else None
        self._prepared: set[Sampling] = set()
        self.running: list[SequenceState] = []
        # All that a step reads and writes. A row is: last token, its position, the last position, the seed, the pages.
        self._state = torch.zeros(rows, 4 + self._width, dtype=torch.long, device=self._device)
        self._drawn = torch.zeros(rows, 2, device=self._device)  # token and log-prob
        self._routes: Tensor | None = None  # [rows, layers, k], if the model has experts

    def room(self) -> int:
        return self.rows - len(self.running)

    def admits(self, group: list[SequenceState], after: list[list[SequenceState]]) -> int:
        def own(members: list[SequenceState]) -> int:
            return max(max(_pages(member, _HEADROOM) for member in members) - members[0].length // PAGE, 1)

        free = self._cache.free_pages - sum(self._lacks(sequence, _HEADROOM) for sequence in self.running)
        free -= sum(members[0].length // PAGE + len(members) * own(members) for members in after)
        alone = not self.running and not after  # the cache always holds one sequence
        return min(super().admits(group, after), max((free - group[0].length // PAGE) // own(group), alone))

    def evict(self) -> list[SequenceState]:
        evicted, lacking = [], [self._lacks(sequence, STEPS_PER_SYNC) for sequence in self.running]
        while sum(lacking) > self._cache.free_pages:
            lacking.pop()
            evicted.append(self.running[-1])
            self.release(evicted[-1])
        for sequence, pages in zip(self.running, lacking, strict=True):
            self._cache.grow(self._tables[sequence], pages)
        return evicted

    def prefill(self, groups: list[list[SequenceState]]) -> Draws:
        tokens: list[tuple[int, int]] = []
        writes: list[tuple[int, int]] = []  # (packed token, slot)
        segments, last = [], []
        for group in groups:
            prompt, start = group[0].request.prompt_ids + group[0].ids, len(tokens)
            tables = self._cache.reserve(len(prompt), len(group))
            self._tables.update(zip(group, tables, strict=True))
            for member, table in enumerate(tables):
                own = range(len(prompt) // PAGE * PAGE if member else 0, len(prompt))  # the first fills shared pages
                writes += [(start + t, table[t // PAGE] * PAGE + t % PAGE) for t in own]
            tokens += [(token, position) for position, token in enumerate(prompt)]
            segments.append(Segment(start, len(prompt)))
            last += [len(tokens) - 1] * len(group)
        ids, positions = upload(torch.tensor(tokens), self._device).T.contiguous()
        sources, slots = upload(torch.tensor(writes), self._device).T.contiguous()
        packed = self._model.network.packed_attention(segments, self._device)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
            self._cache.write(layer, slots, key[sources], value[sources])
            return packed(layer, query, key, value, *rest)

        hidden = self._model.network.hidden_states(ids, positions, running := Pass(attend))
        note_routes(routes := running.routes(), groups, [segment.length for segment in segments])
        if routes is not None and self._routes is None:
            self._routes = routes.new_zeros(self.rows, *routes.shape[1:])
        sequences = [sequence for group in groups for sequence in group]
        for resumed in (sequence for sequence in sequences if sequence.ids and sequence.routes):
            resumed.routes[-1] = resumed.routes[-1][-1:]  # the earlier tokens keep the routes that drew them
        self.running += sequences
        return draw_next(self._model, hidden[last], sequences, self.sampling)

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
            note_routes(
                torch.stack(routes, 1).flatten(0, 1), [[sequence] for sequence in self.running], [steps] * count
            )
        return [[(int(token), logprob) for token, logprob in draws] for draws in drawn.tolist()]

    def release(self, sequence: SequenceState) -> None:
        self.running.remove(sequence)
        self._cache.release(self._tables.pop(sequence))

    def close(self) -> None:
        self._graphs = None
        self._cache.clear()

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


def _last_position(sequence: SequenceState) -> int:
    """Of a token that the model reads: the last one drawn is never read."""
    return len(sequence.request.prompt_ids) + sequence.request.max_new_tokens - 2


def _pages(sequence: SequenceState, steps: int) -> int:
    """That it needs for this many more decode steps."""
    return pages_for(min(sequence.length - 1 + steps, _last_position(sequence) + 1))
