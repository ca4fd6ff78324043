"""One compiled pass over a batch's characters, which gives the shipped filters all that they ask of lines and words.

It makes no string for a line or a word: doing so is most of what the same statistics cost in Python.
"""

import itertools
import sys
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packing.prepare.ops.content import within_words
from samplers.jit import compiled

# A character's entry: these flags, and above them its lower case. 0 until the character is first met.
_IN_WORD, _SPACE, _SPECIAL, _LINE_END, _WHOLE_WORD, _KNOWN = (1 << bit for bit in range(6))
_FLAG_BITS = 6
_ENTRIES = np.zeros(sys.maxunicode + 1, np.int32)
_CR, _LF = ord("\r"), ord("\n")
_LETTER_BASE, _WORD_BASE = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D


def _entry(character: str) -> int:
    written = within_words(character)
    flags = _SPACE if character.isspace() else _IN_WORD if written == character else _WHOLE_WORD if written else 0
    flags |= _SPECIAL * (unicodedata.category(character)[0] not in "LM") | _LINE_END * (character.splitlines() == [""])
    return ord(character.lower()[0].replace("ς", "σ")) << _FLAG_BITS | flags | _KNOWN


_ENTRIES[:128] = [_entry(chr(code)) for code in range(128)]


def _scanned(texts: Sequence[str]) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    codes = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), "<u4")
    beyond_ascii = codes[codes > 127]
    for code in set(beyond_ascii[_ENTRIES[beyond_ascii] == 0].tolist()):
        _ENTRIES[code] = _entry(chr(code))
    lengths = np.fromiter(map(len, texts), np.int64, len(texts))
    return lengths, *_scan(codes, lengths, _ENTRIES)


def _stirred(hashes: NDArray[Any]) -> NDArray[np.int64]:
    bits = hashes.view(np.uint64)
    return (bits ^ (bits >> np.uint64(29))).view(np.int64)


def word_hashes(texts: Sequence[str]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """A hash for each word of all the texts, and how many words each text has."""
    _, totals, hashes = _scanned(texts)
    return _stirred(hashes), totals[-1]


def count(texts: Sequence[str]) -> list[tuple[Any, ...]]:
    """For each text, the values that `content.COUNTS` names."""
    lengths, (special, lines, line_ends, longest, words), hashes = _scanned(texts)
    data, stops = hashes.tobytes(), (words.cumsum() * hashes.itemsize).tolist()
    columns = (special / np.maximum(lengths, 1), (lengths - line_ends) / np.maximum(lines, 1), longest, words)
    each_rows = [data[start:stop] for start, stop in itertools.pairwise([0, *stops])]
    return list(zip(*(column.tolist() for column in columns), each_rows, strict=True))


@compiled
def _scan(
    codes: NDArray[np.uint32], lengths: NDArray[np.int64], entries: NDArray[np.int32]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    totals, hashes = np.empty((5, len(lengths)), np.int64), np.empty(len(codes) + 1, np.int64)
    start = word = 0
    for row, length in enumerate(lengths):
        text, first_word = codes[start : start + length], word
        special = lines = line_ends = longest = line_start = in_word = value = 0
        for at, code in enumerate(text):
            entry: Any = np.int64(entries[code])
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
def _repetition_shares(hashes: NDArray[np.int64], counts: NDArray[np.int64], length: int) -> NDArray[np.float64]:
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
