"""How many samples there are of each size, which is all that bounds and sorting strategies need."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from packing.algorithms.problem import Counts
from samplers.jit import compiled

_SMALL_TABLE = 1 << 18


@dataclass(frozen=True)
class Histogram:
    """The distinct sizes, rising, and the number of samples of each."""

    sizes: NDArray[np.int64]
    counts: NDArray[np.int64]

    @property
    def samples(self) -> int:
        return int(self.counts.sum())


def fits_table(top: int, samples: int) -> bool:
    """Whether a table with an entry for each size up to `top` is small beside the samples."""
    return top <= max(min(_SMALL_TABLE, 16 * samples + 4096), samples)


def histogram(sizes: Counts, capacity: int) -> Histogram:
    """Counts the sizes up to `capacity`, and passes over the rest."""
    top = (
        capacity
        if capacity <= _SMALL_TABLE and fits_table(capacity, len(sizes))
        else min(capacity, int(sizes.max(initial=0)))
    )
    if not fits_table(top, len(sizes)):
        distinct, counts = np.unique(sizes[sizes <= capacity], return_counts=True)
        return Histogram(distinct.astype(np.int64), counts.astype(np.int64))
    table = np.zeros(top + 2, np.int32)
    _count(sizes, table)
    present = np.flatnonzero(table[:-1] != 0)
    return Histogram(present.astype(np.int64), table[present].astype(np.int64))


@compiled
def _count(sizes: Counts, table: Counts) -> None:
    last = len(table) - 1
    for i in range(len(sizes)):
        table[np.uint32(sizes[i] if sizes[i] < last else last)] += 1
