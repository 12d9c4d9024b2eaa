"""One pass over the tokens of starting sequences that no cache has yet."""

from collections.abc import Callable
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from rlhf_trainer.generation.model import InferenceModel
from rlhf_trainer.generation.runner import Draws, SequenceState, draw_next
from rlhf_trainer.generation.sampler import Sampling
from rlhf_trainer.models.passes import Attend, Pass
from rlhf_trainer.packing import Segment, upload


class Prefill:
    """A segment for each group. Keys and values are those of all new tokens, followed by those of all reused ones."""

    def __init__(self, model: InferenceModel, groups: list[list[SequenceState]]) -> None:
        self._model, self._groups = model, groups
        self.firsts = [group[0] for group in groups]
        starts = list(accumulate((first.length - first.reused for first in self.firsts), initial=0))
        prefixes = accumulate((first.reused for first in self.firsts), initial=starts[-1])
        self.segments = [
            Segment(start, first.length - first.reused, prefix, first.reused)
            for first, start, prefix in zip(self.firsts, starts, prefixes, strict=False)
        ]
        self.routes: Tensor | None = None

    def run(self, make_pass: Callable[[Attend], Pass], sampling: Sampling) -> Draws:
        """`make_pass` puts the cache's work around the segments' attention."""
        network, device = self._model.network, self._model.mesh.device
        ids = np.concatenate([first.tokens[first.reused :] for first in self.firsts])
        positions = np.concatenate([np.arange(first.reused, first.length) for first in self.firsts])
        running = make_pass(network.packed_attention(self.segments, device))
        both = upload(torch.from_numpy(np.stack([ids, positions])), device)
        hidden = network.hidden_states(both[0], both[1], running)
        self.routes = running.routes()
        if self.routes is not None:
            self._note_routes(self.routes.to("cpu", torch.int16).numpy())
        for first in self.firsts:
            first.source = None  # or an episode would hold on to all its turns
        last = [s.start + s.length - 1 for s, group in zip(self.segments, self._groups, strict=True) for _ in group]
        return draw_next(self._model, hidden[last], [each for group in self._groups for each in group], sampling)

    def _note_routes(self, routes: np.ndarray) -> None:
        for segment, group in zip(self.segments, self._groups, strict=True):
            first, new = group[0], routes[segment.start : segment.start + segment.length]
            if first.ids:  # it was evicted, and its tokens keep the routes that drew them
                first.routes.append(new[-1:])
                continue
            known = [np.concatenate(first.source.routes)[: first.reused]] if first.source else []
            for sequence in group:
                sequence.routes = [*known, new]
