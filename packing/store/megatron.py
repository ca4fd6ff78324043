"""Megatron's .bin/.idx pairs, whose tokens a store serves from where they lie.

Nothing is memory-mapped: a mapped file that is cut while in use ends the process without a word.
"""

import bisect
import functools
import io
import itertools
import operator
import os
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packing.core import archives, paths
from packing.core.cache import cache_folder
from packing.core.digests import digest_of
from packing.core.stamps import Stamp, data_digests, stamps_of
from packing.store.manifest import Serving

_MAGIC = b"MMIDIDX\x00\x00"
_HEADER = struct.Struct("<9sQBQQ")  # The magic, version, type code, sequences and document boundaries.
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_TWO_OFFSETS = struct.Struct("<2q")
_MAX_LENGTH = 2**31 - 1
ENTRIES_AT_ONCE = 1 << 20


def bin_of(index: str) -> str:
    return index.removesuffix(".idx") + ".bin"


@functools.lru_cache(maxsize=64)
def _opened(file: "_File") -> io.FileIO:
    """All sources together hold a few descriptors, of the 1,024 that a process often has."""
    return _QuietFile(file.path)


class _QuietFile(io.FileIO):
    def __del__(self) -> None:
        self.close()  # Only now, as a thread may still be reading when the cache lets go.


class _File:
    """A file that must stay as it was when first seen."""

    def __init__(self, path: str) -> None:
        self.path, self._is_remote = path, paths.is_url(path)
        self._seen = paths.info(path) if self._is_remote else self._facts(os.stat(path))  # noqa: PTH116
        self.size: int = self._seen[0]

    @staticmethod
    def _facts(status: os.stat_result) -> tuple[int, int]:
        return status.st_size, status.st_mtime_ns

    def read(self, start: int, size: int) -> bytes:
        if self._is_remote:
            # The store is asked again only if an earlier answer disagrees.
            is_same = self._seen in (archives.recent_info(self.path),) or self._seen == paths.info(self.path)
            data = paths.read_range(self.path, start, start + size) if is_same else b""
        else:
            file = _opened(self)
            data = os.pread(file.fileno(), size, start)
            is_same = self._facts(os.fstat(file.fileno())) == self._seen
        if not is_same or len(data) < size:
            raise ValueError(f"{self.path} was cut or written to while in use; restore it and start again.")
        return data

    def array(self, start: int, count: int, kind: str) -> NDArray[Any]:
        return np.frombuffer(self.read(start, count * np.dtype(kind).itemsize), kind)


