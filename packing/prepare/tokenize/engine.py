"""fastokens, which is some twenty times as fast as transformers, under checks that it gives the same ids."""

import contextlib
import json
import logging
import os
import random
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from importlib.util import find_spec
from itertools import accumulate, compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from packing.prepare.tokenize.spellings import LeadingSpaces, Spellings, scheme_of
from packing.pretrained.tokenizers import (
    FileTokenizer,
    Integers,
    Span,
    Tokenizer,
    Tokens,
    byte_spans,
    overlapping,
)

logger = logging.getLogger("packplan")

_WORTH_LOADING = 100_000  # Characters. Loading takes about as long as transformers does for a megabyte.
_CHECKED_SHARE = 0.002
_LONGEST_CHECK, _EXCERPT = 1_000, 800  # Of a longer text, only an excerpt is checked,
_CONTEXT = 100  # less so many characters at each end.
# Where tokenizers part ways: contractions, digits, kinds of white space, case folding, marks and recent Unicode.
_HARD_PIECES = (
    *"a Z the The HTTPServer don 's 'S 'll 'RE 'ſ ’ ' \" . ... !? - _ / < | > ( {} $ 1 12 123 1234567 3.14".split(),  # noqa: SIM905
    *(" ", " ", " ", "  ", "     ", "\t", "\n", "\n", "\n\n", "\r\n", "\r", "\x0b", "\x0c", "\x00", "\x1c", "\x7f"),
    *"\x85\xa0\xad\u180e\u2003\u200b\u200d\u2028\u202f\u3000\ufeff\ufffd\ue000▁éßİıǅʰ²½Ⅷ٣１ﬁÅ🙂",
    *("e\u0301", "\u0301", "日本語", "，", "한글", "\u1112\u1161", "привет", "مرحبا", "नमस्ते", "ไทย", "👍🏽", "🇩🇪"),
    *"\U00011f04\U00011f50\U0002ebf0\U00010d50\U00010d40\U000323b0\U0010ffff",
)


class EngineMismatch(ValueError):
    """The engine passed its trial and then gave a wrong id, so nothing that it made can be trusted."""


class FastTokenizer:
    """Gives what `reference` gives, through the engine for every text that the engine's tokens spell exactly."""

    def __init__(self, reference: FileTokenizer, file: Path) -> None:
        self._reference, self._file = reference, file
        self._characters = self._checked = 0

    def encode(self, texts: Sequence[str], spans: Sequence[Sequence[Span]]) -> Tokens:
        characters = sum(map(len, texts))
        self._characters += characters
        if self._characters < _WORTH_LOADING or not characters or self.engine is None:
            return self._reference.encode(texts, spans)
        # The ids that are checked are those that are stored: a further span finds each excerpt among them.
        excerpts = self._excerpts(texts)
        marked = list(spans)
        for n, (start, end) in excerpts.items():
            marked[n] = [*spans[n], (start + _CONTEXT, end - _CONTEXT)] if end - start < len(texts[n]) else spans[n]
        tokens = self.engine.encode(texts, marked)
        last_spans = np.cumsum(np.fromiter(map(len, marked), np.int64, len(marked))) - 1
        for n, (start, end) in excerpts.items():
            is_part = marked[n] is not spans[n]
            if not (is_part and self._agrees(texts[n][start:end], tokens.ids[slice(*tokens.spans[last_spans[n]])])):
                self._check_whole(texts[n], marked[n], _one_text(tokens, marked, n))
        further = [last_spans[n] for n in excerpts if marked[n] is not spans[n]]
        return tokens._replace(spans=np.delete(tokens.spans, further, axis=0)) if further else tokens

    @cached_property
    def engine(self) -> "Engine | None":
        if find_spec("fastokens") is None:
            logger.info("Tokenizing with transformers. Install fastokens to make it many times as fast.")
            return None
        try:
            engine = Engine(self._reference, self._file)
            engine.confirm()
        except ValueError as error:
            logger.info("Tokenizing with transformers, as fastokens does not suit this tokenizer: %s", error)
            return None
        return engine

    def _excerpts(self, texts: Sequence[str]) -> dict[int, Span]:
        """What to check of a few texts: a short one whole, and any stretch of a long one."""
        ends, excerpts = list(accumulate(map(len, texts))), {}
        chance = random.Random(self._characters)
        while self._checked < self._characters * _CHECKED_SHARE:
            n = bisect_right(ends, chance.randrange(ends[-1]))
            size = len(texts[n]) if len(texts[n]) <= _LONGEST_CHECK else _EXCERPT
            start = chance.randint(0, len(texts[n]) - size)
            excerpts[n] = start, start + size
            self._checked += size
        return excerpts

    def _agrees(self, excerpt: str, middle: Integers) -> bool:
        """False does not show a fault, as a word may be longer than the context."""
        ids, _, [(first, end)] = self._reference.encode([excerpt], [[(_CONTEXT, len(excerpt) - _CONTEXT)]])
        return np.array_equal(ids[first:end], middle)

    def _check_whole(self, text: str, spans: Sequence[Span], made: Tokens) -> None:
        if not _same(made, self._reference.encode([text], [spans])):
            raise EngineMismatch(
                f"fastokens and transformers disagree on the text {text[:60]!r}; set fast_tokenizer: false."
            )


