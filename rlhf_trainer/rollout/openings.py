"""Where an opening observation goes: in the chat, and in a sample whose group shares one prompt."""

from collections.abc import Sequence
from dataclasses import replace

from rlhf_trainer.data.messages import Content
from rlhf_trainer.types import Message, Trajectory


def opened_chat(chat: Sequence[Message], opening: Content) -> list[Message]:
    """Text goes on with the user's last message, as in TRL. An assistant turn that the row has begun stays last."""
    end = len(chat) - (chat[-1]["role"] == "assistant")
    before, begun = list(chat[:end]), chat[end:]
    if isinstance(opening, str):
        last = before.pop() if before and before[-1]["role"] == "user" else {"role": "user", "content": ""}
        opening = [last | {"content": last["content"] + opening}]
    return [*before, *opening, *begun]


def with_prompt_length(sample: Trajectory, length: int) -> Trajectory:
    """The same tokens and actions, with the rest of the prompt as an observation that opens the response."""
    moved = sample.prompt_ids[length:]
    if not moved:
        return sample
    return replace(
        sample,
        prompt_ids=sample.prompt_ids[:length],
        response_ids=moved + sample.response_ids,
        action_mask=[False] * len(moved) + sample.action_mask,
    )


def sharing_prompts(samples: Sequence[Trajectory]) -> list[Trajectory]:
    """For whole groups. Each sample's prompt is a start of its row's, and ends where its own opening takes over."""
    shortest: dict[int, int] = {}
    for sample in samples:
        shortest[sample.group] = min(len(sample.prompt_ids), shortest.get(sample.group, len(sample.prompt_ids)))
    return [with_prompt_length(sample, shortest[sample.group]) for sample in samples]
