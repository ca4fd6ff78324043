"""What a token store says of itself: what it was made from, what became of the rows, and where its columns lie."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import NotRequired, TypedDict, TypeVar

from packing import migrate
from packing.core.digests import digest_of
from packing.core.folders import MANIFEST, FolderFormat, Json

FORMAT = FolderFormat(
    name="packplan-token-store",
    version=2,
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


class FileEntry(TypedDict):
    bytes: int
    sha256: NotRequired[str]  # A file of columns has a checksum for each block instead.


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

    arrays: dict[str, ColumnEntry]
    files: dict[str, FileEntry]
    tokenizer_files: list[str]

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
            "arrays": {name: _filled(ColumnEntry, entry) for name, entry in stored["arrays"].items()},
        }
        return _filled(cls, stored | nested)

    def write(self, folder: Path) -> None:
        FORMAT.write(folder, dataclasses.asdict(self))


def _filled(kind: type[Entry], stored: Json) -> Entry:
    """Keys that are no longer read are left out."""
    return kind(**{name: stored[name] for name in kind.__annotations__ if name in stored})
