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
Labels = tuple[tuple[str, tuple[str, ...]], ...]


class Sizes(NamedTuple):
    """Shards grow along a file, so that a small file keeps many cores busy and a large one has not too many."""

    least: int = 256 << 10
    most: int = 2 << 20
    keeps_text: bool = False  # For shards that are read at once, by the process that cuts them.

    @classmethod
    def growing_from(cls, least: int) -> "Sizes":
        return cls(least, max(least, min(8 * least, cls().most)))

    def at(self, offset: int) -> int:
        return min(max(offset // 32, self.least), self.most)


class Table(NamedTuple):
    """How a delimited file is split into cells."""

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
    digest: str = ""  # Of the content.
    seekable: bool = False  # Whether the offsets are also those of the file as it is stored.
    text: bytes | None = field(default=None, repr=False)  # The content, where it need not be read again.
    labels: Labels = ()  # The columns of numbers that stand for names.
    # For samples made of several files:
    beside: tuple[str, ...] = ()  # The image, and any JSON about it.
    given_encoding: str | None = None