class Pair:
    """One pair. A sample is a sequence or, with `whole_documents`, all the sequences of a document."""

    def __init__(self, file: str, whole_documents: bool) -> None:
        self.file, self._whole_documents = file, whole_documents
        self._index = index = _File(file)
        if index.size < _HEADER.size or not (header := index.read(0, _HEADER.size)).startswith(_MAGIC):
            raise ValueError(f"{file} is not a Megatron index: it does not start with MMIDIDX.")
        _, version, code, count, boundaries = _HEADER.unpack(header)
        if version != 1 or code not in _TYPES:
            raise ValueError(
                f"{file} has version {version} and type code {code}; only version 1 with integers is read."
            )
        self.sequences, self.documents = count, max(boundaries - 1, 0)
        self.samples: int = self.documents if whole_documents else count
        self._kind = np.dtype(_TYPES[code])
        self._pointers_at = _HEADER.size + 4 * count
        self._documents_at = self._pointers_at + 8 * count
        self._modes_at = end = self._documents_at + 8 * boundaries
        if index.size not in (end, end + count):
            raise ValueError(f"{file} is cut short or damaged: {count:,} sequences need {end:,} bytes; copy it again.")
        if not paths.is_file(data_file := bin_of(file)):
            raise FileNotFoundError(f"{file} has no {paths.name(data_file)} beside it; the two belong together.")
        self._data = _File(data_file)
        needed = 0
        if count:
            needed = int(self._pointers(count - 1, 1)[0]) + int(self._lengths(count - 1, 1)[0]) * self._kind.itemsize
        if self._data.size != needed or needed % self._kind.itemsize:
            raise ValueError(
                f"{data_file} has {self._data.size:,} bytes but its index describes {needed:,}; "
                "it is cut short, or the two files are from different runs."
            )

    def _lengths(self, first: int, count: int) -> NDArray[np.int32]:
        return self._index.array(_HEADER.size + 4 * first, count, "<i4")

    def _pointers(self, first: int, count: int) -> NDArray[np.int64]:
        return self._index.array(self._pointers_at + 8 * first, count, "<i8")

    def check(self) -> None:
        """Reads the whole index. Each sequence must start where the one before it ends, and likewise each document."""
        position = 0
        for first, count in _blocks(self.sequences):
            sizes = self._lengths(first, count).astype(np.int64) * self._kind.itemsize
            ends = position + np.cumsum(sizes)
            wrong = (sizes < 0) | (self._pointers(first, count) != ends - sizes)
            if wrong.any():
                raise ValueError(f"{self.file} is damaged at sequence {first + int(wrong.argmax()):,}; write it again.")
            position = int(ends[-1])
            if self._index.size > self._modes_at and any(self._index.read(self._modes_at + first, count)):
                raise ValueError(
                    f"{self.file} is multimodal: some of its sequences are not text, and cannot be packed."
                )
        if self._whole_documents and self.sequences:
            blocks = (self._index.array(self._documents_at + 8 * a, n + 1, "<i8") for a, n in _blocks(self.documents))
            edges = [(block[0], block[-1], (np.diff(block) >= 0).all()) for block in blocks]
            if not edges or edges[0][0] != 0 or edges[-1][1] != self.sequences or not all(each[2] for each in edges):
                raise ValueError(f"The documents of {self.file} do not cover its sequences; leave out whole_documents.")

    def _starts(self, first: int, count: int) -> NDArray[np.int64]:
        """Where these samples start in the .bin, and where the last one ends."""
        numbers = np.arange(first, first + count + 1)
        if self._whole_documents:
            numbers = self._index.array(self._documents_at + 8 * first, count + 1, "<i8")
        low, high = int(numbers[0]), int(numbers[-1])
        return np.append(self._pointers(low, min(high + 1, self.sequences) - low), self._data.size)[numbers - low]

    def lengths(self, first: int, count: int) -> NDArray[np.int32]:
        if not self._whole_documents:
            return self._lengths(first, count).copy()
        lengths = np.diff(self._starts(first, count)) // self._kind.itemsize
        if lengths.max(initial=0) > _MAX_LENGTH:
            raise ValueError(f"{self.file} has a document of over {_MAX_LENGTH:,} tokens; leave out whole_documents.")
        return lengths.astype(np.int32)

    @functools.cached_property
    def _all_starts(self) -> NDArray[np.int64]:
        """For a remote pair, whose samples then take one request each."""
        return np.concatenate([*(self._starts(*block)[:-1] for block in _blocks(self.samples)), [self._data.size]])

    def ids(self, number: int, start: int = 0, stop: int | None = None) -> NDArray[np.int64]:
        if paths.is_url(self.file):
            begin, end = self._all_starts[number : number + 2].tolist()
        elif self._whole_documents or number == self.samples - 1:
            begin, end = self._starts(number, 1).tolist()
        else:
            begin, end = _TWO_OFFSETS.unpack(self._index.read(self._pointers_at + 8 * number, _TWO_OFFSETS.size))
        wanted = range(begin, end, self._kind.itemsize)[start:stop]
        data = self._data.read(wanted.start, len(wanted) * self._kind.itemsize)
        return np.frombuffer(data, self._kind).astype(np.int64)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_all_starts"}


def _blocks(total: int) -> Iterator[tuple[int, int]]:
    return ((first, min(ENTRIES_AT_ONCE, total - first)) for first in range(0, total, ENTRIES_AT_ONCE))


class PairList:
    """The samples of several pairs, numbered through."""

    def __init__(self, files: Sequence[str], whole_documents: bool) -> None:
        self.pairs = [Pair(file, whole_documents) for file in files]
        self._starts = [0, *itertools.accumulate(pair.samples for pair in self.pairs)]
        if not any(pair.sequences for pair in self.pairs):
            raise ValueError(f"{', '.join(files) or 'The list of files'} has no sequences.")

    def __len__(self) -> int:
        return self._starts[-1]

    def ids(self, index: int, start: int = 0, stop: int | None = None) -> NDArray[np.int64]:
        """A sample's tokens, or a stretch of them."""
        position, size = operator.index(index), self._starts[-1]
        if not -size <= position < size:
            raise IndexError(f"sequence {position} is out of range; there are {size:,}")
        position %= size
        which = bisect.bisect_right(self._starts, position) - 1
        return self.pairs[which].ids(position - self._starts[which], start, stop)


def open_pairs(serving: Serving, digest: str) -> PairList:
    """The tokens of a store that was built from pairs with this digest."""
    files = serving.files
    pairs, stamps = PairList(files, serving.whole_documents), stamps_of(with_bins(files))
    if list(map(list, stamps)) != serving.stamps and pairs_digest(files, stamps, cache_folder()) != digest:
        raise ValueError(
            f"{files[0]} or a file beside it has changed since the plan was built; restore it or build again."
        )
    return pairs


def pairs_digest(indexes: list[str], stamps: list[Stamp], cache: Path) -> str:
    stamped = dict(zip(with_bins(indexes), stamps, strict=True))
    return digest_of("".join(data_digests(stamped, cache / "digests" / f"{digest_of(indexes[0])}.json").values()))


def with_bins(indexes: list[str]) -> list[str]:
    return [file for index in indexes for file in (index, bin_of(index))]
