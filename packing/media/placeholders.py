"""The place of each item in a chat's text, and the tokens that it grows into.

A processor decides how many those are. Without one, an image takes a fixed number.
"""

import math
from bisect import bisect
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from packing.media.files import read_file
from packing.media.kinds import IMAGE, KINDS, Item, Kind, by_part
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
    @property
    def video(self) -> Iterable[tuple[str, Any]] | None: ...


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
    if fixed_token_count(options.image_tokens, facts):
        return None
    return {"arguments": options.processor_args, "video": dict(options.video or ()), "clip_tokens": facts.clip_tokens}


class Placed(NamedTuple):
    """The items of one text."""

    items: Sequence[Item]
    costs: Mapping[str, float]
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
        self._tokens |= {KINDS[name]: token for name, token in facts.clip_tokens.items()}
        # SmolVLM's <video> is no token, and means nothing where there is no video.
        ids = {kind: tokenizer.encode([token], [()]).ids.tolist() for kind, token in self._tokens.items()}
        self._reserved = {kind: token for kind, token in self._tokens.items() if kind is IMAGE or len(ids[kind]) == 1}
        self._untaught_ids += [ids[kind][0] for kind in self._reserved if kind is not IMAGE]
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
        cause = self._facts.processor_advice + self._facts.processor.get("error", "")
        if kind is not IMAGE:
            is_number = isinstance(self._options.image_tokens, int)
            cause = cause or ("Leave image_tokens out." if is_number else f"{name!r} has none.")
            without = f"To read the text alone, set `columns: {{{kind.field}: null}}`."
            return f"has {kind.noun}, which needs a model whose processor takes {kind.name}. {cause} {without}"
        if self.is_fixed:
            return (
                f"has an image, but the tokenizer {name!r} lacks the image tokens {', '.join(FIXED_IMAGE_TOKENS)}; "
                "add them to it, or name a model that has a processor and leave image_tokens out"
            )
        cause = cause or f"{name!r} has no image processor with an image token."
        return f"has an image, which needs a processor or a number for image_tokens. {cause}"

    def check_none_in(self, text: str) -> None:
        """A model would fill such a token with the features of another sample's item."""
        for kind, token in self._reserved.items():
            if token in text:
                raise ValueError(
                    f"it has no {kind.name}, but its text holds the {kind.name} token {token}; take that out"
                )

    def place(self, text: str, items: Sequence[Item]) -> Placed:
        """Checks that each item has its place in the text, and counts its tokens from its header."""
        parts = by_part(items)
        for kind in self._tokens:
            if kind in parts or kind in self._reserved:
                self._check_count(text, kind, len(parts.get(kind, ())))
        costs: dict[str, float] = {"media": len(items)} | {kind.field: len(own) for kind, own in parts.items()}
        if self.is_fixed:
            from packing.media.images import image_shape

            for item in items:
                image_shape(item.file, read_file(item))
            return Placed(items, costs)
        headers, found = {}, list[tuple[Span, str]]()
        for kind, own in parts.items():
            medium = self._processor[kind]
            medium.check_beside(parts)
            headers[kind] = [medium.header(files, read_file) for files in own]
            for place, header in zip(medium.places(text), headers[kind], strict=True):
                found.append((place, medium.expansion(header, len(own) > 1)))
                costs |= {name: costs.get(name, 0) + cost for name, cost in medium.costs(header).items()}
        placed = Placed(items, costs, *zip(*sorted(found), strict=True))
        self._confirm(text, headers, placed)
        return placed

    def costs(self, placed: Placed, ids: Integers) -> dict[str, int]:
        """What a sequence adds to the store's columns, in whole numbers."""
        costs = {name: math.ceil(cost) for name, cost in placed.costs.items()}
        return costs | {"image_tokens": int(np.isin(ids, self._image_ids).sum())}

    def untaught(self, ids: Integers) -> NDArray[np.bool_]:
        return np.isin(ids, self._untaught_ids)

    def _check_count(self, text: str, kind: Kind, count: int) -> None:
        if (found := text.count(token := self._tokens[kind])) != count * (self._fixed_count or 1):
            raise ValueError(
                f"it has {count} {kind.name}(s), but its text holds {token} {found} time(s); "
                f"take that token out of the text, or give a chat_template that keeps {kind.field}"
            )

    def _confirm(self, text: str, headers: Mapping[Kind, Sequence[object]], placed: Placed) -> None:
        """Runs the processor on the first row with each choice of kinds, and with one or several of each.

        Some refuse several videos that differ in length, so it is run on every row where that is quick.
        """
        company = frozenset((kind, len(own) > 1) for kind, own in headers.items())
        if company in self._confirmed and not any(
            several and self._processor[kind].is_quick for kind, several in company
        ):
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
        loaded = load_saved_processor(saved, options.tokenizer, options.trust_remote_code, options.processor_args)
        return Processor(loaded, processor_settings(options, self._facts) or {})
