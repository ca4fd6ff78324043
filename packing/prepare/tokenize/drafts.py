"""A sequence before it is tokenized: its text, and the characters that are targets."""

from collections.abc import Sequence
from dataclasses import dataclass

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
