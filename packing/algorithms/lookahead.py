"""Tight packs in nearly the scheduled order: sets up the search in `pool.py`."""

import numpy as np
from numpy.typing import NDArray

from packing.algorithms.bounds import lower_bound
from packing.algorithms.pool import OVERSIZE, Budgets, Company, Goal, empty_pool, fill_packs
from packing.algorithms.problem import Groups, Problem
from packing.algorithms.repeats import find_repeats, spare_packs
from packing.algorithms.turns import first_turns


def steady(problem: Problem) -> Groups:
    """`lookahead` that keeps every source close to its share."""
    return lookahead(problem, keep_mix=True)


def lookahead(problem: Problem, *, thorough: bool = False, keep_mix: bool = False) -> Groups:
    """`thorough` searches longer for exact fits."""
    bound = lower_bound(problem)
    oversize = problem.oversize()
    if problem.extend or not oversize.any():
        return _packed(problem, oversize, bound, thorough, keep_mix)
    kept = np.flatnonzero(~oversize).astype(np.int32)
    groups = _packed(problem.subset(kept), oversize[kept], bound, thorough, keep_mix)
    return Groups(kept[groups.order], groups.offsets, bound)


def _packed(problem: Problem, oversize: NDArray[np.bool_], bound: int, thorough: bool, keep_mix: bool) -> Groups:
    count = len(problem.sizes)
    rows, limits = [problem.sizes, *problem.costs], [problem.capacity, *problem.budgets.tolist()]
    fitting = count - int(np.count_nonzero(oversize))
    if fitting < count:
        rows = [np.where(oversize, np.int32(0), row) for row in rows]
    # The limit that needs the most packs is the one to fill; the others only refuse samples.
    totals = [int(row.sum(dtype=np.int64)) for row in rows]
    tightest = max(range(len(rows)), key=lambda row: totals[row] / max(limits[row], 1))
    sizes, capacity, total = rows.pop(tightest).view(np.uint32), limits.pop(tightest), totals.pop(tightest)
    top = int(sizes.max(initial=0))
    if fitting < count:
        sizes[oversize] = OVERSIZE

    mean = total // max(fitting, 1)
    places_bind = fitting * capacity > total * problem.max_samples
    first_reach = max(400, problem.window // 10, 32 * count // max(bound, 1))
    # In a narrow range of sizes, a long reach hardly tightens the packs, and lets their mean length wander.
    reach = min(problem.window, 2 * first_reach) if 3 * top < 4 * mean else problem.window
    goal = Goal(
        capacity,
        problem.max_samples,
        reach,
        first_reach,
        mean,
        tolerance=capacity if places_bind else 0 if thorough else capacity >> 12,
        pairs_tried=64 if thorough else 12 if rows else 6,
        reserve=mean // 2 if places_bind else 0,
    )
    budgets = Budgets(np.array(rows), np.array(limits, np.int32), np.array(totals) / max(total, 1)) if rows else None
    company = None
    if repeats := find_repeats(problem):
        pack_of, of_pack = np.full(count, -1, np.int32), np.empty(count, np.int32)
        spare = np.array([spare_packs(bound)], np.int32)
        company = Company(repeats.identity, repeats.previous, pack_of, repeats.fair_share(bound), of_pack, spare)
    turns = None
    if keep_mix and problem.sources is not None and count and problem.sources.min() < problem.sources.max():
        turns = first_turns(problem.sources, sizes, mean, -(-count // max(bound, 1)))
    order, offsets = np.empty(count, np.int32), np.zeros(count + 1, np.int32)
    packs = fill_packs(sizes, empty_pool(count, reach, top), goal, budgets, company, turns, order, offsets)
    offsets.resize(packs + 1, refcheck=False)
    return Groups(order, offsets, bound)
