"""Finds the samples of one token store in another, by content."""

from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from packing import migrate
from packing.prepare import TokenStore
from samplers.splitmix import splitmix

Hashes = NDArray[np.uint64]


class Match(NamedTuple):
    rows: NDArray[np.intp]  # For each old sample, the new one that was made from the same row, or -1.
    unchanged: NDArray[np.bool_]  # Whether that has the same tokens too.


class Copies:
    """Some samples of several stores, to be recognized in any other. `stored` names further ones."""

    def __init__(self, parts: Iterable[tuple[TokenStore, np.ndarray]], stored: Mapping[str, str] | None = None) -> None:
        self._parts, self._stored = list(parts), stored or {}

    def in_store(self, store: TokenStore) -> NDArray[np.bool_]:
        found = np.zeros(len(store), np.bool_)
        for kind, hashes in self._hashes.items():
            found |= among(store.column("row_hash") if kind == "rows" else store.token_hashes(), hashes)
        return found

    def stored(self, without: "Copies | None" = None) -> dict[str, str]:
        """In a form that JSON can hold."""
        known = without._hashes if without else {}
        left = {kind: np.setdiff1d(own, known.get(kind, own[:0])) for kind, own in self._hashes.items()}
        return {kind: b64encode(own.astype("<u8").tobytes()).decode() for kind, own in left.items() if len(own)}

    @cached_property
    def _hashes(self) -> dict[str, Hashes]:
        """In order, by what they are of: "rows", or "tokens" for stores that hold no rows, as of Megatron's files."""
        hashes = defaultdict(
            list, {kind: [np.frombuffer(b64decode(text), "<u8")] for kind, text in self._stored.items()}
        )
        for store, rows in self._parts:
            if len(rows):
                hashes["rows" if store.has_row_hashes else "tokens"].append(store.column("row_hash")[rows])
        return {kind: np.sort(np.concatenate(arrays)) for kind, arrays in hashes.items()}


def match_samples(old: TokenStore, new: TokenStore, wanted: NDArray[np.bool_], free: NDArray[np.bool_]) -> Match:
    """Copies pair off in file order with the `free` new samples. If too few are left, the `wanted` ones get them."""
    if (old.fingerprint, old.content_digest) == (new.fingerprint, new.content_digest) and free[wanted].all():
        return Match(np.arange(len(old)), np.ones(len(old), np.bool_))
    old_tokens, new_tokens = old.token_hashes(), new.token_hashes()
    origins = []  # What stays the same when a row is read or tokenized otherwise.
    if old.has_row_hashes and new.has_row_hashes:
        origins.append((old.column("row_hash"), new.column("row_hash")))
    if migrate.key_for(old.key, new)["data"] == new.key["data"]:
        origins.append((_lines(old), _lines(new)))
    rounds = [*((old_tokens + a, new_tokens + b) for a, b in origins[:1]), (old_tokens, new_tokens), *origins]
    rows, free = np.full(len(old), -1), free.copy()
    for old_keys, new_keys in rounds:
        old_left, new_left = np.flatnonzero(rows < 0), np.flatnonzero(free)
        ours, theirs = _paired(old_keys[old_left], new_keys[new_left], wanted[old_left])
        rows[old_left[ours]], free[new_left[theirs]] = new_left[theirs], False
    return Match(rows, (rows >= 0) & (old_tokens == new_tokens[rows]))


def among(hashes: Hashes, in_order: Hashes) -> NDArray[np.bool_]:
    """`np.isin` that does not sort its second argument again for every source."""
    return np.searchsorted(in_order, hashes, "left") < np.searchsorted(in_order, hashes, "right")


def row_contents(store: TokenStore) -> Hashes:
    """A row's hash knows images by name alone, and train/0.png is no copy of test/0.png."""
    return store.column("row_hash") + store.image_hashes()


def token_contents(store: TokenStore) -> Hashes:
    return store.token_hashes() + store.image_hashes()


def row_numbers(store: TokenStore) -> NDArray[np.intp]:
    """For each sample, the row that it was made from. A chat may give a sample for each turn."""
    keys = _lines(store) + store.column("row_hash")
    return np.cumsum(np.diff(keys, prepend=keys[:1]) != 0)


def _lines(store: TokenStore) -> Hashes:
    return splitmix(store.column("files").astype(np.uint64) << np.uint64(44) | store.column("lines").astype(np.uint64))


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
