"""Knowing a sample again by its content, in any token store."""

from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from packing.store.token_store import TokenStore
from samplers.splitmix import splitmix

Hashes = NDArray[np.uint64]
Mask = NDArray[np.bool_]


class Copies:
    """Some samples of several stores, to be recognized in any other. `stored` names further ones."""

    def __init__(self, parts: Iterable[tuple[TokenStore, np.ndarray]], stored: Mapping[str, str] | None = None) -> None:
        self._parts, self._stored = list(parts), stored or {}

    def in_store(self, store: TokenStore) -> Mask:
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


def among(hashes: Hashes, in_order: Hashes) -> Mask:
    """`np.isin` that does not sort its second argument again for every source."""
    return np.searchsorted(in_order, hashes, "left") < np.searchsorted(in_order, hashes, "right")


def row_contents(store: TokenStore) -> Hashes:
    """A row's hash knows images by name alone, and train/0.png is no copy of test/0.png."""
    return store.column("row_hash") + store.image_hashes()


def token_contents(store: TokenStore) -> Hashes:
    return store.token_hashes() + store.image_hashes()


def token_contents_of(parts: Iterable[tuple[TokenStore, Mask]]) -> Hashes:
    """Of the marked samples, in order."""
    hashes = (token_contents(store)[chosen] for store, chosen in parts if chosen.any())
    return np.sort(np.concatenate([np.empty(0, np.uint64), *hashes]))


def row_numbers(store: TokenStore) -> NDArray[np.intp]:
    """For each sample, the row that it was made from. A chat may give a sample for each turn."""
    keys = line_hashes(store) + store.column("row_hash")
    return np.cumsum(np.diff(keys, prepend=keys[:1]) != 0)


def line_hashes(store: TokenStore) -> Hashes:
    return splitmix(store.column("files").astype(np.uint64) << np.uint64(44) | store.column("lines").astype(np.uint64))
