"""Which tools a row is offered."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from rlhf_trainer.config.messages import did_you_mean
from rlhf_trainer.data.columns import find, tools_of
from rlhf_trainer.data.messages import ColumnError, ToolSchemas, from_json, function_of
from rlhf_trainer.data.rows import Notes, Row, fold, listing
from rlhf_trainer.errors import UsageError

_EXPECTED = "a list of tools' names"


def names_of(tools: ToolSchemas) -> list[str]:
    return [function_of(tool)["name"] for tool in tools]


@dataclass(frozen=True)
class OfferedTools:
    schemas: ToolSchemas = field(default_factory=list)  # of rollout.tools
    column: str | None = None  # rollout.tools_column

    def check_columns(self, columns: Collection[str]) -> None:
        if self.column is not None and fold(self.column) not in map(fold, columns):
            raise UsageError(
                f"rollout.tools_column is {self.column!r}, and the data has {listing(columns)}. "
                "Name one of them, or add the column."
            )

    def allowed(self, values: Mapping[str, Any]) -> ToolSchemas:
        """Those that the row may call."""
        column = None if self.column is None else find(values, self.column)
        if column is None:
            return self.schemas
        named, known = _named(values[column], column), names_of(self.schemas)
        for name in named:
            if name not in known:
                raise ColumnError(
                    column,
                    f"rollout.tools has no tool {name!r:.60}.{did_you_mean(name, known)} "
                    f"Add it there, or name some of {listing(known)}.",
                )
        return [tool for tool, name in zip(self.schemas, known, strict=True) if name in named]

    def shown(self, row: Row, notes: Notes) -> ToolSchemas:
        """Those that the row may call and, unless a column chooses them, the others of its own `tools`."""
        if self.column is not None:
            return self.allowed(row.values)
        try:
            own = tools_of(row.values)
        except ColumnError:
            own = None
        # The column may be meant for a reward function or the environment.
        if own is None or not all("name" in function_of(tool) for tool in own):
            hint = " (rollout.tools_column would read them as names)" if self.schemas else ""
            notes.count(f"whose `tools` are no JSON schemas, so the model does not see them{hint}", row.origin)
            return self.schemas
        if own and self.schemas:
            names = names_of(self.schemas)
            if not set(names) <= set(names_of(own)):
                what = "that get more tools than their `tools` list; set rollout.tools_column=tools to offer only those"
                notes.count(what, row.origin)
            if own := [tool for tool in own if function_of(tool)["name"] not in names]:
                notes.count("whose `tools` offer one that rollout.tools lacks, so that calls of it fail", row.origin)
        return self.schemas + own


def _named(value: Any, column: str) -> list[str]:
    """From names or schemas, as a list or as JSON text, or from names between commas as in a CSV cell."""
    if isinstance(value, str) and not value.lstrip().startswith(("[", "{", '"')):
        return value.replace(",", " ").replace(";", " ").split()
    value = from_json(value, column, _EXPECTED)
    items = value.tolist() if hasattr(value, "tolist") else value
    items = items if isinstance(items, list | tuple) else [items]
    names = [function_of(dict(item)).get("name") if isinstance(item, Mapping) else item for item in items]
    if not all(isinstance(name, str) for name in names):
        raise ColumnError(column, f"expected {_EXPECTED}, but found {value!r:.60}. Fix or remove the row.")
    return list(map(str, names))
