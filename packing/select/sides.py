"""Which side each sample of a source is on: trained on, held out, or left out."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from packing.select.copies import Hashes, Mask, row_numbers
from packing.select.groups import WAYS_OUT, SplitBy, group_keys
from packing.store.token_store import TokenStore
from packing.store.tokens import tickets

HELD_OUT = ("validation", "test")
SPLIT_SEED = 1234
_MOST_IN_A_GROUP, _FEW_ROWS = 0.25, 20
Sides = NDArray[np.int8]


class Side(IntEnum):
    train = 0
    validation = 1
    test = 2
    beyond_rows = 3  # Left out by `rows`.
    excluded = 4
    held_out_elsewhere = 5  # A copy of a row that a file or another source holds out.
    withheld = 6  # Held out or skipped earlier in a continued run.
    contaminated = 7  # Marked by `decontaminate`.
    served = 8  # In a file that a continued run holds out only now, and so too late.
    new = 9  # Only in a `History`.


@dataclass(frozen=True)
class Source:
    """A source that has been prepared: its tokens, and what its recipe says about choosing among them."""

    name: str
    stores: dict[str, TokenStore]  # For "train", and for each held-out split that has data of its own.
    excluded: dict[str, Mask]  # For each of those, the samples that `exclude` names.
    fractions: dict[str, float]  # The splits that take a fraction of the training data.
    split_by: SplitBy
    rows: int | None  # How many rows to take, if not all.
    longest_piece: int  # Longer documents are cut.
    is_converted: bool
    is_drawn: bool  # Not so if it is switched off.

    @property
    def store(self) -> TokenStore:
        return self.stores["train"]

    @property
    def files_held_out(self) -> list[str]:
        return [split for split in self.stores if split != "train"]


@dataclass(frozen=True)
class History:
    """What the run that is being continued did with each sample of a source as it is now."""

    sides: Sides
    served: Mask
    barred: Mask  # Samples that were not being trained on, and are copies of held-out or skipped ones.
    closed: dict[str, Mask]  # By split, the samples that it may not take, and their copies.
    cuts: NDArray[np.int32]  # If it has been served, the longest that a piece of it may be; otherwise 0.
    excluded: dict[str, Mask]  # For each store, samples that were in no split, and are copies of excluded ones.
    too_late: dict[str, Mask]  # For each store, samples that share something with one that has been trained on.
    notes: list[str]  # For the report.


def choose_sides(source: Source, seed: int, history: History | None) -> Sides:
    """For the samples of the source's training data, before anything is excluded."""
    store = source.store
    sides = np.full(len(store), Side.train, np.int8)
    if source.rows is not None and source.rows < len(store):
        # A continued run keeps the rows that it has, and first of all those that it has used.
        used_first = (
            [] if history is None else [history.sides == Side.new, ~history.served & (history.sides == Side.train)]
        )
        order = np.lexsort([tickets_of(store, seed, "rows"), *reversed(used_first)])
        # What `convert` makes of one row counts as several.
        rows = np.arange(len(store)) if source.is_converted else row_numbers(store)
        rows_in_order = rows[order[np.sort(np.unique(rows[order], return_index=True)[1])]]
        sides[np.isin(rows, rows_in_order[source.rows :])] = Side.beyond_rows
    if not (source.fractions or history):  # To hash the rows of Megatron's files, all their tokens would be read.
        return sides
    groups = group_keys(store, source.split_by) if source.fractions else store.column("row_hash")
    drawn = np.full(len(store), Side.train, np.int8)
    if source.fractions:
        numbers = tickets(groups, seed, "split")
        drawn[numbers < source.fractions.get("validation", 0)] = Side.validation
        drawn[numbers >= 1 - source.fractions.get("test", 0)] = Side.test
    if history is None:
        sides = np.where(sides == Side.train, drawn, sides)
    else:
        _as_before(sides, drawn, groups, source, history)
    _check_no_large_group_is_held_out(source, groups[is_held_out(sides)], store.column("row_hash")[is_held_out(sides)])
    return sides


def is_held_out(sides: Sides) -> Mask:
    return (sides == Side.validation) | (sides == Side.test)


def tickets_of(store: TokenStore, seed: int, purpose: str) -> NDArray[np.float64]:
    """For each sample a number in [0, 1) that depends on the seed and on its row's content alone."""
    return tickets(store.column("row_hash"), seed, purpose)


def _as_before(sides: Sides, drawn: Sides, groups: Hashes, source: Source, history: History) -> None:
    """Groups keep their side. Only a split that the source did not have may take rows that are still to be trained on.

    A group that was on both sides goes to the one `drawn` for it, or to training if that has begun. What was held out
    of it is then neither evaluated nor trained on.
    """
    before, rows, is_free = history.sides, source.store.column("row_hash"), sides == Side.train

    def in_a_group_with(samples: Mask) -> Mask:
        return np.isin(groups, groups[samples])

    for split in source.fractions:
        was_held, is_drawn = before == Side[split], drawn == Side[split]
        in_training = (before == Side.train) & ~np.isin(rows, rows[was_held])
        stays = in_a_group_with(was_held) & (is_drawn | ~in_a_group_with(in_training))
        settled = history.closed[split] | is_held_out(before) | (was_held.any() & (before != Side.new))
        follows = stays & (in_training | (before == Side.new))
        joins = is_free & (follows | (is_drawn & ~in_a_group_with(settled)))
        is_too_late = in_a_group_with(history.served | history.too_late["train"])
        sides[((stays & was_held) | joins) & ~is_too_late] = Side[split]
    was_kept_out = is_held_out(before) | (before == Side.withheld)
    sides[(was_kept_out & ~is_held_out(sides)) | (history.barred & (sides == Side.train))] = Side.withheld


def _check_no_large_group_is_held_out(source: Source, groups: Hashes, rows: Hashes) -> None:
    """Takes the hashes of the held-out samples. One logo or one prompt in many rows would take them all along."""
    keys, sizes = np.unique(groups, return_counts=True)
    share = sizes.max(initial=0) / max(len(source.store), 1)
    is_large = share > sum(source.fractions.values()) + _MOST_IN_A_GROUP and not source.split_by
    if is_large and len(np.unique(rows[groups == keys[sizes.argmax()]])) > _FEW_ROWS:
        raise ValueError(
            f"source {source.name!r}: {share:.0%} of its samples share a prompt or an image, directly or through other "
            f"rows, and would all be held out. {WAYS_OUT}"
        )
