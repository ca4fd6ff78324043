"""Columns: flat arrays with one entry for each sample, or for each of the things that a sample has several of."""

import contextlib
import os
import shutil
import tempfile
from array import array
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from packing.core.digests import digest, shared_digest
from packing.core.files import link_or_copy
from packing.store.folder import ALIGNMENT, ARRAYS, BLOCK, CHECKSUMS, block_checksum
from packing.store.manifest import ColumnEntry, FileEntry

KEPT = "keep."  # Starts the name of a column that the rows brought along.

Columns = dict[str, dict[str, np.ndarray]]  # By what there is one entry for, and then by name.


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


def selected(columns: Columns, samples: NDArray[np.bool_]) -> Columns:
    """What belongs to the marked samples."""
    masks = {"sample": samples}
    for per, (within, counts, _) in NESTINGS.items():
        if per in columns:
            masks[per] = np.repeat(masks[within], columns[within][counts])
    return {per: {name: array[masks[per]] for name, array in named.items()} for per, named in columns.items()}


def running_sum(counts: np.ndarray) -> NDArray[np.int64]:
    """From 0, so one entry longer."""
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(counts, dtype=np.int64)])


Types = dict[str, dict[str, DTypeLike]]  # Laid out like `Columns`.

_HELD_IN_MEMORY = 1 << 20
_SERVED = ("tokens", "loss_bits", "lengths", "sequence_lengths")


class _Array:
    def __init__(self, file: IO[bytes], kind: DTypeLike, per: str | None = None) -> None:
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
            self.checksums[-1] = block_checksum(self._open_block)
        if starts := range(rest, len(data), size):
            self.checksums.extend([block_checksum(data[at : at + size]) for at in starts])
            self._open_block = bytes(data[starts[-1] :])
        self.bytes += len(data)


class Written(NamedTuple):
    arrays: dict[str, ColumnEntry]
    files: dict[str, FileEntry]
    content_digest: str | None


class StoreWriter:
    """Takes samples as columns, of which it stores those in `types`. `loss` is stored as `loss_bits`."""

    def __init__(self, folder: Path, types: Types, stack: contextlib.ExitStack) -> None:
        self._folder, self._types, self._stack = folder, types, stack
        self._joined = stack.enter_context((folder / ARRAYS).open("wb"))
        self._arrays: dict[str, _Array] = {}
        self._side_files: dict[str, IO[bytes]] = {}
        self._linked: list[str] = []
        self._totals = {per: 0 for per in NESTINGS if per in types}
        self._spare_bits = np.zeros(0, bool)
        # The tokens, being most of it, go straight to their place. The other arrays wait in temporary files.
        for per in sorted(types, key=lambda per: (per != "token", per)):
            for name in sorted(types[per], key=lambda name: (name != "tokens", name)):
                self._start(*(("loss_bits", np.uint8, None) if name == "loss" else (name, types[per][name], per)))
        for per in self._totals:
            self._start(NESTINGS[per].offsets, np.int64, None).append([0])

    def add(self, columns: Columns) -> None:
        for per, names in self._types.items():
            for name in names:
                (self._add_loss if name == "loss" else self._arrays[name].append)(columns[per][name])
        for per, total in self._totals.items():
            within, counts, offsets = NESTINGS[per]
            ends = total + running_sum(columns[within][counts])
            self._arrays[offsets].append(ends[1:])
            self._totals[per] = int(ends[-1])

    def write(self, side_file: str, data: bytes) -> None:
        if side_file not in self._side_files:
            self._side_files[side_file] = self._stack.enter_context((self._folder / side_file).open("wb"))
        self._side_files[side_file].write(data)

    def link(self, side_file: str, source: Path) -> None:
        """For a file that many stores have, such as their tokenizer."""
        link_or_copy(self._folder / side_file, source)
        self._linked.append(side_file)

    def finish(self) -> Written:
        if "loss_bits" in self._arrays:
            self._arrays["loss_bits"].append(np.packbits(self._spare_bits))
        checksums = {name: np.array(each.checksums, "<u8") for name, each in self._arrays.items()}
        served = {name: sums for name, sums in checksums.items() if name in _SERVED or name.startswith(KEPT)}
        content_digest = digest(list(served), *served.values()) if "tokens" in served else None
        self._start(CHECKSUMS, np.uint64, None).append(np.concatenate(list(checksums.values())))
        entries, first = {}, 0
        for name, each in self._arrays.items():
            offset = 0 if each.file is self._joined else self._join(each.file)
            entries[name] = ColumnEntry(each.kind.str, each.per, offset, each.bytes, first)
            first += len(each.checksums)
        files: dict[str, FileEntry] = {}
        for name, file in {ARRAYS: self._joined, **self._side_files}.items():
            file.flush()
            os.fsync(file.fileno())
            files[name] = {"bytes": file.tell()}
        files |= {name: {"bytes": (self._folder / name).stat().st_size} for name in self._linked}
        for name in (*self._side_files, *self._linked):
            files[name]["sha256"] = shared_digest(self._folder / name).hex()
        return Written(entries, files, content_digest)

    def _start(self, name: str, kind: DTypeLike, per: str | None) -> _Array:
        file: IO[bytes] = self._joined
        if self._arrays:
            file = tempfile.SpooledTemporaryFile(_HELD_IN_MEMORY, dir=str(self._folder))  # noqa: SIM115
            self._stack.callback(file.close)
        self._arrays[name] = _Array(file, kind, per)
        return self._arrays[name]

    def _add_loss(self, loss: NDArray[np.bool_]) -> None:
        bits = np.concatenate([self._spare_bits, loss])
        whole = len(bits) - len(bits) % 8
        self._arrays["loss_bits"].append(np.packbits(bits[:whole]))
        self._spare_bits = bits[whole:].copy()

    def _join(self, file: IO[bytes]) -> int:
        self._joined.write(bytes(-self._joined.tell() % ALIGNMENT))
        offset = self._joined.tell()
        file.seek(0)
        shutil.copyfileobj(file, self._joined)
        file.close()
        return offset
