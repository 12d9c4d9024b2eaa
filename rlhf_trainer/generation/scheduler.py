"""Continuous batching: finished sequences leave the batch, and waiting ones take their place."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from rlhf_trainer.errors import RunError
from rlhf_trainer.generation.runner import Draws, Runner, SequenceState
from rlhf_trainer.models.spec import ModelSpec
from rlhf_trainer.supervision import heartbeat
from rlhf_trainer.types import Completion, Request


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

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._runner.running)

    def submit(self, request: Request) -> None:
        last = self._waiting[-1][0] if self._waiting else None
        if not last or last.ids or last.request.prompt_ids != request.prompt_ids:
            self._spec.check_token(max(request.prompt_ids), "A prompt or an observation")
            self._waiting.append([])
        self._waiting[-1].append(SequenceState(request))

    @torch.no_grad()
    def advance(self) -> list[Completion]:
        heartbeat.beat()
        if groups := self._admit():
            return self._record([sequence for group in groups for sequence in group], self._runner.prefill(groups))
        self._waiting.extendleft([sequence] for sequence in self._runner.evict())
        return self._record(list(self._runner.running), self._runner.decode()) if self._runner.running else []

    def _admit(self) -> list[list[SequenceState]]:
        """Whole groups, so that a prompt is computed once; a group is cut only if the empty cache cannot hold it."""
        groups: list[list[SequenceState]] = []
        tokens = 0
        while self._waiting:
            group = self._waiting[0]
            room, tokens = self._runner.admits(group, groups), tokens + group[0].length
            if len(group) > room and not groups and not self._runner.running:
                self._waiting[0] = group[room:]
                return [group[:room]]
            if len(group) > room or (groups and tokens > self._prefill_tokens):
                break
            groups.append(self._waiting.popleft())
        return groups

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
            self._runner.release(sequence)
        return [_completion(sequence, stopped) for sequence, stopped in finished]


def _completion(sequence: SequenceState, stopped: bool) -> Completion:
    routes = np.concatenate(sequence.routes)[: sequence.length - 1] if sequence.routes else None
    return Completion(sequence.request.id, sequence.ids, sequence.logprobs, "stop" if stopped else "length", routes)
