"""A stretch of one file that can be read without the rest."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from packing.prepare.formats.fields import RowFormat
from packing.prepare.rows import RowError

MAX_ROW_BYTES = 64 << 20
TOO_LARGE = f"the row is larger than {MAX_ROW_BYTES >> 20} MiB, which is the limit"

# What a container gives for each row: its line and its value, which is not yet recognised.
Records = Iterator[tuple[int, Any] | RowError]


class Table(NamedTuple):
    """How a delimited file is laid out."""

    delimiter: str
    names: tuple[str, ...]
    quoting: str = "strict"  # Or "none", or "loose" where a quote may be either a quote or a character.
    padded: bool = False  # A space follows each delimiter.
    has_header: bool = False
    start: int = 0  # The offset of the first row.


@dataclass(frozen=True)
class Shard:
    file: str
    container: str
    # Offsets in the file's text as UTF-8, after decompression. In Parquet and Arrow, row numbers.
    start: int
    stop: int
    line: int
    size: int
    encoding: str = "utf-8"
    table: Table | None = None
    row_format: RowFormat = field(default_factory=RowFormat)
