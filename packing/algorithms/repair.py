"""Keeps the copies of a sample apart after sorting, which tends to put them side by side."""

from dataclasses import replace

import numpy as np

from packing.algorithms.exchange import exchanged
from packing.algorithms.lookahead import lookahead
from packing.algorithms.next_fit import next_fit
from packing.algorithms.problem import Counts, Groups, Problem
from packing.algorithms.repeats import Repeats, find_repeats, spare_packs

_MANY_REPEATS = 1 << 17


def kept_apart(problem: Problem, groups: Groups, by_size: Counts, seed: np.uint64) -> Groups:
    """`by_size` lists the packed samples, shortest first."""
    repeats = find_repeats(problem) if len(groups) > 1 else None
    if repeats is None:
        return groups
    if len(repeats.identity) - len(repeats.copies) > _MANY_REPEATS and repeats.copies.max() > 2:
        # Nearly every sample would have to be traded. Packing them unsorted is far quicker, and often as tight.
        unsorted = lookahead(replace(problem, extend=False, window=Problem.window), thorough=True)
        if len(unsorted) <= len(groups):
            return replace(unsorted, lower_bound=groups.lower_bound)
    groups, settled = exchanged(problem, groups, repeats, by_size, seed)
    return groups if settled else _with_spare_packs(problem, groups, repeats)


def _with_spare_packs(problem: Problem, groups: Groups, repeats: Repeats) -> Groups:
    """Moves the repeats that no exchange could place into packs of their own, if a few packs are enough."""
    identities = repeats.identity[groups.order]
    packs = np.repeat(np.arange(len(groups)), np.diff(groups.offsets))
    avoidable = repeats.fair_share(len(groups))[identities] == 1
    surplus = np.flatnonzero(avoidable & (_occurrences(packs << 31 | identities) > 0))
    turns, spare = _occurrences(identities[surplus]), spare_packs(len(groups))
    if not len(surplus) or turns.max() >= spare:
        return groups
    # Each turn holds a sample once.
    by_turn = np.split(groups.order[surplus[np.argsort(turns, kind="stable")]], np.cumsum(np.bincount(turns))[:-1])
    held = np.concatenate([np.diff(next_fit(problem.subset(samples)).offsets) for samples in by_turn])
    if len(held) > spare:
        return groups
    offsets = groups.offsets - np.searchsorted(surplus, groups.offsets).astype(np.int32)
    rest = Groups(np.delete(groups.order, surplus), offsets, groups.lower_bound)
    return rest.joined(Groups(np.concatenate(by_turn), np.append(0, np.cumsum(held)).astype(np.int32), 0))


def _occurrences(keys: np.ndarray) -> np.ndarray:
    """For each key, how many equal ones come before it."""
    by_key = np.argsort(keys, kind="stable")
    result = np.empty_like(by_key)
    result[by_key] = np.arange(len(keys)) - np.searchsorted(keys[by_key], keys[by_key])
    return result
