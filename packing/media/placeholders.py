"""The place of each item in a chat's text, and the tokens that it grows into.

A processor decides how many those are. Without one, an image takes a fixed number.
"""

from bisect import bisect
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from packing.media.kinds import IMAGE, Item, Kind
from packing.pretrained.facts import TokenizerFacts
from packing.pretrained.loading import load_saved_processor
from packing.pretrained.tokenizers import FIXED_IMAGE_TOKENS, Integers, Span, Tokenizer

if TYPE_CHECKING:
    from packing.media.processor import Processor

DEFAULT_IMAGE_TOKENS = 169


class MediaOptions(Protocol):
    """The options of a source that bear on its media."""

    @property
    def tokenizer(self) -> str: ...
    @property
    def trust_remote_code(self) -> bool: ...
    @property
    def image_tokens(self) -> int | str | None: ...
    @property
    def processor_args(self) -> Mapping[str, Any]: ...


def fixed_token_count(image_tokens: int | str | None, facts: TokenizerFacts) -> int:
    """The tokens an image takes in the fixed scheme, or 0 where a processor decides."""
    if isinstance(image_tokens, int):
        return image_tokens
    return 0 if image_tokens == "processor" or facts.processor else DEFAULT_IMAGE_TOKENS


def image_token_ids(image_tokens: int | str | None, facts: TokenizerFacts) -> list[int]:
    """The ids in whose place a model puts an image's features."""
    return facts.fixed_image_ids[1:2] if fixed_token_count(image_tokens, facts) else facts.image_ids


def processor_settings(options: MediaOptions, facts: TokenizerFacts) -> dict[str, Any] | None:
    """What a store keeps in order to load its items as they were counted. None in the fixed scheme."""
    return None if fixed_token_count(options.image_tokens, facts) else {"arguments": options.processor_args}


class Placed(NamedTuple):
    """The items of one text."""

    items: Sequence[Item]
    places: Sequence[Span] = ()  # Of the placeholders that grow, in order,
    expansions: Sequence[str] = ()  # and what each grows into.

    def expanded(self, text: str) -> str:
        """The text, or a start of it, as the model reads it."""
        pieces: list[str] = []
        done = 0
        for (start, end), expansion in zip(self.places, self.expansions, strict=True):
            if end <= len(text):
                pieces += text[done:start], expansion
                done = end
        return "".join([*pieces, text[done:]])

    def moved(self, spans: Sequence[Span]) -> list[Span]:
        """Where spans of the text lie once it is expanded."""
        ends = [end for _, end in self.places]
        added = (len(each) - (end - start) for (start, end), each in zip(self.places, self.expansions, strict=True))
        growth = [0, *accumulate(added)]
        return [(start + growth[bisect(ends, start)], end + growth[bisect(ends, end)]) for start, end in spans]


class Placeholders:
    def __init__(self, options: MediaOptions, facts: TokenizerFacts, tokenizer: Tokenizer, folder: Path) -> None:
        """`folder` holds the saved processor."""
        self._options, self._facts, self._tokenizer, self._folder = options, facts, tokenizer, folder
        self._fixed_count = fixed_token_count(options.image_tokens, facts)
        self.is_fixed = bool(self._fixed_count)
        self._image_ids = image_token_ids(options.image_tokens, facts)
        # The token that only announces an image, as Gemma 3's does, is no target either.
        self._untaught_ids = [*self._image_ids, *facts.processor.get("token_ids", ())]
        token = FIXED_IMAGE_TOKENS[1] if self.is_fixed else facts.processor.get("placeholder", "")
        self._tokens = {IMAGE: token} if self._image_ids else {}
        self._confirmed: set[frozenset[tuple[Kind, bool]]] = set()

    def inline(self, kind: Kind) -> str:
        """What stands for an item under a template that takes no parts."""
        start, patch, end = FIXED_IMAGE_TOKENS
        return start + patch * self._fixed_count + end if self.is_fixed else self._tokens[kind]

    def missing(self, kind: Kind) -> str | None:
        """What keeps any row from having an item of this kind."""
        name = self._options.tokenizer
        if kind in self._tokens:
            if not self.is_fixed:
                self._processor[kind]  # A failure to load it is no fault of the row.
            return None
        if self.is_fixed:
            return (
                f"has an image, but the tokenizer {name!r} lacks the image tokens {', '.join(FIXED_IMAGE_TOKENS)}; "
                "add them to it, or name a model that has a processor and leave image_tokens out"
            )
        cause = self._facts.processor_advice + self._facts.processor.get("error", "")
        cause = cause or f"{name!r} has no image processor with an image token."
        return f"has an image, which needs a processor or a number for image_tokens. {cause}"

    def check_none_in(self, text: str) -> None:
        """A model would fill such a token with the features of another sample's item."""
        for kind, token in self._tokens.items():
            if token in text:
                raise ValueError(
                    f"it has no {kind.name}, but its text holds the {kind.name} token {token}; take that out"
                )

    def place(self, text: str, items: Sequence[Item]) -> Placed:
        """Checks that each item has its place in the text, and counts its tokens from its header."""
        if self.is_fixed:
            from packing.media.images import image_shape, read_image

            for item in items:
                image_shape(item.file, read_image(item.file))
            self._check_count(text, IMAGE, len(items))
            return Placed(items)
        headers: dict[Kind, list[object]] = {}
        for item in items:
            headers.setdefault(item.kind, []).append(self._processor[item.kind].header(item))
        found: list[tuple[Span, str]] = []
        for kind in self._tokens:
            self._check_count(text, kind, len(headers.get(kind, ())))
        for kind, own in headers.items():
            medium = self._processor[kind]
            found += zip(medium.places(text), (medium.expansion(header, len(own) > 1) for header in own), strict=True)
        placed = Placed(items, *zip(*sorted(found), strict=True))
        self._confirm(text, headers, placed)
        return placed

    def costs(self, placed: Placed, ids: Integers) -> dict[str, float]:
        """What a sequence adds to the store's columns."""
        costs = Counter(item.kind.field for item in placed.items)
        return {**costs, "media": len(placed.items), "image_tokens": int(np.isin(ids, self._image_ids).sum())}

    def untaught(self, ids: Integers) -> NDArray[np.bool_]:
        return np.isin(ids, self._untaught_ids)

    def _check_count(self, text: str, kind: Kind, count: int) -> None:
        if (found := text.count(token := self._tokens[kind])) != count * (self._fixed_count or 1):
            raise ValueError(
                f"it has {count} {kind.name}(s), but its text holds {token} {found} time(s); "
                f"take that token out of the text, or give a chat_template that keeps {kind.field}"
            )

    def _confirm(self, text: str, headers: Mapping[Kind, Sequence[object]], placed: Placed) -> None:
        """Runs the processor on the first row with each choice of kinds, and with one or several of each."""
        company = frozenset((kind, len(own) > 1) for kind, own in headers.items())
        if company in self._confirmed:
            return
        if self._processor.ids(text, headers) != self._tokenizer.encode([placed.expanded(text)], [()]).ids.tolist():
            raise ValueError(
                f"the processor of {self._options.tokenizer!r} does more to this chat than expand each item by "
                "its shape, so its length cannot be planned; tokenize such rows yourself, and pass that dataset"
            )
        self._confirmed.add(company)

    @cached_property
    def _processor(self) -> "Processor":
        from packing.media.processor import Processor

        options, saved = self._options, self._folder / self._facts.processor_file
        return Processor(
            load_saved_processor(saved, options.tokenizer, options.trust_remote_code, options.processor_args)
        )
