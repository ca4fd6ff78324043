"""The keys of a source that say how to read its files."""

import codecs
import os
from collections.abc import Mapping
from dataclasses import dataclass

from packing.core.checks import check_choice, check_whole, nearest, shown
from packing.prepare.formats.columns import NAMES, shapes_for

FORMATS = ("json", "jsonl", "csv", "tsv", "plain_tsv", "parquet", "arrow", "lines", "paragraphs", "document")
_FIELD_SPELLINGS = {"image": "images"}


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Everything is optional: what is not given is recognised, and what is ambiguous is an error."""

    columns: Mapping[str, str | int | None] | None = None
    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header: bool | int | None = None
    image_root: str | None = None
    prompt: str | None = None

    def __post_init__(self) -> None:
        # Each value is stored in one spelling, since the options are part of a cache key.
        for name, check in _CHECKS.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, check(value))


def _columns(given: object) -> dict[str, str | int | None] | None:
    if not isinstance(given, Mapping):
        raise ValueError(
            f"columns is {shown(given)}; map each field to a column's name or position, "
            "such as {prompt: question, completion: 1}."
        )
    columns: dict[str, str | int | None] = {}
    for key, column in given.items():
        field = _FIELD_SPELLINGS.get(key, key)
        if field not in NAMES:
            backwards = isinstance(column, str) and column in NAMES
            hint = f" The field comes first: {{{column}: {key}}}." if backwards else nearest(key, NAMES)
            raise ValueError(f"columns has the field {shown(key)}; use {', '.join(NAMES)}.{hint}")
        if (
            column is None
            or (isinstance(column, str) and column)
            or (isinstance(column, int) and not isinstance(column, bool) and column >= 0)
        ):
            columns[field] = column
        else:
            raise ValueError(f"columns.{key} is {shown(column)}; give a column's name, its position from 0, or null.")
    if columns.get("images") is not None and "text" in columns and "caption" not in columns:
        columns["caption"] = columns.pop("text")
    if not shapes_for(columns):
        raise ValueError(
            f"columns has {', '.join(columns)}, which no one format has together; "
            "name text, or prompt and completion, or messages, or images and caption, or input_ids."
        )
    return dict(sorted(columns.items())) or None


def _encoding(given: object) -> str:
    try:
        "".encode(given)  # type: ignore[arg-type]
        return codecs.lookup(str(given)).name
    except (LookupError, TypeError, ValueError):
        raise ValueError(f"encoding is {shown(given)}; give one such as 'utf-8', 'cp1252' or 'gb18030'.") from None


def _delimiter(given: object) -> str:
    delimiter = "\t" if given in ("\\t", "tab") else given
    if isinstance(delimiter, str) and len(delimiter) == 1 and delimiter.isascii() and delimiter not in '"\r\n':
        return delimiter
    raise ValueError(f"delimiter is {shown(given)}; give one ASCII character, such as ';', or 'tab'.")


def _header(given: object) -> bool | int:
    if isinstance(given, bool):
        return given
    try:
        return check_whole("header", given)
    except ValueError:
        raise ValueError(f"header is {shown(given)}; give true, false, or the header's line number, from 1.") from None


def _image_root(given: object) -> str:
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    raise ValueError(f"image_root is {shown(given)}; give the folder that image paths start from.")


def _prompt(given: object) -> str:
    if isinstance(given, str):
        return given
    raise ValueError(f"prompt is {shown(given)}; give the text that asks for a caption.")


_CHECKS = {
    "columns": _columns,
    "format": lambda given: check_choice("format", given, FORMATS),
    "encoding": _encoding,
    "delimiter": _delimiter,
    "header": _header,
    "image_root": _image_root,
    "prompt": _prompt,
}
