"""Which draws are the same sample."""

from typing import NamedTuple

import numpy as np

from packing.algorithms.histogram import fits_table
from packing.algorithms.problem import Counts, Problem
from samplers.jit import compiled


class Repeats(NamedTuple):
    identity: Counts  # For each draw, a number that only the draws of its sample share.
    previous: Counts  # For each draw, the one before of the same sample: the last for the first, -1 for an only one.
    copies: Counts  # For each identity, its number of draws.

    def fair_share(self, packs: int) -> Counts:
        """For each identity, the most copies that one pack need hold: above 1 only with more copies than packs."""
        return -(-self.copies // np.int32(max(packs, 1)))


def spare_packs(packs: int) -> int:
    """How many more packs it is worth to keep the copies of a sample apart."""
    return max(packs // 100, min(packs // 20, 3))


def find_repeats(problem: Problem) -> Repeats | None:
    """None if no sample is drawn twice."""
    sources, indices = problem.sources, problem.indices
    if sources is None or indices is None or not len(indices):
        return None
    spans = np.zeros(int(sources.max()) + 2, np.int64)
    _measure(sources, indices, spans[1:])
    keys = np.cumsum(spans)[sources]
    keys += indices
    span = int(spans.sum())
    if not fits_table(span // 4, len(keys)):
        keys, span = np.unique(keys, return_inverse=True)[1], len(keys)
    repeats = Repeats(*(np.zeros(len(keys), np.int32) for _ in Repeats._fields))
    distinct = _link(keys, np.full(span, -1, np.int32), *repeats)
    return repeats._replace(copies=repeats.copies[:distinct]) if distinct < len(keys) else None


@compiled
def _measure(sources: np.ndarray, indices: Counts, spans: np.ndarray) -> None:
    for draw in range(len(sources)):
        if indices[draw] >= spans[sources[draw]]:
            spans[sources[draw]] = indices[draw] + 1


@compiled
def _link(keys: np.ndarray, latest: Counts, identity: Counts, previous: Counts, copies: Counts) -> int:
    for draw in range(len(keys)):
        previous[draw] = latest[keys[draw]]
        latest[keys[draw]] = draw
    distinct = 0
    for draw in range(len(keys)):
        if previous[draw] < 0:
            identity[draw] = distinct
            distinct += 1
            if latest[keys[draw]] != draw:
                previous[draw] = latest[keys[draw]]
        else:
            identity[draw] = identity[previous[draw]]
        copies[identity[draw]] += 1
    return distinct
