"""Single values: JSON within the limits, text, and lists that a table holds as text.

Everything in this package raises a plain ValueError whose message is the reason; the reader adds file and line.
"""

import ast
import io
import json
import math
import os
import re
from collections.abc import Mapping
from typing import Any

from packing.core.checks import shown
from packing.prepare.rows import Record, Turn

MAX_DEPTH = 64
TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep, which is the limit"

_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_PYTHON_STRING = re.compile(r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?""")
_MAX_LITERAL = 1 << 20  # Python's parser takes hundreds of bytes of memory for each one that it reads.
_SURROGATE = re.compile("[\ud800-\udfff]")


class Unread:
    """A member of an archive that is not text. It can be given as an image or the like, and never becomes text."""

    __slots__ = ("file", "name")

    def __init__(self, name: str, file: str | bytes) -> None:
        self.name, self.file = name, file  # Its address, or in a compressed archive its bytes.

    def __repr__(self) -> str:
        return f"<the file {self.name}, which is not text>"

    def __str__(self) -> str:
        raise ValueError(f"the file {self.name} is not text")


def _without_repeats(pairs: list[tuple[str, Any]]) -> Record:
    result = dict(pairs)
    if len(result) < len(pairs):
        for key, value in pairs:
            if result[key] != value:
                raise ValueError(f"the key {shown(key)} is there twice with different values; keep one")
    return result


# pandas writes a missing value as NaN. Without `strict`, a raw tab in a string is a tab.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_without_repeats,
    parse_constant=lambda word: None if word == "NaN" else float(word),
    strict=False,
)


def parse_json(text: str) -> Any:
    """Raises `json.JSONDecodeError` for bad syntax, and another ValueError for JSON that we refuse."""
    try:
        # For a short row, `decode` spends a quarter of its time looking for white space at the ends.
        value, end = _DECODER.raw_decode(text) if text[:1] == "{" else (None, -1)
        if end != len(text):
            value = _DECODER.decode(text)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    # Walking every value would cost more than parsing it, and these two tests clear nearly all rows.
    if text.count("{") + text.count("[") > MAX_DEPTH or ("\\" in text and _ESCAPED_SURROGATE.search(text)):
        _check(value, 1)
    return value


def _check(value: object, depth: int) -> None:
    if isinstance(value, str):
        if not value.isascii() and (half := _SURROGATE.search(value)):
            raise ValueError(f"the text holds half of a character, {half[0]!a}, such as a cut emoji; remove it")
    elif isinstance(value, dict | list | tuple):
        if depth > MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            _check(item, depth + 1)


def is_empty(value: object) -> bool:
    """Whether an optional column says nothing."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == []


def as_string(name: str, value: object) -> str:
    if isinstance(value, str):
        return value
    raise ValueError(f"{name} is {'missing or null' if value is None else shown(value)}; it must be a string")


def as_text(name: str, value: object) -> str:
    """A string, or a number such as the answer to a sum, so that JSON reads like the same table in CSV."""
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return str(value)
    return as_string(name, value)


def as_number(value: Any) -> float | None:
    """A finite number or a truth value, also as a table spells it. None for anything else."""
    if isinstance(value, str):
        value = {"true": 1, "yes": 1, "false": 0, "no": 0}.get(value.strip().lower(), value)
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def exchange(question: object, answer: object) -> list[Turn]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def unpacked(name: str, value: Any) -> Any:
    """A list or an object, which a table may hold as JSON or as Python prints it."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except json.JSONDecodeError as error:
        reason = f"{name} is the text {shown(value)}, which is not JSON ({error.msg})"
    # numpy prints a list without commas, and Python would read its ['a' 'b'] as ['ab'].
    if len(value) > _MAX_LITERAL or re.search(r"'\s+'", _PYTHON_STRING.sub("''", value)):
        raise ValueError(reason)
    try:
        literal = ast.literal_eval(value.strip())
        return parse_json(json.dumps(literal))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise ValueError(reason) from None


def as_list(name: str, value: object) -> list[Any]:
    items = unpacked(name, value)
    if isinstance(items, list):
        return items
    raise ValueError(f"{name} is {shown(value)}; it must be a list")


def as_object(name: str, value: object) -> Record:
    """An object without its null keys."""
    if type(value) is dict and None not in value.values():
        return value.copy()
    item = unpacked(name, value)
    if isinstance(item, dict):
        return {key: each for key, each in item.items() if each is not None}
    raise ValueError(f"{name} is {shown(value)}; it must be an object")


def as_plain(value: Any, depth: int = 1) -> Any:
    """A copy of what a user's code made, that holds what a file could: arrays become lists, and pictures PNG."""
    if isinstance(value, str):
        _check(value, depth)
        return str.__str__(value)  # Of an enum, its value.
    if isinstance(value, Mapping | list | tuple):
        if depth > MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        if isinstance(value, Mapping):
            return {str(key): as_plain(item, depth + 1) for key, item in value.items()}
        return [item if type(item) is int else as_plain(item, depth + 1) for item in value]
    if hasattr(value, "tolist"):
        return as_plain(value.tolist(), depth)
    if hasattr(value, "getexif"):
        return _encoded(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return None if isinstance(value, float) and value != value else value  # pandas has NaN for a missing value.


def _encoded(picture: Any) -> bytes:
    saved = io.BytesIO()
    try:
        is_kept = picture.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
        (picture if is_kept else picture.convert("RGB")).save(saved, "PNG", compress_level=1, exif=picture.getexif())
    except OSError as error:
        raise ValueError(f"a picture in the row cannot be read ({error})") from None
    return saved.getvalue()


def kept_value(name: str, value: object) -> float | list[float]:
    if isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("[")):
        items = as_list(name, value)
        numbers = list(map(as_number, items))
        if None in numbers:
            raise ValueError(f"{name} holds {shown(items[numbers.index(None)])}; `keep` takes a flat list of numbers")
        return numbers  # type: ignore[return-value]
    number = as_number(value)
    if number is None:
        found = "missing or null" if value is None else shown(value)
        raise ValueError(f"{name} is {found}; `keep` takes a number, true or false, or one number for each token")
    if type(value) is int and number != value:
        raise ValueError(f"{name} is {value}, which would be rounded; `keep` takes whole numbers up to 2**53")
    return number
