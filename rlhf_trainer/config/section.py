"""What all sections of a config share."""

import os
from collections.abc import Callable
from typing import Annotated, Any, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, WrapValidator, field_validator

from rlhf_trainer.usercode import PassedFunction

Count = Annotated[int, Field(gt=0)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]


def _name_or_callable(value: Any, as_text: Callable[[Any], str]) -> str:
    if isinstance(value, PassedFunction):
        return value
    return PassedFunction.of(value) if callable(value) else as_text(value)


Function = Annotated[str, WrapValidator(_name_or_callable)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, hide_input_in_errors=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _plain_value(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        has_flag = any(isinstance(item, bool) for item in (value if isinstance(value, list | tuple) else [value]))
        if has_flag and bool not in (annotation, *get_args(annotation)):  # pydantic would read true as 1
            raise ValueError("cannot be true or false. Give it a value, with quotes if it is text")
        return os.fspath(value) if isinstance(value, os.PathLike) else value
