"""Three kinds of tokenizer behind one interface: texts and spans of characters in, ids and spans of tokens out."""

import json
import re
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from packing.core.digests import digest_of
from packing.core.imports import require
from packing.pretrained.loading import load_tokenizer

Span = tuple[int, int]
Integers = NDArray[np.integer]

BYTES = "bytes"
TOKENIZER_FILE = "tokenizer.json"
FIXED_IMAGE_TOKENS = ("<im_start>", "<im_patch>", "<im_end>")
BYTE_SPECIALS = ("<|endoftext|>", "<|pad|>", "<|im_start|>", "<|im_end|>", *FIXED_IMAGE_TOKENS)


class Tokens(NamedTuple):
    """Several texts' tokens, one text after the other."""

    ids: Integers
    counts: Integers  # One for each text.
    spans: Integers  # A row for each span: its first position in `ids`, and the one after its last.


class Tokenizer(Protocol):
    def encode(self, texts: Sequence[str], spans: Sequence[Sequence[Span]]) -> Tokens:
        """The texts' ids, with no token added, and for each of their spans the tokens that overlap it."""


def any_of(tokens: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(set(tokens), key=len, reverse=True))) or "(?!)")


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """How far two sequences start alike."""
    return bisect_left(range(min(len(one), len(other))), True, key=lambda last: one[: last + 1] != other[: last + 1])


def vocabulary_digest(vocabulary: Mapping[str, int]) -> str:
    """Identifies a vocabulary, as `tokenizer.get_vocab()` gives it."""
    return digest_of(dict(vocabulary))


def joined(encoded: Sequence[tuple[list[int], list[Span]]]) -> Tokens:
    """From each text's own ids and spans."""
    flat = array("I")  # It takes a list in a third of the time that numpy does.
    places: list[Span] = []
    for ids, spans in encoded:
        places += [(len(flat) + first, len(flat) + end) for first, end in spans]
        flat.fromlist(ids)
    counts = np.array([len(ids) for ids, _ in encoded], np.int64)
    return Tokens(np.array(flat, np.uint32), counts, np.array(places, np.int64).reshape(-1, 2))


def byte_spans(texts: Sequence[str], spans: Sequence[Sequence[Span]], sizes: Sequence[int]) -> NDArray[np.int64]:
    """Spans of each text's characters as spans of all the texts' UTF-8, of which each takes its size."""
    places: list[int] = []
    base = 0
    for text, its_spans, size in zip(texts, spans, sizes, strict=True):
        if size == len(text):
            for start, end in its_spans:
                places += base + start, base + end
        else:
            character, byte = 0, base
            for span in its_spans:
                for place in span:
                    if place < character:
                        character, byte = 0, base
                    byte += len(text[character:place].encode())
                    character = place
                    places.append(byte)
        base += size
    return np.array(places, np.int64).reshape(-1, 2)


def byte_places(widths: Integers, ids: Integers) -> NDArray[np.int64]:
    """Where each token starts, and the last one ends, given how many bytes each id spells."""
    places = np.zeros(len(ids) + 1, np.int64)
    np.cumsum(widths.take(ids), out=places[1:])
    return places


def overlapping(places: NDArray[np.int64], spans: NDArray[np.int64]) -> NDArray[np.int64]:
    """The tokens that overlap each span of bytes."""
    return np.stack([places.searchsorted(spans[:, 0], "right") - 1, places.searchsorted(spans[:, 1])], axis=1)


def byte_level_characters() -> list[str]:
    """How a byte-level tokenizer writes each byte: those that do not print, as the characters from U+0100 on."""
    hidden = [byte for byte in range(256) if byte < 0x21 or 0x7F <= byte <= 0xA0 or byte == 0xAD]
    return [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]


class ByteTokenizer:
    """One id for each byte of UTF-8, and from 256 a few special tokens."""

    _spellings = (*(bytes([n]) for n in range(256)), *(token.encode() for token in BYTE_SPECIALS))
    _widths = np.array([len(spelling) for spelling in _spellings], np.uint8)
    _UNUSED = 0xF8  # UTF-8 has no byte from here on, so these can stand for the special tokens. The last ends a text.

    def encode(self, texts: Sequence[str], spans: Sequence[Sequence[Span]]) -> Tokens:
        encoded = [text.encode() for text in texts]
        data = b"\xff".join([*encoded, b""])
        for n, special in enumerate(self._spellings[256:]):
            data = data.replace(special, bytes([self._UNUSED + n]))
        codes = np.frombuffer(data, np.uint8)
        counts = np.diff(np.flatnonzero(codes == 0xFF), prepend=-1) - 1
        ids = np.frombuffer(data.replace(b"\xff", b""), np.uint8).astype(np.uint16)
        ids[ids >= self._UNUSED] += 256 - self._UNUSED
        wanted = byte_spans(texts, spans, [len(each) for each in encoded])
        return Tokens(ids, counts, overlapping(byte_places(self._widths, ids), wanted) if len(wanted) else wanted)

    def added_tokens(self) -> list[str]:
        return list(BYTE_SPECIALS)

    def plain_ids(self, text: str) -> list[int]:
        """With no added token among them."""
        return list(text.encode())

    def decode(self, ids: Sequence[int]) -> str:
        pieces = (self._spellings[n] if n < len(self._spellings) else b"<%d>" % n for n in ids)
        return b"".join(pieces).decode(errors="replace")


