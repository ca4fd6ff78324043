"""Megatron's .bin/.idx pairs, read where they lie."""

import bisect
import functools
import hashlib
import operator
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_MAGIC = b"MMIDIDX\x00\x00"
_HEADER = struct.Struct("<9sQBQQ")  # The magic, version, type code, sequences and document boundaries.
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_CHECKED_AT_ONCE = 1 << 22
_MAX_OPEN = 128  # Each map holds a file descriptor, of which a process often has only 1,024.


class _Pair(NamedTuple):
    lengths: NDArray[np.int32]
    pointers: NDArray[np.int64]  # In bytes.
    tokens: NDArray[Any]


def is_megatron(files: Sequence[Path]) -> bool:
    """Whether the files that `find_files` gave are Megatron indexes."""
    others = [file for file in files if Path(file).suffix != ".idx"]
    if 0 < len(others) < len(files):
        raise ValueError(f"{others[0]} is in one source with Megatron .idx files; give those a source of their own.")
    return not others


class MegatronDataset:
    """The sequences of one or more pairs, as Megatron's `IndexedDataset` numbers them."""

    def __init__(self, files: Sequence[str | os.PathLike[str]]) -> None:
        self._files = [Path(file).absolute() for file in files]
        self._open: dict[int, _Pair] = {}
        self._starts = [0]
        for which, file in enumerate(self._files):
            _check(file, pair := self._pair(which))
            self._starts.append(self._starts[-1] + len(pair.lengths))
        if not len(self):
            raise ValueError(f"{', '.join(map(str, self._files)) or 'The list of files'} has no sequences.")

    def _pair(self, which: int) -> _Pair:
        if (pair := self._open.get(which)) is None:
            if len(self._open) >= _MAX_OPEN:
                self._open.popitem()
            pair = self._open[which] = _open(self._files[which])
        return pair

    @functools.cached_property
    def lengths(self) -> NDArray[np.int32]:
        return np.concatenate([self._pair(which).lengths.copy() for which in range(len(self._files))])

    @functools.cached_property
    def fingerprint(self) -> str:
        """Covers every byte of the files, and so reads them once."""
        digest = hashlib.sha256()
        for file in self._files:
            for path in (file, file.with_suffix(".bin")):
                with path.open("rb") as stream:
                    digest.update(hashlib.file_digest(stream, "sha256").digest())
        return digest.hexdigest()

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> dict[str, NDArray[np.int64]]:
        position = operator.index(index)
        if not -len(self) <= position < len(self):
            raise IndexError(f"sequence {position} is out of range; there are {len(self):,}")
        position %= len(self)
        which = bisect.bisect_right(self._starts, position) - 1
        lengths, pointers, tokens = self._pair(which)
        position -= self._starts[which]
        start = int(pointers[position]) // tokens.itemsize
        return {"input_ids": tokens[start : start + int(lengths[position])].astype(np.int64)}

    def __getstate__(self) -> dict[str, Any]:
        """A worker maps the files again; pickling a map would copy it."""
        return {name: value for name, value in vars(self).items() if name != "lengths"} | {"_open": {}}


def _mapped(file: Path) -> NDArray[np.uint8]:
    return np.asarray(np.memmap(file, mode="r")) if file.stat().st_size else np.empty(0, np.uint8)


def _open(file: Path) -> _Pair:
    index = _mapped(file)
    if len(index) < _HEADER.size or index[: len(_MAGIC)].tobytes() != _MAGIC:
        raise ValueError(f"{file} is not a Megatron index: it does not start with MMIDIDX.")
    _, version, code, count, boundaries = _HEADER.unpack(index[: _HEADER.size].tobytes())
    if version != 1 or code not in _TYPES:
        raise ValueError(f"{file} has version {version} and type code {code}; only version 1 with integers is read.")
    pointers_at = _HEADER.size + 4 * count
    modes_at = pointers_at + 8 * count + 8 * boundaries
    if len(index) not in (modes_at, modes_at + count):
        raise ValueError(f"{file} is cut short or damaged: {count:,} sequences need {modes_at:,} bytes; copy it again.")
    if index[modes_at:].any():
        raise ValueError(f"{file} is multimodal: some of its sequences are not text, and cannot be packed as tokens.")
    data_file = file.with_suffix(".bin")
    if not data_file.is_file():
        raise FileNotFoundError(f"{file} has no {data_file.name} beside it; the two belong together.")
    data, kind = _mapped(data_file), np.dtype(_TYPES[code])
    lengths = index[_HEADER.size : pointers_at].view("<i4")
    pointers = index[pointers_at : pointers_at + 8 * count].view("<i8")
    needed = int(pointers[-1]) + int(lengths[-1]) * kind.itemsize if count else 0
    if len(data) != needed or needed % kind.itemsize:
        raise ValueError(
            f"{data_file} has {len(data):,} bytes but its index describes {needed:,}; "
            "it is cut short, or the two files are from different runs."
        )
    return _Pair(lengths, pointers, data.view(kind))


def _check(file: Path, pair: _Pair) -> None:
    """Each sequence must start where the one before it ends."""
    position = 0
    for first in range(0, len(pair.lengths), _CHECKED_AT_ONCE):
        block = slice(first, first + _CHECKED_AT_ONCE)
        sizes = pair.lengths[block].astype(np.int64) * pair.tokens.itemsize
        ends = position + np.cumsum(sizes)
        wrong = (sizes < 0) | (pair.pointers[block] != ends - sizes)
        if wrong.any():
            raise ValueError(f"{file} is damaged at sequence {first + int(wrong.argmax()):,}; write it again.")
        position = int(ends[-1])
