"""The linear program of Gilmore and Gomory: how often to use each pattern, with fractions allowed.

Patterns are too many to list, so they are added as needed: the program's duals give each size a value, and a
knapsack finds the packs that are worth more than the one pack they cost. Where sizes are too many or too fine,
they are rounded up first, so that every pattern still fits.
"""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from packing.algorithms.histogram import Histogram, Patterns
from packing.algorithms.problem import Counts, Floats, Ints
from packing.core.checks import MAX_COUNT
from packing.core.imports import require
from samplers.jit import compiled, inlined

_MOST_CELLS, _MOST_KNAPSACK_STEPS = 1 << 22, 1 << 28
_VALUE_OF_A_PACK = 2**36
# Work is counted in knapsack steps. A simplex step costs about this many for each row and for each column.
_SIMPLEX_ROW, _SIMPLEX_COLUMN = 400, 100
_DUAL_SIMPLEX, _PRIMAL_SIMPLEX = 1, 4
_MOST_ENTRIES = 1 << 17  # In the packs of one round.


class Relaxation:
    """The program for a histogram of positive sizes. `rounded` is that histogram as it sees it, for packs of `room`."""

    def __init__(self, counted: Histogram, capacity: int, max_samples: int, most_rows: int) -> None:
        depth = _layers(int(counted.sizes[0]), capacity, max_samples)
        cells = min(_MOST_CELLS, _MOST_KNAPSACK_STEPS // min(len(counted.sizes), most_rows))
        common = int(np.gcd.reduce(counted.sizes))
        self._unit = min(capacity, -(-capacity * depth // (cells * common)) * common)
        self._counted, self._max_samples = counted, max_samples if depth > 1 else MAX_COUNT
        self.room = capacity // self._unit
        units = np.minimum(-(-counted.sizes // self._unit), self.room)
        last = _row_ends(units, counted.counts, most_rows)
        self._slots = counted.sizes[last]
        self.rounded = Histogram(units[last], self._demand(counted))
        self._columns = Patterns.none()  # Of rows, not sizes.
        self._values = self.rounded.sizes / self.room  # Those that have proved the most in the latest solve.
        self._work = self._turn = 0

        highspy = require("highspy", "strategy 'optimal'")
        self._highs, self._solved = highspy.Highs(), highspy.HighsModelStatus.kOptimal
        for option, value in {"output_flag": False, "solver": "simplex", "parallel": "off", "presolve": "off"}.items():
            self._highs.setOptionValue(option, value)
        rows = len(last)
        no_entries = 0, np.zeros(rows, np.int32), np.empty(0, np.int32), np.empty(0)
        self._highs.addRows(rows, np.zeros(rows), np.full(rows, np.inf), *no_entries)
        # A slot may hold a smaller sample at no cost. Saying so makes values rise with size, and saves many rounds.
        steps = np.arange(rows - 1)
        self._add_columns(0.0, 2 * steps, np.column_stack((steps, steps + 1)).ravel(), np.tile([1, -1], rows - 1))

    def start_with(self, patterns: Patterns) -> None:
        """Takes a packing of `rounded`."""
        self._add(replace(patterns, sizes=np.searchsorted(self.rounded.sizes, patterns.sizes).astype(np.int32)))

    def solve(self, left: Histogram, gap: float, work: int) -> tuple[Patterns, Floats] | None:
        """Patterns with slots for all of `left`, and their uses.

        It stops within `gap` packs of the best, or when all solves together have done `work`. None if that is
        before it has any solution.
        """
        demand = self._demand(left).astype(np.float64)
        rows = len(demand)
        self._highs.changeRowsBounds(rows, np.arange(rows, dtype=np.int32), demand, np.full(rows, np.inf))
        result, proven, method = None, 0.0, _DUAL_SIMPLEX
        while self._run(method, work):
            solution = self._highs.getSolution()
            uses = np.array(solution.col_value[rows - 1 :])
            result = replace(self._columns, sizes=self._slots[self._columns.sizes].astype(np.int32)), uses
            better, proven = self._price(np.clip(solution.row_dual, 0, 1), demand, proven)
            if not better.packs or math.fsum(uses) - proven <= gap:
                break
            self._add(better)
            method = _PRIMAL_SIMPLEX
        return result

    def lower_bound(self) -> int:
        """True for any values, whatever the solver did: the samples' worth, over the most that one pack can hold."""
        # Here sizes are rounded down, which keeps every real pack possible.
        seen = self._counted.sizes >= self._unit
        sizes, counts = self._counted.sizes[seen], self._counted.counts[seen]
        if not len(sizes):
            return 0
        values = np.floor(np.interp(sizes, np.append(0, self._slots), np.append(0, self._values)) * _VALUE_OF_A_PACK)
        # Sizes close together count as the smallest of them, to limit the knapsack's work.
        firsts = np.arange(0, len(sizes), -(-len(sizes) // (8 * len(self._slots))))
        sizes, values, counts = sizes[firsts], values[firsts], np.add.reduceat(counts, firsts)
        best = _Knapsack(sizes // self._unit, values, self.room, self._max_samples).best
        worth = sum(int(value) * count for value, count in zip(values.tolist(), counts.tolist(), strict=True))
        return -(-worth // best) if best else 0

    def _demand(self, counted: Histogram) -> Ints:
        rows = np.searchsorted(self._slots, counted.sizes)
        return np.bincount(rows, counted.counts, len(self._slots)).astype(np.int64)

    def _run(self, method: int, work: int) -> bool:
        if self._work >= work:
            return False
        step = _SIMPLEX_ROW * len(self._slots) + _SIMPLEX_COLUMN * len(self._columns.uses) + len(self._columns.sizes)
        self._highs.setOptionValue("simplex_strategy", method)
        self._highs.setOptionValue("simplex_iteration_limit", min((work - self._work) // step + 1, MAX_COUNT))
        self._highs.run()
        self._work += (self._highs.getInfo().simplex_iteration_count + 50) * step
        return bool(self._highs.getModelStatus() == self._solved)

    def _price(self, duals: Floats, demand: Floats, proven: float) -> tuple[Patterns, float]:
        """Patterns that would improve the solution, and the number of packs now proven necessary."""
        wanted = np.flatnonzero(demand)
        # Duals swing widely from round to round, so look first halfway between them and the best values so far.
        for values in ((self._values + duals) / 2, duals):
            whole = np.floor(values[wanted] * _VALUE_OF_A_PACK)
            knapsack = _Knapsack(self.rounded.sizes[wanted], whole, self.room, self._max_samples)
            scaled = np.minimum(values * (_VALUE_OF_A_PACK / max(knapsack.best, 1)), 1)
            if (worth := math.fsum(scaled * demand)) > proven:
                proven, self._values = worth, scaled
            self._turn += 1
            packs = knapsack.best_packs(self._turn)
            self._work += knapsack.work
            packs = replace(packs, sizes=wanted[packs.sizes].astype(np.int32))
            better = packs.used(np.add.reduceat(duals[packs.sizes], packs.offsets[:-1]) > 1 + 1e-7)
            if better.packs:
                break
        return better, proven

    def _add(self, patterns: Patterns) -> None:
        rows = len(self._slots)
        firsts = np.arange(len(patterns.uses)) * rows
        cells, copies = np.unique(np.repeat(firsts, patterns.held) + patterns.sizes, return_counts=True)
        self._add_columns(1.0, np.searchsorted(cells, firsts), cells % rows, copies)
        self._columns += patterns

    def _add_columns(self, cost: float, starts: Ints, rows: Ints, entries: NDArray[np.integer]) -> None:
        count = len(starts)
        matrix = starts.astype(np.int32), rows.astype(np.int32), entries.astype(np.float64)
        self._highs.addCols(count, np.full(count, cost), np.zeros(count), np.full(count, np.inf), len(rows), *matrix)


def _row_ends(units: Ints, counts: Ints, most_rows: int) -> Ints:
    """The last size of each row. Rows are narrowest where samples are densest, which loses least to rounding."""
    last = np.flatnonzero(np.diff(units, append=-1))
    if len(last) <= most_rows:
        return last
    samples = np.diff(np.cumsum(counts)[last], prepend=0)
    weight = np.cumsum(np.sqrt(samples * np.diff(units[last], prepend=units[0] - 1)))
    return last[np.flatnonzero(np.diff(np.ceil(weight / weight[-1] * most_rows), append=-1))]


def _layers(smallest: int, capacity: int, max_samples: int) -> int:
    """The rows of a table: one for each number of samples where that is a limit, and only one where it is not."""
    return max_samples + 1 if max_samples < capacity // max(smallest, 1) else 1


class _Knapsack:
    """The most valuable packs, given a value for each size. Sizes are positive and rising; any may be used many times.

    Floats are whole, so that sums are exact, but kept as floats, which more processors can compare in bulk.
    `best` is the value of the best pack, and `work` the number of steps taken so far.
    """

    def __init__(self, sizes: Ints, values: Floats, capacity: int, max_samples: int) -> None:
        self._sizes, self._values, self._most = sizes, values, min(max_samples, capacity // int(sizes[0]))
        self._table = np.zeros((_layers(int(sizes[0]), capacity, max_samples), capacity + 1))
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
def _tabulate(sizes: Ints, values: Floats, table: Floats, useful: Ints) -> int:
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
def _offer(table: Floats, source: int, target: int, start: int, end: int, size: int, value: float) -> None:
    for step in range(end - start):
        offered = table[source, np.uint64(start - size + step)] + value
        known = table[target, np.uint64(start + step)]
        table[target, np.uint64(start + step)] = offered if offered > known else known


@compiled
def _trace(
    sizes: Ints, values: Floats, table: Floats, useful: Ints, rows: Ints, turn: int, contents: Counts, held: Ints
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
                rest = room - sizes[row]
                if rest >= 0 and table[max(layer - 1, 0), rest] + values[row] == table[layer, room]:
                    break
                at = at + 1 if at + 1 < len(useful) else 0
    return count
