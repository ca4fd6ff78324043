"""The search behind `lookahead` and `steady`.

The pool holds the unpacked samples within `window` places of the oldest one, so none is served more than `window`
places early or late. A pack starts with the oldest sample and takes the next oldest while it has ample room. It
ends with the one or two samples that fill it best.

Indexes are unsigned where it is easy, as numba then spares the check for negative ones.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros
from numpy.typing import NDArray

from packing.algorithms.inline import inlined, signed
from packing.algorithms.problem import Counts
from packing.algorithms.turns import (
    INVITED_AHEAD,
    Turns,
    elder_of,
    first_unserved,
    invite,
    is_ahead,
    is_due,
    leads,
    take,
)
from samplers.jit import compiled

Unsigned = NDArray[np.uint32]
Slot = np.uint32

# Numba compiles anew only when this file changes, so it holds the CRC-32 of turns.py. A test keeps that current.
TURNS_CHECKSUM = 3705141545
OVERSIZE = 2**32 - 1
_NONE = Slot(2**32 - 1)
_NEXT, _PREVIOUS = 0, 1
_BUCKET_BITS, _SUMMARY_WORDS = 14, 5
_REFUSALS = 32
# Samples that fill gaps well are served early, so the start of a run has too many and its end too few. To keep
# that within sampling noise, the pool's reach grows and shrinks by one place in this many.
_RAMP = 32
_OVERDUE = 16  # Under `steady`, a sample is overdue when it is late by one in so many places of the reach.
# What a pack refuses. It drops a level when it finds no sample at the present one.
_OLD_NEIGHBOURS, _REPEATS, _NOTHING = 2, 1, 0


class Pool(NamedTuple):
    """A ring of slots. Each is in two circular lists, oldest first, whose heads follow the slots."""

    sizes: Unsigned
    samples: Unsigned
    by_age: Unsigned
    by_size: Unsigned  # One list a bucket of sizes, and a last one for oversize samples.
    used: NDArray[np.uint64]  # A bit for each bucket that holds a sample, after a summary with a bit for each word.
    ring_mask: int
    shift: int  # From a size to its bucket.
    buckets: int


class Goal(NamedTuple):
    capacity: int
    max_samples: int
    reach: int  # How far past the oldest sample the pool may go: never more than the window.
    first_reach: int  # The same at both ends of the run.
    mean: int
    tolerance: int  # Waste that is not worth a longer search.
    pairs_tried: int
    reserve: int  # Room to keep for each free place, where `max_samples` is what ends packs.


class Budgets(NamedTuple):
    costs: Counts
    left: Counts
    rates: NDArray[np.float64]  # The mean cost of a unit of room.


class Company(NamedTuple):
    """`Repeats`, and how many more samples the open pack may take of each identity and from each earlier pack."""

    identity: Counts
    previous: Counts
    pack_of: Counts
    of_identity: Counts
    of_pack: Counts
    spare_packs: Counts  # One number: how many more may close early at the end of the run, rather than repeat.


def empty_pool(samples: int, reach: int, top: int) -> Pool:
    ring = 1 << reach.bit_length()
    slots, shift = min(ring, samples), max(top.bit_length() - _BUCKET_BITS, 0)
    buckets = (top >> shift) + 1
    sizes, numbers = np.empty((2, slots), np.uint32)
    by_age, by_size = (np.arange(slots + heads, dtype=np.uint32).repeat(2).reshape(-1, 2) for heads in (1, buckets + 1))
    used = np.zeros(_SUMMARY_WORDS + (buckets >> 6) + 1, np.uint64)
    return Pool(sizes, numbers, by_age, by_size, used, ring - 1, shift, buckets)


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
            oldest = pool.by_age[head, _NEXT]
            first = admitted if oldest == head else signed(pool.samples[oldest])
        if turns is not None and (served & 15 == 0 or admitted - served < 64):  # Now and then is quicker.
            first = first_unserved(turns, first)
        last = min(count - 1, first + min(goal.reach, goal.first_reach + min(first, count - first) // _RAMP))
        while admitted <= last:
            _admit(pool, turns, admitted, sizes[np.uint32(admitted)])
            admitted += 1
        if turns is not None:
            while invited < min(admitted, served + INVITED_AHEAD):
                sample = invite(turns, invited)
                if sample >= 0:
                    _append(pool.by_age, head, Slot(sample & pool.ring_mask))
                invited += 1
            passed, patience = head, _REFUSALS  # A source that was ahead may no longer be.

        if held == 0:
            pick = pool.by_age[head, _NEXT]
            if turns is not None:
                while not is_due(turns, pool.samples[pick]):  # Some source is, and it has an invited sample.
                    pick = pool.by_age[pick, _NEXT]
            room, passed, patience, level = goal.capacity, head, _REFUSALS, _OLD_NEIGHBOURS
            if pool.sizes[pick] != OVERSIZE:
                typical += ((signed(pool.sizes[pick]) << 8) - typical) >> 4
        else:
            places = goal.max_samples - held
            pick, passed, patience = _choose(
                pool, goal, budgets, company, turns, level, room, places, typical >> 8, passed, patience
            )
            if turns is not None and pick != _NONE and room - pool.sizes[pick] > goal.tolerance:
                # Samples that never fit best would hold the pool back. Once overdue, one stands in for its like.
                elder = elder_of(turns, pool.samples[pick])
                if elder >= 0 and _OVERDUE * (served - elder) > last - first:
                    oldest = Slot(elder & pool.ring_mask)
                    alike = pool.sizes[pick] >> 1 <= pool.sizes[oldest] <= min(room, 2 * pool.sizes[pick])
                    if alike and not _refuses(budgets, company, turns, level, pool.samples[oldest]):
                        pick = oldest
            if company is not None and pick == _NONE and _relents(pool, company, level, admitted < count):
                level, passed, patience = level - 1, head, _REFUSALS
                continue

        if pick != _NONE:
            _release(pool, pick)
            if turns is not None:
                take(turns, pool.samples[pick], served)
            _charge(budgets, company, pool.samples[pick], 1)
            order[np.uint32(served)] = pool.samples[pick]
            served, held, room, patience = served + 1, held + 1, room - pool.sizes[pick], patience + 8
        if pick == _NONE or served == count or held == goal.max_samples or room < 0:
            _close(budgets, company, order, served - held, served, packs)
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
    low = _lowest(pool.used) << pool.shift
    if room < low:
        return _NONE, passed, patience
    high = ((_highest(pool.used, pool.buckets - 1) + 1) << pool.shift) - 1
    limit = max(room - (places - 1) * goal.reserve, low)
    pick, waste = _NONE, room + 1
    if room <= high + goal.tolerance and goal.tolerance < goal.capacity:
        pick = _largest(pool, budgets, company, turns, level, room, _NONE)
        if pick != _NONE:
            waste = room - pool.sizes[pick]
            if waste <= goal.tolerance:
                return pick, passed, patience
        elif turns is not None:
            low = room + 1  # What fits is refused, so a search for pairs would be in vain.

    slot, head = pool.by_age[passed, _NEXT], len(pool.sizes)
    oldest = _NONE
    while slot != head and patience and (room >= goal.mean or pool.sizes[slot] <= room):
        if pool.sizes[slot] <= room and not _refuses(budgets, company, turns, level, pool.samples[slot]):
            oldest = slot
            break
        passed, slot, patience = slot, pool.by_age[slot, _NEXT], patience - 1
    tries = goal.pairs_tried if goal.tolerance == goal.capacity or _fillable(room, places, typical, low, high) else 0
    while tries and slot != head:
        tries -= 1
        rest = room - pool.sizes[slot]
        # A source in the lead is one whose samples fill gaps. They are not spent on bettering a fair fit.
        saved = False if turns is None else (waste < goal.mean) & leads(turns, pool.samples[slot])
        if not saved and pool.sizes[slot] <= limit and not _refuses(budgets, company, turns, level, pool.samples[slot]):
            if rest <= goal.tolerance or (rest >= goal.mean and _fillable(rest, places - 1, typical, low, high)):
                short = _shortfall(budgets, pool.samples[slot], rest)
                if short == 0:
                    return slot, passed, patience
                if short < waste or pick == _NONE:
                    pick, waste = slot, short
            elif places > 1 and low <= rest:
                partner = _largest(pool, budgets, company, turns, level, rest, slot)
                if turns is not None:
                    if partner == _NONE:
                        low = rest + 1
                    elif waste < goal.mean and leads(turns, pool.samples[partner]):
                        partner = _NONE
                if partner != _NONE and rest - pool.sizes[partner] < min(waste, low + 1 + goal.tolerance):
                    pick, waste = slot, rest - pool.sizes[partner]
                    if waste <= goal.tolerance:
                        break
        slot = pool.by_age[slot, _NEXT]

    if places > 1 and 2 * low <= room <= 2 * high:
        limit = min(limit, room - low)
    while pick == _NONE and low <= room:
        pick = _largest(pool, budgets, company, turns, level, limit, _NONE)
        if limit == room:
            break
        limit = room
    return (oldest if pick == _NONE else pick), passed, patience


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
    while bucket >= 0 and refusals < _REFUSALS:
        bucket = _highest(pool.used, bucket)
        if bucket < 0:
            break
        slot = pool.by_size[Slot(len(pool.sizes) + bucket), _NEXT]
        while slot < len(pool.sizes):
            if (
                pool.sizes[slot] <= room
                and slot != but
                and not _refuses(budgets, company, turns, level, pool.samples[slot])
            ):
                return slot
            refusals += 1
            if refusals % 8 == 0:
                break
            slot = pool.by_size[slot, _NEXT]
        bucket -= 1
    return _NONE


@inlined
def _refuses(
    budgets: Budgets | None, company: Company | None, turns: Turns | None, level: int, sample: np.uint32
) -> bool:
    refused = False
    if turns is not None:
        refused = is_ahead(turns, sample)
    if budgets is not None:
        for limit in range(len(budgets.left)):
            refused |= budgets.costs[limit, sample] > budgets.left[limit]
    if company is not None and level != _NOTHING and company.previous[sample] >= 0:
        refused |= company.of_identity[company.identity[sample]] <= 0
        earlier = company.pack_of[company.previous[sample]]
        refused |= level == _OLD_NEIGHBOURS and earlier >= 0 and company.of_pack[earlier] <= 0
    return refused


@inlined
def _shortfall(budgets: Budgets | None, sample: np.uint32, rest: int) -> int:
    """How much of the room left after this sample the further budgets would not pay for, at the mean rates."""
    short = 0
    if budgets is not None:
        for limit in range(len(budgets.left)):
            left = budgets.left[limit] - budgets.costs[limit, sample]
            if left < rest * budgets.rates[limit]:
                short = max(short, rest - int(left / budgets.rates[limit]))
    return short


@inlined
def _relents(pool: Pool, company: Company, level: int, more_to_come: bool) -> bool:
    """Whether to drop a level. A repeat is taken only when the pool has nothing else to give."""
    if level != _REPEATS:
        return level == _OLD_NEIGHBOURS
    slot = pool.by_age[len(pool.sizes), _NEXT]
    for _ in range(_REFUSALS):
        if slot == len(pool.sizes):
            break
        if company.of_identity[company.identity[pool.samples[slot]]] > 0:
            return False
        slot = pool.by_age[slot, _NEXT]
    company.spare_packs[0] -= not more_to_come
    return more_to_come or bool(company.spare_packs[0] < 0)


@inlined
def _charge(budgets: Budgets | None, company: Company | None, sample: np.uint32, times: int) -> None:
    if budgets is not None:
        for limit in range(len(budgets.left)):
            budgets.left[limit] -= times * budgets.costs[limit, sample]
    if company is not None and company.previous[sample] >= 0:
        company.of_identity[company.identity[sample]] -= times
        earlier = company.pack_of[company.previous[sample]]
        if earlier >= 0:
            company.of_pack[earlier] -= times


@inlined
def _close(budgets: Budgets | None, company: Company | None, order: Counts, start: int, end: int, pack: int) -> None:
    for place in range(start, end):
        _charge(budgets, company, np.uint32(order[np.uint32(place)]), -1)
    if company is not None:
        for place in range(start, end):
            company.pack_of[order[place]] = pack
        company.of_pack[pack] = max(1, (end - start) // 4)


@inlined
def _admit(pool: Pool, turns: Turns | None, sample: int, size: np.uint32) -> None:
    slot, bucket = Slot(sample & pool.ring_mask), min(signed(size) >> pool.shift, pool.buckets)
    pool.sizes[slot], pool.samples[slot] = size, sample
    if turns is None:
        _append(pool.by_age, Slot(len(pool.sizes)), slot)
    else:  # A list of its own until it is invited.
        pool.by_age[slot, _PREVIOUS] = pool.by_age[slot, _NEXT] = slot
    _append(pool.by_size, Slot(len(pool.sizes) + bucket), slot)
    pool.used[np.uint32(_SUMMARY_WORDS + (bucket >> 6))] |= _bit(bucket)
    pool.used[np.uint32(bucket >> 12)] |= _bit(bucket >> 6)


@inlined
def _release(pool: Pool, slot: Slot) -> None:
    bucket = min(signed(pool.sizes[slot]) >> pool.shift, pool.buckets)
    word = np.uint32(_SUMMARY_WORDS + (bucket >> 6))
    _remove(pool.by_age, slot)
    pool.used[word] ^= _bit(bucket) * np.uint64(_remove(pool.by_size, slot))
    pool.used[np.uint32(bucket >> 12)] ^= _bit(bucket >> 6) * np.uint64(pool.used[word] == 0)


@inlined
def _append(links: Unsigned, head: Slot, slot: Slot) -> None:
    last = links[head, _PREVIOUS]
    links[slot, _PREVIOUS], links[slot, _NEXT] = last, head
    links[last, _NEXT] = links[head, _PREVIOUS] = slot


@inlined
def _remove(links: Unsigned, slot: Slot) -> bool:
    """Returns whether that empties the list."""
    before, after = links[slot, _PREVIOUS], links[slot, _NEXT]
    links[before, _NEXT], links[after, _PREVIOUS] = after, before
    return before == after


@inlined
def _bit(number: int) -> np.uint64:
    return np.uint64(1) << np.uint64(number & 63)


@inlined
def _highest(used: NDArray[np.uint64], bucket: int) -> int:
    """The highest bucket in use up to this one, or -1."""
    word = bucket >> 6
    found = used[np.uint32(_SUMMARY_WORDS + word)] << np.uint64(63 - (bucket & 63))
    if found:
        return bucket - signed(leading_zeros(found))
    summary = word >> 6
    found = used[np.uint32(summary)] & (_bit(word) - np.uint64(1))
    while not found:
        if not summary:
            return -1
        summary -= 1
        found = used[np.uint32(summary)]
    word = summary * 64 + 63 - signed(leading_zeros(found))
    return word * 64 + 63 - signed(leading_zeros(used[np.uint32(_SUMMARY_WORDS + word)]))


@inlined
def _lowest(used: NDArray[np.uint64]) -> int:
    """The lowest bucket in use. The pool is not empty."""
    summary = 0
    while not used[np.uint32(summary)]:
        summary += 1
    word = summary * 64 + signed(trailing_zeros(used[np.uint32(summary)]))
    return word * 64 + signed(trailing_zeros(used[np.uint32(_SUMMARY_WORDS + word)]))
