"""The samples that wait for a pack, found by age or by size, and why the open pack may refuse one that fits.

It may for a further limit, for a repeat, or for its source's lead. Indexes are unsigned where it is easy, as numba then
spares the check for negative ones. Compiled into `lookahead.py`.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros
from numpy.typing import NDArray

from packing.algorithms.problem import Counts, Floats
from packing.algorithms.source_turns import Turns, is_ahead
from samplers.jit import inlined, signed

Unsigned = NDArray[np.uint32]
Slot = np.uint32

OVERSIZE = 2**32 - 1
NONE = Slot(2**32 - 1)
NEXT, _PREVIOUS = 0, 1
_BUCKET_BITS, _SUMMARY_WORDS = 14, 5
REFUSALS = 32  # After so many, a search gives up.
# What a pack refuses. It drops a level when it finds no sample at the present one.
OLD_NEIGHBOURS, _REPEATS, _NOTHING = 2, 1, 0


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


def empty_pool(samples: int, reach: int, top: int) -> Pool:
    ring = 1 << reach.bit_length()
    slots, shift = min(ring, samples), max(top.bit_length() - _BUCKET_BITS, 0)
    buckets = (top >> shift) + 1
    sizes, numbers = np.empty((2, slots), np.uint32)
    by_age, by_size = (np.arange(slots + heads, dtype=np.uint32).repeat(2).reshape(-1, 2) for heads in (1, buckets + 1))
    used = np.zeros(_SUMMARY_WORDS + (buckets >> 6) + 1, np.uint64)
    return Pool(sizes, numbers, by_age, by_size, used, ring - 1, shift, buckets)


@inlined
def admit(pool: Pool, turns: Turns | None, sample: int, size: np.uint32) -> None:
    slot, bucket = Slot(sample & pool.ring_mask), min(signed(size) >> pool.shift, pool.buckets)
    pool.sizes[slot], pool.samples[slot] = size, sample
    if turns is None:
        append(pool.by_age, Slot(len(pool.sizes)), slot)
    else:  # A list of its own until it is invited.
        pool.by_age[slot, _PREVIOUS] = pool.by_age[slot, NEXT] = slot
    append(pool.by_size, Slot(len(pool.sizes) + bucket), slot)
    pool.used[np.uint32(_SUMMARY_WORDS + (bucket >> 6))] |= _bit(bucket)
    pool.used[np.uint32(bucket >> 12)] |= _bit(bucket >> 6)


@inlined
def release(pool: Pool, slot: Slot) -> None:
    bucket = min(signed(pool.sizes[slot]) >> pool.shift, pool.buckets)
    word = np.uint32(_SUMMARY_WORDS + (bucket >> 6))
    _remove(pool.by_age, slot)
    pool.used[word] ^= _bit(bucket) * np.uint64(_remove(pool.by_size, slot))
    pool.used[np.uint32(bucket >> 12)] ^= _bit(bucket >> 6) * np.uint64(pool.used[word] == 0)


@inlined
def append(links: Unsigned, head: Slot, slot: Slot) -> None:
    last = links[head, _PREVIOUS]
    links[slot, _PREVIOUS], links[slot, NEXT] = last, head
    links[last, NEXT] = links[head, _PREVIOUS] = slot


@inlined
def _remove(links: Unsigned, slot: Slot) -> bool:
    """Returns whether that empties the list."""
    before, after = links[slot, _PREVIOUS], links[slot, NEXT]
    links[before, NEXT], links[after, _PREVIOUS] = after, before
    return before == after


@inlined
def _bit(number: int) -> np.uint64:
    return np.uint64(1) << np.uint64(number & 63)


@inlined
def highest(used: NDArray[np.uint64], bucket: int) -> int:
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
def lowest(used: NDArray[np.uint64]) -> int:
    """The lowest bucket in use. The pool is not empty."""
    summary = 0
    while not used[np.uint32(summary)]:
        summary += 1
    word = summary * 64 + signed(trailing_zeros(used[np.uint32(summary)]))
    return word * 64 + signed(trailing_zeros(used[np.uint32(_SUMMARY_WORDS + word)]))


class Budgets(NamedTuple):
    costs: Counts
    left: Counts
    rates: Floats  # The mean cost of a unit of room.


class Company(NamedTuple):
    """`Repeats`, and how many more samples the open pack may take of each identity and from each earlier pack."""

    identity: Counts
    previous: Counts
    pack_of: Counts
    of_identity: Counts
    of_pack: Counts
    spare_packs: Counts  # One number: how many more may close early at the end of the run, rather than repeat.


@inlined
def refuses(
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
        refused |= level == OLD_NEIGHBOURS and earlier >= 0 and company.of_pack[earlier] <= 0
    return refused


@inlined
def shortfall(budgets: Budgets | None, sample: np.uint32, rest: int) -> int:
    """How much of the room left after this sample the further budgets would not pay for, at the mean rates."""
    short = 0
    if budgets is not None:
        for limit in range(len(budgets.left)):
            left = budgets.left[limit] - budgets.costs[limit, sample]
            if left < rest * budgets.rates[limit]:
                short = max(short, rest - int(left / budgets.rates[limit]))
    return short


@inlined
def relents(pool: Pool, company: Company, level: int, more_to_come: bool) -> bool:
    """Whether to drop a level. A repeat is taken only when the pool has nothing else to give."""
    if level != _REPEATS:
        return level == OLD_NEIGHBOURS
    slot = pool.by_age[len(pool.sizes), NEXT]
    for _ in range(REFUSALS):
        if slot == len(pool.sizes):
            break
        if company.of_identity[company.identity[pool.samples[slot]]] > 0:
            return False
        slot = pool.by_age[slot, NEXT]
    company.spare_packs[0] -= not more_to_come
    return more_to_come or bool(company.spare_packs[0] < 0)


@inlined
def charge(budgets: Budgets | None, company: Company | None, sample: np.uint32, times: int) -> None:
    if budgets is not None:
        for limit in range(len(budgets.left)):
            budgets.left[limit] -= times * budgets.costs[limit, sample]
    if company is not None and company.previous[sample] >= 0:
        company.of_identity[company.identity[sample]] -= times
        earlier = company.pack_of[company.previous[sample]]
        if earlier >= 0:
            company.of_pack[earlier] -= times


@inlined
def close(budgets: Budgets | None, company: Company | None, order: Counts, start: int, end: int, pack: int) -> None:
    for place in range(start, end):
        charge(budgets, company, np.uint32(order[np.uint32(place)]), -1)
    if company is not None:
        for place in range(start, end):
            company.pack_of[order[place]] = pack
        company.of_pack[pack] = max(1, (end - start) // 4)
