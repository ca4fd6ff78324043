"""The samples of the served packs, as the new plan numbers them."""

from collections.abc import Container, Mapping
from itertools import count

import numpy as np
from numpy.typing import NDArray

from packing.continuation.matching import Match, OldSource
from packing.continuation.served import EarlierRows
from packing.store.views import Dataset, StoreView, as_view, entries_of, stretches

Entries = list[tuple[int, np.ndarray]]  # A source's number, and indices into it.


class KeptSamples:
    """A sample that no source has today, token for token, goes into a further source of earlier rows.

    If its row is there in another form, that counts as seen. A document that was begun is finished in its old pieces,
    since nothing says where in the new tokens the served ones end.
    """

    def __init__(self, datasets: Mapping[str, Dataset], drawn: Container[str], served: int) -> None:
        self._drawn = drawn
        self._views = {name: as_view(dataset) for name, dataset in datasets.items()}
        self._numbers = {name: number for number, name in enumerate(datasets)}
        self.sources, self.indices = np.empty(served, np.uint16), np.empty(served, np.int32)
        self.sources_today = np.full(served, -1, np.int32)  # The source that has its row in any form.
        self.also_seen: Entries = []
        self.owed: Entries = []
        self.earlier_rows: dict[str, EarlierRows] = {}

    def add(self, old: OldSource, matches: Mapping[str, Match]) -> None:
        """`matches` are by the names of today's sources."""
        rows, passes = old.view.rows, old.passes()
        times = np.bincount(old.served, minlength=len(rows))
        gone, owed = passes > 0, np.zeros(len(rows), np.intp)
        for name, match in matches.items():
            view, number = self._views[name], self._numbers[name]
            is_here = (passes > 0) & np.isin(match.rows, view.rows)
            today, is_same = _entries_in(view, old.view, match), is_here & match.unchanged
            is_same[rows[today < 0]] = False
            self.sources_today[old.places[is_here[rows[old.served]]]] = number
            same = is_same[rows[old.served]]
            self.sources[old.places[same]], self.indices[old.places[same]] = number, today[old.served[same]]
            gone &= ~is_same
            if (changed := is_here & ~is_same).any():
                seen = np.zeros(len(view.store), np.intp)
                seen[match.rows[changed]] = passes[changed]
                self.also_seen.append((number, np.repeat(np.arange(len(view)), seen[view.rows])))
                owed += changed[rows] * (passes[rows] - times) * (name in self._drawn)
        if gone.any():
            entries, lacking = np.flatnonzero(gone[rows]), gone[rows[old.served]]
            number = len(self._views) + len(self.earlier_rows)
            self.sources[old.places[lacking]] = number
            self.indices[old.places[lacking]] = np.searchsorted(entries, old.served[lacking])
            self.owed.append((number, np.repeat(np.arange(len(entries)), owed[entries])))
            # A source that was removed may come back, and must then know what not to train on.
            withheld = None if old.name in self._views else old.kept_from_training()
            self.earlier_rows[self._free_name(old.name)] = EarlierRows(
                old.name, entries_of(old.view, entries, withheld)
            )

    def _free_name(self, name: str) -> str:
        names = (f"{name} (earlier{f' {n}' * (n > 1)})" if n else name for n in count())
        return next(each for each in names if each not in self._views and each not in self.earlier_rows)


def joined(entries: Entries) -> list[np.ndarray]:
    """Sources and indices."""
    sources = np.repeat([number for number, _ in entries], [len(indices) for _, indices in entries])
    return [sources, np.concatenate([np.empty(0, np.intp), *(indices for _, indices in entries)])]


def _entries_in(view: StoreView, old: StoreView, match: Match) -> NDArray[np.intp]:
    """For each entry of `old`, that of `view` with the same stretch of the same row, or -1."""
    (old_starts, old_stops), (starts, stops) = stretches(old), stretches(view)
    keys, wanted = view.rows.astype(np.int64) << 32 | starts, match.rows[old.rows] << 32 | old_starts
    indices = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    return np.where((keys[indices] == wanted) & (stops[indices] == old_stops), indices, -1)
