"""A sample's tokens as text. The token that completes a stop string may hold more, which no reward is to see."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from rlhf_trainer.data.chat import shared_length
from rlhf_trainer.types import Trajectory


@dataclass(frozen=True)
class Decoder:
    tokenizer: Any
    stop_strings: Sequence[str]

    def query(self, sample: Trajectory) -> tuple[str, str]:
        """The prompt, and the prompt with the response, special tokens and stop strings kept."""
        whole = self._decode(sample.prompt_ids + sample.response_ids)
        return self._decode(sample.prompt.ids), self.trim(whole, sample, skip_special=False)

    def stop_string(self, sample: Trajectory) -> str:
        """The one that ended the last turn, or ""."""
        return next((stop for end, stop, _ in self._stops(sample) if end == len(sample.response_ids)), "")

    def trim(self, text: str, sample: Trajectory, *, skip_special: bool) -> str:
        """`text`, which holds the decoded response, without what follows the stop string in each turn."""
        for end, _, beyond in self._stops(sample):
            if skip_special and end == len(sample.response_ids):
                continue  # `Trajectory.text` ends before the last turn's stop string
            ids = sample.response_ids[:end]
            shown = self._decode(ids if skip_special else sample.prompt_ids + ids, skip_special)
            if beyond and shown.endswith(beyond):
                text = text.replace(shown, shown.removesuffix(beyond), 1)
        return text

    def _stops(self, sample: Trajectory) -> Iterator[tuple[int, str, str]]:
        """For each turn that a stop string ended, the last one first: its end, the string, and the text beyond it."""
        end = len(sample.response_ids)
        for is_turn, run in groupby(reversed(sample.action_mask)) if self.stop_strings else ():
            start = end - len(list(run))
            if is_turn:
                ids = sample.response_ids[start:end]
                turn = self._decode(ids)
                last_token = shared_length(turn, self._decode(ids[:-1]))
                places = {stop: turn.find(stop, max(last_token - len(stop) + 1, 0)) for stop in self.stop_strings}
                if found := [(at, -len(stop), stop) for stop, at in places.items() if at >= 0]:
                    at, _, stop = min(found)
                    yield end, stop, turn[at + len(stop) :]
            end = start

    def _decode(self, ids: list[int], skip_special: bool = False) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False)
