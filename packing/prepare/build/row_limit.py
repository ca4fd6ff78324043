"""`rows: N`: tokenizing only the rows that will be chosen, which are those with the lowest tickets.

A ticket comes from a row's content, so every row is still read. The store lists the others too, with no tokens.
"""

import contextlib
import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from packing.core.cache import remember
from packing.core.digests import digest_of
from packing.prepare.build.keys import Chosen, KeyedSource
from packing.store.token_store import TokenStore
from packing.store.tokens import tickets

_SAMPLED_SHARDS = 3
_WORTH_IT = 0.5  # With a larger share, the store of the whole source serves, and then any other number too.


class RowLimit(NamedTuple):
    rows: int
    seed: int


def with_enough_rows(source: KeyedSource, limit: RowLimit, find: Callable[[KeyedSource], TokenStore]) -> TokenStore:
    """Guesses what share of the rows that is, and corrects the guess if too few are left."""
    memo, share = source.cache / "digests" / f"{digest_of([source.cache_key, limit])}.share", None
    with contextlib.suppress(OSError, ValueError):
        share = float(memo.read_bytes())
    share = share or _with_margin(limit.rows) / max(_estimated_rows(source), 1)
    while share < _WORTH_IT:
        store = find(source.of_some_rows(Chosen(limit.seed, share)))
        is_tokenized = store.column("lengths") > 0
        if (lacking := limit.rows - _rows_among(store, is_tokenized, source)) <= 0:
            remember(memo, repr(share).encode())
            return store
        others = np.sort(tickets(store.column("row_hash")[~is_tokenized], limit.seed, "rows"))
        wanted = _with_margin(lacking)
        share = float(others[wanted]) if wanted < len(others) and others[wanted] > share else 1.0
    remember(memo, b"1")
    return find(source)


def _with_margin(rows: int) -> int:
    return int(1.02 * rows + 4 * math.sqrt(rows)) + 8


def _estimated_rows(source: KeyedSource) -> float:
    """From a few shards of the first file, by their bytes."""
    sections = source.rows.sections()
    with warnings.catch_warnings(action="ignore"):  # The build gives them again.
        shards = source.rows.cut(sections[0])
        sample = shards[:: len(shards) // _SAMPLED_SHARDS + 1]
        rows = sum(1 for shard in sample for _ in source.rows.read(shard))
    in_first = rows * sum(shard.size for shard in shards) / max(sum(shard.size for shard in sample), 1)
    return in_first * max(sum(section.size for section in sections), 1) / max(sections[0].size, 1)


def _rows_among(store: TokenStore, marked: np.ndarray, source: KeyedSource) -> int:
    """A chat that gives several samples is one row, and what `convert` makes of one row counts as several."""
    if source.options.convert:
        return int(marked.sum())
    return len(np.unique(np.stack([store.column("files")[marked], store.column("lines")[marked]]), axis=1).T)
