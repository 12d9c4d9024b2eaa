"""Continuous batching: finished sequences leave the batch, and waiting ones take their place."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from operator import itemgetter

import numpy as np
import torch

from rlhf_trainer.data.chat import shared_length
from rlhf_trainer.errors import RunError
from rlhf_trainer.generation.runner import Draws, Runner, SequenceState
from rlhf_trainer.models.spec import ModelSpec
from rlhf_trainer.supervision import heartbeat
from rlhf_trainer.types import Completion, Request

_FEWEST_REUSED = 32  # of another request's tokens; fewer are not worth a copy
_KV_SHARE = 16  # a reused token takes about one part in this of the memory of a new one


@dataclass(frozen=True)
class Stops:
    tokens: Collection[int]
    strings: Sequence[str]
    decode: Callable[[list[int]], str]

    def reached(self, ids: list[int]) -> bool:
        if ids[-1] in self.tokens:
            return True
        if not self.strings:
            return False
        # A token is at least a byte. The spare ones absorb what a decoder does to the start of a text.
        tail = self.decode(ids[-max(len(string.encode()) for string in self.strings) - 2 :])
        return any(string in tail for string in self.strings)


class Scheduler:
    """A `Generator`."""

    def __init__(self, runner: Runner, stops: Stops, prefill_tokens: int, spec: ModelSpec) -> None:
        self._runner, self._stops, self._prefill_tokens, self._spec = runner, stops, prefill_tokens, spec
        self._waiting: deque[list[SequenceState]] = deque()  # groups with one prompt
        self.prefill_tokens = 0

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._runner.running)

    def submit(self, request: Request) -> None:
        sequence, last = SequenceState(request), self._waiting[-1][0] if self._waiting else None
        if last and not last.ids and last.request.prompt_ids == request.prompt_ids:
            self._waiting[-1].append(sequence)
            return
        self._spec.check_token(max(request.prompt_ids), "A prompt or an observation")
        if request.id in self._runner.parked:  # before others need its place in the cache
            self._waiting.appendleft([sequence])
        else:
            self._waiting.append([sequence])

    def forget(self, id: int) -> None:
        self._runner.forget(id)

    @torch.no_grad()
    def advance(self) -> list[Completion]:
        heartbeat.beat()
        if groups := self._admit():
            self.prefill_tokens += sum(group[0].length - group[0].reused for group in groups)
            return self._record([sequence for group in groups for sequence in group], self._runner.prefill(groups))
        self._waiting.extendleft([sequence] for sequence in self._runner.evict())
        return self._record(list(self._runner.running), self._runner.decode()) if self._runner.running else []

    def _admit(self) -> list[list[SequenceState]]:
        """Whole groups, so that a prompt is computed once; a group is cut only if the empty cache cannot hold it."""
        groups: list[list[SequenceState]] = []
        runner, tokens = self._runner, 0
        while self._waiting:
            group = self._waiting[0]
            self._find_source(first := group[0])
            tokens += first.length - first.reused + first.reused // _KV_SHARE
            room = runner.admits(group, groups)
            if len(group) > room and not groups and not runner.running:
                self._waiting[0] = group[room:]
                return [group[:room]]
            if len(group) > room or (groups and tokens > self._prefill_tokens):
                break
            if groups and not (runner.running or runner.parked) and self._shared(groups[0][0], first):
                break  # once the first is in the cache, the others can take their system prompt from it
            groups.append(self._waiting.popleft())
        return groups

    def _find_source(self, sequence: SequenceState) -> None:
        """Its episode's last turn, or else the latest to start, which may have the same system prompt."""
        known = filter(None, (self._runner.parked.get(sequence.request.id), *self._runner.running[-1:]))
        reused, source = max(
            ((self._shared(each, sequence), each) for each in known), key=itemgetter(0), default=(0, None)
        )
        sequence.reused, sequence.source = reused, source if reused else None

    def _shared(self, source: SequenceState, sequence: SequenceState) -> int:
        """The tokens that need no prefill. A source has not read its last token, and a sequence must read its own."""
        shared = shared_length(source.tokens[:-1], sequence.tokens[:-1]) if self._runner.reuses else 0
        return shared if shared >= _FEWEST_REUSED or source.request.id == sequence.request.id else 0

    def _record(self, sequences: list[SequenceState], draws: Draws) -> list[Completion]:
        finished = []
        for sequence, drawn in zip(sequences, draws, strict=True):
            for token, logprob in drawn:
                if not logprob > -torch.inf:
                    raise RunError("The model's logits are not finite. Check its weights, or try model.dtype: float32.")
                sequence.ids.append(token)
                sequence.logprobs.append(logprob)
                stopped = token in sequence.request.stop_ids or self._stops.reached(sequence.ids)
                if stopped or len(sequence.ids) >= sequence.request.max_new_tokens:
                    finished.append((sequence, stopped))
                    break
        for sequence, _ in reversed(finished):  # from the back, so that no row is moved only to be freed
            (self._runner.park if sequence.request.continues else self._runner.release)(sequence)
        return [_completion(sequence, stopped) for sequence, stopped in finished]


def _completion(sequence: SequenceState, stopped: bool) -> Completion:
    routes = np.concatenate(sequence.routes)[: sequence.length - 1] if sequence.routes else None
    return Completion(sequence.request.id, sequence.ids, sequence.logprobs, "stop" if stopped else "length", routes)
