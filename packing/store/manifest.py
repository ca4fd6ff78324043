"""What a token store says of itself: what it was made from, what became of the rows, and where its columns lie."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict, TypeVar

from packing import migrate
from packing.core.digests import digest_of
from packing.core.folders import MANIFEST, FolderFormat, Json

FORMAT = FolderFormat(
    name="packplan-token-store",
    version=3,
    checksum=digest_of,
    subject="The token store",
    remedy="Run `packplan build` again, which replaces it, or delete its folder.",
)

Key = dict[str, str]  # A digest for each of "data", "images", "tokenizer", "options" and "ops".
Entry = TypeVar("Entry")


@dataclass(frozen=True, kw_only=True)
class Serving:
    """What is no part of the key, and so may differ between the users of one folder."""

    name: str
    files: list[str]
    about: Json  # Such as a hub dataset's revision.
    warnings: list[str]  # From finding the files.
    tokenizer: str
    layout: str
    image_root: str | None
    image_size: int
    check_images: str
    moved_images: str | None = None
    # For Megatron's pairs:
    stamps: list[list[int]] = field(default_factory=list)
    whole_documents: bool = False


@dataclass(frozen=True, kw_only=True)
class TokenizerEntry:
    backend: str
    vocab_size: int
    vocab_digest: str
    pad_token_id: int
    image_token_ids: list[int]
    processor: Json | None


@dataclass(frozen=True)
class ColumnEntry:
    type: str  # As numpy spells it.
    per: str | None  # What there is one entry for. None for a column that only helps to read others.
    offset: int
    bytes: int
    first_checksum: int

    @property
    def size(self) -> int:
        return self.bytes // int(self.type[2:])


@dataclass(frozen=True)
class ColumnFileEntry:
    name: str
    bytes: int
    digest: str | None  # Of its checksums.
    columns: dict[str, ColumnEntry]

    @classmethod
    def from_json(cls, stored: Json) -> "ColumnFileEntry":
        columns = {name: ColumnEntry(**each) for name, each in stored["columns"].items()}
        return cls(stored["name"], stored["bytes"], stored["digest"], columns)


class FileEntry(TypedDict):
    bytes: int
    sha256: str


class Note(TypedDict):
    """A remark on some rows, and where the first of them is."""

    message: str
    rows: int
    file: int
    line: int


@dataclass(frozen=True, kw_only=True)
class Manifest:
    key: Key
    made_from: Json | None  # What the parts of the key are digests of.
    content_digest: str | None  # Of the samples. None where the tokens lie in Megatron's files.
    serving: Serving
    tokenizer: TokenizerEntry

    rows_read: int
    skipped: int
    without_loss: int
    file_samples: list[int]
    max_token_id: int
    tokenized_here: bool  # Whether any row came as text.
    embeds_images: bool
    warnings: list[Note]
    file_warnings: list[str]
    unread_columns: list[str]
    ops_report: Json | None

    index: ColumnFileEntry
    parts: list[ColumnFileEntry]
    files: dict[str, FileEntry]  # The side files.
    tokenizer_files: list[str]

    @property
    def bytes(self) -> int:
        """Of its index and parts."""
        return sum({each.name: each.bytes for each in (self.index, *self.parts)}.values())

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        if not (folder / MANIFEST).is_file():
            raise ValueError(f"{folder} is not a token store: it has no {MANIFEST}.")
        if not FORMAT.is_named_in(folder):
            raise ValueError(f"{folder} is not a token store: its {MANIFEST} is damaged, or another program's.")
        stored = migrate.store(FORMAT.read(folder))
        nested = {
            "serving": _filled(Serving, stored["serving"]),
            "tokenizer": _filled(TokenizerEntry, stored["tokenizer"]),
            "index": ColumnFileEntry.from_json(stored["index"]),
            "parts": list(map(ColumnFileEntry.from_json, stored["parts"])),
        }
        return _filled(cls, stored | nested)

    def write(self, folder: Path) -> None:
        FORMAT.write(folder, dataclasses.asdict(self))


def _filled(kind: type[Entry], stored: Json) -> Entry:
    """Keys that are no longer read are left out."""
    return kind(**{name: stored[name] for name in kind.__annotations__ if name in stored})
