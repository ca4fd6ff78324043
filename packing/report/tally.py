"""Exact order statistics of more numbers than fit in memory."""

from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from packing.plan import Draws

_DENSE = 1 << 18  # Larger values are rare: n different ones add up to at least n * _DENSE.


class Tally:
    """How often each whole number occurs."""

    def __init__(self) -> None:
        self._dense = np.zeros(_DENSE, np.int64)
        self._large: Counter[int] = Counter()

    def add(self, values: np.ndarray) -> None:
        if values.max(initial=0) >= _DENSE:
            self._large.update(values[values >= _DENSE].tolist())
            values = values[values < _DENSE]
        counts = np.bincount(values)
        self._dense[: len(counts)] += counts

    def figures(self) -> dict[str, float]:
        """A percentile is the smallest value that at least that share of the values do not exceed."""
        small, large = np.flatnonzero(self._dense), sorted(self._large)
        values = np.concatenate([small, np.array(large, np.int64)])
        counts = np.concatenate([self._dense[small], np.array([self._large[value] for value in large], np.int64)])
        total = int(counts.sum())
        median, p99 = values[np.searchsorted(np.cumsum(counts), [-(-total // 2), -(-total * 99 // 100)])].tolist()
        mean = int(values @ counts) / total
        return {"min": int(values[0]), "median": median, "mean": mean, "p99": p99, "max": int(values[-1])}


def nth_longest(walk: Callable[[], Iterable[Draws]], places: NDArray[np.int64]) -> NDArray[np.int64]:
    """For each source, its length at `places[source]` (from 0) when its draws are sorted longest first.

    It is 0 for a source with too few draws. Radix selection: each walk settles one more byte of every answer.
    """
    count, places = len(places), places.copy()
    answers = np.zeros(count, np.int64)
    longest = max((int(draws.lengths.max(initial=0)) for draws in walk()), default=0)
    for shift in reversed(range(0, longest.bit_length(), 8)):
        table = np.zeros(count * 256, np.int32)
        for draws in walk():
            head = draws.lengths >> shift
            np.add.at(table, (draws.sources * 256 + (head & 255))[head >> 8 == answers[draws.sources]], np.int32(1))
        at_least = np.cumsum(table.reshape(count, 256)[:, ::-1], axis=1, dtype=np.int32)
        passed = np.minimum((at_least <= places[:, None]).sum(axis=1), 255)
        places -= np.where(passed > 0, at_least[np.arange(count), passed - 1], 0)
        answers = answers * 256 + 255 - passed
    return answers
