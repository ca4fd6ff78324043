"""One compiled pass over a batch's characters, for the filters' counts and for runs of words that recur.

It makes no string for a line or a word: doing so is most of what the same statistics cost in Python.
This module loads numba, so it is imported where it is used.
"""

import itertools
import sys
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from packing.prepare.ops.intermediates import between_words, within_words
from samplers.jit import compiled, signed

Integers = NDArray[np.int64]

COUNTS = ("special_char_ratio", "avg_line_length", "max_line_length", "num_words", "word_hashes")
# A character's entry: these flags, and above them its lower case. 0 until the character is first met.
_IN_WORD, _SPACE, _SPECIAL, _LINE_END, _WHOLE_WORD, _KNOWN = (1 << bit for bit in range(6))
_FLAG_BITS = 6
# By `parted`: whether punctuation and symbols part words, or are passed over as they are for the filters.
_ENTRIES = {parted: np.zeros(sys.maxunicode + 1, np.int32) for parted in (False, True)}
_CR, _LF = ord("\r"), ord("\n")
_LETTER_BASE, _WORD_BASE = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D
_BITS_A_RUN = 32  # In the sieve. About one run in 32 passes it in vain, and is then looked up.
_CHARACTERS_AT_ONCE = 1 << 18  # Their words then stay in the processor's cache.


def _entry(character: str, parted: bool) -> int:
    written = between_words(character) if parted else within_words(character)
    flags = _SPACE if (written or "").isspace() else _IN_WORD if written == character else _WHOLE_WORD if written else 0
    flags |= _SPECIAL * (unicodedata.category(character)[0] not in "LM") | _LINE_END * (character.splitlines() == [""])
    return ord(character.lower()[0].replace("ς", "σ")) << _FLAG_BITS | flags | _KNOWN


for _parted, _entries in _ENTRIES.items():
    _entries[:128] = [_entry(chr(code), _parted) for code in range(128)]


def _scanned(texts: Sequence[str], parted: bool = False) -> tuple[Integers, Integers, Integers]:
    entries = _ENTRIES[parted]
    codes = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), "<u4")
    beyond_ascii = codes[codes > 127]
    for code in set(beyond_ascii[entries[beyond_ascii] == 0].tolist()):
        entries[code] = _entry(chr(code), parted)
    lengths = np.fromiter(map(len, texts), np.int64, len(texts))
    return lengths, *_scan(codes, lengths, entries)


def _stirred(hashes: NDArray[np.integer]) -> Integers:
    bits = hashes.view(np.uint64)
    return (bits ^ (bits >> np.uint64(29))).view(np.int64)


def count(texts: Sequence[str]) -> list[tuple[float | bytes, ...]]:
    """For each text, the values that COUNTS names."""
    lengths, (special, lines, line_ends, longest, words), hashes = _scanned(texts)
    data, stops = hashes.tobytes(), (words.cumsum() * hashes.itemsize).tolist()
    columns = (special / np.maximum(lengths, 1), (lengths - line_ends) / np.maximum(lines, 1), longest, words)
    each_rows = [data[start:stop] for start, stop in itertools.pairwise([0, *stops])]
    return list(zip(*(column.tolist() for column in columns), each_rows, strict=True))


@compiled
def _scan(codes: NDArray[np.uint32], lengths: Integers, entries: NDArray[np.int32]) -> tuple[Integers, Integers]:
    totals, hashes = np.empty((5, len(lengths)), np.int64), np.empty(len(codes) + 1, np.int64)
    start = word = 0
    for row, length in enumerate(lengths):
        text, first_word = codes[start : start + length], word
        special = lines = line_ends = longest = line_start = in_word = value = 0
        for at, code in enumerate(text):
            entry = signed(entries[code])
            special += entry & _SPECIAL
            if entry & (_LINE_END | _WHOLE_WORD):
                if entry & _WHOLE_WORD:
                    word += in_word
                    hashes[word] = ((entry >> _FLAG_BITS) + 1) * _LETTER_BASE
                    word, in_word, value = word + 1, 0, 0
                    continue
                lines += not (code == _LF and at > 0 and text[at - 1] == _CR)
                longest, line_start, line_ends = max(longest, at - line_start), at + 1, line_ends + 1
            # Masks stand for branches, which would be mispredicted at the end of each word.
            letter, stays = entry & _IN_WORD, (entry & _SPACE) // _SPACE - 1
            value = (value ^ ((entry >> _FLAG_BITS) + 1 & -letter)) * (1 + (_LETTER_BASE - 1 & -letter))
            hashes[np.uint64(word)] = value
            word += in_word & ~stays
            in_word, value = (in_word | letter) & stays, value & stays
        word += in_word
        rest = length - line_start
        totals[:, row] = special // _SPECIAL, lines + (rest > 0), line_ends, max(longest, rest), word - first_word
        start += length
    return totals, hashes[:word]


