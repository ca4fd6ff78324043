"""Stored files that stay in an object store, and are read range by range through a cache of bounded size.

Every range is held against a checksum, whether it comes from the store or from the cache.
"""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128_hexdigest

from packing.core import paths
from packing.core.cache import cache_folder, one_at_a_time
from packing.core.files import atomic_file, locked, remove
from packing.core.folders import Blocks

ELSEWHERE = ".elsewhere.json"  # In a folder: the URL and size of each of its files that it does not hold.
RANGES = "ranges"
LIMIT_VARIABLE = "PACKPLAN_REMOTE_CACHE_GB"
REQUESTS_AT_ONCE = 16
_DEFAULT_GB = 20
_PAGE = 4096
_TRIES = 3
_BLOCKS_AT_HAND = 3  # Of each array, in memory. A plan is read in order, by a reader and by those who fetch for it.
_DOWNLOADED_AT_ONCE = 16 << 20


def cache_limit() -> int:
    """In bytes."""
    given = os.environ.get(LIMIT_VARIABLE) or str(_DEFAULT_GB)
    if not given.replace(".", "", 1).isdecimal():
        raise ValueError(f"{LIMIT_VARIABLE} is {given!r}; give a number of gigabytes, such as 50.")
    return int(float(given) * 1e9)


class RemoteFile(NamedTuple):
    url: str
    size: int
    home: Path  # Where it lies once it has been fetched whole.

    def read(self, start: int, stop: int, is_sound: Callable[[bytes], bool]) -> bytes | None:
        """None if the bytes in the store are damaged."""
        ranges, name = cache_folder() / RANGES, xxh3_128_hexdigest(f"{self.url} {start} {stop}".encode())
        places = (self.home, start), (ranges / "new" / name, 0), (ranges / "old" / name, 0)

        def at_hand() -> bytes | None:
            for path, offset in places:
                with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
                    if is_sound(data := os.pread(file.fileno(), stop - start, offset)):
                        return data
            return None

        if (data := at_hand()) is not None:
            return data
        with one_at_a_time(ranges / name):
            if (data := at_hand()) is not None:  # Another thread or rank was fetching it.
                return data
            for _ in range(_TRIES):
                if is_sound(data := paths.read_range(self.url, start, stop)):
                    _keep(ranges, name, data)
                    return data
        return None

    def download(self, target: Path) -> None:
        with atomic_file(target) as file:
            for start in range(0, self.size, _DOWNLOADED_AT_ONCE):
                file.write(paths.read_range(self.url, start, min(start + _DOWNLOADED_AT_ONCE, self.size)))


def _keep(ranges: Path, name: str, data: bytes) -> None:
    """The cache has two halves. When the new one is full, the old one is emptied and they change places."""
    new, old, half = ranges / "new", ranges / "old", cache_limit() // 2
    with contextlib.suppress(OSError):  # Serving goes on without a cache.
        new.mkdir(parents=True, exist_ok=True)
        (new / name).write_bytes(data)
        with (new / "tally").open("ab", buffering=0) as tally:  # Processes can safely append, but not add up.
            tally.write(bytes(-(-len(data) // _PAGE)))
            is_full = tally.tell() * _PAGE >= half
        if is_full:
            with locked(ranges / "turning.lock", wait=False):
                if (new / "tally").stat().st_size * _PAGE >= half:
                    remove(old)
                    new.rename(old)


def files_elsewhere(folder: Path) -> dict[str, RemoteFile]:
    """By name, those that have not been fetched."""
    try:
        noted = json.loads((folder / ELSEWHERE).read_bytes())
    except FileNotFoundError:
        return {}
    here = set(os.listdir(folder))  # noqa: PTH208
    return {name: RemoteFile(url, size, folder / name) for name, (url, size) in noted.items() if name not in here}


def note_elsewhere(folder: Path, files: Mapping[str, tuple[str, int]]) -> None:
    if files:
        with atomic_file(folder / ELSEWHERE) as file:
            file.write(json.dumps(files).encode())


class RemoteArray:
    """A `CheckedArray` whose blocks are fetched when they are read."""

    def __init__(self, file: RemoteFile, offset: int, kind: np.dtype, size: int, blocks: Blocks) -> None:
        self._file, self._offset, self._kind, self._size, self._blocks = file, offset, kind, size, blocks
        self._block = functools.lru_cache(_BLOCKS_AT_HAND)(self._fetched)

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        wanted, block = range(self._size)[start:stop], self._blocks.entries
        numbers = range(wanted.start // block, -(-wanted.stop // block)) if wanted else range(0)
        if len(numbers) <= 2:
            data = b"".join(map(self._block, numbers))
        else:
            with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
                data = b"".join(pool.map(self._block, numbers))
        return np.frombuffer(data, self._kind)[wanted.start % block :][: len(wanted)]

    def view(self, start: int, stop: int) -> memoryview:
        return self.read(start, stop).data

    def _fetched(self, number: int) -> bytes:
        first = number * self._blocks.entries
        entries = first, min(first + self._blocks.entries, self._size)
        start, stop = (self._offset + entry * self._kind.itemsize for entry in entries)
        if (data := self._file.read(start, stop, lambda data: self._blocks.is_sound(number, data))) is None:
            raise self._blocks.damaged(first)
        return data


def upload(url: str, content: Path | bytes) -> None:
    system, inner = paths.filesystem(url)

    def put() -> None:
        if not system.async_impl:  # Object stores have no folders, and would make a bucket.
            system.makedirs(paths.parent(inner), exist_ok=True)
        system.pipe_file(inner, content) if isinstance(content, bytes) else system.put_file(str(content), inner)

    paths.retried(url, put)


def sizes_under(url: str) -> dict[str, int]:
    """Of all files in a folder and its subfolders, by their path from there."""
    system, inner = paths.filesystem(url)
    try:
        found = paths.retried(url, lambda: system.find(inner, detail=True))
    except FileNotFoundError:
        return {}
    return {path[len(inner) + 1 :]: each["size"] for path, each in found.items() if not path.endswith("/")}
