"""What every strategy takes and gives."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from packing.core.checks import MAX_COUNT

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
    # Which sample each draw is, for keeping the mix even and repeats apart. No indices where all draws differ.
    sources: NDArray[np.uint16] | None = None
    indices: Counts | None = None

    def oversize(self) -> NDArray[np.bool_]:
        result = self.sizes > self.capacity
        for cost, budget in zip(self.costs, self.budgets, strict=True):
            result |= cost > budget
        return result

    def subset(self, kept: Counts) -> "Problem":
        """The same limits, for these samples only."""
        return replace(
            self,
            sizes=self.sizes[kept],
            costs=self.costs.take(kept, axis=1) if len(self.budgets) else self.costs,
            sources=None if self.sources is None else self.sources[kept],
            indices=None if self.indices is None else self.indices[kept],
        )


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

    def joined(self, extra: "Groups") -> "Groups":
        """With further packs at even distances along the run. The bounds add up."""
        if not len(extra):
            return self
        before = (2 * np.arange(len(extra)) + 1) * (len(self) + 1) // (2 * len(extra))
        held = np.diff(extra.offsets)
        order = np.insert(self.order, np.repeat(self.offsets[before], held), extra.order)
        offsets = np.zeros(len(self) + len(extra) + 1, np.int32)
        np.cumsum(np.insert(np.diff(self.offsets), before, held), out=offsets[1:])
        return Groups(order, offsets, self.lower_bound + extra.lower_bound)
