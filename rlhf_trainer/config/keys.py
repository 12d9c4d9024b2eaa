"""Looking keys up in the schema."""

from collections.abc import Iterator
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from rlhf_trainer.config.schema import Config
from rlhf_trainer.config.section import Section
from rlhf_trainer.config.yamltext import Key


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def options(annotation: Any) -> list[Any]:
    """The alternatives of a type, without their constraints."""
    if get_origin(annotation) is Annotated:
        return options(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [option for part in get_args(annotation) for option in options(part)]
    return [annotation]


def types_at(key: Key) -> list[Any]:
    """The types that a value at `key` may have; none if there is no such key."""
    found: list[Any] = [Config]
    for part in key:
        found = [option for parent in found for option in _child_types(parent, part)]
    return found


def section_in(types: list[Any]) -> type[Section] | None:
    return next((kind for kind in types if isinstance(kind, type) and issubclass(kind, Section)), None)


def all_fields(key: Key = ()) -> Iterator[tuple[Key, FieldInfo]]:
    """Every key, sections included, in the schema's order. The items of a list are at index 0."""
    for parent in (key, (*key, 0)):
        section = section_in(types_at(parent))
        for name, field in section.model_fields.items() if section else ():
            yield (*parent, name), field
            yield from all_fields((*parent, name))


def _child_types(parent: Any, part: str | int) -> list[Any]:
    if section := section_in([parent]):
        field = section.model_fields.get(str(part))
        return options(field.annotation) if field else []
    if get_origin(parent) in (list, tuple):
        return options(get_args(parent)[0]) if isinstance(part, int) else []
    if get_origin(parent) is dict:
        return options(get_args(parent)[1])
    return [Any] if parent is Any else []
