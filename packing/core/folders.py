"""A stored folder: a versioned manifest that is written last, and arrays that are mapped and checked block by block."""

import contextlib
import ctypes
import errno
import fcntl
import json
import mmap
import os
import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from packing.core.errors import DamagedError
from packing.core.files import atomic_file

MANIFEST = "manifest.json"

Json = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class FolderFormat:
    name: str
    version: int
    checksum: Callable[[Json], str]
    subject: str  # Followed by the folder, it opens a message.
    remedy: str  # For damage.

    def write(self, folder: Path, content: Json) -> None:
        manifest = json.loads(json.dumps({"format": self.name, "version": self.version, **content}))
        manifest["checksum"] = self.checksum(manifest)
        with atomic_file(folder / MANIFEST) as file:
            file.write(json.dumps(manifest, indent=1).encode())

    def read(self, folder: Path) -> Json:
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            version = manifest["version"]
        except (ValueError, KeyError, TypeError, RecursionError):
            raise self.damaged(folder, f"{MANIFEST} is cut off or is not valid") from None
        if isinstance(version, int) and version > self.version:
            raise ValueError(
                f"{self.subject} {folder} has format version {version}, which is newer than this packplan reads "
                f"({self.version}); upgrade packplan."
            )
        if manifest.pop("checksum", None) != self.checksum(manifest):
            raise self.damaged(folder, f"{MANIFEST} was altered and fails its checksum")
        return manifest

    def is_named_in(self, folder: Path) -> bool:
        """Whether the folder has a manifest that claims this format, be it damaged further on."""
        if not (folder / MANIFEST).is_file():
            return False
        with (folder / MANIFEST).open("rb") as file:
            return self.name.encode() in file.read(256)

    def damaged(self, folder: Path, problem: str) -> DamagedError:
        return DamagedError(f"{self.subject} {folder} is damaged: {problem}. {self.remedy}")


def touched_since_saved(file: Path) -> bool:
    return file.stat().st_mtime_ns > file.with_name(MANIFEST).stat().st_mtime_ns


# Python's own maps keep a file descriptor each until 3.13, and a process often has only 1,024.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.mmap.restype = ctypes.c_void_p
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_NO_MORE_MAPS = ". Each source is mapped into memory: join some, or raise vm.max_map_count and `ulimit -v`."
_FAILED = ctypes.c_void_p(-1).value


class _Map:
    def __init__(self, descriptor: int, size: int) -> None:
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == _FAILED:
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code) + _NO_MORE_MAPS * (code == errno.ENOMEM))
        weakref.finalize(self, _libc.munmap, address, size).atexit = False
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address, True)}


def map_file(path: Path) -> NDArray[np.uint8]:
    """A file's bytes, read-only. A shared lock on it lasts as long as any view of them, and keeps pruning away."""
    with path.open("rb") as file:
        with contextlib.suppress(OSError):  # Where there are no locks, nothing is pruned either.
            fcntl.flock(file, fcntl.LOCK_SH)
        if not path.exists():
            raise FileNotFoundError(errno.ENOENT, "It was removed just now", str(path))
        size = os.fstat(file.fileno()).st_size
        return np.asarray(_Map(file.fileno(), size)) if size else np.zeros(0, np.uint8)


def block_count(entries: int, block: int) -> int:
    return -(-entries // block)


def block_checksums(array: np.ndarray, block: int, salt: int = 0) -> NDArray[np.uint32]:
    """The CRC-32 of every `block` entries."""
    view = array.data
    return np.array([zlib.crc32(view[at : at + block], salt) for at in range(0, len(array), block)], "<u4")


class Blocks(NamedTuple):
    """How an array is checked."""

    entries: int  # In each block.
    checksums: np.ndarray
    checksum: Callable[[bytes | memoryview, int], int]
    salt: int
    damaged: Callable[[int], Exception]  # Makes the error, given an entry.

    def is_sound(self, block: int, data: bytes | memoryview) -> bool:
        return bool(self.checksum(data, self.salt) == self.checksums.item(block))


class CheckedArray:
    """Opening costs nothing, and no altered entry is ever served."""

    def __init__(self, array: np.ndarray, blocks: Blocks) -> None:
        self._array, self._data, self._blocks, self._block = array, array.data, blocks, blocks.entries
        self._is_checked = bytearray(len(blocks.checksums))
        self._has_unchecked = bool(self._is_checked)

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        if self._has_unchecked:
            self._check(start, len(self._array) if stop is None else stop)
        return self._array[start:stop]

    def view(self, start: int, stop: int) -> memoryview:
        """Quicker than `read` for a few entries."""
        if self._has_unchecked:
            self._check(start, stop)
        return self._data[start:stop]

    def _check(self, start: int, stop: int) -> None:
        size, checked = self._block, self._is_checked
        block = start // size
        while (block := checked.find(0, block, (stop - 1) // size + 1)) >= 0:
            if not self._blocks.is_sound(block, self._data[block * size : (block + 1) * size]):
                raise self._blocks.damaged(block * size)
            checked[block] = 1
            self._has_unchecked = 0 in checked
