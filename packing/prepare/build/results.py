"""What became of one shard, kept in the cache so that no build does it twice.

A result is named after the shard's content. Where it also depends on something else, such as the images that the
rows name, and that has changed, the new result goes beside the first under a name that covers the change.
"""

import json
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest as checksum_of

from packing.core.digests import digest_of
from packing.core.errors import DamagedError
from packing.core.stamps import RECORD, refreshed
from packing.media.files import MediaPaths
from packing.store.columns import Columns

VERSION = 5  # Of these files, and of what a shard's pass puts into them.
SHARDS = "shards"
IN_USE = "in-use.lock"  # Builds share it, and pruning needs it alone.
_START = struct.Struct("<QQ")  # The header's size and checksum.


class Result(NamedTuple):
    """Files go by their position among the shard's."""

    summary: dict[str, Any]
    columns: Columns
    # Every image file that a row names, as [file, reference]. Also a row that is left out counts, since it
    # might be kept once its image is mended.
    watched: list[list[Any]]
    image_records: NDArray[np.void]  # One for each of those.
    ops: bytes = b""

    def pieces(self) -> list[Any]:
        """The bytes of its file. They are not joined, as one long row would then be in memory twice."""
        named = [(per, name, array) for per, arrays in self.columns.items() for name, array in arrays.items()]
        extras = json.dumps(self.watched).encode(), self.image_records.tobytes(), self.ops
        blobs: list[Any] = [*extras, *(_packed(array) for _, _, array in named)]
        header = {
            "summary": self.summary,
            "columns": [(per, name, array.dtype.str, len(array)) for per, name, array in named],
            "blobs": [(len(blob), checksum_of(blob)) for blob in blobs],
        }
        text = json.dumps(header).encode()
        return [_START.pack(len(text), checksum_of(text)), text, *blobs]


def _packed(array: NDArray[Any]) -> memoryview:
    return (np.packbits(array) if array.dtype == bool else np.ascontiguousarray(array).view(np.uint8)).data


def _unpacked(data: bytes, kind: str, size: int) -> NDArray[Any]:
    if np.dtype(kind) == bool:
        return np.unpackbits(np.frombuffer(data, np.uint8), count=size).view(bool)
    return np.frombuffer(data, kind)


def read_result(path: Path, *, with_columns: bool = True) -> Result:
    """Without `with_columns` they come empty, but with their types. A damaged file is removed."""
    with path.open("rb") as file:
        size, checksum = _START.unpack(file.read(_START.size).ljust(_START.size, b"\xff"))
        header = json.loads(_read(file, path, min(size, os.fstat(file.fileno()).st_size) or 1, checksum))
        blobs = iter(header["blobs"])
        watched, records, ops = (_read(file, path, *next(blobs)) for _ in range(3))
        columns: Columns = {}
        for (per, name, kind, size), blob in zip(header["columns"], blobs, strict=True):
            array = _unpacked(_read(file, path, *blob), kind, size) if with_columns else np.zeros(0, kind)
            columns.setdefault(per, {})[name] = array
    return Result(header["summary"], columns, json.loads(watched), np.frombuffer(records, RECORD), ops)


def _read(file: BinaryIO, path: Path, size: int, checksum: int) -> bytes:
    data = file.read(size)
    if len(data) != size or checksum_of(data) != checksum:
        path.unlink(missing_ok=True)
        raise DamagedError(f"The finished shard {path} was damaged, and is now removed; build again.")
    return data


class Place(NamedTuple):
    """Where a shard lies. Its samples' lines count from `first_lines`, so a row deleted before it changes nothing."""

    paths: MediaPaths
    first_lines: list[int]  # One for each of its files.


def surroundings(place: Place | None, image_records: NDArray[np.void]) -> str:
    """All that a result depends on besides its shard: its images, and its place where it names any file or line."""
    return digest_of(place and [place.paths.files, place.paths.image_root, place.first_lines], image_records["digest"])


class Found(NamedTuple):
    path: Path
    result: Result | None  # Without columns, and with its images' records as they are now. None if it is yet to make.


def find_result(first: Path, place: Place) -> Found:
    """`first` is the name that the shard's content gives."""
    path = first
    try:
        result = read_result(path, with_columns=False)
        records = watched_records(result.watched, place.paths, result.image_records)
        now = surroundings(place if result.summary["names_files"] else None, records)
        if now != result.summary["surroundings"]:
            path = first.with_name(f"{first.name}-{surroundings(place, records)[:16]}")
            result = read_result(path, with_columns=False)
            if not np.array_equal(result.image_records["digest"], records["digest"]):
                path.unlink(missing_ok=True)  # An image changed while it was being made.
                return Found(path, None)
    except (FileNotFoundError, DamagedError):
        return Found(path, None)
    return Found(path, result._replace(image_records=records))


def watched_records(
    watched: Sequence[Sequence[Any]], paths: MediaPaths, known: NDArray[np.void] | None = None
) -> NDArray[np.void]:
    """Each image's stamp and digest. One that several rows name is looked at once."""
    images = [paths.path(file, os.fsencode(reference)) for file, reference in watched]
    firsts: dict[str, int] = {}
    positions = np.array([firsts.setdefault(image, number) for number, image in enumerate(images)], np.intp)
    records, distinct = np.zeros(len(images), RECORD), list(firsts.values())
    if images:
        records[distinct] = refreshed(list(firsts), None if known is None else known[distinct])
    return records[positions]
