"""Packings of a histogram: which sizes share a pack, before any sample is chosen."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from packing.algorithms.histogram import Histogram
from packing.algorithms.problem import Counts


@dataclass(frozen=True)
class Patterns:
    """There are `uses[i]` packs that hold the sizes `sizes[offsets[i]:offsets[i + 1]]`. No pattern is empty."""

    sizes: Counts
    offsets: NDArray[np.int64]
    uses: NDArray[np.int64]

    @classmethod
    def none(cls) -> "Patterns":
        return cls(np.empty(0, np.int32), np.zeros(1, np.int64), np.empty(0, np.int64))

    @classmethod
    def of(cls, sizes: NDArray[np.integer], held: NDArray[np.integer], uses: NDArray[np.integer]) -> "Patterns":
        """From each pattern's number of sizes; those that are empty or never used are left out."""
        used = (uses > 0) & (held > 0)
        offsets = np.concatenate(([0], np.cumsum(held[used], dtype=np.int64)))
        return cls(sizes[np.repeat(used, held)].astype(np.int32), offsets, uses[used].astype(np.int64))

    @property
    def packs(self) -> int:
        return int(self.uses.sum())

    @property
    def held(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    @property
    def loads(self) -> NDArray[np.int64]:
        return np.diff(np.concatenate(([0], np.cumsum(self.sizes, dtype=np.int64)))[self.offsets])

    def used(self, uses: np.ndarray) -> "Patterns":
        """The same patterns, in other numbers. False is none and True is one."""
        return Patterns.of(self.sizes, self.held, uses)

    def __add__(self, other: "Patterns") -> "Patterns":
        offsets = np.concatenate((self.offsets, other.offsets[1:] + self.offsets[-1]))
        return Patterns(np.concatenate((self.sizes, other.sizes)), offsets, np.concatenate((self.uses, other.uses)))

    def left_of(self, counted: Histogram) -> Histogram:
        """The samples that these packs do not hold."""
        if not len(self.uses):
            return counted
        rows = np.searchsorted(counted.sizes, self.sizes)
        left = counted.counts - np.bincount(rows, np.repeat(self.uses, self.held), len(counted.sizes)).astype(np.int64)
        return Histogram(counted.sizes[left > 0], left[left > 0])
