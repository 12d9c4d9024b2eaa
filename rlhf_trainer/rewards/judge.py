"""A language model as the judge, behind a chat endpoint in OpenAI's format."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from rlhf_trainer.config.rewards import TEMPLATE_FIELD, RewardSource, template_fields
from rlhf_trainer.errors import UsageError
from rlhf_trainer.rewards.http import Endpoint
from rlhf_trainer.rewards.outcomes import CallFailed, Outcome
from rlhf_trainer.rewards.rows import GROUND_TRUTH, cell, has_column
from rlhf_trainer.rewards.runners import TrainerState
from rlhf_trainer.rewards.secrets import Secrets
from rlhf_trainer.rewards.verdicts import read_verdict
from rlhf_trainer.types import Message, Trajectory

_TURN_MARKERS = r"<[|｜][^\s<>]{1,40}>|</?s>|<(?:start|end)_of_turn>|\[/?INST\]"


class Judge:
    def __init__(
        self, source: RewardSource, key: str, label_column: str, tokenizer: Any, timeout_s: float, secrets: Secrets
    ) -> None:
        self._key, self._source, self._secrets = key, source, secrets
        self._template = source.prompt_template or ""
        self.endpoint = Endpoint(source, key, "judge", timeout_s, secrets, "a chat completion", _has_choice)
        self.endpoint.url = self.endpoint.url.copy_with(path=_chat_path(self.endpoint.url.path))
        options = {"model": source.judge_model, "temperature": 0} | secrets.expand(source.kwargs, f"{key}.kwargs")
        self._options = {name: value for name, value in options.items() if value is not None}
        named = [name for name in template_fields(self._template) if name not in ("prompt", "response")]
        self._paths = {name: (label_column, GROUND_TRUTH) if name == "label" else (name,) for name in named}
        self._paths |= {name: (column,) for name, column in source.columns.items()}
        tags = [rf"</?{name}\s*>" for name in re.findall(r"</(\w+)>", self._template)]
        markers = [_TURN_MARKERS, *tags, *map(re.escape, tokenizer.all_special_tokens)]
        self._markers = re.compile("|".join(markers), re.IGNORECASE)

    def check_columns(self, columns: Collection[str]) -> None:
        for name, paths in self._paths.items():
            if not any(has_column(columns, path) for path in paths):
                raise UsageError(
                    f"{self._key}.prompt_template: {{{name}}} needs the column {' or '.join(paths)}, but the data has "
                    f"only: {', '.join(columns)}. Correct it, or write {{{{{name}}}}} to keep the braces."
                )

    def score(self, samples: list[Trajectory], state: TrainerState) -> list[Outcome]:
        return [self._ask(sample) for sample in samples]

    def _ask(self, sample: Trajectory) -> Outcome:
        messages = [{"role": "user", "content": self._question(sample)}]
        choice = self.endpoint.post(self._options | {"messages": messages})["choices"][0]
        content, cut = choice["message"].get("content"), choice.get("finish_reason") == "length"
        reply = content if isinstance(content, str) else ""
        value = read_verdict(reply, self._source.pattern, self._source.verdicts, cut=cut)
        shown = self._secrets.hide(reply)
        if value is not None:
            return Outcome(value, {"unreadable": 0.0}, {"reply": shown})
        error = f"gave no verdict that can be read{' before its token limit' if cut else ''}: {shown[-200:]!r}"
        return Outcome(None, {"unreadable": 1.0}, {"reply": shown}, error, tolerated=True)

    def _question(self, sample: Trajectory) -> str:
        """One pass over the template, so that nothing that is filled in is read as part of it."""
        # The server would take a marker that the response spells out for the end of the turn. A space breaks it.
        response = self._markers.sub(lambda found: f"{found[0][0]} {found[0][1:]}", sample.text)
        values = {"prompt": _as_text(sample.prompt.content), "response": response}
        for name, paths in self._paths.items():
            if (value := cell(sample.prompt.columns, *paths)) is None:
                raise CallFailed(f"found no value for {{{name}}} in the column {paths[0]!r}")
            values[name] = (
                json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else value
            )
        return TEMPLATE_FIELD.sub(lambda m: str(values[m["name"]]) if m["name"] else m["kept"] or m[0], self._template)


def _has_choice(reply: Any) -> bool:
    with suppress(LookupError, TypeError):
        return isinstance(reply["choices"][0]["message"], dict)
    return False


def _chat_path(path: str) -> str:
    return (path.rstrip("/") or "/v1").removesuffix("/chat/completions") + "/chat/completions"


def _as_text(prompt: str | list[Message]) -> str:
    if isinstance(prompt, str):
        return prompt
    if len(prompt) == 1:
        return str(prompt[0].get("content") or "")
    return "\n\n".join(f"{turn['role']}: {turn.get('content') or ''}" for turn in prompt)
