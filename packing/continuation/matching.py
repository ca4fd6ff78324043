"""Finds the samples of one token store in another, by content."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from packing import migrate
from packing.select.copies import Hashes, line_hashes
from packing.store.token_store import TokenStore


class Match(NamedTuple):
    rows: NDArray[np.intp]  # For each old sample, the new one that was made from the same row, or -1.
    unchanged: NDArray[np.bool_]  # Whether that has the same tokens too.


def match_samples(old: TokenStore, new: TokenStore, wanted: NDArray[np.bool_], free: NDArray[np.bool_]) -> Match:
    """Copies pair off in file order with the `free` new samples. If too few are left, the `wanted` ones get them."""
    if (old.fingerprint, old.content_digest) == (new.fingerprint, new.content_digest) and free[wanted].all():
        return Match(np.arange(len(old)), np.ones(len(old), np.bool_))
    old_tokens, new_tokens = old.token_hashes(), new.token_hashes()
    origins = []  # What stays the same when a row is read or tokenized otherwise.
    if old.has_row_hashes and new.has_row_hashes:
        origins.append((old.column("row_hash"), new.column("row_hash")))
    if migrate.key_for(old.key, new)["data"] == new.key["data"]:
        origins.append((line_hashes(old), line_hashes(new)))
    rounds = [*((old_tokens + a, new_tokens + b) for a, b in origins[:1]), (old_tokens, new_tokens), *origins]
    rows, free = np.full(len(old), -1), free.copy()
    for old_keys, new_keys in rounds:
        old_left, new_left = np.flatnonzero(rows < 0), np.flatnonzero(free)
        ours, theirs = _paired(old_keys[old_left], new_keys[new_left], wanted[old_left])
        rows[old_left[ours]], free[new_left[theirs]] = new_left[theirs], False
    return Match(rows, (rows >= 0) & (old_tokens == new_tokens[rows]))


def _paired(old: Hashes, new: Hashes, wanted: NDArray[np.bool_]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    order = np.argsort(new, kind="stable")
    first = np.searchsorted(new[order], old)
    copies = np.searchsorted(new[order], old, "right") - first
    by_need = np.argsort(~wanted, kind="stable")
    found = np.sort(by_need[_copies_before(old[by_need]) < copies[by_need]])
    return found, order[first[found] + _copies_before(old[found])]


def _copies_before(keys: Hashes) -> NDArray[np.intp]:
    order = np.argsort(keys, kind="stable")
    counts = np.empty(len(keys), np.intp)
    counts[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return counts