class Engine:
    def __init__(self, reference: FileTokenizer, file: Path) -> None:
        import fastokens

        self._reference = reference
        self._spaces, content = None, file.read_text(encoding="utf-8")
        if scheme := scheme_of(*reference.first_steps()):
            self._spaces = LeadingSpaces(scheme, settings := json.loads(content))
            content = json.dumps(self._spaces.without_them(settings))
        with _one_thread():
            self._fast = fastokens.Tokenizer.from_json_str(content)
        vocabulary, self._added = reference.vocabulary()
        self._spellings = Spellings(vocabulary, self._added, reference.is_byte_level)

    def confirm(self) -> None:
        chance = random.Random(0)
        added = list(self._added.values())
        added = chance.sample(added, min(len(added), 50))
        pieces = [*_HARD_PIECES, *added, *(token[:-1] for token in added[:5])]
        texts = ["".join(chance.choices(pieces, k=chance.randint(1, 6))) for _ in range(600)]
        texts += ["", "a" * 300, " " * 300 + "a", "1" * 100, "\n" * 100, *(f"a {token} a{token}\n" for token in added)]
        spans = [[(len(text) // 2, len(text))] if text else [] for text in texts]
        if len(self._spellings.spell([b"Plain words."], *self._ids(["Plain words."]))[1]):
            raise ValueError("its tokens do not spell their text")
        if not _same(self.encode(texts, spans), self._reference.encode(texts, spans)):
            raise ValueError("the two disagree on a trial text")

    def encode(self, texts: Sequence[str], spans: Sequence[Sequence[Span]]) -> Tokens:
        written, places_in_it = texts, spans
        if self._spaces:
            written, places_in_it = zip(*map(self._spaces.written_in, texts, spans), strict=True)
        try:
            ids, edges = self._ids(written)
        except ValueError:  # Such as for a byte that the vocabulary lacks. Halving finds the texts that it is about.
            if len(texts) < 2:
                return self._reference.encode(texts, spans)
            return _divided(texts, spans, np.arange(len(texts) // 2), self, self)
        encoded = [text.encode() for text in written]
        places, others = self._spellings.spell(encoded, ids, edges)
        if len(others):
            # A normalizer has changed these texts, or a token has swallowed white space, so widths give no offsets.
            return _divided(texts, spans, others, self._reference, self)
        wanted = byte_spans(written, places_in_it, list(map(len, encoded)))
        return Tokens(ids, np.diff(edges), overlapping(places, wanted))

    def _ids(self, texts: Sequence[str]) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
        with _one_thread():
            ids, edges = self._fast.encode_batch_flat(texts, add_special_tokens=False)
        return np.frombuffer(ids, "<u4"), np.frombuffer(edges, "<i8")


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """Each worker is one core's worth, and a forked process would wait for ever on its parent's threads."""
    before = {name: os.environ.get(name) for name in ("RAYON_NUM_THREADS", "FASTOKENS_BPE_THREADS")}
    os.environ.update(dict.fromkeys(before, "1"))
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _same(one: Tokens, other: Tokens) -> bool:
    return all(map(np.array_equal, one, other))


def _one_text(tokens: Tokens, spans: Sequence[Sequence[Span]], n: int) -> Tokens:
    start, first_span = int(tokens.counts[:n].sum()), sum(map(len, spans[:n]))
    own_spans = tokens.spans[first_span : first_span + len(spans[n])] - start
    return Tokens(tokens.ids[start : start + tokens.counts[n]], tokens.counts[n : n + 1], own_spans)


def _divided(
    texts: Sequence[str], spans: Sequence[Sequence[Span]], some: Integers, theirs: Tokenizer, rest: Tokenizer
) -> Tokens:
    """Encodes `some` of the texts with one tokenizer and the rest with another."""
    is_some = np.isin(np.arange(len(texts)), some)
    counts, span_counts = np.zeros(len(texts), np.int64), np.array([len(each) for each in spans])
    parts = []
    for tokenizer, own in ((theirs, is_some), (rest, ~is_some)):
        if own.any():
            parts.append((own, tokenizer.encode(list(compress(texts, own)), list(compress(spans, own)))))
            counts[own] = parts[-1][1].counts
    ids, places = np.zeros(counts.sum(), np.uint32), np.zeros((span_counts.sum(), 2), np.int64)
    for own, tokens in parts:
        ids[np.repeat(own, counts)] = tokens.ids
        moved = np.cumsum(counts)[own] - np.cumsum(tokens.counts)
        places[np.repeat(own, span_counts)] = tokens.spans + np.repeat(moved, span_counts[own])[:, None]
    return Tokens(ids, counts, places)
