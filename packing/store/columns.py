"""Columns: flat arrays with one entry for each sample, or for each of the things that a sample has several of.

A file of columns holds them one after the other, and then a checksum for each block of each.
"""

import contextlib
import shutil
import tempfile
from array import array
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from packing.core.errors import DamagedError
from packing.core.folders import Blocks, CheckedArray, block_count, map_file
from packing.core.remote import RemoteArray, RemoteFile
from packing.store.manifest import ColumnEntry, ColumnFileEntry

KEPT = "keep."  # Starts the name of a column that the rows brought along.
CHECKSUMS = "checksums"
# Entries under one checksum. With fewer, the calls cost more than the bytes; with more, a lone sample pays for them.
BLOCK = 32768
_checksum = xxh3_64_intdigest  # Four times as fast as CRC-32.
_ALIGNMENT = 8
_HELD_IN_MEMORY = 1 << 20

Columns = dict[str, dict[str, np.ndarray]]  # By what there is one entry for, and then by name.
Types = dict[str, dict[str, DTypeLike]]  # Laid out like `Columns`.


class Nesting(NamedTuple):
    within: str
    counts: str  # The column that says how many each of those has.
    offsets: str  # Its running sum from 0, which a store holds too.


NESTINGS = {
    "token": Nesting("sample", "lengths", "token_offsets"),
    "sequence": Nesting("sample", "sequences", "first_sequences"),
    "image": Nesting("sample", "media", "first_images"),  # A file of any kind of media.
    "image_byte": Nesting("image", "image_sizes", "image_offsets"),
}
# What lies in a store's parts, by the column that counts it there. All else is in the store's index.
IN_PARTS = {"token": "tokens", "image_byte": "image_data"}


def running_sum(counts: ArrayLike) -> NDArray[np.int64]:
    """From 0, so one entry longer."""
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(counts, dtype=np.int64)])


class _Column:
    def __init__(self, file: IO[bytes], kind: DTypeLike, per: str | None) -> None:
        self.file, self.kind, self.per = file, np.dtype(kind).newbyteorder("<"), per
        self.checksums = array("Q")
        self._open_block = b""
        self.bytes = 0

    def append(self, values: ArrayLike) -> None:
        data = np.ascontiguousarray(values, self.kind).view(np.uint8).data
        self.file.write(data)
        size = BLOCK * self.kind.itemsize
        if rest := -self.bytes % size:
            self._open_block += data[:rest]
            self.checksums[-1] = _checksum(self._open_block)
        if starts := range(rest, len(data), size):
            self.checksums.extend([_checksum(data[at : at + size]) for at in starts])
            self._open_block = bytes(data[starts[-1] :])
        self.bytes += len(data)


class ColumnWriter(contextlib.ExitStack):
    """The first column goes straight into `file`. The others wait in memory, or in temporary files in `spare`."""

    def __init__(self, file: IO[bytes], spare: Path | None = None) -> None:
        super().__init__()
        self._file, self._spare = file, spare
        self.columns: dict[str, _Column] = {}

    def start(self, name: str, kind: DTypeLike, per: str | None = None) -> _Column:
        file = self._file
        if self.columns:
            held = _HELD_IN_MEMORY if self._spare else 0  # With 0 there is no limit.
            file = self.enter_context(tempfile.SpooledTemporaryFile(held, dir=str(self._spare)))  # noqa: SIM115
        self.columns[name] = _Column(file, kind, per)
        return self.columns[name]

    def finish(self, file_name: str) -> ColumnFileEntry:
        """`{}` in the name stands for a digest of the content."""
        checksums = np.concatenate([np.array(each.checksums, "<u8") for each in self.columns.values()])
        self.start(CHECKSUMS, np.uint64).append(checksums)
        entries, first = {}, 0
        for name, each in self.columns.items():
            offset = 0
            if each.file is not self._file:
                self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
                offset = self._file.tell()
                each.file.seek(0)
                shutil.copyfileobj(each.file, self._file)
            entries[name] = ColumnEntry(each.kind.str, each.per, offset, each.bytes, first)
            first += len(each.checksums)
        digest = xxh3_128_hexdigest(checksums.data)
        whole = xxh3_128_hexdigest(ascii([digest, {name: asdict(each) for name, each in entries.items()}]).encode())
        return ColumnFileEntry(file_name.format(whole), self._file.tell(), digest, entries)


class ColumnFile(dict[str, CheckedArray | RemoteArray]):
    """Opens each column when it is first asked for. They give no byte that has not been held against a checksum."""

    def __init__(self, entry: ColumnFileEntry, place: Path | RemoteFile, damaged: Callable[[str], Exception]) -> None:
        self._entry, self._damaged = entry, damaged
        self._bytes = map_file(place) if isinstance(place, Path) else place
        self._name = entry.name if isinstance(place, Path) else place.url

    def __missing__(self, name: str) -> CheckedArray | RemoteArray:
        entry, file_name, damaged = self._entry.columns[name], self._name, self._damaged

        def altered(at: int) -> Exception:
            return damaged(f"in {file_name}, the column {name} fails its checksum from entry {at:,} on")

        checksums = self._checksums[entry.first_checksum :][: block_count(entry.size, BLOCK)]
        blocks = Blocks(BLOCK, checksums, _checksum, 0, altered)
        if isinstance(self._bytes, RemoteFile):
            self[name] = RemoteArray(self._bytes, entry.offset, np.dtype(entry.type), entry.size, blocks)
        else:
            self[name] = CheckedArray(self._bytes[entry.offset :][: entry.bytes].view(entry.type), blocks)
        return self[name]

    @cached_property
    def _checksums(self) -> NDArray[np.uint64]:
        entry, digest = self._entry.columns[CHECKSUMS], self._entry.digest
        start, stop = entry.offset, entry.offset + entry.bytes
        if not isinstance(self._bytes, RemoteFile):
            return self._bytes[start:stop].view("<u8")
        if (data := self._bytes.read(start, stop, lambda data: xxh3_128_hexdigest(data) == digest)) is None:
            raise self._damaged(f"{self._name} has other checksums than were written")
        return np.frombuffer(data, "<u8")

    def is_sound(self) -> bool:
        """Reads it through."""
        columns: Mapping[str, ColumnEntry] = self._entry.columns
        try:
            for name in columns.keys() - {CHECKSUMS}:
                self[name].read()
        except DamagedError:
            return False
        ends = [each.offset + each.bytes for each in columns.values()]
        data = self._bytes
        return isinstance(data, RemoteFile) or not any(data[end : end + -end % _ALIGNMENT].any() for end in ends)
