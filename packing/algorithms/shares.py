"""Gives each rank a share of the samples, in as many packs as the others and with like work."""

import heapq
from functools import partial
from itertools import pairwise

import numpy as np

from packing.algorithms.level import EVEN_ENOUGH, Floats, Ints, levelled, stably_sorted
from packing.algorithms.problem import Counts, Groups, Problem
from packing.algorithms.spread import spread
from packing.algorithms.strategies import pack_problem
from samplers.jit import compiled


def shared_out(problem: Problem, groups: Groups, costs: Floats, ranks: int, strategy: str) -> Groups:
    """As many packs as `groups`: those of rank 0, then of rank 1, and so on. A sample's cost rises with its size."""
    shares = traded = _by_differencing(costs, stably_sorted(problem.sizes)[::-1], ranks)
    loads = rank_loads(shares, costs, ranks)
    if loads.max() - loads.mean() >= EVEN_ENOUGH:
        traded = levelled(Problem(problem.sizes, 2**62), shares, costs, ranks)
    if packed := _packed_by_rank(problem, traded, groups, strategy):
        return packed
    best = levelled(problem, groups, costs, ranks)  # The packs are too full for each rank to pack its own.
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
    return Groups(by_cost[stably_sorted(rank_of)].astype(np.int32), np.append(0, np.cumsum(np.bincount(rank_of))), 0)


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
        own = own[stably_sorted(problem.sizes[own])]
        sizes, packs = problem.sizes[own], Groups(np.empty(len(own), np.int32), np.zeros(each + 1, np.int32), 0)
        if len(own) < each or sizes.sum() > each * problem.capacity:
            return None
        # Filling is several times quicker than a strategy, and knows nothing of further limits.
        fill = partial(_fill, sizes, problem.capacity, problem.max_samples, packs.order, packs.offsets)
        if len(problem.budgets) or not (fill(True) or fill(False)):
            packs = pack_problem(problem.subset(own := np.sort(own)), strategy)
            if len(packs) > each:
                return None
            packs = spread(packs, each)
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
