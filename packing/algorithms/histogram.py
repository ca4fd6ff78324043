"""Samples counted by size: all that it takes to bound the number of packs, and to say which sizes share one."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from packing.algorithms.problem import Counts, Ints, Problem
from samplers.jit import tally
from samplers.schedule import starts_of

_SMALL_TABLE = 1 << 18


@dataclass(frozen=True)
class Histogram:
    """The distinct sizes, rising, and the number of samples of each."""

    sizes: Ints
    counts: Ints

    @property
    def samples(self) -> int:
        return int(self.counts.sum())


def fits_table(top: int, samples: int) -> bool:
    """Whether a table with an entry for each size up to `top` is small beside the samples."""
    return top <= max(min(_SMALL_TABLE, 16 * samples + 4096), samples)


def histogram(sizes: Counts, capacity: int) -> Histogram:
    """Counts the sizes up to `capacity`, and passes over the rest."""
    is_small = capacity <= _SMALL_TABLE and fits_table(capacity, len(sizes))
    top = capacity if is_small else min(capacity, int(sizes.max(initial=0)))
    if not fits_table(top, len(sizes)):
        distinct, counts = np.unique(sizes[sizes <= capacity], return_counts=True)
        return Histogram(distinct.astype(np.int64), counts)
    table = tally(sizes, top + 2)
    present = np.flatnonzero(table[:-1] != 0)
    return Histogram(present, table[present].astype(np.int64))


@dataclass(frozen=True)
class Patterns:
    """There are `uses[i]` packs that hold the sizes `sizes[offsets[i]:offsets[i + 1]]`. No pattern is empty."""

    sizes: Counts
    offsets: Ints
    uses: Ints

    @classmethod
    def none(cls) -> "Patterns":
        return cls(np.empty(0, np.int32), np.zeros(1, np.int64), np.empty(0, np.int64))

    @classmethod
    def of(cls, sizes: NDArray[np.integer], held: NDArray[np.integer], uses: NDArray[np.integer]) -> "Patterns":
        """From each pattern's number of sizes; those that are empty or never used are left out."""
        used = (uses > 0) & (held > 0)
        return cls(sizes[np.repeat(used, held)].astype(np.int32), starts_of(held[used]), uses[used].astype(np.int64))

    @property
    def packs(self) -> int:
        return int(self.uses.sum())

    @property
    def held(self) -> Ints:
        return np.diff(self.offsets)

    @property
    def loads(self) -> Ints:
        return np.diff(starts_of(self.sizes)[self.offsets])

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


def lower_bound(problem: Problem) -> int:
    """The strongest bound that any one limit gives, plus the packs of oversize samples."""
    dimensions = [(problem.sizes, problem.capacity)]
    if len(problem.budgets):
        fits = ~problem.oversize()
        dimensions += zip(problem.costs, problem.budgets.tolist(), strict=True)
        dimensions = [(sizes[fits], capacity) for sizes, capacity in dimensions]
    bound = 0
    for sizes, capacity in dimensions:
        counted = histogram(sizes, capacity)
        bound = max(bound, histogram_bound(counted, capacity, problem.max_samples))
    return bound + (len(problem.sizes) - counted.samples if problem.extend else 0)


def histogram_bound(counted: Histogram, capacity: int, max_samples: int) -> int:
    """The better of two bounds, each tried with every size as the threshold below which samples are ignored.

    By room (Martello and Toth's L2): a sample that leaves less than the threshold beside it uses up its pack, and
    no two samples above half the capacity share one. By number: a pack holds no more samples than the smallest
    ones that fit together, nor more than `max_samples`.
    """
    sizes, counts = counted.sizes, counted.counts
    if not len(sizes):
        return 0
    samples_below, room_below = starts_of(counts), starts_of(sizes * counts)
    samples = int(samples_below[-1])
    small = int(np.searchsorted(sizes, capacity // 2, side="right"))
    bound = samples - int(samples_below[small])
    if not small:
        return bound

    alone = np.searchsorted(sizes, capacity - sizes[:small], side="right")
    shared_room = room_below[alone] - room_below[:small]
    by_room = samples - samples_below[alone] - (-shared_room // max(capacity, 1))

    reach = room_below[:small] + capacity
    last = np.minimum(np.searchsorted(room_below, reach, side="right"), len(sizes)) - 1
    of_last = np.minimum((reach - room_below[last]) // np.maximum(sizes[last], 1), counts[last])
    of_last[sizes[last] == 0] = counts[0]
    most = np.minimum(samples_below[last] - samples_below[:small] + of_last, max_samples)
    by_number = -((samples_below[:small] - samples) // most)
    return max(bound, int(by_room.max()), int(by_number.max()))
