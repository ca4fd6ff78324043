"""Tokenizers behind one small interface: texts and spans of characters in, ids and spans of tokens out."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol

from packing.core.digests import digest_of
from packing.core.extras import require

Span = tuple[int, int]
Encoded = tuple[list[int], list[Span]]

BYTES = "bytes"
TOKENIZER_FILE = "tokenizer.json"
FIXED_IMAGE_TOKENS = ("<im_start>", "<im_patch>", "<im_end>")
CHATML = r"""
{%- if tools %}{{ '<|im_start|>tools\n' + tools | tojson + '<|im_end|>\n' }}{% endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message['role'] + '\n' }}
    {%- if 'reasoning_content' in message %}{{ '<think>' + message['reasoning_content'] + '</think>\n' }}{% endif %}
    {{- message['content'] }}
    {%- if 'tool_calls' in message %}
        {%- for call in message['tool_calls'] %}
            {{- '<tool_call>' + call['function'] | tojson + '</tool_call>' }}
        {%- endfor %}
    {%- endif %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
""".strip()

_BYTE_SPECIALS = ("<|endoftext|>", "<|pad|>", "<|im_start|>", "<|im_end|>", *FIXED_IMAGE_TOKENS)
_BYTE_SPECIAL_IDS = {token: 256 + n for n, token in enumerate(_BYTE_SPECIALS)}


@dataclass(frozen=True, kw_only=True)
class TokenizerFacts:
    """All that tokenizing needs to know, as JSON, so that neither a warm start nor a worker imports transformers."""

    backend: str  # "bytes", "tokenizers" (a tokenizer.json does it all) or "transformers"
    backend_digest: str
    vocab_size: int
    vocab_digest: str
    pad_token_id: int
    special_tokens: list[str]
    named_tokens: dict[str, Any]  # `bos_token` and the like, which templates read.
    document_start: list[int]
    document_end: list[int]
    templates: dict[str, str]  # "default", and for some models "tool_use".
    fixed_image_ids: list[int]  # Of FIXED_IMAGE_TOKENS; empty where one is missing.
    processor: dict[str, Any] = field(default_factory=dict)


class Tokenizer(Protocol):
    def encode(self, texts: Sequence[str], spans: Sequence[Sequence[Span]]) -> list[Encoded]:
        """Each text's ids, with no token added, and for each of its spans the tokens that overlap it."""

    def decode(self, ids: Sequence[int]) -> str: ...


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """How far two sequences start alike."""
    return bisect_left(range(min(len(one), len(other))), True, key=lambda last: one[: last + 1] != other[: last + 1])


def vocabulary_digest(vocabulary: Mapping[str, int]) -> str:
    """Identifies a vocabulary, as `tokenizer.get_vocab()` gives it."""
    return digest_of(dict(vocabulary))


def bytes_facts() -> TokenizerFacts:
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | _BYTE_SPECIAL_IDS
    return TokenizerFacts(
        backend=BYTES,
        backend_digest="",
        vocab_size=len(vocabulary),
        vocab_digest=vocabulary_digest(vocabulary),
        pad_token_id=vocabulary["<|pad|>"],
        special_tokens=list(_BYTE_SPECIALS),
        named_tokens={"eos_token": "<|endoftext|>", "pad_token": "<|pad|>"},
        document_start=[],
        document_end=[vocabulary["<|endoftext|>"]],
        templates={"default": CHATML},
        fixed_image_ids=[vocabulary[token] for token in FIXED_IMAGE_TOKENS],
    )


class ByteTokenizer:
    """One id for each byte of UTF-8, and from 256 a few special tokens."""

    _special = re.compile(f"({'|'.join(map(re.escape, _BYTE_SPECIALS))})")

    def encode(self, texts: Sequence[str], spans: Sequence[Sequence[Span]]) -> list[Encoded]:
        return [self._encode(text, its_spans) for text, its_spans in zip(texts, spans, strict=True)]

    def _encode(self, text: str, spans: Sequence[Span]) -> Encoded:
        ids: list[int] = []
        starts, ends = {}, {}
        cuts = sorted({cut for span in spans for cut in span}, reverse=True)
        position = 0
        for n, piece in enumerate(self._special.split(text)):
            inside = []
            while cuts and cuts[-1] < position + len(piece):
                inside.append(cuts.pop() - position)
            count = len(ids)
            for previous, cut in pairwise([0, *inside]):
                count += 0 if n % 2 else len(piece[previous:cut].encode())
                starts[position + cut], ends[position + cut] = count, count + (n % 2 and cut > 0)
            ids.extend([_BYTE_SPECIAL_IDS[piece]] if n % 2 else piece.encode())
            position += len(piece)
        return ids, [(starts.get(start, len(ids)), ends.get(end, len(ids))) for start, end in spans]

    def decode(self, ids: Sequence[int]) -> str:
        specials = {number: token.encode() for token, number in _BYTE_SPECIAL_IDS.items()}
        pieces = (bytes([n]) if n < 256 else specials.get(n, b"<%d>" % n) for n in ids)
        return b"".join(pieces).decode(errors="replace")


class FileTokenizer:
    """A tokenizer.json, run by the `tokenizers` library."""

    def __init__(self, path: Path) -> None:
        self._backend = require("tokenizers", "This tokenizer").Tokenizer.from_file(str(path))
        # Post-processors trim white space from offsets, and add tokens that we add ourselves.
        self._backend.post_processor = None
        self._stripping = {n for n, token in self._backend.get_added_tokens_decoder().items() if token.rstrip}

    def encode(self, texts: Sequence[str], spans: Sequence[Sequence[Span]]) -> list[Encoded]:
        encode = self._backend.encode_batch if any(spans) else self._backend.encode_batch_fast
        encodings = encode(texts, add_special_tokens=False)
        encoded = []
        for text, encoding, its_spans in zip(texts, encodings, spans, strict=True):
            ids = encoding.ids
            encoded.append((ids, [self._overlap(text, ids, encoding.token_to_chars, span) for span in its_spans]))
        return encoded

    def _overlap(self, text: str, ids: list[int], characters: Callable[[int], Span], span: Span) -> Span:
        # A search, as listing every token's offsets would cost a tenth of the tokenizing.
        tokens = range(len(ids))
        first = bisect_right(tokens, span[0], key=lambda token: characters(token)[1])
        if first < len(ids) and ids[first] in self._stripping and text[span[0] : characters(first)[1]].isspace():
            first += 1  # A header such as Phi-3's, which has only swallowed the answer's leading white space.
        return first, bisect_left(tokens, span[1], first, key=lambda token: characters(token)[0])

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)


class PythonTokenizer:
    """Any other tokenizer of transformers. With no offsets, a span is what the text around it does not account for."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def encode(self, texts: Sequence[str], spans: Sequence[Sequence[Span]]) -> list[Encoded]:
        encoded = []
        for text, its_spans in zip(texts, spans, strict=True):
            ids = self._ids(text)
            encoded.append((ids, [self._overlap(text, ids, span) for span in its_spans]))
        return encoded

    def _overlap(self, text: str, ids: list[int], span: Span) -> Span:
        first = shared_length(self._ids(text[: span[0]]), ids)
        upto = self._ids(text[: span[1]])
        if upto == ids[: len(upto)]:
            return first, len(upto)
        return first, len(ids) - shared_length(self._ids(text[span[1] :])[::-1], ids[::-1])

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
