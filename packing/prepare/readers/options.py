"""The keys of a source that say how to read its files."""

import codecs
import os
from dataclasses import dataclass

from packing.core import paths
from packing.core.checks import check_choice, check_whole, shown
from packing.prepare.formats.options import RowOptions

FORMATS = ("json", "jsonl", "csv", "tsv", "plain_tsv", "parquet", "arrow", "lines", "paragraphs", "document")


@dataclass(frozen=True, kw_only=True)
class ReadOptions(RowOptions):
    """Everything is optional: what is not given is recognised, and what is ambiguous is an error."""

    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header: bool | int | None = None
    image_root: str | None = None
    whole_documents: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        # Each value is stored in one spelling, since the options are part of a cache key.
        for name, check in _CHECKS.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, check(value))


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
        paths.absolute(given)  # Refuses a URL with credentials.
        return os.fspath(given)
    raise ValueError(f"image_root is {shown(given)}; give the folder that image paths start from.")


def _whole_documents(given: object) -> bool:
    if isinstance(given, bool):
        return given
    raise ValueError(f"whole_documents is {shown(given)}; give true or false.")


_CHECKS = {
    "format": lambda given: check_choice("format", given, FORMATS),
    "encoding": _encoding,
    "delimiter": _delimiter,
    "header": _header,
    "image_root": _image_root,
    "whole_documents": _whole_documents,
}
