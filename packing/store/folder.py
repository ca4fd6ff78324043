"""A store's folder: its columns in one file, some side files, and a manifest with their positions and checksums."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from packing import migrate
from packing.core.digests import shared_digest
from packing.core.errors import DamagedError
from packing.core.folders import CheckedArray, block_count, map_file
from packing.store.manifest import FORMAT, Manifest

ARRAYS, SKIPPED, WATCHED = "arrays.bin", "skipped.jsonl", "watched.jsonl"
STORES = "stores"  # The folder that holds them, in the cache and beside a plan.
CHECKSUMS = "checksums"
# Entries under one checksum. With fewer, the calls cost more than the bytes; with more, a lone sample pays for them.
BLOCK = 32768
block_checksum = xxh3_64_intdigest  # Four times as fast as CRC-32.
ALIGNMENT = 8


class StoreFolder:
    """Gives no byte that has not been held against a checksum."""

    def __init__(self, path: Path) -> None:
        self.path, self.manifest = path, Manifest.read(path)
        for name, entry in self.manifest.files.items():
            if Path(name).name != name or not (path / name).is_file():
                raise FORMAT.damaged(path, f"{name} is missing")
            if (size := (path / name).stat().st_size) != entry["bytes"]:
                raise FORMAT.damaged(path, f"{name} has {size:,} bytes instead of {entry['bytes']:,}")
        self._bytes = map_file(path / ARRAYS)
        self.entries = self.manifest.arrays
        self._checked: dict[str, CheckedArray] = {}

    def size(self, name: str) -> int:
        return len(self._unchecked(name))

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        return (self._checked.get(name) or self._open(name)).read(start, stop)

    def covering(self, name: str, spans: Iterable[tuple[int, int]]) -> np.ndarray:
        """The whole array, of which the caller may read these spans."""
        return (self._checked.get(name) or self._open(name)).covering(spans)

    def side_file(self, name: str) -> Path:
        if problem := self._problem(name):
            raise FORMAT.damaged(self.path, problem)
        return self.path / name

    def problems(self) -> list[str]:
        """Reads everything afresh, and names each file that fails its checksums."""
        return [problem for name in self.manifest.files if (problem := self._problem(name))]

    def _unchecked(self, name: str) -> np.ndarray:
        entry = self.entries[name]
        return self._bytes[entry.offset : entry.offset + entry.bytes].view(entry.type)

    def _open(self, name: str) -> CheckedArray:
        if not self._checked and migrate.is_damaged(self.path / ARRAYS, self.manifest.files[ARRAYS].get("sha256")):
            raise FORMAT.damaged(self.path, f"{ARRAYS} does not match its checksum")
        array, first = self._unchecked(name), self.entries[name].first_checksum
        checksums = self._unchecked(CHECKSUMS)[first : first + block_count(len(array), BLOCK)]
        damaged = partial(_altered, self.path, name)
        self._checked[name] = CheckedArray(array, checksums, BLOCK, damaged, checksum=block_checksum)
        return self._checked[name]

    def _problem(self, name: str) -> str | None:
        expected = self.manifest.files[name].get("sha256")
        try:
            is_sound = shared_digest(self.path / name).hex() == expected if expected else blocks_match(self.path)
        except OSError as error:
            return f"{self.path / name} cannot be read ({error.strerror})"
        return None if is_sound else f"{self.path / name} does not match its checksum"


def blocks_match(path: Path) -> bool:
    try:
        folder = StoreFolder(path)
        for name in folder.entries.keys() - {CHECKSUMS}:
            folder.read(name)
    except DamagedError:
        return False
    ends = [entry.offset + entry.bytes for entry in folder.entries.values()]
    return not any(folder._bytes[end : end + -end % ALIGNMENT].any() for end in ends)


def _altered(path: Path, name: str, entry: int) -> DamagedError:
    return FORMAT.damaged(path, f"in {ARRAYS}, the column {name} fails its checksum from entry {entry:,} on")
