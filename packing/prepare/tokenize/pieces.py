"""Cuts a very long text where that changes no token: a tokenizer needs hundreds of bytes for each character."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from packing.prepare.tokenize.drafts import Draft
from packing.prepare.tokenize.tokenizer import Tokenizer

PIECE = 1 << 18  # Characters.
_CONTEXT = 512
_TRIES = 8
# Before or after the space between two words, and failing that at the end of any word.
_WORD_ENDS = re.compile(r"(?<=\w)(?= \w)"), re.compile(r"(?<=\w )(?=\w)"), re.compile(r"(?<=\w)(?=\W)")


def pieces_of(draft: Draft, tokenizer: Tokenizer) -> Iterator[Draft]:
    text, start = draft.text, 0
    while start < len(text):
        cuts = (_cut_near(text, at, tokenizer) for at in range(start + PIECE, len(text) - _CONTEXT, PIECE))
        end = next(filter(None, cuts), len(text))
        spans = draft.spans and [
            (max(first, start) - start, min(last, end) - start)
            for first, last in draft.spans
            if first < end and last > start
        ]
        ends = {"needs_start": draft.needs_start and not start, "needs_end": draft.needs_end and end == len(text)}
        yield replace(draft, text=text[start:end], spans=spans, **ends)  # type: ignore[arg-type]
        start = end


def _cut_near(text: str, at: int, tokenizer: Tokenizer) -> int | None:
    for pattern in _WORD_ENDS:
        for found in islice(pattern.finditer(text, at, min(at + PIECE, len(text) - _CONTEXT)), _TRIES):
            before, after = text[found.end() - _CONTEXT : found.end()], text[found.end() : found.end() + _CONTEXT]
            ids, counts, _ = tokenizer.encode([before + after, before, after], [()] * 3)
            if np.array_equal(ids[: counts[0]], ids[counts[0] :]):
                return found.end()
    return None
