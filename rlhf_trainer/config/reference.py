"""The generated part of docs/configuration.md: `python -m rlhf_trainer.config.reference docs/configuration.md`."""

import sys
from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from rlhf_trainer.config.keys import all_fields, dotted, options, section_in, types_at
from rlhf_trainer.config.presets import PRESETS
from rlhf_trainer.config.yamltext import Key, write

MARKER = "<!-- Generated from here on: python -m rlhf_trainer.config.reference docs/configuration.md -->"

_TYPE_NAMES = {int: "integer", float: "number", str: "text", bool: "flag", dict: "mapping", list: "list", tuple: "pair"}


def reference() -> str:
    lines = ["## Presets", "", "| `algorithm` | Changes to the defaults |", "|---|---|"]
    lines += [f"| `{name}` | {', '.join(_settings(preset)) or 'none'} |" for name, preset in PRESETS.items()]
    lines += ["", "## Keys", "", "The defaults are those of `ppo`. `N` is an index in a list."]
    rows = [(key, field) for key, field in all_fields() if _is_listed(key, field)]
    for section, members in groupby(rows, lambda row: row[0][0] if len(row[0]) > 1 else "Top level"):
        lines += ["", f"### {section}", "", "| Key | Type | Default | Meaning |", "|---|---|---|---|"]
        lines += [_row(key, field) for key, field in members]
    return "\n".join(lines) + "\n"


def with_reference(page: str) -> str:
    return f"{page.partition(MARKER)[0]}{MARKER}\n\n{reference()}"


def _is_listed(key: Key, field: FieldInfo) -> bool:
    is_heading = len(key) == 1 and section_in([field.annotation])
    as_in_train = key[:3] in (("data", "eval", 0), ("data", "ptx", 0)) and types_at(("data", "train", *key[2:]))
    return not (is_heading or as_in_train)


def _row(key: Key, field: FieldInfo) -> str:
    kinds = [name for option in options(field.annotation) for name in _type_names(option)]
    default = "required" if field.is_required() else f"`{_flow(field.default)}`"
    meaning = " ".join((field.description or "").split()).replace("|", r"\|")
    return f"| `{dotted(key).replace('.0.', '.N.')}` | {', '.join(kinds)} | {default} | {meaning} |"


def _type_names(option: Any) -> list[str]:
    if get_origin(option) is Literal:
        return [f"`{value}`" for value in get_args(option)]
    if get_origin(option) is list and get_origin(get_args(option)[0]) is Literal:
        return [f"list of {', '.join(_type_names(get_args(option)[0]))}"]
    return [] if option is type(None) else [_TYPE_NAMES.get(get_origin(option) or option, "section")]


def _settings(section: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in section.items():
        if isinstance(value, Mapping) and value:
            yield from _settings(value, f"{prefix}{name}.")
        else:
            yield f"`{prefix}{name}={_flow(value)}`"


def _flow(value: Any) -> str:
    return write([value], one_line=True).strip()[1:-1]


if __name__ == "__main__":
    for page in map(Path, sys.argv[1:]):
        page.write_text(with_reference(page.read_text(encoding="utf-8")), encoding="utf-8")
    if not sys.argv[1:]:
        print(reference(), end="")
