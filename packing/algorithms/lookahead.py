"""Tight packs in nearly the scheduled order: sets up the search in `search.py`."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from packing.algorithms.bounds import lower_bound
from packing.algorithms.pool import OVERSIZE, empty_pool
from packing.algorithms.problem import Groups, Problem
from packing.algorithms.refusals import Budgets, Company
from packing.algorithms.repeats import find_repeats, spare_packs
from packing.algorithms.search import Goal, fill_packs
from packing.algorithms.turns import first_turns, with_rare_ones_joined

_SHORT_RUN = 10_000  # Samples.


def steady(problem: Problem) -> Groups:
    """`lookahead` that keeps every source close to its share."""
    return _without_dropped(problem, _steadily_packed)


def lookahead(problem: Problem, *, thorough: bool = False) -> Groups:
    """`thorough` searches longer for exact fits."""
    return _without_dropped(problem, partial(_packed, thorough=thorough))


def _without_dropped(problem: Problem, pack: Callable[[Problem, NDArray[np.bool_], int], Groups]) -> Groups:
    bound = lower_bound(problem)
    oversize = problem.oversize()
    if problem.extend or not oversize.any():
        return pack(problem, oversize, bound)
    kept = np.flatnonzero(~oversize).astype(np.int32)
    groups = pack(problem.subset(kept), oversize[kept], bound)
    return Groups(kept[groups.order], groups.offsets, bound)


def _steadily_packed(problem: Problem, oversize: NDArray[np.bool_], bound: int) -> Groups:
    if problem.sources is None or not len(oversize):
        return _packed(problem, oversize, bound)
    sources = with_rare_ones_joined(problem.sources, problem.window)
    if sources.min() == sources.max():
        return _packed(problem, oversize, bound)
    # A long reach packs the middle of a run tighter, and leaves its end less to choose from. In a short run either
    # may count for more, so several are tried.
    tried = []
    for halvings in range(4 if len(sources) <= _SHORT_RUN else 1):
        groups = _packed(problem, oversize, bound, thorough=halvings > 0, sources=sources, halvings=halvings)
        uneven = len(sources) <= _SHORT_RUN and _is_uneven(groups, sources)
        tried.append((uneven, len(groups), halvings, groups))
        if not uneven and len(groups) <= bound * 1.003:
            break
    return min(tried)[-1]


def _is_uneven(groups: Groups, sources: NDArray[np.uint16]) -> bool:
    """Whether in some tenth of the packs a source is more than 3 points from its share of the samples."""
    draws, in_tenths = np.bincount(sources), np.diff(groups.offsets[np.arange(11) * len(groups) // 10])
    cells = np.repeat(np.arange(10) * len(draws), in_tenths) + sources[groups.order]
    served = np.bincount(cells, minlength=10 * len(draws)).reshape(10, -1)
    furthest = abs(served * len(sources) - np.outer(in_tenths, draws)).max(axis=1)
    return bool((100 * furthest > 3 * len(sources) * in_tenths).any())


def _packed(
    problem: Problem,
    oversize: NDArray[np.bool_],
    bound: int,
    *,
    thorough: bool = False,
    sources: NDArray[np.uint16] | None = None,
    halvings: int = 0,
) -> Groups:
    """`sources` are held to their shares. `halvings` shorten the reach at both ends of the run."""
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
        first_reach >> halvings,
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
    turns = None if sources is None else first_turns(sources, sizes, mean, -(-count // max(bound, 1)))
    order, offsets = np.empty(count, np.int32), np.zeros(count + 1, np.int32)
    packs = fill_packs(sizes, empty_pool(count, reach, top), goal, budgets, company, turns, order, offsets)
    offsets.resize(packs + 1, refcheck=False)
    return Groups(order, offsets, bound)
