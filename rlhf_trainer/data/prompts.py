"""Prompts for the online algorithms."""

from collections.abc import Sequence
from typing import Any

from rlhf_trainer.config.schema import DataConfig
from rlhf_trainer.data.chat import encode_pieces, keep_end, opening_ids, shared_length, start_ids, with_opening
from rlhf_trainer.data.columns import TOOLS_OF_PLAIN_TEXT, PromptColumns, as_chat, chat_of, find, reading
from rlhf_trainer.data.messages import Content, ToolSchemas, as_content, as_text
from rlhf_trainer.data.offered_tools import OfferedTools
from rlhf_trainer.data.prepared import NOT_SETTINGS, Encoded, Prepared, RowCheck, prepare
from rlhf_trainer.data.rows import Notes, Row
from rlhf_trainer.data.sources import Sources, open_sources
from rlhf_trainer.data.template import ChatTemplate
from rlhf_trainer.data.tokenizer import Tokenizer
from rlhf_trainer.errors import UsageError
from rlhf_trainer.types import Message, Prompt


def load_prompts(
    sources: Sources,
    data: DataConfig,
    tokenizer: Tokenizer,
    *,
    tools: OfferedTools | ToolSchemas | None = None,
    check: RowCheck | None = None,
) -> Prepared[Prompt]:
    tools = tools if isinstance(tools, OfferedTools) else OfferedTools(tools or [])
    return prepare(open_sources(sources, data), tokenizer, _PromptEncoder(data, tokenizer, tools), check)


class _PromptEncoder:
    def __init__(self, data: DataConfig, tokenizer: Tokenizer, tools: OfferedTools) -> None:
        self._data, self._tokenizer, self._tools = data, tokenizer, tools
        self._template = ChatTemplate(tokenizer, data.chat_template_kwargs)
        self._columns = PromptColumns(data, has_chat_template=bool(tokenizer.chat_template))
        self._opening, self._bos = opening_ids(tokenizer), tokenizer.bos_token_id
        self.wanted = self._columns.wanted | ({"text"} if self._columns.recognises else set())
        self.settings: list[Any] = ["prompts", data.model_dump(exclude=NOT_SETTINGS), tools]

    def encode(self, rows: Sequence[Row], notes: Notes) -> list[Encoded | None]:
        contents, texts, offers = [], [], []
        for row in rows:
            with reading(row):
                content = self._content(row, notes)
                if not (content.strip() if isinstance(content, str) else content):
                    if isinstance(content, list):
                        raise UsageError("the prompt has no message to answer. Fix or remove the row.")
                    notes.count("kept with an empty prompt", row.origin)
                content = as_chat(content, self._data, has_tools=bool(self._tools.allowed(row.values))) or content
                content = content if isinstance(content, str) else self._template.settled(content)
                tools = self._tools.shown(row, notes)
                contents.append(content)
                offers.append(tools)
                texts.append(self._text(row, content, tools, notes))
        encoded = encode_pieces(self._tokenizer, texts)
        fitted = zip(rows, contents, offers, encoded, strict=True)
        return [self._fit(row, content, tools, ids, notes) for row, content, tools, ids in fitted]

    def decode(self, ids: list[int], details: Any, row: Row) -> Prompt:
        content, truncated = details
        return Prompt(ids, content, row.values, row.origin, truncated)

    def _content(self, row: Row, notes: Notes) -> Content:
        values = row.values
        if (prompt := self._columns.read(row, notes)) is not None:
            return prompt
        if self._data.prompt_template is None and len(values) == 1 and (column := find(values, "text")):
            return as_text(values[column], column)
        if self._columns.recognises:
            chat: Content | None = chat_of(values)
            if chat is None and (column := find(values, "chosen")):
                chat = as_content(values[column], column)
            if isinstance(chat, list):
                while chat and chat[-1]["role"] == "assistant":  # the answer is for the policy to write
                    chat = chat[:-1]
                return chat
        raise self._columns.missing(values)

    def _text(self, row: Row, content: Content, tools: ToolSchemas, notes: Notes) -> str:
        if isinstance(content, str):
            if self._data.chat_template_kwargs:
                notes.count("of plain text, which data.chat_template_kwargs does not affect", row.origin)
            if tools:
                notes.count(TOOLS_OF_PLAIN_TEXT, row.origin)
            return content
        text = self._template.render(content, tools, **ending(content))
        for loss in dict.fromkeys(self._template.losses(text, content, tools, **ending(content))):
            notes.count(loss, row.origin)
        return text

    def _fit(self, row: Row, content: Content, tools: ToolSchemas, ids: list[int], notes: Notes) -> Encoded | None:
        tokenizer, limit, overlong = self._tokenizer, self._data.max_prompt_tokens, self._data.overlong
        ids = with_opening(ids, self._opening if isinstance(content, str) else [], self._bos)
        ids = ids or start_ids(tokenizer)
        if len(ids) <= limit:
            return Encoded(ids, len(ids), [content, False], ids)
        if overlong == "error":
            raise UsageError(
                f"{row.origin}: the prompt has {len(ids):,} tokens, and data.max_prompt_tokens is {limit:,}. "
                "Raise it, or set data.overlong to drop, truncate_left or truncate_right."
            )
        if overlong == "drop":
            what = f"dropped: over data.max_prompt_tokens={limit}; raise it or set data.overlong to keep them"
            notes.count(what, row.origin)
            return None
        side = overlong.removeprefix("truncate_")
        notes.count(f"truncated on the {side} to data.max_prompt_tokens={limit}", row.origin)
        if side == "left":
            return Encoded(keep_end(ids, limit, tokenizer), limit, [content, True], ids)
        cue = [] if isinstance(content, str) else self._answer_cue(content, tools, ids)
        cue = cue if len(cue) < limit else []
        return Encoded(ids[: limit - len(cue)] + cue, limit, [content, True], ids)

    def _answer_cue(self, messages: list[Message], tools: ToolSchemas, ids: list[int]) -> list[int]:
        """The tokens after the last message's text. Without them the model would go on with the user's turn."""
        probe = self._template.render(
            [*messages[:-1], {**messages[-1], "content": "\ue000"}], tools, **ending(messages)
        )
        other = encode_pieces(self._tokenizer, [probe])[0]
        return ids[len(ids) - shared_length(ids[::-1], other[::-1]) :]


def ending(messages: list[Message]) -> dict[str, bool]:
    """How a prompt's chat is rendered for the policy to go on."""
    begun = messages[-1]["role"] == "assistant"  # as in TRL, the policy continues such a turn
    return {"cue": not begun, "begun": begun}
