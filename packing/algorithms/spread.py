"""Reaches a wanted number of packs by cutting some packs between their samples.

The samples keep their order and no pack gains one, so whatever a strategy promises still holds.
"""

import numpy as np

from packing.algorithms.problem import Groups


def spread(groups: Groups, multiple_of: int, packs_before: int = 0) -> Groups:
    """The fewest packs that, with `packs_before` others, make a multiple."""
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
    held = np.diff(groups.offsets)
    packs, cuts = np.unique(_packs_to_cut(held, extra), return_counts=True)
    of_cut = np.repeat(np.arange(len(packs)), cuts)
    number = np.arange(extra) - (np.cumsum(cuts) - cuts)[of_cut] + 1
    places = groups.offsets[packs][of_cut] + held[packs][of_cut] * number // (cuts[of_cut] + 1)
    return Groups(groups.order, np.insert(groups.offsets, packs[of_cut] + 1, places), bound)


def _packs_to_cut(held: np.ndarray, cuts: int) -> np.ndarray:
    """A pack for each cut, at even distances along the run. None is cut again while another has been cut less."""
    chosen: list[np.ndarray] = []
    able = np.flatnonzero(held > 1)
    while cuts > len(able):
        chosen.append(able)
        cuts -= len(able)
        able = able[held[able] > len(chosen) + 1]
    return np.concatenate([*chosen, able[(2 * np.arange(cuts) + 1) * len(able) // (2 * cuts)]])
