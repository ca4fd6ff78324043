"""The keys of a source that say how to read its files."""

import codecs
from typing import Annotated

from pydantic import StrictBool, field_validator

from packing.core import paths
from packing.core.checks import shown
from packing.core.validation import Count, Flag, PathText, Text, fix, one_of
from packing.prepare.formats.options import RowOptions

FORMATS = ("json", "jsonl", "csv", "tsv", "plain_tsv", "parquet", "arrow", "lines", "paragraphs", "document")


class ReadOptions(RowOptions):
    """Everything is optional: what is not given is recognised, and what is ambiguous is an error."""

    format: Annotated[str, one_of(*FORMATS)] | None = None
    """The files' format; by default it is told from their content and then their names."""
    encoding: Text | None = None
    """Any that Python knows, such as `cp1252`; by default UTF-8, or what a byte-order mark says."""
    delimiter: Text | None = None
    """What parts a table's cells, as one ASCII character or `tab`; by default it is recognised."""
    header: Annotated[StrictBool | Count, fix("give true, false, or the header's line number, from 1")] | None = None
    """Whether a table has a header, or the number of its line; by default it is recognised."""
    image_root: Annotated[PathText, fix("give the folder that image paths start from")] | None = None
    """The folder that relative paths of media start from; by default the data file's."""
    whole_documents: Flag | None = None
    """For Megatron files, whether the sequences of a document are joined into one sample."""

    @field_validator("encoding")
    @staticmethod
    def _known_encoding(encoding: str) -> str:
        try:
            "".encode(encoding)
            return codecs.lookup(encoding).name
        except (LookupError, ValueError):
            raise ValueError(
                f"encoding is {shown(encoding)}; give one such as 'utf-8', 'cp1252' or 'gb18030'."
            ) from None

    @field_validator("delimiter")
    @staticmethod
    def _one_character(given: str) -> str:
        delimiter = "\t" if given in ("\\t", "tab") else given
        if len(delimiter) == 1 and delimiter.isascii() and delimiter not in '"\r\n':
            return delimiter
        raise ValueError(f"delimiter is {shown(given)}; give one ASCII character, such as ';', or 'tab'.")

    @field_validator("image_root")
    @staticmethod
    def _without_credentials(root: str) -> str:
        paths.absolute(root)
        return root
