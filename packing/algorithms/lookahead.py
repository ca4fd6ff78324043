"""`lookahead` and `steady`: tight packs in nearly the scheduled order.

The pool holds the unpacked samples within `window` places of the oldest one, so none is served more than `window`
places early or late. A pack starts with the oldest sample and takes the next oldest while it has ample room. It
ends with the one or two samples that fill it best.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from packing.algorithms import source_turns
from packing.algorithms import waiting_samples as waiting
from packing.algorithms.histogram import lower_bound
from packing.algorithms.problem import Counts, Groups, Problem
from packing.algorithms.repeats import find_repeats, spare_packs
from packing.algorithms.source_turns import INVITED_AHEAD, Turns, leads
from packing.algorithms.waiting_samples import NEXT, NONE, OVERSIZE, REFUSALS, Budgets, Company, Pool, Slot, refuses
from samplers.jit import compiled, inlined, signed

_SHORT_RUN = 10_000  # Samples.
# Numba compiles anew only when this file changes, so it holds the CRC-32 of source_turns.py and waiting_samples.py.
# A test keeps that current.
PARTS_CHECKSUM = 551526746
# Samples that fill gaps well are served early, so the start of a run has too many and its end too few. To keep
# that within sampling noise, the pool's reach grows and shrinks by one place in this many.
_RAMP = 32
_OVERDUE = 16  # Under `steady`, a sample is overdue when it is late by one in so many places of the reach.


class _Goal(NamedTuple):
    capacity: int
    max_samples: int
    reach: int  # How far past the oldest sample the pool may go: never more than the window.
    first_reach: int  # The same at both ends of the run.
    mean: int
    tolerance: int  # Waste that is not worth a longer search.
    pairs_tried: int
    reserve: int  # Room to keep for each free place, where `max_samples` is what ends packs.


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
    sources = source_turns.with_rare_ones_joined(problem.sources, problem.window)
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
    goal = _Goal(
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
    turns = None if sources is None else source_turns.first_turns(sources, sizes, mean, -(-count // max(bound, 1)))
    order, offsets = np.empty(count, np.int32), np.zeros(count + 1, np.int32)
    packs = _fill_packs(sizes, waiting.empty_pool(count, reach, top), goal, budgets, company, turns, order, offsets)
    offsets.resize(packs + 1, refcheck=False)
    return Groups(order, offsets, bound)


@compiled
def _fill_packs(
    sizes: waiting.Unsigned,
    pool: Pool,
    goal: _Goal,
    budgets: Budgets | None,
    company: Company | None,
    turns: Turns | None,
    order: Counts,
    offsets: Counts,
) -> int:
    """Returns the number of packs."""
    count, head = len(sizes), Slot(len(pool.sizes))
    first = admitted = invited = served = packs = held = room = patience = level = 0
    passed = head  # The pack has refused the samples up to this one, and would again.
    typical = goal.mean << 8  # A running mean of the oldest samples' sizes, in 256ths.
    while served < count:
        if turns is None:
            oldest = pool.by_age[head, NEXT]
            first = admitted if oldest == head else signed(pool.samples[oldest])
        if turns is not None and (served & 15 == 0 or admitted - served < 64):  # Now and then is quicker.
            first = source_turns.first_unserved(turns, first)
        last = min(count - 1, first + min(goal.reach, goal.first_reach + min(first, count - first) // _RAMP))
        while admitted <= last:
            waiting.admit(pool, turns, admitted, sizes[np.uint32(admitted)])
            admitted += 1
        if turns is not None:
            while invited < min(admitted, served + INVITED_AHEAD):
                sample = source_turns.invite(turns, invited)
                if sample >= 0:
                    waiting.append(pool.by_age, head, Slot(sample & pool.ring_mask))
                invited += 1
            passed, patience = head, REFUSALS  # A source that was ahead may no longer be.

        if held == 0:
            pick = pool.by_age[head, NEXT]
            if turns is not None:
                while not source_turns.is_due(
                    turns, pool.samples[pick]
                ):  # Some source is, and it has an invited sample.
                    pick = pool.by_age[pick, NEXT]
            room, passed, patience, level = goal.capacity, head, REFUSALS, waiting.OLD_NEIGHBOURS
            if pool.sizes[pick] != OVERSIZE:
                typical += ((signed(pool.sizes[pick]) << 8) - typical) >> 4
        else:
            places = goal.max_samples - held
            pick, passed, patience = _choose(
                pool, goal, budgets, company, turns, level, room, places, typical >> 8, passed, patience
            )
            if turns is not None and pick != NONE and room - pool.sizes[pick] > goal.tolerance:
                # Samples that never fit best would hold the pool back. Once overdue, one stands in for its like.
                elder = source_turns.elder_of(turns, pool.samples[pick])
                if elder >= 0 and _OVERDUE * (served - elder) > last - first:
                    oldest = Slot(elder & pool.ring_mask)
                    alike = pool.sizes[pick] >> 1 <= pool.sizes[oldest] <= min(room, 2 * pool.sizes[pick])
                    if alike and not refuses(budgets, company, turns, level, pool.samples[oldest]):
                        pick = oldest
            if company is not None and pick == NONE and waiting.relents(pool, company, level, admitted < count):
                level, passed, patience = level - 1, head, REFUSALS
                continue

        if pick != NONE:
            waiting.release(pool, pick)
            if turns is not None:
                source_turns.take(turns, pool.samples[pick], served)
            waiting.charge(budgets, company, pool.samples[pick], 1)
            order[np.uint32(served)] = pool.samples[pick]
            served, held, room, patience = served + 1, held + 1, room - pool.sizes[pick], patience + 8
        if pick == NONE or served == count or held == goal.max_samples or room < 0:
            waiting.close(budgets, company, order, served - held, served, packs)
            packs, held = packs + 1, 0
            offsets[np.uint32(packs)] = served
    return packs


@inlined
def _choose(
    pool: Pool,
    goal: _Goal,
    budgets: Budgets | None,
    company: Company | None,
    turns: Turns | None,
    level: int,
    room: int,
    places: int,
    typical: int,
    passed: Slot,
    patience: int,
) -> tuple[Slot, Slot, int]:
    """The next sample of the open pack, with the new `passed` and the number of refusals still to be borne."""
    low = waiting.lowest(pool.used) << pool.shift
    if room < low:
        return NONE, passed, patience
    high = ((waiting.highest(pool.used, pool.buckets - 1) + 1) << pool.shift) - 1
    limit = max(room - (places - 1) * goal.reserve, low)
    pick, waste = NONE, room + 1
    if room <= high + goal.tolerance and goal.tolerance < goal.capacity:
        pick = _largest(pool, budgets, company, turns, level, room, NONE)
        if pick != NONE:
            waste = room - pool.sizes[pick]
            if waste <= goal.tolerance:
                return pick, passed, patience
        elif turns is not None:
            low = room + 1  # What fits is refused, so a search for pairs would be in vain.

    slot, head = pool.by_age[passed, NEXT], len(pool.sizes)
    oldest = NONE
    while slot != head and patience and (room >= goal.mean or pool.sizes[slot] <= room):
        if pool.sizes[slot] <= room and not refuses(budgets, company, turns, level, pool.samples[slot]):
            oldest = slot
            break
        passed, slot, patience = slot, pool.by_age[slot, NEXT], patience - 1
    tries = goal.pairs_tried if goal.tolerance == goal.capacity or _fillable(room, places, typical, low, high) else 0
    while tries and slot != head:
        tries -= 1
        rest = room - pool.sizes[slot]
        # A source in the lead is one whose samples fill gaps. They are not spent on bettering a fair fit.
        saved = False if turns is None else (waste < goal.mean) & leads(turns, pool.samples[slot])
        if not saved and pool.sizes[slot] <= limit and not refuses(budgets, company, turns, level, pool.samples[slot]):
            if rest <= goal.tolerance or (rest >= goal.mean and _fillable(rest, places - 1, typical, low, high)):
                short = waiting.shortfall(budgets, pool.samples[slot], rest)
                if short == 0:
                    return slot, passed, patience
                if short < waste or pick == NONE:
                    pick, waste = slot, short
            elif places > 1 and low <= rest:
                partner = _largest(pool, budgets, company, turns, level, rest, slot)
                if turns is not None:
                    if partner == NONE:
                        low = rest + 1
                    elif waste < goal.mean and leads(turns, pool.samples[partner]):
                        partner = NONE
                if partner != NONE and rest - pool.sizes[partner] < min(waste, low + 1 + goal.tolerance):
                    pick, waste = slot, rest - pool.sizes[partner]
                    if waste <= goal.tolerance:
                        break
        slot = pool.by_age[slot, NEXT]

    if places > 1 and 2 * low <= room <= 2 * high:
        limit = min(limit, room - low)
    while pick == NONE and low <= room:
        pick = _largest(pool, budgets, company, turns, level, limit, NONE)
        if limit == room:
            break
        limit = room
    return (oldest if pick == NONE else pick), passed, patience


@inlined
def _fillable(room: int, places: int, typical: int, low: int, high: int) -> bool:
    """Whether some typical samples and a well-chosen pair can fill the room.

    With a narrow range of sizes they often cannot. The pack then takes the largest samples, which lowers the
    typical size until later packs have room for one sample more.
    """
    spare, span = room - 2 * low, 2 * (high - low)
    if spare < 0 or places < 2 or spare > (places - 2) * typical + span:
        return False
    return span >= typical or bool(np.uint32(spare) % np.uint32(typical) <= span)


@inlined
def _largest(
    pool: Pool, budgets: Budgets | None, company: Company | None, turns: Turns | None, level: int, room: int, but: Slot
) -> Slot:
    """The oldest of the largest samples that the pack would take."""
    bucket, refusals = min(room >> pool.shift, pool.buckets - 1), 0
    while bucket >= 0 and refusals < REFUSALS:
        bucket = waiting.highest(pool.used, bucket)
        if bucket < 0:
            break
        slot = pool.by_size[Slot(len(pool.sizes) + bucket), NEXT]
        while slot < len(pool.sizes):
            if (
                pool.sizes[slot] <= room
                and slot != but
                and not refuses(budgets, company, turns, level, pool.samples[slot])
            ):
                return slot
            refusals += 1
            if refusals % 8 == 0:
                break
            slot = pool.by_size[slot, NEXT]
        bucket -= 1
    return NONE
