"""The most valuable packs, given a value for each size. Sizes are positive and rising; any may be used many times."""

import numpy as np
from numpy.typing import NDArray

from packing.algorithms.inline import inlined
from packing.algorithms.patterns import Patterns
from packing.algorithms.problem import Counts
from samplers.jit import compiled

Whole = NDArray[np.int64]
# Whole numbers, so that sums are exact. They are kept as floats, which more processors can compare in bulk.
Values = NDArray[np.float64]

_MOST_ENTRIES = 1 << 17  # In the packs of one round.


def layers(smallest: int, capacity: int, max_samples: int) -> int:
    """The rows of a table: one for each number of samples where that is a limit, and only one where it is not."""
    return max_samples + 1 if max_samples < capacity // max(smallest, 1) else 1


class Knapsack:
    """`best` is the value of the best pack, and `work` the number of steps taken so far."""

    def __init__(self, sizes: Whole, values: Values, capacity: int, max_samples: int) -> None:
        self._sizes, self._values, self._most = sizes, values, min(max_samples, capacity // int(sizes[0]))
        self._table = np.zeros((layers(int(sizes[0]), capacity, max_samples), capacity + 1))
        useful = np.empty(len(sizes), np.int64)
        self._useful = useful[: _tabulate(sizes, values, self._table, useful)]
        self.work = len(self._useful) * self._table.size
        self.best = int(self._table[-1, -1])

    def best_packs(self, turn: int) -> Patterns:
        """For each size the best pack that holds it, as rows of `sizes`. Each `turn` breaks ties in another way."""
        worth = self._values + self._table[max(len(self._table) - 2, 0), -1 - self._sizes]
        rows = np.argsort(-worth, kind="stable")
        contents, held = np.empty(_MOST_ENTRIES + self._most, np.int32), np.zeros(len(rows), np.int64)
        count = _trace(self._sizes, self._values, self._table, self._useful, rows, turn, contents, held)
        self.work += count * (len(self._useful) + 100)
        return Patterns.of(contents[:count], held, np.ones_like(held))


@compiled
def _tabulate(sizes: Whole, values: Values, table: Values, useful: Whole) -> int:
    """Sets `table[samples, room]` to the best value. Lists the rows that a best pack may need, and counts them."""
    count, width = 0, table.shape[1]
    for row in range(len(sizes)):
        size, value = sizes[row], values[row]
        known = table[min(1, len(table) - 1), size]
        if value <= 0 or value < known:
            continue
        useful[count] = row
        count += 1
        if value == known:
            continue
        for layer in range(1, len(table)):
            _offer(table, layer - 1, layer, size, width, size, value)
        if len(table) == 1:
            for start in range(size, width, size):
                _offer(table, 0, 0, start, min(start + size, width), size, value)
    return count


@inlined
def _offer(table: Values, source: int, target: int, start: int, end: int, size: int, value: float) -> None:
    for step in range(end - start):
        offered = table[source, np.uint64(start - size + step)] + value
        known = table[target, np.uint64(start + step)]
        table[target, np.uint64(start + step)] = offered if offered > known else known


@compiled
def _trace(
    sizes: Whole, values: Values, table: Values, useful: Whole, rows: Whole, turn: int, contents: Counts, held: Whole
) -> int:
    count = 0
    for pack in range(len(rows)):
        if count > _MOST_ENTRIES:
            break
        row, room, layer = rows[pack], table.shape[1] - 1, len(table) - 1
        while True:
            contents[count] = row
            count += 1
            held[pack] += 1
            room, layer = room - sizes[row], max(layer - 1, 0)
            if table[layer, room] == 0:
                break
            at = (count + turn * 7919) * 104_729 % len(useful)  # Two primes scatter the starting points.
            while True:
                row = useful[at]
                if (
                    sizes[row] <= room
                    and table[max(layer - 1, 0), room - sizes[row]] + values[row] == table[layer, room]
                ):
                    break
                at = at + 1 if at + 1 < len(useful) else 0
    return count
