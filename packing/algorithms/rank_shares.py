"""Gives each rank a share of the samples, in as many packs as the others and with like work."""

import heapq
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from packing.algorithms.problem import Counts, Floats, Groups, Ints, Problem, cut_to_multiple
from packing.algorithms.strategies import pack_problem
from samplers.jit import compiled, inlined
from samplers.schedule import starts_of

_EVEN_ENOUGH = 0.25  # How far the slowest rank may be above the mean, in tokens.
_SAMPLES_TRIED = 50  # For each sample: the search is bounded by work done, so that it is the same on every machine.


def shared_out(problem: Problem, groups: Groups, costs: Floats, ranks: int, strategy: str) -> Groups:
    """As many packs as `groups`: those of rank 0, then of rank 1, and so on. A sample's cost rises with its size."""
    shares = traded = _by_differencing(costs, _stably_sorted(problem.sizes)[::-1], ranks)
    loads = rank_loads(shares, costs, ranks)
    if loads.max() - loads.mean() >= _EVEN_ENOUGH:
        traded = _levelled(Problem(problem.sizes, 2**62), shares, costs, ranks)
    if packed := _packed_by_rank(problem, traded, groups, strategy):
        return packed
    best = _levelled(problem, groups, costs, ranks)  # The packs are too full for each rank to pack its own.
    if traded is not shares and loads.max() < rank_loads(best, costs, ranks).max():
        return _packed_by_rank(problem, shares, groups, strategy) or best
    return best


