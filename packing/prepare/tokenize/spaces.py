"""The space that SentencePiece tokenizers such as Llama 2's put before a text, and some after each added token.

The engine is given the tokenizer without that step, and texts that have these spaces written in.
"""

import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from packing.prepare.tokenize.tokenizer import Span, any_of

_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_PREPEND = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, _REPLACE]}
_SCHEMES = {
    scheme: (None, {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False})
    for scheme in ("never", "first", "always")
} | {"even before a space": (_PREPEND, None)}


def scheme_of(normalizer: Any, pre_tokenizer: Any) -> str | None:
    """Which of the known ways these parts of a tokenizer.json spell, if any."""
    return next((scheme for scheme, parts in _SCHEMES.items() if parts == (normalizer, pre_tokenizer)), None)


class LeadingSpaces:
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
