"""The search behind `lookahead` and `steady`.

The pool holds the unpacked samples within `window` places of the oldest one, so none is served more than `window`
places early or late. A pack starts with the oldest sample and takes the next oldest while it has ample room. It
ends with the one or two samples that fill it best.
"""

from typing import NamedTuple

import numpy as np

from packing.algorithms.inline import inlined, signed
from packing.algorithms.pool import NEXT, NONE, OVERSIZE, Pool, Slot, Unsigned, admit, append, highest, lowest, release
from packing.algorithms.problem import Counts
from packing.algorithms.refusals import (
    OLD_NEIGHBOURS,
    REFUSALS,
    Budgets,
    Company,
    charge,
    close,
    refuses,
    relents,
    shortfall,
)
from packing.algorithms.turns import INVITED_AHEAD, Turns, elder_of, first_unserved, invite, is_due, leads, take
from samplers.jit import compiled

# Numba compiles anew only when this file changes, so it holds the CRC-32 of pool.py, refusals.py and turns.py.
# A test keeps that current.
PARTS_CHECKSUM = 943153588
# Samples that fill gaps well are served early, so the start of a run has too many and its end too few. To keep
# that within sampling noise, the pool's reach grows and shrinks by one place in this many.
_RAMP = 32
_OVERDUE = 16  # Under `steady`, a sample is overdue when it is late by one in so many places of the reach.


class Goal(NamedTuple):
    capacity: int
    max_samples: int
    reach: int  # How far past the oldest sample the pool may go: never more than the window.
    first_reach: int  # The same at both ends of the run.
    mean: int
    tolerance: int  # Waste that is not worth a longer search.
    pairs_tried: int
    reserve: int  # Room to keep for each free place, where `max_samples` is what ends packs.


@compiled
def fill_packs(
    sizes: Unsigned,
    pool: Pool,
    goal: Goal,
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
            first = first_unserved(turns, first)
        last = min(count - 1, first + min(goal.reach, goal.first_reach + min(first, count - first) // _RAMP))
        while admitted <= last:
            admit(pool, turns, admitted, sizes[np.uint32(admitted)])
            admitted += 1
        if turns is not None:
            while invited < min(admitted, served + INVITED_AHEAD):
                sample = invite(turns, invited)
                if sample >= 0:
                    append(pool.by_age, head, Slot(sample & pool.ring_mask))
                invited += 1
            passed, patience = head, REFUSALS  # A source that was ahead may no longer be.

        if held == 0:
            pick = pool.by_age[head, NEXT]
            if turns is not None:
                while not is_due(turns, pool.samples[pick]):  # Some source is, and it has an invited sample.
                    pick = pool.by_age[pick, NEXT]
            room, passed, patience, level = goal.capacity, head, REFUSALS, OLD_NEIGHBOURS
            if pool.sizes[pick] != OVERSIZE:
                typical += ((signed(pool.sizes[pick]) << 8) - typical) >> 4
        else:
            places = goal.max_samples - held
            pick, passed, patience = _choose(
                pool, goal, budgets, company, turns, level, room, places, typical >> 8, passed, patience
            )
            if turns is not None and pick != NONE and room - pool.sizes[pick] > goal.tolerance:
                # Samples that never fit best would hold the pool back. Once overdue, one stands in for its like.
                elder = elder_of(turns, pool.samples[pick])
                if elder >= 0 and _OVERDUE * (served - elder) > last - first:
                    oldest = Slot(elder & pool.ring_mask)
                    alike = pool.sizes[pick] >> 1 <= pool.sizes[oldest] <= min(room, 2 * pool.sizes[pick])
                    if alike and not refuses(budgets, company, turns, level, pool.samples[oldest]):
                        pick = oldest
            if company is not None and pick == NONE and relents(pool, company, level, admitted < count):
                level, passed, patience = level - 1, head, REFUSALS
                continue

        if pick != NONE:
            release(pool, pick)
            if turns is not None:
                take(turns, pool.samples[pick], served)
            charge(budgets, company, pool.samples[pick], 1)
            order[np.uint32(served)] = pool.samples[pick]
            served, held, room, patience = served + 1, held + 1, room - pool.sizes[pick], patience + 8
        if pick == NONE or served == count or held == goal.max_samples or room < 0:
            close(budgets, company, order, served - held, served, packs)
            packs, held = packs + 1, 0
            offsets[np.uint32(packs)] = served
    return packs


@inlined
def _choose(
    pool: Pool,
    goal: Goal,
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
    low = lowest(pool.used) << pool.shift
    if room < low:
        return NONE, passed, patience
    high = ((highest(pool.used, pool.buckets - 1) + 1) << pool.shift) - 1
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
                short = shortfall(budgets, pool.samples[slot], rest)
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
        bucket = highest(pool.used, bucket)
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
