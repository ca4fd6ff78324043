"""Turns patterns into packs of samples, in an order that does not show the sorting.

Patterns are ranked by their number of samples and their longest one. The run walks that ranking with a stride that
keeps every stretch of it a fair sample of the whole, and is then shuffled in short blocks so that no rank of a
training job meets a rhythm. Each slot takes the earliest scheduled sample of its size, which keeps the mix.
"""

import math

import numpy as np
from numpy.typing import NDArray

from packing.algorithms.histogram import Histogram, fits_table
from packing.algorithms.patterns import Patterns
from packing.algorithms.problem import Counts, Groups, Problem
from packing.algorithms.repair import kept_apart
from samplers.jit import compiled

_BLOCK = 128
_STRIDES_TRIED = 24


def deal(problem: Problem, counted: Histogram, patterns: Patterns, bound: int) -> Groups:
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

    groups = kept_apart(problem, Groups(order, offsets, bound), queues[: len(order)], words[2])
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
def _deal(
    slots: Counts, starts: NDArray[np.int64], fronts: Counts, queues: Counts, order: Counts, ends: Counts
) -> None:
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
