"""Runs of words: an index of the benchmarks', and the compiled search for them in a batch of texts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from packing.prepare.ops.counting import word_hashes
from samplers.jit import compiled

Integers = NDArray[np.int64]

_BASE = 0x5851F42D4C957F2D
_BITS_A_RUN = 32  # In the sieve. About one run in 32 passes it in vain, and is then looked up.
_CHARACTERS_AT_ONCE = 1 << 18  # Their words then stay in the processor's cache.


class Runs(NamedTuple):
    hashes: Integers
    texts: Integers  # Which text each is in, and at which of its words it starts.
    starts: Integers


def runs_in(texts: Sequence[str], length: int, sieve: NDArray[np.uint8] | None = None) -> Runs:
    """Every run of `length` words in the texts, or those that pass a sieve. Runs are told apart by 64-bit hashes."""
    sieve = np.full(8, 255, np.uint8) if sieve is None else sieve
    ends = np.cumsum(np.fromiter(map(len, texts), np.int64, len(texts)))
    found, first = [np.empty((3, 0), np.int64)], 0
    while first < len(texts):
        stop = int(np.searchsorted(ends, ends[first] + _CHARACTERS_AT_ONCE, side="right"))
        found.append(_sifted(*word_hashes(texts[first:stop]), length, sieve, first))
        first = stop
    return Runs(*np.concatenate(found, axis=1))


@compiled
def _sifted(words: Integers, counts: Integers, length: int, sieve: NDArray[np.uint8], first_text: int) -> Integers:
    oldest = 1
    for _ in range(length):
        oldest *= _BASE
    found, last_bit = np.empty((len(words), 3), np.int64), len(sieve) * 8 - 1
    total = start = 0
    for text, count in enumerate(counts):
        run = 0
        for at in range(count):
            run = run * _BASE + words[start + at] - (words[start + at - length] * oldest if at >= length else 0)
            bit = run >> 24 & last_bit
            if at >= length - 1 and sieve[bit >> 3] >> (bit & 7) & 1:
                found[total, 0], found[total, 1], found[total, 2] = run, first_text + text, at - length + 1
                total += 1
        start += count
    return found[:total].T.copy()


class RunIndex:
    """The runs of several benchmarks, each with the first item that has it. It takes at most 20 bytes a run."""

    def __init__(self, benchmarks: Sequence[tuple[Integers, NDArray[np.int32]]]) -> None:
        """Takes each benchmark's distinct hashes, and for each of them the number of an item."""
        hashes = np.concatenate([hashes for hashes, _ in benchmarks])
        order = np.argsort(hashes, kind="stable")
        self._hashes, self._items = hashes[order], np.concatenate([items for _, items in benchmarks])[order]
        self._sieve = np.zeros(max(1 << (len(hashes) * _BITS_A_RUN // 8).bit_length(), 8), np.uint8)
        bits = self._hashes >> 24 & (len(self._sieve) * 8 - 1)
        np.bitwise_or.at(self._sieve, bits >> 3, (1 << (bits & 7)).astype(np.uint8))

    def search(self, texts: Sequence[str], length: int) -> tuple[Integers, Integers, NDArray[np.int32]]:
        """For each run that a benchmark has too: its text, its first word, and that benchmark's item."""
        runs = runs_in(texts, length, self._sieve)
        first = np.searchsorted(self._hashes, runs.hashes)
        real = np.flatnonzero(self._hashes.take(first, mode="clip") == runs.hashes)
        counts = np.searchsorted(self._hashes, runs.hashes[real], side="right") - first[real]
        each = np.repeat(real, counts)
        entries = first[each] + np.arange(len(each)) - np.repeat(np.cumsum(counts) - counts, counts)
        return runs.texts[each], runs.starts[each], self._items[entries]
