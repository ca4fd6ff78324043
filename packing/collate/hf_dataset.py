"""Packs as a `datasets.Dataset` that lies in the cache, in the columns that TRL gives its own packs."""

import hashlib
import uuid
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from packing.collate.hf_rows import Row, rows_of, write_rows
from packing.core.cache import cache_folder, note_use, one_at_a_time
from packing.core.digests import digest_of
from packing.core.files import atomic_folder, remove, writing_to
from packing.core.imports import require
from packing.core.progress import progress_bar

datasets, arrow = require("datasets", "to_hf"), require("pyarrow", "to_hf")

VERSION = 1  # Raise it whenever the same packs come to give other rows.
_FILE = "rows.arrow"


class PackedRows(datasets.Dataset):  # type: ignore[name-defined]
    def remove_columns(self, column_names: str | list[str], *more: Any, **options: Any) -> Any:
        """A plain Trainer removes the columns that the model does not name, and so makes itself known."""
        if "seq_lengths" in column_names and "input_ids" not in column_names:
            raise ValueError(
                "without seq_lengths the samples of a row would see each other, and a plain Trainer removes it. "
                "These rows are for TRL's SFTTrainer; give PackTrainer the dataset itself, without to_hf()."
            )
        return super().remove_columns(column_names, *more, **options)


def to_hf(packs: Iterable[object], count: int, fingerprint: str, content: object | None) -> Any:
    """`content` stands for the samples. Where nothing does, they are written every time, as they may have changed."""
    home = cache_folder() / "plans"
    with writing_to(home, "the rows", "set PACKPLAN_CACHE to another folder"):
        folder = home / f"rows-{digest_of([VERSION, fingerprint, content or uuid.uuid4().hex])}"
        if content:
            with one_at_a_time(folder):
                if not (folder / _FILE).exists():
                    _write(packs, count, folder)
        else:
            _write(packs, count, folder)
            folder = _named_by_content(folder)
    note_use(folder)
    # What `map` derives is cached beside the file, so equal fingerprints of other samples never meet.
    table = datasets.table.MemoryMappedTable.from_file(str(folder / _FILE))
    return PackedRows(table, fingerprint=fingerprint)


def _write(packs: Iterable[object], count: int, folder: Path) -> None:
    def columns() -> Iterator[dict[str, object]]:
        for row in rows_of(packs, "TRL"):
            yield _columns(row)
            advance(1)

    with atomic_folder(folder) as partial_folder, progress_bar("Writing packs", count) as advance:
        write_rows(columns(), partial(arrow.ipc.new_stream, str(partial_folder / _FILE)))


def _columns(row: Row) -> dict[str, object]:
    """The last two are for a Trainer that gets past `remove_columns`, as on a slice of the rows.

    transformers keeps samples apart by their positions, unless there is a mask. Its default collator passes an empty
    one over, and those that pad, which would add a mask of ones, fail on it.
    """
    return row._asdict() | {"position_ids": row.position_ids, "attention_mask": None}


def _named_by_content(folder: Path) -> Path:
    """So that the cache has one copy, however often the same rows are written."""
    with (folder / _FILE).open("rb") as file:
        named = folder.with_name(f"rows-{hashlib.file_digest(file, 'sha256').hexdigest()}")
    with atomic_folder(named) as partial_folder:
        (folder / _FILE).rename(partial_folder / _FILE)
    remove(folder)
    return named
