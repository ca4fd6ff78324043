"""Which side each sample of a source is on: trained on, held out, or left out."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from packing.continuation.matching import row_numbers
from packing.core.digests import digest
from packing.prepare import TokenStore
from packing.recipe.sources import HELD_OUT, RecipeSource
from samplers.splitmix import splitmix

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


class History(NamedTuple):
    """What the plan that is being continued did with each sample of a source's store as it is now."""

    sides: Sides
    served: NDArray[np.bool_]
    barred: NDArray[np.bool_]  # Samples that were not being trained on, and are copies of held-out or skipped ones.
    excluded: NDArray[np.bool_]  # Samples that were in no split, and are copies of excluded ones.
    closed: dict[str, NDArray[np.bool_]]  # By split, the samples that it may not take, and their copies.
    cuts: NDArray[np.int32]  # If it has been served, the longest that a piece of it may be; otherwise 0.


def choose_sides(source: RecipeSource, store: TokenStore, seed: int, history: History | None) -> Sides:
    sides = np.full(len(store), Side.train, np.int8)
    if source.rows is not None and source.rows < len(store):
        # A continued run keeps the rows that it has, and first of all those that it has used.
        used_first = (
            [] if history is None else [history.sides == Side.new, ~history.served & (history.sides == Side.train)]
        )
        order = np.lexsort([tickets_of(store, seed, "rows"), *reversed(used_first)])
        # What `convert` makes of one row counts as several.
        rows = np.arange(len(store)) if source.options.convert else row_numbers(store)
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


def _by_content(sides: Sides, source: RecipeSource, tickets: NDArray[np.float64]) -> None:
    free = sides == Side.train
    sides[free & (tickets < source.fractions.get("validation", 0))] = Side.validation
    sides[free & (tickets >= 1 - source.fractions.get("test", 0))] = Side.test


def _as_before(sides: Sides, source: RecipeSource, history: History) -> None:
    """Rows keep their side. Only a split that the source did not have may take rows that are still to be trained on."""
    before = history.sides
    for split in HELD_OUT:
        was_held = before == Side[split]
        settled = history.closed.get(split, False) | (was_held.any() & (before != Side.new))
        sides[(sides == Side[split]) & settled] = Side.train
        sides[was_held] = Side[split] if split in source.fractions else Side.withheld
    is_held = np.isin(sides, [Side[split] for split in HELD_OUT])
    sides[((before == Side.withheld) & ~is_held) | (history.barred & (sides == Side.train))] = Side.withheld
