"""Finds the samples of an earlier plan's sources in today's token stores, by content."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from packing import migrate
from packing.select import Source
from packing.select.copies import Copies, Hashes, Mask, line_hashes
from packing.store.token_store import TokenStore
from packing.store.views import StoreView

_CLOSED = -1  # In place of how often one of today's samples has been seen: none may be matched with it.


@dataclass(eq=False)
class OldSource:
    """A source of the earlier plan."""

    name: str  # In the recipe. A plan that was itself continued may have several parts of one.
    is_earlier: bool  # A part that only holds rows which were served before.
    view: StoreView
    places: NDArray[np.intp]  # Where its samples are among those served.
    served: NDArray[np.int32]  # Their indices in the view.
    skipped: NDArray[np.int32]  # Samples of its store.
    also_seen: NDArray[np.int32]  # Those that were served in another form, which a further part holds.
    held_out: dict[str, StoreView] = field(default_factory=dict)  # Views of the same store.

    def kept_from_training(self) -> NDArray[np.int32]:
        """Samples of its store: the withheld, the skipped and the held out."""
        held_out = (view.rows for view in self.held_out.values())
        return np.unique(np.concatenate([self.view.withheld, self.skipped, *held_out]))

    def is_served(self) -> Mask:
        """For each sample of its store."""
        served = np.zeros(len(self.view.store), np.bool_)
        served[self.view.rows[self.served]] = True
        return served

    def passes(self) -> NDArray[np.int32]:
        """For each sample of its store, how often it has been served, or begun if it is in pieces."""
        passes = np.zeros(len(self.view.store), np.int32)
        np.maximum.at(passes, self.view.rows, np.bincount(self.served, minlength=len(self.view)).astype(np.int32))
        return passes

    def used(self) -> Mask:
        """For each sample of its store, whether it was served or kept from training."""
        used = self.is_served()
        used[self.view.rows[self.also_seen]] = used[self.kept_from_training()] = True
        return used

    def closed_to(self, split: str) -> NDArray[np.int32]:
        """Samples of its store that the split may not take. Only a new split takes any that are to be trained on."""
        return self.view.rows if split in self.held_out else self.view.rows[self.served]


class Match(NamedTuple):
    rows: NDArray[np.intp]  # For each old sample, the new one that was made from the same row, or -1.
    unchanged: Mask  # Whether that has the same tokens too.


Matches = dict[str, dict[OldSource, Match]]  # For each of today's sources, the old ones that it has rows of.


def match_sources(olds: Sequence[OldSource], sources: Sequence[Source]) -> Matches:
    """By name. A served row that its source no longer has may have moved to another, where it would be new."""
    matches: Matches = {source.name: {} for source in sources}
    claims = {source.name: np.zeros(len(source.store), np.int32) for source in sources}
    stores, lost = {source.name: source.store for source in sources}, {old: old.is_served() for old in olds}
    for old in (old for old in olds if old.name in stores):
        everything = np.ones(len(old.view.store), np.bool_)
        match = matches[old.name][old] = _matched(old, everything, stores[old.name], claims[old.name])
        lost[old] &= match.rows < 0
    lost = {old: samples for old, samples in lost.items() if samples.any()}
    copies = {old: Copies([(old.view.store, np.flatnonzero(samples))]) for old, samples in lost.items()}
    for name, store in stores.items() if lost else ():
        for old, match in matches[name].items():
            # A row that the source had before is its own, unless it came here by moving.
            own = match.rows[np.setdiff1d(old.view.rows, old.view.rows[old.also_seen])]
            claims[name][own[(own >= 0) & (not old.is_earlier)]] = _CLOSED
        for old in lost:
            if old.name != name and copies[old].in_store(store).any():
                match = matches[name][old] = _matched(old, lost[old], store, claims[name])
                lost[old] &= match.rows < 0
    return matches


def _matched(old: OldSource, sought: Mask, store: TokenStore, claims: NDArray[np.int32]) -> Match:
    """Of copies, those come first that have been seen least, or one would come once too often."""
    passes = old.passes()
    need = passes + old.used()
    rows, unchanged, free = np.full(len(sought), -1), np.zeros(len(sought), np.bool_), claims != _CLOSED
    for most in np.unique(claims[free]):
        match = _match_samples(old.view.store, store, sought & (rows < 0), need, free & (claims <= most))
        rows, unchanged = np.maximum(rows, match.rows), unchanged | match.unchanged
        free[rows[rows >= 0]] = False
    claims[rows[rows >= 0]] += passes[rows >= 0]
    return Match(rows, unchanged)


def _match_samples(old: TokenStore, new: TokenStore, sought: Mask, need: np.ndarray, free: Mask) -> Match:
    """Copies pair off in file order with the `free` new samples. If too few are left, those in most `need` get them."""
    if (old.fingerprint, old.content_digest) == (new.fingerprint, new.content_digest) and free[sought].all():
        return Match(np.where(sought, np.arange(len(old)), -1), sought.copy())
    old_tokens, new_tokens = old.token_hashes(), new.token_hashes()
    origins = []  # What stays the same when a row is read or tokenized otherwise.
    if old.has_row_hashes and new.has_row_hashes:
        origins.append((old.column("row_hash"), new.column("row_hash")))
    if migrate.key_for(old.key, new)["data"] == new.key["data"]:
        origins.append((line_hashes(old), line_hashes(new)))
    rounds = [*((old_tokens + a, new_tokens + b) for a, b in origins[:1]), (old_tokens, new_tokens), *origins]
    rows, free = np.full(len(old), -1), free.copy()
    for old_keys, new_keys in rounds:
        old_left, new_left = np.flatnonzero(sought & (rows < 0)), np.flatnonzero(free)
        ours, theirs = _paired(old_keys[old_left], new_keys[new_left], need[old_left])
        rows[old_left[ours]], free[new_left[theirs]] = new_left[theirs], False
    return Match(rows, (rows >= 0) & (old_tokens == new_tokens[rows]))


def _paired(old: Hashes, new: Hashes, need: np.ndarray) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    order = np.argsort(new, kind="stable")
    first = np.searchsorted(new[order], old)
    copies = np.searchsorted(new[order], old, "right") - first
    by_need = np.argsort(-need, kind="stable")
    found = np.sort(by_need[_copies_before(old[by_need]) < copies[by_need]])
    return found, order[first[found] + _copies_before(old[found])]


def _copies_before(keys: Hashes) -> NDArray[np.intp]:
    order = np.argsort(keys, kind="stable")
    counts = np.empty(len(keys), np.intp)
    counts[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return counts
