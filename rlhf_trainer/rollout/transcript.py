"""Between an episode's tokens and its text."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from rlhf_trainer.data.chat import encode_pieces, shared_length
from rlhf_trainer.data.joints import Joints
from rlhf_trainer.data.messages import Content, ToolSchemas
from rlhf_trainer.data.prompts import ending
from rlhf_trainer.data.template import QUESTION, ChatTemplate
from rlhf_trainer.data.tokenizer import Tokenizer
from rlhf_trainer.errors import UsageError
from rlhf_trainer.rollout.openings import opened_chat
from rlhf_trainer.rollout.stand_in_calls import with_calls
from rlhf_trainer.types import Message, Prompt

# Stand-ins that pass through any template unchanged, and that no real text holds.
_TURN = "TURN7c1e94b05d3a"
_QUOTED = "QUOTED7c1e94b05d3a"
_RESULT = "RESULT7c1e94b05d3a"


class Transcript:
    def __init__(
        self,
        tokenizer: Tokenizer,
        stop_ids: Collection[int],
        stop_strings: Sequence[str],
        template_kwargs: Mapping[str, Any],
        tools: list[dict[str, Any]] | None,
    ) -> None:
        self._tokenizer, self._tools = tokenizer, tools
        self._template, self._joints = ChatTemplate(tokenizer, template_kwargs), Joints(tokenizer)
        self._stop_ids, self._stop_strings = stop_ids, stop_strings
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        special = sorted({*added, *tokenizer.all_special_tokens}, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        self._shown_roles: set[str] = set()

    def text(self, prompt: Content, ids: list[int], last_turn: int = 0) -> str:
        """`ids` without special tokens, up to whatever ended the turn that starts at `ids[last_turn]`."""
        if ids and ids[-1] in self._stop_ids:  # a stop token need not be marked as special
            ids = ids[:-1]
        decode = partial(self._joints.decode, starts_text=self._starts_text(prompt))
        text = decode(ids, skip_special=True)
        if not self._stop_strings:
            return text
        # Looked for as the generator does, among the special tokens.
        turn = decode(ids, skip_special=False)[len(decode(ids[:last_turn], skip_special=False)) :]
        end = min((at for stop in self._stop_strings if (at := turn.find(stop)) >= 0), default=len(turn))
        tail = turn[end:]
        return text.removesuffix(tail if text.endswith(tail) else self._special.sub("", tail))

    def _starts_text(self, prompt: Content) -> bool:
        """Whether a space before the response's first word would be the tokenizer's or the template's."""
        if isinstance(prompt, str):
            return not prompt
        return self._joints.adds_space and prompt[-1]["role"] != "assistant" and self._turns_start_with_space

    @cached_property
    def _turns_start_with_space(self) -> bool:
        texts = [
            self._template.render([QUESTION], cue=True),
            self._template.render([QUESTION, {"role": "assistant", "content": "a"}]),
        ]
        cue, whole = encode_pieces(self._tokenizer, texts)
        return self._joints.decode(whole[shared_length(cue, whole) :], skip_special=True).startswith(" ")

    def plain_observation(self, observation: Sequence[Message]) -> list[int]:
        """Without a chat there are no roles: the environment writes the exact text."""
        return self._joints.encode("".join(message["content"] for message in observation))

    def opened(self, prompt: Prompt, opening: Content, tools: ToolSchemas) -> Prompt:
        """The prompt with an opening observation, as if the row had held it."""
        if isinstance(prompt.content, str):
            text = opening if isinstance(opening, str) else "".join(message["content"] for message in opening)
            return replace(prompt, ids=prompt.ids + self._joints.encode(text), content=prompt.content + text)
        chat = prompt.content

        def render(chat: list[Message]) -> str:
            return self._template.render(chat, tools, **ending(chat))

        def opened_with(messages: list[Message]) -> str:
            return render(opened_chat(chat, messages[0]["content"] if isinstance(opening, str) else messages))

        messages = [{"content": opening}] if isinstance(opening, str) else opening
        quoted, hidden = self._quoting(messages)
        text, probe = opened_with(hidden), opened_with([{**message, "content": _RESULT} for message in messages])
        if probe.count(_RESULT) != len(messages) or text.count(_QUOTED) != len(quoted):
            raise UsageError(
                "The chat template drops or repeats a message that reset returned. Return a string or other roles, "
                "or set model.chat_template to a template that writes each message once."
            )
        # Only the end is exchanged, since data.overlong may have cut the prompt.
        before, after = self._joints.encode(render(chat)), self._encode(text, quoted)
        if not (shared := shared_length(before, after)):
            raise UsageError(
                "The chat template starts the chat with another token once it is there, and a group's samples must "
                "start alike. Put a system message in the prompt, as data.system_prompt does."
            )
        kept = max(len(prompt.ids) - len(before) + shared, 1)
        return replace(prompt, ids=prompt.ids[:kept] + after[shared:], content=opened_chat(chat, opening))

    def chat_observation(
        self, chat: Sequence[Message], last_id: int, observation: Sequence[Message], tools: ToolSchemas
    ) -> list[int]:
        """The tokens between the policy's turn, which is `chat[-1]` and ended on `last_id`, and its next one.

        Comparing the chat rendered before and after would fail on templates that rewrite earlier turns, so the turn
        is replaced by a stand-in, and what the template writes after that is taken.
        """
        for message in observation:
            self.check_role(message["role"])
        quoted, observation = self._quoting(observation)
        text = self._render([*chat[:-1], {**chat[-1], "content": _TURN}, *observation], tools)
        _, found, after = text.partition(_TURN)
        if not found or after.count(_QUOTED) != len(quoted):
            raise UsageError(
                "The chat template drops or repeats the content of turns, so an observation cannot be placed. "
                "Set model.chat_template to a template that writes each turn once."
            )
        if observation and observation[0]["role"] == "tool" and self._results_need_calls:
            after = "".join(self._at_stop(after)[1:])  # what comes before it is the rest of the stand-in calls
        ids = self._encode(after, quoted)
        # The policy's own stop token stands for the template's end of turn. What follows that, often a newline, stays.
        end = next((at for at, token_id in enumerate(ids) if token_id in self._stop_ids), None)
        if (
            last_id in self._stop_ids
            and end is not None
            and not self._joints.decode(ids[:end], skip_special=True).strip()
        ):
            return ids[end + 1 :]
        return ids

    def _quoting(self, observation: Sequence[Message]) -> tuple[list[str], list[Message]]:
        """The special tokens that it spells out, and it with stand-ins. They stay text, or they could close a turn."""
        quoted = [token for message in observation for token in self._special.findall(message["content"])]
        return quoted, [{**m, "content": self._special.sub(_QUOTED, m["content"])} for m in observation]

    def _encode(self, text: str, quoted: Sequence[str]) -> list[int]:
        first, *rest = text.split(_QUOTED)
        ids = self._joints.encode(first)
        for token, piece in zip(quoted, rest, strict=True):
            ids += self._joints.encode(token, split_special_tokens=True)
            ids += self._joints.encode(piece)
        return ids

    def check_role(self, role: str) -> None:
        """Many templates skip a role that they do not know, and the policy would then act blind."""
        if role in self._shown_roles:
            return
        text = self._render([QUESTION, {"role": "assistant", "content": _TURN}, {"role": role, "content": _RESULT}])
        if _RESULT not in text:
            raise UsageError(
                f"The chat template leaves out messages with the role {role!r}. "
                "Set model.chat_template to a template that writes them."
            )
        if role == "tool" and self._results_need_calls and _RESULT not in self._after_turn(text):
            raise UsageError(
                "The chat template writes no stop token between a tool call and its result. "
                "Set model.chat_template to a template that does."
            )
        self._shown_roles.add(role)

    def check_tools(self, names: Sequence[str]) -> None:
        def lists_them(*chat: Message) -> bool:
            offered, without = self._render(chat), self._template.render(chat, cue=True)
            return all(offered.count(name) > without.count(name) for name in names)

        listed = lists_them(QUESTION)
        with suppress(UsageError):  # FunctionGemma's lists them only in a system message, and others take none
            listed = listed or lists_them({"role": "system", "content": "?"}, QUESTION)
        if not listed:
            raise UsageError(
                "rollout.tools: the chat template ignores `tools`, so the model would never hear of them. Use a model "
                "made for function calling, or set model.chat_template to a template that lists the tools."
            )
        self.check_role("tool")

    def _at_stop(self, text: str) -> tuple[str, str, str]:
        """`text`, partitioned at its first stop token."""
        stops = (self._joints.decode([token], skip_special=False) for token in self._stop_ids)
        found = [stop for stop in stops if stop and stop in text]
        return text.partition(min(found, key=text.index)) if found else (text, "", "")

    def _after_turn(self, text: str) -> str:
        return self._at_stop(text.partition(_TURN)[2])[2]

    @cached_property
    def _results_need_calls(self) -> bool:
        """Whether the template refuses or drops a result after a plain turn, or, as DeepSeek's, writes it otherwise."""

        def rendered(chat: list[Message]) -> str:
            try:
                return self._template.render(chat, self._tools, cue=True)
            except UsageError:
                return ""

        turn, result = {"role": "assistant", "content": "?"}, {"role": "tool", "content": _RESULT}
        if _RESULT not in rendered([QUESTION, turn, result]):
            return True
        result |= {"name": "probe", "tool_call_id": "call00000"}  # or `with_calls` would add its own
        chat = [QUESTION, turn, result, turn | {"content": _TURN}, result]
        called = self._after_turn(rendered(with_calls(chat)))
        return _RESULT in called and called != self._after_turn(rendered(chat))

    def _render(self, chat: Sequence[Message], tools: ToolSchemas | None = None) -> str:
        """With the run's tools, unless a row's are given."""
        chat = with_calls(chat) if self._results_need_calls else chat
        return self._template.render(chat, self._tools if tools is None else tools, cue=True)
