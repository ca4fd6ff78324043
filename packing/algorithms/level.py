"""Deals packs to ranks, as many to each, and then moves samples between them until the ranks have like work."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from packing.algorithms.inline import inlined
from packing.algorithms.problem import Groups, Problem
from samplers.jit import compiled

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

EVEN_ENOUGH = 0.25  # How far the slowest rank may be above the mean, in tokens.
_SAMPLES_TRIED = 50  # For each sample: the search is bounded by work done, so that it is the same on every machine.


class Table(NamedTuple):
    """Samples are numbered from the shortest. After them comes a blank for each pack: to trade for it is to move."""

    costs: Floats
    amounts: Ints  # [sample, limit]; limit 0 is the length, and limit 1 the number of samples.
    limits: Ints
    pack_of: Ints
    room: Ints  # [pack, limit]
    rank_of: Ints  # For each pack.
    loads: Floats


def levelled(problem: Problem, groups: Groups, costs: Floats, ranks: int) -> Groups:
    """Deals the packs and trades between them. Each rank's costliest pack comes first."""
    count, packs = len(costs), len(groups)
    by_size = stably_sorted(problem.sizes)
    pack_of = np.empty(count, np.int64)
    pack_of[groups.order] = np.repeat(np.arange(packs), np.diff(groups.offsets))
    amounts = np.stack([problem.sizes, np.ones(count, np.int64), *problem.costs], axis=1)
    limits = np.array([problem.capacity, problem.max_samples, *problem.budgets], np.int64)
    table = Table(
        np.append(costs[by_size], np.zeros(packs)),
        np.vstack([amounts[by_size], np.zeros((packs, len(limits)), np.int64)]),
        limits,
        np.append(pack_of[by_size], np.arange(packs)),
        limits - np.add.reduceat(amounts[groups.order], groups.offsets[:-1]),
        np.empty(packs, np.int64),
        np.zeros(ranks),
    )
    of_packs = np.bincount(pack_of, costs, packs).astype(np.float64)
    _deal(table, of_packs, np.argsort(-of_packs, kind="stable"))
    _trade(table, stably_sorted(table.rank_of[table.pack_of]), count, _SAMPLES_TRIED * count + 2 * 10**5)

    pack_of[by_size] = table.pack_of[:count]
    place = np.empty(packs, np.int64)
    place[np.lexsort((-np.bincount(pack_of, costs, packs), table.rank_of))] = np.arange(packs)
    offsets = np.append(0, np.cumsum(np.bincount(place[pack_of])))
    order = stably_sorted(place[pack_of])
    return Groups(order.astype(np.int32), offsets.astype(np.int32), groups.lower_bound)


def stably_sorted(keys: np.ndarray) -> Ints:
    """A stable argsort, by way of a plain sort, which is several times as quick. Keys are below 2**31."""
    return np.sort(keys.astype(np.int64) << 32 | np.arange(len(keys))) & 0xFFFFFFFF


@compiled
def _deal(table: Table, costs: Floats, by_cost: Ints) -> None:
    """The costliest pack first, each to the rank with the least so far that still has a place."""
    places = np.full(len(table.loads), len(costs) // len(table.loads))
    for pack in by_cost:
        best = -1
        for rank in range(len(places)):
            if places[rank] and (best < 0 or table.loads[rank] < table.loads[best]):
                best = rank
        table.rank_of[pack] = best
        table.loads[best] += costs[pack]
        places[best] -= 1


@compiled
def _trade(table: Table, by_rank: Ints, count: int, effort: int) -> None:
    """The slowest rank trades with the quickest rank that can relieve it, or else the next slowest does.

    `by_rank` lists the samples and blanks rank by rank, in order within each.
    """
    ranks = len(table.loads)
    starts = np.zeros(ranks + 1, np.int64)
    for pack in table.pack_of:
        starts[table.rank_of[pack] + 1 :] += 1
    blanks = len(table.rank_of) // ranks
    stuck = 0  # How many of the slowest ranks have found no trade since the last one.
    while effort > 0 and stuck < ranks - 1:
        by_load = np.argsort(table.loads, kind="mergesort")
        if table.loads[by_load[-1]] - table.loads.mean() < EVEN_ENOUGH:
            return
        giver, given, taken = by_load[-1 - stuck], -1, -1
        mine = by_rank[starts[giver] : starts[giver + 1] - blanks]
        for rank in by_load[: -1 - stuck]:
            gap, theirs = table.loads[giver] - table.loads[rank], by_rank[starts[rank] : starts[rank + 1]]
            effort -= ranks
            if given >= 0 or gap < 2 * EVEN_ENOUGH:
                break
            given, taken = _best_trade(table, mine, theirs, gap)
            effort -= len(theirs)
        if given < 0:
            stuck += 1
            continue
        stuck = 0
        here, there = table.pack_of[given], table.pack_of[taken]
        for sample, source, target in ((given, here, there), (taken, there, here)):
            if sample < count:
                _move(table, by_rank, starts, sample, source, target)


@inlined
def _best_trade(table: Table, mine: Ints, theirs: Ints, gap: float) -> tuple[int, int]:
    """A sample of each rank, whose costs differ by as near to half the gap as the limits of their packs allow."""
    best, given, taken = gap / 2 * (1 - 1e-6), -1, -1
    for other in theirs:
        pack, ideal = table.pack_of[other], table.costs[other] + gap / 2
        if table.room[pack, 0] == 0:
            continue
        longest, low, high = table.amounts[other, 0] + table.room[pack, 0], 0, len(mine)
        while low < high:  # Finds the first that is too costly or too long.
            middle = (low + high) >> 1
            if table.costs[mine[middle]] <= ideal and table.amounts[mine[middle], 0] <= longest:
                low = middle + 1
            else:
                high = middle
        for place in range(max(low - 1, 0), min(low + 1, len(mine))):
            miss = abs(table.costs[mine[place]] - ideal)
            if miss < best and _allowed(table, mine[place], other):
                best, given, taken = miss, mine[place], other
    return given, taken


@inlined
def _allowed(table: Table, given: int, taken: int) -> bool:
    here, there = table.pack_of[given], table.pack_of[taken]
    for limit in range(len(table.limits)):
        change = table.amounts[given, limit] - table.amounts[taken, limit]
        if change > table.room[there, limit] or -change > table.room[here, limit]:
            return False
    return table.amounts[taken, 1] > 0 or table.room[here, 1] < table.limits[1] - 1  # No pack may be left empty.


@inlined
def _move(table: Table, by_rank: Ints, starts: Ints, sample: int, source: int, target: int) -> None:
    old, new = table.rank_of[source], table.rank_of[target]
    for limit in range(len(table.limits)):
        table.room[source, limit] += table.amounts[sample, limit]
        table.room[target, limit] -= table.amounts[sample, limit]
    table.pack_of[sample] = target
    table.loads[old] -= table.costs[sample]
    table.loads[new] += table.costs[sample]
    at, to = starts[old], starts[new]
    while by_rank[at] != sample:
        at += 1
    while by_rank[to] < sample:  # Stops at a blank, if not before.
        to += 1
    step = 1 if new > old else -1
    to -= new > old
    for place in range(at, to, step):
        by_rank[place] = by_rank[place + step]
    by_rank[to] = sample
    for rank in range(min(old, new) + 1, max(old, new) + 1):
        starts[rank] -= step
