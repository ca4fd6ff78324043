"""What became of the rows of one part, kept in the cache so that no build does them twice.

A result is named after its shards' content. Where it also depends on something else, such as the images that the
rows name, and that has changed, the new result goes beside the first under a name that covers the change.
"""

import json
import os
import struct
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest as checksum_of

from packing.core.digests import digest_of
from packing.core.errors import DamagedError
from packing.core.stamps import RECORD, refreshed
from packing.media.files import MediaPaths
from packing.store.columns import IN_PARTS, KEPT, Columns
from packing.store.manifest import ColumnFileEntry

VERSION = 7  # Of these files, and of what a shard's pass puts into them.
SHARDS = "shards"
PART_SUFFIX = ".part"  # A part lies beside its result, unless it is in an object store.
IN_USE = "in-use.lock"  # Builds share it, and pruning needs it alone.
UNTOKENIZED = "untokenized"  # Beside the samples' columns, those of the rows that were not chosen.
_START = struct.Struct("<QQ")  # The checksum of all the rest, and the header's size.


@dataclass(kw_only=True)
class Result:
    """Of one shard, or of all those of a part. Files go by their position among the part's."""

    rows_read: int
    columns: Columns
    skipped: list[tuple[int, int, str]] = field(default_factory=list)  # File, line and reason.
    notes: dict[str, list[int]] = field(default_factory=dict)  # For each, the first sample of each row that has it.
    file_warnings: list[str] = field(default_factory=list)
    unread_columns: list[str] = field(default_factory=list)
    max_token_id: int = -1
    tokenized_here: bool = False
    embeds_images: bool = False
    # Every image file that a row names, with that row's file. Also a row that is left out counts, since it might be
    # kept once its image is mended.
    watched: list[tuple[int, str]] = field(default_factory=list)
    image_records: NDArray[np.void] = field(default_factory=lambda: np.zeros(0, RECORD))  # One for each of those.
    ops: list[bytes] = field(default_factory=list)  # What the operators did in each shard,
    rows_left: list[int] = field(default_factory=list)  # and the rows that they left, which "positions" counts through.
    surroundings: str = ""
    part: ColumnFileEntry | None = None
    part_at: str | None = None  # The URL of its folder.

    @property
    def samples(self) -> int:
        return len(self.columns["sample"]["lengths"])

    @property
    def names_files(self) -> bool:
        """Messages hold paths and lines, and operators see them."""
        return bool(self.file_warnings or self.skipped or self.ops)

    def to_bytes(self) -> bytes:
        named = [(per, name, array) for per, arrays in self.columns.items() for name, array in arrays.items()]
        blobs = [self.image_records.tobytes(), *(array.tobytes() for _, _, array in named), *self.ops]
        header = {name: value for name, value in vars(self).items() if name not in ("image_records", "ops")}
        header |= {"columns": [(per, name, array.dtype.str) for per, name, array in named]}
        text = json.dumps(header | {"part": self.part and asdict(self.part), "sizes": list(map(len, blobs))}).encode()
        content = b"".join([text, *blobs])
        return _START.pack(checksum_of(content, len(text)), len(text)) + content

    @classmethod
    def read(cls, path: Path) -> "Result":
        """A damaged file is removed."""
        data = path.read_bytes().ljust(_START.size)
        (checksum, size), content = _START.unpack_from(data), memoryview(data)[_START.size :]
        if checksum_of(content, size) != checksum:
            path.unlink(missing_ok=True)
            raise DamagedError(f"The finished shard {path} was damaged, and is now removed; build again.")
        header = json.loads(bytes(content[:size]))
        ends = list(accumulate(header.pop("sizes"), initial=size))
        blobs = (content[start:stop] for start, stop in pairwise(ends))
        header["image_records"], columns = np.frombuffer(next(blobs), RECORD), Columns()
        for per, name, kind in header["columns"]:
            columns.setdefault(per, {})[name] = np.frombuffer(next(blobs), kind)
        part = header["part"] and ColumnFileEntry.from_json(header["part"])
        return cls(**header | {"columns": columns, "part": part, "ops": list(map(bytes, blobs))})


