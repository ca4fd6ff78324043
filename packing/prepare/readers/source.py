"""`RowSource`: all that the rest of packplan knows about where rows come from."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import xxhash

from packing.core.digests import digest_of
from packing.prepare.formats.columns import RowFormat
from packing.prepare.rows import Record, Row, RowError, TokenRun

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
    inner: "Shard | None" = None  # In a hub dataset: the piece of a file. `start` and `stop` count its records.
    # For samples made of several files:
    beside: tuple[str, ...] = ()  # The image, and any JSON about it.
    given_encoding: str | None = None


# Raise it whenever the same data and options come to give other rows. It is in the cache's keys and no fingerprint.
READING_VERSION = 3


@dataclass(frozen=True)
class SourceShard:
    """What one worker reads at a time: a stretch of one file, or several small files."""

    key: str  # Of all that decides its rows, but for the images' content. It holds no folder, so the data can move.
    pieces: tuple[Shard, ...]

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)

    @property
    def files(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(piece.file for piece in self.pieces))


class Section(NamedTuple):
    """A part of a source that any process can key, cut and read without the others: a file, or a run of small ones."""

    files: tuple[str, ...] = ()  # All that reading it opens, but for media. Empty where rows do not come from files.
    size: int = 0


class RowSource(ABC):
    """A new kind of source is a subclass and a line in `open_source`. It has to pickle, to reach the workers."""

    name: str  # For messages, where the user gave none.
    files: list[str]  # The values that `Row.file` takes.
    image_root: str | None = None  # Where relative image paths start, if not in each file's folder.
    warnings: Sequence[str] = ()  # From finding the files. The caller says them.
    holds_tokens = False  # Whether `read` gives a TokenRun instead of rows.

    @abstractmethod
    def identity(self) -> str:
        """A digest of the data, for fingerprints."""

    def file_digests(self) -> str:
        """The SHA-256 of each file, joined, where the rows are read from files."""
        return ""

    def key(self) -> str:
        """For the cache: it also changes when the same data would be read in another way."""
        return digest_of([self.identity(), READING_VERSION])

    def sections(self) -> list[Section]:
        """In the order of their rows. It reads no file. Adding a file leaves all but one as they are."""
        return [Section()]

    def digests(self, section: Section) -> dict[str, str]:
        """Of the section's files. Another process may work them out, for `adopt`."""
        return {}

    def adopt(self, digests: dict[str, str]) -> None:  # noqa: B027 (most kinds have none)
        """Spares `identity` and the keys from reading these files."""

    def section_key(self, section: Section) -> str:
        """Under the same options, sections with equal keys are cut alike."""
        return self.key()

    @abstractmethod
    def cut(self, section: Section, shard_bytes: int = Sizes().least) -> list[SourceShard]:
        """In the order of their rows. Appending rows leaves the earlier shards as they are."""

    def shards(self, shard_bytes: int = Sizes().least) -> list[SourceShard]:
        """Those of all sections, cut in this process."""
        shards = [shard for section in self.sections() for shard in self.cut(section, shard_bytes)]
        if not shards:
            raise ValueError(f"{self.name} has no rows.")
        return shards

    @abstractmethod
    def read(self, shard: SourceShard) -> Iterator[Row | RowError | TokenRun]:
        """A broken row is yielded as its error. Raises if the data has changed since the source was opened."""

    def records(self) -> Iterator[tuple[str, Records]]:
        """The records as they are, with nothing recognised: in stretches, each after the name of its file."""
        raise ValueError(f"{self.files[0]} holds tokens, and no records.")

    def about(self) -> dict[str, object]:
        """What a built plan records besides the names of the files."""
        return {}

    def serving(self) -> Record:
        """What `open_pairs` needs besides the names of the files."""
        return {}


def piece_key(piece: Shard, name: str, folder: str) -> str:
    """`name` stands for the piece's file, and image paths count from `folder`."""
    row_format = replace(piece.row_format, image_root=piece.row_format.image_root.removeprefix(folder))
    reading = piece.container, piece.encoding, piece.given_encoding, piece.table, piece.labels, row_format
    # The digest of JSON lines says all, so a row that is deleted before them changes nothing.
    line = 0 if piece.container == "jsonl" else piece.line
    return xxhash.xxh3_128_hexdigest(ascii((READING_VERSION, name, line, piece.digest, reading)).encode())
