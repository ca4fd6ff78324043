"""A sequence before it is tokenized: its text, and the characters that are targets."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from packing.prepare.tokenize.tokenizer import Span, Tokenizer


@dataclass(slots=True)
class Draft:
    text: str = ""
    spans: Sequence[Span] | None = None  # None: loss on everything.
    notes: Sequence[str] = ()
    needs_start: bool = False  # The tokenizer's start tokens, unless the text holds them.
    needs_end: bool = False
    ids: Sequence[int] | None = None  # Take the place of the text,
    mask: Sequence[int] | None = None  # and this of the spans.
    images: int = 0
    tokenizer: Tokenizer | None = None  # Where the usual one will not do.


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
