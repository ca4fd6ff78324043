"""The bytes that each token of a vocabulary stands for."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packing.prepare.tokenize.backends import byte_places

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
        self, texts: list[bytes], ids: NDArray[Any], edges: NDArray[np.int64]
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
    """A byte-level tokenizer writes the bytes that do not print as the characters from U+0100 on."""
    hidden = [byte for byte in range(256) if byte < 0x21 or 0x7F <= byte <= 0xA0 or byte == 0xAD]
    # Any later character, as in a special token, becomes a byte that no text holds.
    table = np.array([*range(256), *hidden, 0xFF], np.uint8)
    return table.take(np.frombuffer(characters.encode("utf-32-le"), "<u4"), mode="clip").tobytes()


def _from_sentencepiece(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()