class FileTokenizer:
    """A tokenizer.json, run by the `tokenizers` library."""

    def __init__(self, path: Path) -> None:
        self._backend = require("tokenizers", "This tokenizer").Tokenizer.from_file(str(path))
        # Post-processors trim white space from offsets, and add tokens that we add ourselves.
        self._backend.post_processor = None
        self._stripping = {n for n, token in self._backend.get_added_tokens_decoder().items() if token.rstrip}
        self.is_byte_level = "ByteLevel" in repr(self._backend.pre_tokenizer)

    def encode(self, texts: Sequence[str], spans: Sequence[Sequence[Span]]) -> Tokens:
        encode = self._backend.encode_batch if any(spans) else self._backend.encode_batch_fast
        encodings = encode(texts, add_special_tokens=False)
        encoded = []
        for text, encoding, its_spans in zip(texts, encodings, spans, strict=True):
            ids = encoding.ids
            encoded.append((ids, [self._overlap(text, ids, encoding.token_to_chars, span) for span in its_spans]))
        return joined(encoded)

    def _overlap(self, text: str, ids: list[int], characters: Callable[[int], Span], span: Span) -> Span:
        # A search, as listing every token's offsets would cost a tenth of the tokenizing.
        tokens = range(len(ids))
        first = bisect_right(tokens, span[0], key=lambda token: characters(token)[1])
        if first < len(ids) and ids[first] in self._stripping and text[span[0] : characters(first)[1]].isspace():
            first += 1  # A header such as Phi-3's, which has only swallowed the answer's leading white space.
        return first, bisect_left(tokens, span[1], first, key=lambda token: characters(token)[0])

    def first_steps(self) -> list[Any]:
        """The normalizer and the pre-tokenizer, as the file has them."""
        steps = self._backend.normalizer, self._backend.pre_tokenizer
        return [None if step is None else json.loads(step.__getstate__()) for step in steps]

    def vocabulary(self) -> tuple[dict[str, int], dict[int, str]]:
        """The model's tokens, as it writes them, and the added ones."""
        added = {number: token.content for number, token in self._backend.get_added_tokens_decoder().items()}
        return self._backend.get_vocab(with_added_tokens=False), added

    def added_tokens(self) -> list[str]:
        return [token.content for token in self._backend.get_added_tokens_decoder().values()]

    def plain_ids(self, text: str) -> list[int]:
        bare = type(self._backend)(self._backend.model)
        bare.normalizer, bare.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        return bare.encode(text).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)


class PythonTokenizer:
    """Any other tokenizer of transformers. With no offsets, a span is what the text around it does not account for."""

    def __init__(self, tokenizer: Any, **arguments: Any) -> None:
        self._tokenizer, self._arguments = tokenizer, arguments

    def encode(self, texts: Sequence[str], spans: Sequence[Sequence[Span]]) -> Tokens:
        encoded = []
        for text, its_spans in zip(texts, spans, strict=True):
            ids = self._ids(text)
            encoded.append((ids, [self._overlap(text, ids, span) for span in its_spans]))
        return joined(encoded)

    def _overlap(self, text: str, ids: list[int], span: Span) -> Span:
        first = shared_length(self._ids(text[: span[0]]), ids)
        upto = self._ids(text[: span[1]])
        if upto == ids[: len(upto)]:
            return first, len(upto)
        return first, len(ids) - shared_length(self._ids(text[span[1] :])[::-1], ids[::-1])

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False, **self._arguments)["input_ids"]

    def added_tokens(self) -> list[str]:
        return [token.content for token in self._tokenizer.added_tokens_decoder.values()]

    def plain_ids(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, split_special_tokens=True)["input_ids"]

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)


Reference = ByteTokenizer | FileTokenizer | PythonTokenizer


def open_tokenizer(backend: str, file: Path, name: str, trust_remote_code: bool) -> Reference:
    if backend == BYTES:
        return ByteTokenizer()
    return FileTokenizer(file) if backend == "tokenizers" else PythonTokenizer(load_tokenizer(name, trust_remote_code))
