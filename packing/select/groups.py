"""Samples that belong on one side of a split: those of one row, one prompt, one image or one `split_by` value."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from packing.select.copies import Hashes, Mask, among, row_contents
from packing.store.token_store import TokenStore

SplitBy = Sequence[str] | bool | None  # Columns that keep rows together; False for none; None for what they share.
WAYS_OUT = "Name the column that keeps its rows together with `split_by`, or split them singly with `split_by: false`."


def has_groups(store: TokenStore, split_by: SplitBy) -> bool:
    """Whether anything but being copies could keep two samples together."""
    by_media = split_by is None and bool(len(store.media_digests()))
    return by_media or not np.array_equal(store.column("group_hash"), store.column("row_hash"))


def group_keys(store: TokenStore, split_by: SplitBy) -> Hashes:
    """Equal for samples that share something, directly or by way of others.

    A group goes by its prompt, its image or its value, so it keeps its key when it gains or loses rows.
    """
    own = store.column("group_hash").copy()
    if not has_groups(store, split_by):
        return own
    everyone = np.arange(len(store))
    samples, shared = [everyone, everyone], [store.column("row_hash"), own]
    if split_by is None and len(digests := store.media_digests()):
        owners = _owners(store)
        samples.append(owners)
        shared.append(digests)
    keys, nodes = np.unique(np.concatenate(shared), return_inverse=True)
    of_sample = nodes[: len(store)]
    groups = _components(of_sample[np.concatenate(samples)], nodes, len(keys))[of_sample]
    if len(samples) > 2:
        with_media, first = np.unique(owners, return_index=True)
        own[with_media] = digests[first]
    least = np.full(len(keys), np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(least, groups, own)
    return least[groups]


class Relatives:
    """Some samples of several stores, by all that a sample of any store may share with one of them."""

    def __init__(self, parts: Iterable[tuple[TokenStore, Mask]]) -> None:
        hashes = [np.empty(0, np.uint64)]
        for store, chosen in parts:
            hashes += [row_contents(store)[chosen], store.column("group_hash")[chosen]]
            if len(digests := store.media_digests()):
                hashes.append(digests[chosen[_owners(store)]])
        self._hashes = np.unique(np.concatenate(hashes))

    def copies_in(self, store: TokenStore) -> Mask:
        return among(row_contents(store), self._hashes)

    def in_store(self, store: TokenStore, split_by: SplitBy) -> Mask:
        found = self.copies_in(store)
        if split_by is False or not has_groups(store, split_by):
            return found
        by_group = among(store.column("group_hash"), self._hashes)
        if split_by is None and len(digests := store.media_digests()):
            by_group &= store.column("media") == 0  # That hash knows files by name alone.
            by_group[_owners(store)[among(digests, self._hashes)]] = True
        return found | by_group


def _owners(store: TokenStore) -> NDArray[np.intp]:
    """The sample of each media file."""
    return np.repeat(np.arange(len(store)), store.column("media"))


def _components(first: NDArray[np.intp], second: NDArray[np.intp], nodes: int) -> NDArray[np.intp]:
    """For each node, the lowest one that these edges join it to."""
    roots = np.arange(nodes)
    while not np.array_equal(a := roots[first], b := roots[second]):
        np.minimum.at(roots, np.maximum(a, b), np.minimum(a, b))
        while not np.array_equal(higher := roots[roots], roots):
            roots = higher
    return roots
