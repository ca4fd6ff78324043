"""The bytes that tokens spell, which check the engine's ids against their text and give their offsets in it."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packing.pretrained.tokenizers import Integers, Span, any_of, byte_level_characters, byte_places

_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_PREPEND = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, _REPLACE]}
_SCHEMES = {
    scheme: (None, {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False})
    for scheme in ("never", "first", "always")
} | {"even before a space": (_PREPEND, None)}


def scheme_of(normalizer: object, pre_tokenizer: object) -> str | None:
    """Which of the known ways these parts of a tokenizer.json spell, if any."""
    return next((scheme for scheme, parts in _SCHEMES.items() if parts == (normalizer, pre_tokenizer)), None)


class LeadingSpaces:
    """The space that SentencePiece tokenizers such as Llama 2's put before a text, and some after each added token.

    The engine is given the tokenizer without that step, and texts that have these spaces written in.
    """

    def __init__(self, scheme: str, settings: dict[str, Any]) -> None:
        """`settings` are those of the tokenizer.json."""
        added = settings["added_tokens"]
        for token in added:  # One that strips white space is safe: a text that it strips is not spelled back.
            if token["normalized"] or token["single_word"] or re.search(r"[\s▁]", token["content"]):
                raise ValueError(f"a leading space could change where its token {token['content']!r} is found")
        self._scheme = scheme
        self._added = re.compile(f"({any_of([token['content'] for token in added]).pattern})")
        self._enough = () if scheme == "even before a space" else (" ", "▁")

    @staticmethod
    def without_them(settings: dict[str, Any]) -> dict[str, Any]:
        return settings | {"normalizer": _REPLACE, "pre_tokenizer": None, "decoder": None}

    def written_in(self, text: str, spans: Sequence[Span]) -> tuple[str, Sequence[Span]]:
        """A new space belongs to the character after it, as in transformers' offsets."""
        if self._scheme == "never" or (self._scheme == "first" and self._added.match(text)):
            return text, spans
        parts = [text] if self._scheme == "first" else self._added.split(text)
        starts, places = [0, *accumulate(map(len, parts))], []
        for n in range(0, len(parts), 2):
            if parts[n] and not parts[n].startswith(self._enough):
                parts[n] = " " + parts[n]
                places.append(starts[n])
        return "".join(parts), [(a + bisect_left(places, a), b + bisect_left(places, b)) for a, b in spans]


_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_WORD = 8  # Bytes are compared so many at a time.
_MASKS = np.array([(1 << 8 * count) - 1 for count in range(_WORD + 1)], np.uint64)


class Spellings:
    def __init__(self, vocabulary: dict[str, int], added: dict[int, str], is_byte_level: bool) -> None:
        if is_byte_level:
            data, widths = _from_byte_level("".join(vocabulary)), list(map(len, vocabulary))
        else:
            pieces = list(map(_from_sentencepiece, vocabulary))
            data, widths = b"".join(pieces), list(map(len, pieces))
        more = [token.encode() for token in added.values()]
        sizes = np.array(widths + list(map(len, more)), np.int64)
        ids = np.array([*vocabulary.values(), *added])  # An added token comes last, and so overrides the model's.
        self._widths, self._starts = np.zeros((2, ids.max() + 1), np.int64)
        for part in (slice(len(widths)), slice(len(widths), None)):
            self._widths[ids[part]], self._starts[ids[part]] = sizes[part], (np.cumsum(sizes) - sizes)[part]
        self._words = _words(data + b"".join(more))
        self._masks = _MASKS.take(self._widths, mode="clip")
        self._first_words = self._words[self._starts] & self._masks
        self._is_long = self._widths > _WORD

    def spell(
        self, texts: list[bytes], ids: Integers, edges: NDArray[np.int64]
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The tokens' `byte_places`, and some of the texts that they misspell; none only if there are none."""
        ids = ids.astype(np.intp)  # Each lookup would convert them again.
        places = byte_places(self._widths, ids)
        if len(wrong := np.flatnonzero(np.diff(places[edges]) != [len(text) for text in texts])):
            return places, wrong
        written = _words(b"".join(texts)).copy()  # `take` would copy it each time.
        words = written.take(places[:-1])
        words &= self._masks.take(ids)
        differing = [np.flatnonzero(words != self._first_words.take(ids))]
        tokens, done = np.flatnonzero(self._is_long.take(ids)), _WORD
        while len(tokens):
            own = ids.take(tokens)
            left = self._widths.take(own) - done
            words = written.take(places.take(tokens) + done) ^ self._words[self._starts.take(own) + done]
            differing.append(tokens[words & _MASKS.take(left, mode="clip") != 0])
            tokens, done = tokens[left > _WORD], done + _WORD
        return places, np.flatnonzero(np.bincount(edges.searchsorted(np.concatenate(differing), "right") - 1))


def _words(data: bytes) -> NDArray[np.uint64]:
    """The eight bytes that start at each position."""
    return np.ndarray(len(data) + 1, "<u8", data + bytes(_WORD), strides=(1,))


def _from_byte_level(characters: str) -> bytes:
    codes = list(map(ord, byte_level_characters()))
    table = np.full(max(codes) + 2, 0xFF, np.uint8)  # Any other character becomes a byte that no text holds.
    table[codes] = range(256)
    return table.take(np.frombuffer(characters.encode("utf-32-le"), "<u4"), mode="clip").tobytes()


def _from_sentencepiece(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()
