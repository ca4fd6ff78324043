"""What every strategy takes and gives."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from samplers.checks import MAX_COUNT

Counts = NDArray[np.int32]


def aligned(lengths: NDArray[np.integer], align: int) -> NDArray[np.int64]:
    """The room that samples take when each is padded to a multiple of `align`."""
    return (lengths.astype(np.int64) + (align - 1)) // align * align


@dataclass(frozen=True)
class Problem:
    """One stage's samples, in schedule order, and the limits of a pack. Arguments are already checked.

    Sizes and capacity are in units of the alignment, so that no strategy needs to know of it. A sample is
    oversize when it alone breaks a limit; it gets a pack of its own if `extend` is set, and is left out if not.
    """

    sizes: Counts
    capacity: int
    extend: bool = False
    max_samples: int = MAX_COUNT
    costs: Counts = field(default_factory=lambda: np.empty((0, 0), np.int32))  # [further limit, sample]
    budgets: Counts = field(default_factory=lambda: np.empty(0, np.int32))
    window: int = 4096
    seed: tuple[int, ...] = (0,)  # Entropy for numpy's SeedSequence.
    # Which sample each draw is, for keeping repeats apart. None where all draws differ.
    sources: NDArray[np.uint16] | None = None
    indices: Counts | None = None

    def oversize(self) -> NDArray[np.bool_]:
        result = self.sizes > self.capacity
        for cost, budget in zip(self.costs, self.budgets, strict=True):
            result |= cost > budget
        return result


def in_units(lengths: Counts, align: int) -> Counts:
    """Lengths as `Problem.sizes`; the matching capacity is `max_length // align`."""
    return lengths if align == 1 else -(-lengths // np.int32(align))


@dataclass(frozen=True, eq=False)
class Groups:
    """Pack i holds the samples `order[offsets[i]:offsets[i + 1]]`. No packing has fewer packs than `lower_bound`."""

    order: Counts
    offsets: Counts
    lower_bound: int

    def __len__(self) -> int:
        return len(self.offsets) - 1