def repetition_shares(rows: Sequence[bytes], length: int) -> list[float]:
    """For each row, the share of its runs of `length` words that recur. Runs are told apart by 64-bit hashes."""
    hashes = np.frombuffer(b"".join(rows), np.uint64)
    counts = np.fromiter(map(len, rows), np.int64, len(rows)) // hashes.itemsize
    return _repetition_shares(_stirred(hashes), counts, length).tolist()


@compiled
def _repetition_shares(hashes: Integers, counts: Integers, length: int) -> NDArray[np.float64]:
    oldest = 1
    for _ in range(length):
        oldest *= _WORD_BASE
    shares, start = np.zeros(len(counts)), 0
    for row, size in enumerate(counts):
        words, total = hashes[start : start + size], size - length + 1
        start += size
        if total < 2:
            continue
        bits = int(np.log2(total)) + 3  # An open hash table, at most a quarter full.
        runs, seen, last_slot = np.empty(1 << bits, np.int64), np.zeros(1 << bits, np.uint8), (1 << bits) - 1
        run = repeated = 0
        for last in range(size):
            run = run * _WORD_BASE + words[last] - (words[last - length] * oldest if last >= length else 0)
            if last >= length - 1:
                slot = run >> (64 - bits) & last_slot
                while seen[slot] and runs[slot] != run:
                    slot = (slot + 1) & last_slot
                repeated += 2 if seen[slot] == 1 else seen[slot] // 2  # The second also makes the first a repeat.
                runs[slot], seen[slot] = run, min(seen[slot] + 1, 2)
        shares[row] = repeated / total
    return shares


class Runs(NamedTuple):
    hashes: Integers
    texts: Integers  # Which text each is in, and at which of its words it starts.
    starts: Integers
    parted: Integers  # 1 where those are the words that punctuation parts.


def runs_in(texts: Sequence[str], length: int, sieve: NDArray[np.uint8] | None = None) -> Runs:
    """Every run of `length` words in the texts, or those that pass a sieve. Runs are told apart by 64-bit hashes.

    Each text is read twice: so that `1,000` meets `1000`, and so that `x+y` meets `x + y`.
    """
    sieve = np.full(8, 255, np.uint8) if sieve is None else sieve
    ends = np.cumsum(np.fromiter(map(len, texts), np.int64, len(texts)))
    found, first = [np.empty((4, 0), np.int64)], 0
    while first < len(texts):
        stop = int(np.searchsorted(ends, ends[first] + _CHARACTERS_AT_ONCE, side="right"))
        for parted in (False, True):
            _, totals, words = _scanned(texts[first:stop], parted)
            runs = _sifted(_stirred(words), totals[-1], length, sieve, first)
            found.append(np.vstack([runs, np.full(runs.shape[1], parted)]))
        first = stop
    return Runs(*np.concatenate(found, axis=1))


@compiled
def _sifted(words: Integers, counts: Integers, length: int, sieve: NDArray[np.uint8], first_text: int) -> Integers:
    oldest = 1
    for _ in range(length):
        oldest *= _WORD_BASE
    found, last_bit = np.empty((len(words), 3), np.int64), len(sieve) * 8 - 1
    total = start = 0
    for text, count in enumerate(counts):
        run = 0
        for at in range(count):
            run = run * _WORD_BASE + words[start + at] - (words[start + at - length] * oldest if at >= length else 0)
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

    def search(self, texts: Sequence[str], length: int) -> tuple[Runs, NDArray[np.int32]]:
        """Each run that a benchmark has too, and that benchmark's item."""
        runs = runs_in(texts, length, self._sieve)
        first = np.searchsorted(self._hashes, runs.hashes)
        real = np.flatnonzero(self._hashes.take(first, mode="clip") == runs.hashes)
        counts = np.searchsorted(self._hashes, runs.hashes[real], side="right") - first[real]
        each = np.repeat(real, counts)
        entries = first[each] + np.arange(len(each)) - np.repeat(np.cumsum(counts) - counts, counts)
        return Runs(*(column[each] for column in runs)), self._items[entries]
