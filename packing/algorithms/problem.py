"""What every strategy takes and gives."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from packing.core.checks import MAX_COUNT

Counts = NDArray[np.int32]
Ints = NDArray[np.int64]
Floats = NDArray[np.float64]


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

    @property
    def held(self) -> Counts:
        """The number of samples in each pack."""
        return np.diff(self.offsets)

    def joined(self, extra: "Groups") -> "Groups":
        """With further packs at even distances along the run. The bounds add up."""
        if not len(extra):
            return self
        before = (2 * np.arange(len(extra)) + 1) * (len(self) + 1) // (2 * len(extra))
        order = np.insert(self.order, np.repeat(self.offsets[before], extra.held), extra.order)
        offsets = np.zeros(len(self) + len(extra) + 1, np.int32)
        np.cumsum(np.insert(self.held, before, extra.held), out=offsets[1:])
        return Groups(order, offsets, self.lower_bound + extra.lower_bound)


def cut_to_multiple(groups: Groups, multiple_of: int, packs_before: int = 0) -> Groups:
    """The fewest packs that, with `packs_before` others, make a multiple.

    Some packs are cut between their samples. These keep their order, so whatever a strategy promises still holds.
    """
    extra = -(packs_before + len(groups)) % multiple_of
    bound = groups.lower_bound + -(packs_before + groups.lower_bound) % multiple_of
    if len(groups) + extra > len(groups.order):
        raise ValueError(
            f"multiple_of={multiple_of:,} needs {len(groups) + extra:,} packs, but there are only "
            f"{len(groups.order):,} samples to fill them and no pack may be empty. "
            "Lower multiple_of, or add samples."
        )
    if not extra:
        return Groups(groups.order, groups.offsets, bound)
    held = groups.held
    packs, cuts = np.unique(_packs_to_cut(held, extra), return_counts=True)
    of_cut = np.repeat(np.arange(len(packs)), cuts)
    number = np.arange(extra) - (np.cumsum(cuts) - cuts)[of_cut] + 1
    places = groups.offsets[packs][of_cut] + held[packs][of_cut] * number // (cuts[of_cut] + 1)
    return Groups(groups.order, np.insert(groups.offsets, packs[of_cut] + 1, places), bound)


def _packs_to_cut(held: Counts, cuts: int) -> Ints:
    """A pack for each cut, at even distances along the run. None is cut again while another has been cut less."""
    chosen: list[Ints] = []
    able = np.flatnonzero(held > 1)
    while cuts > len(able):
        chosen.append(able)
        cuts -= len(able)
        able = able[held[able] > len(chosen) + 1]
    return np.concatenate([*chosen, able[(2 * np.arange(cuts) + 1) * len(able) // (2 * cuts)]])