def rank_loads(groups: Groups, costs: Floats, ranks: int) -> Floats:
    return np.add.reduceat(costs[groups.order], groups.offsets[: -1 : len(groups) // ranks])


def _by_differencing(costs: Floats, by_cost: Ints, ranks: int) -> Groups:
    """Karmarkar and Karp's method, for shares with equal numbers of samples."""
    loads = np.append(costs[by_cost], np.zeros(-len(costs) % ranks)).reshape(-1, ranks)
    joined_to = np.arange(loads.size)
    _join(loads, joined_to.reshape(loads.shape).copy(), joined_to)
    for _ in range(len(loads).bit_length()):
        joined_to = joined_to[joined_to]
    rank_of = np.searchsorted(np.flatnonzero(joined_to == np.arange(loads.size)), joined_to[: len(costs)])
    return Groups(by_cost[_stably_sorted(rank_of)].astype(np.int32), np.append(0, np.cumsum(np.bincount(rank_of))), 0)


@compiled
def _join(loads: Floats, names: Ints, joined_to: Ints) -> None:
    """Each row is a partition, heaviest share first. Joins the two most uneven, heavy to light, until one is left."""
    heap = [(loads[row, -1] - loads[row, 0], row) for row in range(len(loads))]
    heapq.heapify(heap)
    while len(heap) > 1:
        row, other = heapq.heappop(heap)[1], heapq.heappop(heap)[1]
        sums, own = loads[row] + loads[other, ::-1], names[row].copy()
        for place, share in enumerate(np.argsort(-sums, kind="mergesort")):
            joined_to[names[other, -1 - share]] = own[share]
            loads[row, place], names[row, place] = sums[share], own[share]
        heapq.heappush(heap, (loads[row, -1] - loads[row, 0], row))


def _packed_by_rank(problem: Problem, shares: Groups, groups: Groups, strategy: str) -> Groups | None:
    """None if a share would need more than its part of the packs of `groups`."""
    each, order, offsets = len(groups) // len(shares), [], [np.zeros(1, np.int32)]
    for start, stop in pairwise(shares.offsets.tolist()):
        own = shares.order[start:stop]
        own = own[_stably_sorted(problem.sizes[own])]
        sizes, packs = problem.sizes[own], Groups(np.empty(len(own), np.int32), np.zeros(each + 1, np.int32), 0)
        if len(own) < each or sizes.sum() > each * problem.capacity:
            return None
        # Filling is several times quicker than a strategy, and knows nothing of further limits.
        fill = partial(_fill, sizes, problem.capacity, problem.max_samples, packs.order, packs.offsets)
        if len(problem.budgets) or not (fill(True) or fill(False)):
            packs = pack_problem(problem.subset(own := np.sort(own)), strategy)
            if len(packs) > each:
                return None
            packs = cut_to_multiple(packs, each)
        order.append(own[packs.order])
        offsets.append(packs.offsets[1:] + start)
    return Groups(np.concatenate(order), np.concatenate(offsets), groups.lower_bound)


@compiled
def _fill(sizes: Counts, capacity: int, max_samples: int, order: Counts, offsets: Counts, evenly: bool) -> bool:
    """Whether the rising sizes all go into these packs, each taking the longest that fit. None is left empty.

    `evenly` lets a pack use only half of its part of the spare room, so that the packs come out of like length.
    """
    count, packs, left, done = len(sizes), len(offsets) - 1, sizes.sum(), 0
    free = np.arange(count + 1)  # Leads from i to the largest j <= i for which sample j - 1 is still to be packed.
    for pack in range(packs):
        goal = min((capacity + 1 + left // (packs - pack)) // 2, capacity) if evenly else capacity
        filled = 0
        while done - offsets[pack] < max_samples and count - done >= packs - pack:
            place = np.searchsorted(sizes, goal - filled, side="right") if done > offsets[pack] else count
            while free[place] != place:
                free[place] = free[free[place]]
                place = free[place]
            if not place:
                break
            free[place], order[done] = place - 1, place - 1
            done, filled, left = done + 1, filled + sizes[place - 1], left - sizes[place - 1]
        offsets[pack + 1] = done
    return done == count


class _Table(NamedTuple):
    """Samples are numbered from the shortest. After them comes a blank for each pack: to trade for it is to move."""

    costs: Floats
    amounts: Ints  # [sample, limit]; limit 0 is the length, and limit 1 the number of samples.
    limits: Ints
    pack_of: Ints
    room: Ints  # [pack, limit]
    rank_of: Ints  # For each pack.
    loads: Floats


def _levelled(problem: Problem, groups: Groups, costs: Floats, ranks: int) -> Groups:
    """Deals as many packs to each rank, and trades samples between them. Each rank's costliest pack comes first."""
    count, packs = len(costs), len(groups)
    by_size = _stably_sorted(problem.sizes)
    pack_of = np.empty(count, np.int64)
    pack_of[groups.order] = np.repeat(np.arange(packs), groups.held)
    amounts = np.stack([problem.sizes, np.ones(count, np.int64), *problem.costs], axis=1)
    limits = np.array([problem.capacity, problem.max_samples, *problem.budgets], np.int64)
    table = _Table(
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
    _trade(table, _stably_sorted(table.rank_of[table.pack_of]), count, _SAMPLES_TRIED * count + 2 * 10**5)

    pack_of[by_size] = table.pack_of[:count]
    place = np.empty(packs, np.int64)
    place[np.lexsort((-np.bincount(pack_of, costs, packs), table.rank_of))] = np.arange(packs)
    offsets = starts_of(np.bincount(place[pack_of]))
    order = _stably_sorted(place[pack_of])
    return Groups(order.astype(np.int32), offsets.astype(np.int32), groups.lower_bound)


def _stably_sorted(keys: NDArray[np.integer]) -> Ints:
    """A stable argsort, by way of a plain sort, which is several times as quick. Keys are below 2**31."""
    return np.sort(keys.astype(np.int64) << 32 | np.arange(len(keys))) & 0xFFFFFFFF


@compiled
def _deal(table: _Table, costs: Floats, by_cost: Ints) -> None:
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
def _trade(table: _Table, by_rank: Ints, count: int, effort: int) -> None:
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
        if table.loads[by_load[-1]] - table.loads.mean() < _EVEN_ENOUGH:
            return
        giver, given, taken = by_load[-1 - stuck], -1, -1
        mine = by_rank[starts[giver] : starts[giver + 1] - blanks]
        for rank in by_load[: -1 - stuck]:
            gap, theirs = table.loads[giver] - table.loads[rank], by_rank[starts[rank] : starts[rank + 1]]
            effort -= ranks
            if given >= 0 or gap < 2 * _EVEN_ENOUGH:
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
def _best_trade(table: _Table, mine: Ints, theirs: Ints, gap: float) -> tuple[int, int]:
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
def _allowed(table: _Table, given: int, taken: int) -> bool:
    here, there = table.pack_of[given], table.pack_of[taken]
    for limit in range(len(table.limits)):
        change = table.amounts[given, limit] - table.amounts[taken, limit]
        if change > table.room[there, limit] or -change > table.room[here, limit]:
            return False
    return table.amounts[taken, 1] > 0 or table.room[here, 1] < table.limits[1] - 1  # No pack may be left empty.


@inlined
def _move(table: _Table, by_rank: Ints, starts: Ints, sample: int, source: int, target: int) -> None:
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