def joined(results: Sequence[Result]) -> Result:
    """Those of consecutive shards as one. Of the columns that go into the part, only the names stay."""
    notes: dict[str, list[int]] = {}
    samples = rows = 0
    for each in results:
        for message, noted in each.notes.items():
            notes.setdefault(message, []).extend(samples + sample for sample in noted)
        for per in each.columns.keys() & {"sample", UNTOKENIZED}:
            each.columns[per]["positions"] += rows
        samples, rows = samples + each.samples, rows + sum(each.rows_left)
    columns: Columns = {}
    filled = [each for each in results if each.samples] or results[:1]
    for per, named in filled[0].columns.items():
        having = results if per == UNTOKENIZED else filled
        columns[per] = {
            name: array[:0] if per in IN_PARTS else np.concatenate([each.columns[per][name] for each in having])
            for name, array in named.items()
        }

    def every(name: str) -> list:
        return list(chain.from_iterable(getattr(each, name) for each in results))

    return Result(
        rows_read=sum(each.rows_read for each in results),
        columns=columns,
        notes=notes,
        skipped=every("skipped"),
        file_warnings=every("file_warnings"),
        unread_columns=list(dict.fromkeys(every("unread_columns"))),
        max_token_id=max(each.max_token_id for each in results),
        tokenized_here=any(each.tokenized_here for each in results),
        embeds_images=any(each.embeds_images for each in results),
        watched=every("watched"),
        image_records=np.concatenate([each.image_records for each in results]),
        ops=every("ops"),
        rows_left=every("rows_left"),
    )


def check_kept_alike(columns: Iterable[tuple[str, str, str]]) -> None:
    """Takes for each column a file that has it, what it has one entry for, and its name."""
    seen: dict[str, tuple[str, str]] = {}
    for file, per, name in columns:
        first_file, first_per = seen.setdefault(name, (file, per))
        if per != first_per and name.startswith(KEPT):
            raise ValueError(
                f"The kept column {name.removeprefix(KEPT)!r} has a number for each {first_per} in {first_file}, and "
                f"later one for each {per}, in {file}; give every row the same kind."
            )


class Place(NamedTuple):
    """Where a part's rows lie. Their lines count from `first_lines`, so a row deleted before them changes nothing."""

    paths: MediaPaths
    first_lines: list[int]  # One for each of its files.


def surroundings(place: Place | None, image_records: NDArray[np.void]) -> str:
    """All that a result depends on besides its shards: its images, and its place where it names any file or line."""
    return digest_of(place and [place.paths.files, place.paths.image_root, place.first_lines], image_records["digest"])


def find_result(first: Path, place: Place) -> tuple[Path, Result | None]:
    """Where it is or belongs, and the result with its images' records as they are now.

    `first` is the name that the shards' content gives.
    """
    path = first
    try:
        result = Result.read(path)
        records = watched_records(result.watched, place.paths, result.image_records)
        if surroundings(place if result.names_files else None, records) != result.surroundings:
            path = first.with_name(f"{first.name}-{surroundings(place, records)[:16]}")
            result = Result.read(path)
            if not np.array_equal(result.image_records["digest"], records["digest"]):
                path.unlink(missing_ok=True)  # An image changed while it was being made.
                return path, None
    except (FileNotFoundError, DamagedError):
        return path, None
    result.image_records = records
    return path, result


def watched_records(
    watched: Sequence[tuple[int, str]], paths: MediaPaths, known: NDArray[np.void] | None = None
) -> NDArray[np.void]:
    """Each image's stamp and digest. One that several rows name is looked at once."""
    images = [paths.path(file, os.fsencode(reference)) for file, reference in watched]
    firsts: dict[str, int] = {}
    positions = np.array([firsts.setdefault(image, number) for number, image in enumerate(images)], np.intp)
    records, distinct = np.zeros(len(images), RECORD), list(firsts.values())
    if images:
        records[distinct] = refreshed(list(firsts), None if known is None else known[distinct])
    return records[positions]
