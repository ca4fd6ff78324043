"""Which side each sample of a source is on: trained on, held out, or left out."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from packing.core.digests import digest
from packing.select.copies import Mask, row_numbers
from packing.store.token_store import TokenStore
from samplers.splitmix import splitmix

HELD_OUT = ("validation", "test")
SPLIT_SEED = 1234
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
    rows: int | None  # How many rows to take, if not all.
    longest_piece: int  # Longer documents are cut.
    is_converted: bool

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
    too_late: dict[str, Mask]  # For each held-out file, copies of what has been trained on.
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
    if source.fractions:
        _by_content(sides, source, tickets_of(store, seed, "split"))
    if history is not None:
        _as_before(sides, source, history)
    return sides


def tickets_of(store: TokenStore, seed: int, purpose: str) -> NDArray[np.float64]:
    """For each sample a number in [0, 1) that depends on the seed and on its row's content alone."""
    salt = np.uint64(int(digest([purpose, seed])[:16], 16))
    return (splitmix(store.column("row_hash") ^ salt) >> np.uint64(11)) * 2.0**-53


def _by_content(sides: Sides, source: Source, tickets: NDArray[np.float64]) -> None:
    free = sides == Side.train
    sides[free & (tickets < source.fractions.get("validation", 0))] = Side.validation
    sides[free & (tickets >= 1 - source.fractions.get("test", 0))] = Side.test


def _as_before(sides: Sides, source: Source, history: History) -> None:
    """Rows keep their side. Only a split that the source did not have may take rows that are still to be trained on."""
    before = history.sides
    for split in HELD_OUT:
        was_held = before == Side[split]
        settled = history.closed.get(split, False) | (was_held.any() & (before != Side.new))
        sides[(sides == Side[split]) & settled] = Side.train
        sides[was_held] = Side[split] if split in source.fractions else Side.withheld
    is_held = np.isin(sides, [Side[split] for split in HELD_OUT])
    sides[((before == Side.withheld) & ~is_held) | (history.barred & (sides == Side.train))] = Side.withheld
