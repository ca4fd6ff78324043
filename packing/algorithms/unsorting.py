"""Turns patterns into packs of samples, in an order that does not show the sorting.

Patterns are ranked by their number of samples and their longest one. The run walks that ranking with a stride that
keeps every stretch of it a fair sample of the whole, and is then shuffled in short blocks so that no rank of a
training job meets a rhythm. Each slot takes the earliest scheduled sample of its size, which keeps the mix.
"""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from packing.algorithms.histogram import Histogram, Patterns, fits_table
from packing.algorithms.lookahead import lookahead
from packing.algorithms.next_fit import next_fit
from packing.algorithms.problem import Counts, Groups, Ints, Problem
from packing.algorithms.repeats import Repeats, exchanged, find_repeats, spare_packs
from samplers.jit import compiled
from samplers.schedule import starts_of

_BLOCK = 128
_STRIDES_TRIED = 24
_MANY_REPEATS = 1 << 17


def unsorted(problem: Problem, counted: Histogram, patterns: Patterns, bound: int) -> Groups:
    """`patterns` hold exactly the samples of `counted`, which are all but the oversize ones."""
    words = np.random.SeedSequence(problem.seed).generate_state(3 + _STRIDES_TRIED, np.uint64)
    keys, slots, distinct = problem.sizes, patterns.sizes, counted.sizes
    if len(distinct) and not fits_table(int(distinct[-1]), len(keys)):
        keys, slots = (np.searchsorted(distinct, sizes).astype(np.int32) for sizes in (keys, slots))
        distinct = np.arange(len(distinct))
    # Samples are queued by size, with the oversize ones last.
    queue_sizes = np.zeros(distinct.max(initial=-1) + 2, np.int32)
    queue_sizes[distinct + 1] = counted.counts
    fronts = np.cumsum(queue_sizes, dtype=np.int32)
    queues = np.empty(len(keys), np.int32)
    _enqueue(keys, fronts.copy(), queues)

    # Until it is dealt, a pack's end holds its pattern.
    order, offsets = np.empty(counted.samples, np.int32), np.zeros(patterns.packs + 1, np.int32)
    if packs := patterns.packs:
        stride = min((int(word) % packs for word in words[3:]), key=lambda stride: _unevenness(stride, packs))
        while math.gcd(stride, packs) != 1:
            stride += 1
        _spread(_ranked(patterns, problem.capacity), int(words[0]) % packs, stride, words[1], offsets[1:])
        _deal(slots, patterns.offsets, fronts, queues, order, offsets)

    groups = _kept_apart(problem, Groups(order, offsets, bound), queues[: len(order)], words[2])
    oversize = queues[len(order) :] if problem.extend else queues[:0]
    return groups.joined(Groups(oversize, np.arange(len(oversize) + 1, dtype=np.int32), len(oversize)))


def _ranked(patterns: Patterns, capacity: int) -> Counts:
    """Each pack's pattern, with similar ones side by side."""
    longest = patterns.sizes[patterns.offsets[:-1]].astype(np.int64) * 0xFFFF // max(capacity, 1)
    keys = np.minimum(patterns.held, 0xFFFF) << 47 | longest << 31 | np.arange(len(longest))
    ranking = (np.sort(keys) & 0x7FFFFFFF).astype(np.int32)
    return np.repeat(ranking, patterns.uses[ranking])


def _unevenness(stride: int, packs: int) -> int:
    """The sum of the quotients in Euclid's algorithm, which bounds how unevenly the stride covers the packs."""
    total = 0
    while stride:
        total += packs // stride
        packs, stride = stride, packs % stride
    return total if packs == 1 else 1 << 62


@compiled
def _enqueue(keys: Counts, backs: Counts, queues: Counts) -> None:
    last = len(backs) - 1
    for sample in range(len(keys)):
        key = np.uint32(keys[sample] if keys[sample] < last else last)
        back = backs[key]
        queues[np.uint32(back)] = sample
        backs[key] = back + 1


