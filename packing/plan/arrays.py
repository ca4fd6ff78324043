"""A plan's named arrays, in memory or mapped from disk and checked as they are read."""

import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

BLOCK = 16_384  # Entries under one checksum.


def damaged(folder: Path, problem: str) -> ValueError:
    return ValueError(f"the plan in {folder} is damaged: {problem}. Copy the folder again, or rebuild the plan.")


def block_count(array: np.ndarray) -> int:
    return -(-len(array) // BLOCK)


def block_checksum(array: np.ndarray, block: int, salt: int) -> int:
    return zlib.crc32(array[block * BLOCK : (block + 1) * BLOCK].data, salt)


class Arrays:
    folder: Path | None = None

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._arrays = dict(arrays)
        for array in self._arrays.values():
            array.flags.writeable = False

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Arrays, (self.read_all(),)

    def names(self) -> list[str]:
        return list(self._arrays)

    def size(self, name: str) -> int:
        return len(self._arrays[name])

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        return self._arrays[name][start:stop]

    def read_all(self) -> dict[str, np.ndarray]:
        return {name: self.read(name) for name in self._arrays}


class MappedArrays(Arrays):
    """Checks each block when it is first read, so that opening is quick and no altered entry is ever served."""

    folder: Path

    def __init__(
        self, arrays: Mapping[str, np.ndarray], folder: Path, checksums: NDArray[np.uint32], salt: int
    ) -> None:
        super().__init__(arrays)
        self.folder, self._salt = folder, salt
        ends = np.cumsum([block_count(array) for array in arrays.values()])
        self._checksums = dict(zip(arrays, np.split(checksums, ends[:-1]), strict=True))
        self._checked = {name: bytearray(block_count(array)) for name, array in arrays.items()}

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        array, checked = self._arrays[name], self._checked[name]
        block, end = start // BLOCK, len(checked) if stop is None else -(-stop // BLOCK)
        while (block := checked.find(0, block, end)) >= 0:
            if block_checksum(array, block, self._salt) != self._checksums[name][block]:
                raise damaged(self.folder, f"its {name} fail their checksum from entry {block * BLOCK:,} on")
            checked[block] = 1
        return array[start:stop]
