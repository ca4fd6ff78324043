"""Keys that a user writes, checked by pydantic, and refused with the value, the cause and a fix.

A key is a field of a `Keys` class. The docstring under it is what editors and the manual say of it.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from functools import partial
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import pydantic
from pydantic import BeforeValidator, Field, StrictBool, StrictStr, ValidationError, WrapValidator
from pydantic_core import ErrorDetails, PydanticCustomError, core_schema

from packing.core.checks import MAX_COUNT, nearest, shown


class _Refusal(ValueError):
    """Raised by a `Keys` class. One that holds it says where it stands."""


class Keys(pydantic.BaseModel):
    """A key that is None counts as not given."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, defer_build=True)
    misplaced: ClassVar[Mapping[str, str]] = {}  # Where a key belongs that is real, but not one of these.
    never_none: ClassVar[Collection[str]] = ()  # Keys for which None is a wrong value.

    def __init__(self, /, **keys: object) -> None:
        try:
            given = check_keys(keys, type(self).model_fields, self.misplaced)
            super().__init__(**given, **dict.fromkeys((keys.keys() - given.keys()) & set(self.never_none)))
        except ValidationError as error:
            raise _Refusal(self._explained(error.errors()[0])) from None
        except ValueError as error:
            raise _Refusal(error) from None

    def given(self) -> dict[str, Any]:
        """The keys that were written, even if at their defaults."""
        return {name: value for name, value in self if name in self.model_fields_set}

    def not_at_default(self) -> dict[str, Any]:
        fields = type(self).model_fields
        return {name: value for name, value in self if value != fields[name].default}

    def changed(self, **changes: object) -> Self:
        return type(self)(**self.given() | changes)

    @classmethod
    def _explained(cls, error: ErrorDetails) -> str:
        name, *inner = error["loc"] or [""]
        key = f"{name}[{inner[0]}]" if inner and isinstance(inner[0], int) else name
        match error["type"]:
            case "value_error":
                cause = error["ctx"]["error"]
                return f"{key}: {cause}" if isinstance(cause, _Refusal) else str(cause)
            case "missing":
                example = (cls.model_fields[str(name)].examples or ["..."])[0]
                return f"the key {name!r} is missing; add a line such as `{name}: {example}`."
            case "model_type":
                return f"{key} is {shown(error['input'])}; give `key: value` lines."
            case "literal_error":
                choices = re.findall("'(.*?)'", error["ctx"]["expected"])
                fix = f"use one of {', '.join(map(repr, choices))}.{nearest(error['input'], choices)}"
                return f"{name} is {shown(error['input'])}; {fix}"
        key = f"{name} of {inner[0]!r}" if inner and isinstance(inner[0], str) else key
        return f"{key} is {shown(error['input'])}; {error['msg']}."


def check_keys(entry: object, known: Iterable[str], misplaced: Mapping[str, str] | None = None) -> dict[str, Any]:
    """The mapping without its empty keys."""
    if not isinstance(entry, dict):
        raise ValueError(f"expected `key: value` lines and found {shown(entry)}.")
    known = set(known)
    for key in entry:
        if key not in known:
            if misplaced and key in misplaced:
                raise ValueError(f"the key {key!r} belongs {misplaced[key]}.")
            hint = nearest(key, sorted(known)) or f" The keys here are {', '.join(sorted(known)[:100])}."
            raise ValueError(f"unknown key {key!r}.{hint}")
    return {key: value for key, value in entry.items() if value is not None}


@contextmanager
def located(where: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None


def fix(advice: str) -> WrapValidator:
    """What to say of a value that is not of the annotated type, unless a part of it has something to say itself."""

    def check(value: object, handler: Callable[[object], object]) -> object:
        try:
            return handler(value)
        except ValidationError as error:
            first = error.errors()[0]
            is_entry = isinstance(value, dict) and first["type"] == "fix" and first["input"] is not value
            if is_entry or first["type"] == "value_error":
                raise
            raise PydanticCustomError("fix", "{advice}", {"advice": advice}) from None

    return WrapValidator(check)


def one_of(*choices: str) -> pydantic.GetPydanticSchema:
    return pydantic.GetPydanticSchema(lambda *_: core_schema.literal_schema(list(choices)))


# What may follow a number, and its factor. A length takes none, as "8k" is 8,192 to some and 8,000 to others.
Endings = Mapping[str, Decimal]
PLAIN: Endings = {"": Decimal(1)}
PERCENT: Endings = {**PLAIN, "%": Decimal("0.01")}
THOUSANDS: Endings = {**PLAIN, **{ending: Decimal(1000**power) for power, ending in enumerate("kmbt", 1)}}
_NUMBER = re.compile(
    r"\s*(\d{1,3}(?:,\d{3})+|\d[\d_]{0,30}\.?\d{0,30}|\.\d{1,30})([eE][-+]?\d{1,2})?\s*([%kmbtKMBT]?)\s*"
)


def read_number(value: object, endings: Endings = PLAIN) -> object:
    """A number as people write it, and a whole one as an int. Anything else stays as it is."""
    if isinstance(value, str) and (match := _NUMBER.fullmatch(value)) and match[3].lower() in endings:
        if "," in value and (endings is PERCENT or match[3]):  # Where fractions are usual, "1,500" may mean 1.5.
            return value
        exact = Decimal(re.sub("[,_]", "", match[1]) + (match[2] or "")) * endings[match[3].lower()]
        return int(exact) if exact == int(exact) else float(exact)
    value = value.item() if isinstance(value, np.generic) else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def number(kind: type, endings: Endings, advice: str, **bounds: Any) -> pydantic.GetPydanticSchema:
    """An int or a float within bounds, which may also be written as text."""
    read = BeforeValidator(partial(read_number, endings=endings))
    checked = Annotated[kind, Field(strict=True, **bounds), read, fix(advice)]  # type: ignore[valid-type]
    described = {"type": ["integer" if kind is int else "number", "string"], "pattern": f"^{_NUMBER.pattern}$"}
    return pydantic.GetPydanticSchema(lambda _, handler: handler.generate_schema(checked), lambda *_: dict(described))


def whole(low: int = 1, high: int = MAX_COUNT, endings: Endings = PLAIN) -> pydantic.GetPydanticSchema:
    return number(int, endings, f"give a whole number from {low:,} to {high:,}", ge=low, le=high)


def positive(endings: Endings = PERCENT, or_zero: bool = False) -> pydantic.GetPydanticSchema:
    advice = f"give {'0 or ' * or_zero}a positive number, such as 1 or 0.5"
    return number(float, endings, advice, allow_inf_nan=False, **{"ge" if or_zero else "gt": 0})


def as_list(value: object) -> object:
    """For a key that takes one value or several."""
    return list(value) if isinstance(value, list | tuple | set) else [value]


Flag = Annotated[StrictBool, fix("give true or false")]
Word = Annotated[StrictStr, Field(min_length=1)]
Text = Annotated[Word, fix("give it as text, in quotes if need be")]
Words = Annotated[list[Word], BeforeValidator(as_list, json_schema_input_type=str | list[str])]
Count = Annotated[int, whole()]
PathText = Annotated[Word, BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)]