@compiled
def _spread(ranked: Counts, at: int, stride: int, state: np.uint64, run: Counts) -> None:
    for pack in range(len(run)):
        run[pack] = ranked[np.uint64(at)]
        at += stride - (len(run) if at + stride >= len(run) else 0)
    for pack in range(len(run)):
        # Knuth's 64-bit congruential generator, of which only the high bits are used.
        state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
        back = (state >> np.uint64(32)) * np.uint64(pack % _BLOCK + 1) >> np.uint64(32)
        other = np.uint64(pack) - back
        run[pack], run[other] = run[other], run[pack]


@compiled
def _deal(slots: Counts, starts: Ints, fronts: Counts, queues: Counts, order: Counts, ends: Counts) -> None:
    # Three simple passes let the processor overlap the cache misses that one pass would wait for in turn.
    dealt = 0
    for pack in range(1, len(ends)):
        pattern = np.uint32(ends[pack])
        start = starts[pattern]
        held = starts[pattern + np.uint32(1)] - start
        if held <= 8 and dealt + 8 <= len(order) and start + 8 <= len(slots):
            for slot in range(8):  # A fixed count needs no branch; the next pack overwrites the excess.
                order[np.uint64(dealt + slot)] = slots[np.uint64(start + slot)]
        else:
            for slot in range(held):
                order[np.uint64(dealt + slot)] = slots[np.uint64(start + slot)]
        dealt += held
        ends[pack] = dealt
    for place in range(dealt):
        key = np.uint32(order[place])
        front = fronts[key]
        order[place] = front
        fronts[key] = front + 1
    for place in range(dealt):
        order[place] = queues[np.uint32(order[place])]


def _kept_apart(problem: Problem, groups: Groups, by_size: Counts, seed: np.uint64) -> Groups:
    """Sorting tends to put a sample's copies side by side. `by_size` lists the packed samples, shortest first."""
    repeats = find_repeats(problem) if len(groups) > 1 else None
    if repeats is None:
        return groups
    if len(repeats.identity) - len(repeats.copies) > _MANY_REPEATS and repeats.copies.max() > 2:
        # Nearly every sample would have to be traded. Packing them in_order is far quicker, and often as tight.
        in_order = lookahead(replace(problem, extend=False, window=Problem.window), thorough=True)
        if len(in_order) <= len(groups):
            return replace(in_order, lower_bound=groups.lower_bound)
    groups, settled = exchanged(problem, groups, repeats, by_size, seed)
    return groups if settled else _with_spare_packs(problem, groups, repeats)


def _with_spare_packs(problem: Problem, groups: Groups, repeats: Repeats) -> Groups:
    """Moves the repeats that no exchange could place into packs of their own, if a few packs are enough."""
    identities = repeats.identity[groups.order]
    packs = np.repeat(np.arange(len(groups)), groups.held)
    avoidable = repeats.fair_share(len(groups))[identities] == 1
    surplus = np.flatnonzero(avoidable & (_occurrences(packs << 31 | identities) > 0))
    turns, spare = _occurrences(identities[surplus]), spare_packs(len(groups))
    if not len(surplus) or turns.max() >= spare:
        return groups
    # Each turn holds a sample once.
    by_turn = np.split(groups.order[surplus[np.argsort(turns, kind="stable")]], np.cumsum(np.bincount(turns))[:-1])
    held = np.concatenate([next_fit(problem.subset(samples)).held for samples in by_turn])
    if len(held) > spare:
        return groups
    offsets = groups.offsets - np.searchsorted(surplus, groups.offsets).astype(np.int32)
    rest = Groups(np.delete(groups.order, surplus), offsets, groups.lower_bound)
    return rest.joined(Groups(np.concatenate(by_turn), starts_of(held).astype(np.int32), 0))


def _occurrences(keys: NDArray[np.integer]) -> Ints:
    """For each key, how many equal ones come before it."""
    by_key = np.argsort(keys, kind="stable")
    result = np.empty_like(by_key)
    result[by_key] = np.arange(len(keys)) - np.searchsorted(keys[by_key], keys[by_key])
    return result
