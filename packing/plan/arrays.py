"""A plan's named arrays, in memory or mapped from disk and checked as they are read."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from packing.core.mapped import CheckedArray

BLOCK = 16_384  # Entries under one checksum.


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
    folder: Path

    def __init__(self, arrays: Mapping[str, np.ndarray], folder: Path, checked: Mapping[str, CheckedArray]) -> None:
        super().__init__(arrays)
        self.folder, self._checked = folder, checked

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        return self._checked[name].read(start, stop)
