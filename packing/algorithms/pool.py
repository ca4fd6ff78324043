"""The samples that wait for a pack, found by age or by size. Compiled into `search.py`.

Indexes are unsigned where it is easy, as numba then spares the check for negative ones.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros
from numpy.typing import NDArray

from packing.algorithms.inline import inlined, signed
from packing.algorithms.turns import Turns

Unsigned = NDArray[np.uint32]
Slot = np.uint32

OVERSIZE = 2**32 - 1
NONE = Slot(2**32 - 1)
NEXT, _PREVIOUS = 0, 1
_BUCKET_BITS, _SUMMARY_WORDS = 14, 5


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
