"""A draft is a sequence before it is tokenized: its text, and the characters that are targets."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from packing.media.placeholders import Placed
from packing.pretrained.facts import TokenizerFacts
from packing.pretrained.tokenizers import Integers, Span, Tokenizer

PIECE = 1 << 18  # Characters.
_CONTEXT = 512
_TRIES = 8
# Before or after the space between two words, and failing that at the end of any word.
_WORD_ENDS = re.compile(r"(?<=\w)(?= \w)"), re.compile(r"(?<=\w )(?=\w)"), re.compile(r"(?<=\w)(?=\W)")


@dataclass(slots=True)
class Draft:
    text: str = ""
    spans: Sequence[Span] | None = None  # None: loss on everything.
    notes: Sequence[str] = ()
    needs_start: bool = False  # The tokenizer's start tokens, unless the text holds them.
    needs_end: bool = False
    ids: Sequence[int] | None = None  # Take the place of the text,
    mask: Sequence[int] | None = None  # and this of the spans.
    media: Placed | None = None
    tokenizer: Tokenizer | None = None  # Where the usual one will not do.


class Tokenized(NamedTuple):
    """Several drafts, one after the other."""

    ids: Integers
    loss: NDArray[np.bool_]
    lengths: Integers


class DraftTokenizer:
    def __init__(self, facts: TokenizerFacts, reference: Tokenizer, quickest: Tokenizer) -> None:
        self._facts, self._reference, self._quickest = facts, reference, quickest

    def tokenize(self, drafts: list[Draft]) -> Tokenized:
        is_given = any(draft.ids is not None for draft in drafts)
        kind = np.dtype(np.int32 if is_given or self._facts.vocab_size > 1 << 16 else np.uint16)
        ids, loss = bytearray(), bytearray()  # They grow in place, where joining arrays would double the peak.
        lengths = np.zeros(len(drafts), np.int32)
        for owners, batch in self._batches(drafts):
            for (are_ids, tokenizer), run in groupby(batch, lambda draft: (draft.ids is not None, draft.tokenizer)):
                alike = list(run)
                made = self._framed(alike, _given(alike) if are_ids else _encoded(alike, tokenizer or self._quickest))
                ids += made.ids.astype(kind, copy=False).data
                loss += made.loss.data
                np.add.at(lengths, owners[: len(alike)], made.lengths.astype(np.int32))
                del owners[: len(alike)]
        return Tokenized(np.frombuffer(ids, kind), np.frombuffer(loss, bool), lengths)

    def _batches(self, drafts: list[Draft]) -> Iterator[tuple[list[int], list[Draft]]]:
        """Drafts, or pieces of long ones, few enough to stay in the CPU's cache; and the draft that each is of."""
        owners: list[int] = []
        batch: list[Draft] = []
        size = 0
        for number, draft in enumerate(drafts):
            is_long = len(draft.text) > 2 * PIECE and draft.ids is None and draft.tokenizer is None
            for piece in pieces_of(draft, self._reference) if is_long else (draft,):
                owners.append(number)
                batch.append(piece)
                size += len(piece.text)
                if size >= PIECE:
                    yield owners, batch
                    owners, batch, size = [], [], 0
        yield owners, batch

    def _framed(self, drafts: list[Draft], made: Tokenized) -> Tokenized:
        """Gives each draft the end and start tokens that it needs, unless it already has them."""
        ids, loss, counts = made
        for frame, is_end in ((self._facts.document_end, True), (self._facts.document_start, False)):
            if not frame:
                continue
            lacking = np.array([draft.needs_end if is_end else draft.needs_start for draft in drafts])
            edges = np.cumsum(counts) - (0 if is_end else counts)
            might_have = np.flatnonzero(lacking & (counts >= len(frame)))
            present = ids[edges[might_have, None] + np.arange(len(frame)) - (len(frame) if is_end else 0)]
            lacking[might_have[(present == frame).all(axis=1)]] = False
            if lacking.any():
                framed = [drafts[n] for n in np.flatnonzero(lacking).tolist()]
                has_loss = [draft.spans is None or (is_end and bool(draft.spans)) for draft in framed]
                places = np.repeat(edges[lacking], len(frame))
                ids = np.insert(ids, places, np.tile(frame, len(framed)))
                loss = np.insert(loss, places, np.repeat(has_loss, len(frame)))
                counts = counts + lacking * len(frame)
        return Tokenized(ids, loss, counts)


def _given(drafts: list[Draft]) -> Tokenized:
    counts = np.array([len(draft.ids or ()) for draft in drafts])
    masks = ([1] * count if draft.mask is None else draft.mask for draft, count in zip(drafts, counts, strict=True))
    ids = np.fromiter(chain.from_iterable(draft.ids or () for draft in drafts), np.int32, counts.sum())
    return Tokenized(ids, np.fromiter(chain.from_iterable(masks), bool, len(ids)), counts)


def _encoded(drafts: list[Draft], tokenizer: Tokenizer) -> Tokenized:
    ids, counts, spans = tokenizer.encode([draft.text for draft in drafts], [draft.spans or () for draft in drafts])
    loss = np.repeat([draft.spans is None for draft in drafts], counts)
    for start, end in spans.tolist():
        loss[start:end] = True
    return Tokenized(ids, loss, counts)


def pieces_of(draft: Draft, tokenizer: Tokenizer) -> Iterator[Draft]:
    """A long text in pieces that give the tokens of the whole."""
    text, start = draft.text, 0
    while start < len(text):
        cuts = (_cut_near(text, at, tokenizer) for at in range(start + PIECE, len(text) - _CONTEXT, PIECE))
        end = next(filter(None, cuts), len(text))
        spans = draft.spans and [
            (max(first, start) - start, min(last, end) - start)
            for first, last in draft.spans
            if first < end and last > start
        ]
        needs_start, needs_end = draft.needs_start and not start, draft.needs_end and end == len(text)
        yield replace(draft, text=text[start:end], spans=spans, needs_start=needs_start, needs_end=needs_end)
        start = end


def _cut_near(text: str, at: int, tokenizer: Tokenizer) -> int | None:
    for pattern in _WORD_ENDS:
        for found in islice(pattern.finditer(text, at, min(at + PIECE, len(text) - _CONTEXT)), _TRIES):
            before, after = text[found.end() - _CONTEXT : found.end()], text[found.end() : found.end() + _CONTEXT]
            ids, counts, _ = tokenizer.encode([before + after, before, after], [()] * 3)
            if np.array_equal(ids[: counts[0]], ids[counts[0] :]):
                return found.end()
    return None
