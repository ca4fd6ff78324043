"""The shipped filters and mappers.

A filter keeps the rows whose statistic lies within its bounds, ends included. A mapper rewrites a document, or each
turn of a chat by itself.
"""

import math
import re
import unicodedata
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, Literal

from packing.core.checks import as_number, check_choice, check_whole, shown
from packing.prepare.ops.batches import TEXT_COLUMNS, Batch
from packing.prepare.ops.intermediates import ROLES, Roles, for_present, once
from packing.prepare.ops.operators import Filter, Mapper
from packing.prepare.rows import Record

RoleNames = str | Sequence[str] | None
_ODD_SPACE = re.compile(r"[\xa0\u1680\u2000-\u200a\u202f\u205f\u3000]")
_INNER_SPACES = re.compile(r"(?<=\S)[ \t]{2,}")
_BLANK_LINES = re.compile(r"\n{3,}")
# Control characters but for white space, the soft hyphen, the zero-width space and the byte-order mark.
# Zero-width joiners stay: emoji and several scripts need them.
_INVISIBLE = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x84\x86-\x9f\xad\u200b\ufeff]")


def _check_roles(roles: RoleNames) -> Roles:
    if roles is None:
        return None
    names = roles if isinstance(roles, list | tuple) and roles else [roles]
    return tuple(sorted({check_choice("roles", name, ROLES) for name in names}))


def _bounds(name: str, low: float | None, high: float | None, top: float = math.inf) -> tuple[float, float]:
    """Checks the arguments `min_<name>` and `max_<name>`."""
    if low is None and high is None:
        raise ValueError(f"it has no bounds, and so would keep every row; give min_{name}, max_{name} or both.")
    for end, value in (("min", low), ("max", high)):
        if value is not None and not 0 <= as_number(value) <= top:
            wanted = "of 0 or more" if top == math.inf else f"from 0 to {top:g}"
            raise ValueError(f"{end}_{name} is {shown(value)}; give a number {wanted}.")
    bounds = as_number(low or 0), math.inf if high is None else as_number(high)
    if bounds[0] > bounds[1]:
        raise ValueError(f"min_{name} ({low}) is above max_{name} ({high}), so no row could pass; swap them.")
    return bounds


class _TextFilter(Filter):
    """One number from a row's text. Rows that are already tokenized have none, and pass."""

    reads = TEXT_COLUMNS
    movable = True
    batch_size = 256  # Their characters then fit in the cache.
    stat: str

    def __init__(self, bounds: tuple[float, float], roles: RoleNames) -> None:
        self.low, self.high = bounds
        self.roles = _check_roles(roles)
        self.stat = "_".join((*(self.roles or ()), self.stat))
        self.writes = (self.stat,)

    def values(self, samples: Batch) -> list[Any]:
        from packing.prepare.ops.word_scan import COUNTS

        position = COUNTS.index(self._counted)
        return [None if each is None else each[position] for each in self._counts(samples)]

    def _counts(self, batch: Batch) -> list[tuple[float | bytes, ...] | None]:
        from packing.prepare.ops.word_scan import count

        return once(("counts", self.roles), batch, lambda: for_present(count, self.shared("text", batch)))

    def _work_out_shared(self, batch: Batch) -> None:
        if self._counted:
            self._counts(batch)

    def compute_stats_batched(self, samples: Batch) -> Batch:
        stat = self.stat
        for stats, value in zip(self.stats(samples), self.values(samples), strict=True):
            stats[stat] = value
        return samples

    def process_batched(self, samples: Batch) -> list[bool]:
        low, high, values = self.low, self.high, map(itemgetter(self.stat), self.stats(samples))
        return [value is None or low <= value <= high for value in values]


class _LengthFilter(_TextFilter):
    def __init__(self, *, min_len: float | None = None, max_len: float | None = None, roles: RoleNames = None) -> None:
        super().__init__(_bounds("len", min_len, max_len), roles)


class TextLengthFilter(_LengthFilter):
    name, stat = "text_length_filter", "text_len"

    def values(self, samples: Batch) -> list[float | None]:
        return [None if text is None else len(text) for text in self.shared("text", samples)]


class AverageLineLengthFilter(_LengthFilter):
    name, shares = "average_line_length_filter", ("lines",)
    stat = _counted = "avg_line_length"


class MaximumLineLengthFilter(_LengthFilter):
    name, shares = "maximum_line_length_filter", ("lines",)
    stat = _counted = "max_line_length"


class WordsNumFilter(_TextFilter):
    name, shares = "words_num_filter", ("words",)
    stat = _counted = "num_words"

    def __init__(self, *, min_num: float | None = None, max_num: float | None = None, roles: RoleNames = None) -> None:
        super().__init__(_bounds("num", min_num, max_num), roles)


class WordRepetitionFilter(_TextFilter):
    """The share of the runs of `rep_len` words that occur more than once in the row."""

    name, shares = "word_repetition_filter", ("words",)
    stat, _counted = "word_rep_ratio", "word_hashes"

    def __init__(
        self,
        *,
        rep_len: int = 10,
        min_ratio: float | None = None,
        max_ratio: float | None = None,
        roles: RoleNames = None,
    ) -> None:
        super().__init__(_bounds("ratio", min_ratio, max_ratio, top=1), roles)
        self.rep_len = check_whole("rep_len", rep_len, high=100)

    def values(self, samples: Batch) -> list[float | None]:
        from packing.prepare.ops.word_scan import repetition_shares

        return for_present(lambda hashes: repetition_shares(hashes, self.rep_len), super().values(samples))


class SpecialCharactersFilter(_TextFilter):
    """The share of characters that are no letter or accent: digits, punctuation, symbols and white space."""

    name = "special_characters_filter"
    stat = _counted = "special_char_ratio"

    def __init__(
        self, *, min_ratio: float | None = None, max_ratio: float | None = None, roles: RoleNames = None
    ) -> None:
        super().__init__(_bounds("ratio", min_ratio, max_ratio, top=1), roles)


class _ImageFilter(Filter):
    """Numbers from each image's upright size. Rows without images pass."""

    reads, shares = ("images",), ("image_sizes",)
    movable = True

    def __init__(self, bounds: dict[str, tuple[float, float]], any_or_all: str) -> None:
        self.bounds, self.writes = bounds, tuple(bounds)
        self.any_or_all = check_choice("any_or_all", any_or_all, ("any", "all"))

    def compute_stats_batched(self, samples: Batch) -> Batch:
        for stats, sizes in zip(self.stats(samples), self.shared("image_sizes", samples), strict=True):
            images = [{"image_width": w, "image_height": h, "aspect_ratios": w / h} for w, h in sizes or ()]
            stats.update({stat: [image[stat] for image in images] for stat in self.bounds})
        return samples

    def process_batched(self, samples: Batch) -> list[bool]:
        return [self._keeps(stats) for stats in self.stats(samples)]

    def _keeps(self, stats: Record) -> bool:
        within = [[low <= value <= high for value in stats[stat]] for stat, (low, high) in self.bounds.items()]
        fits = [all(image) for image in zip(*within, strict=True)]
        return all(fits) or (self.any_or_all == "any" and any(fits))


class ImageShapeFilter(_ImageFilter):
    name = "image_shape_filter"

    def __init__(
        self,
        *,
        min_width: float | None = None,
        max_width: float | None = None,
        min_height: float | None = None,
        max_height: float | None = None,
        any_or_all: str = "any",
    ) -> None:
        sides = {"width": (min_width, max_width), "height": (min_height, max_height)}
        given = {side: ends for side, ends in sides.items() if ends != (None, None)} or sides
        super().__init__({f"image_{side}": _bounds(side, *ends) for side, ends in given.items()}, any_or_all)


class ImageAspectRatioFilter(_ImageFilter):
    """Width over height."""

    name = "image_aspect_ratio_filter"

    def __init__(
        self, *, min_ratio: float | None = None, max_ratio: float | None = None, any_or_all: str = "any"
    ) -> None:
        super().__init__({"aspect_ratios": _bounds("ratio", min_ratio, max_ratio)}, any_or_all)


def measuring_filters() -> list[Filter]:
    """One of each shipped filter, with bounds that reject nothing."""
    return [
        TextLengthFilter(min_len=0),
        AverageLineLengthFilter(min_len=0),
        MaximumLineLengthFilter(min_len=0),
        WordsNumFilter(min_num=0),
        WordRepetitionFilter(min_ratio=0),
        SpecialCharactersFilter(min_ratio=0),
        ImageShapeFilter(min_width=0, min_height=0),
        ImageAspectRatioFilter(min_ratio=0),
    ]


class _TextMapper(Mapper):
    reads = writes = TEXT_COLUMNS

    def __init__(self, *, roles: RoleNames = None) -> None:
        self.roles = _check_roles(roles)

    def change(self, text: str) -> str:
        raise NotImplementedError

    def process_batched(self, samples: Batch) -> Batch:
        return self.rewrite(samples, self.change)


class WhitespaceNormalizationMapper(_TextMapper):
    """Leaves plain spaces and line feeds, none doubled or trailing. Indentation and paragraphs stay."""

    name = "whitespace_normalization_mapper"

    def change(self, text: str) -> str:
        lines = "\n".join(line.rstrip() for line in _ODD_SPACE.sub(" ", text).splitlines())
        return _BLANK_LINES.sub("\n\n", _INNER_SPACES.sub(" ", lines)).strip()


class FixUnicodeMapper(_TextMapper):
    """Removes invisible characters and applies a Unicode normal form."""

    name = "fix_unicode_mapper"

    def __init__(
        self, *, normalization: Literal["NFC", "NFKC", "NFD", "NFKD"] = "NFC", roles: RoleNames = None
    ) -> None:
        super().__init__(roles=roles)
        check_choice("normalization", normalization, ("NFC", "NFKC", "NFD", "NFKD"))
        self.normalization = normalization

    def change(self, text: str) -> str:
        return unicodedata.normalize(self.normalization, _INVISIBLE.sub("", text))


class ReplaceContentMapper(_TextMapper):
    """`re.sub(pattern, repl, text)`."""

    name = "replace_content_mapper"

    def __init__(self, *, pattern: str, repl: str = "", roles: RoleNames = None) -> None:
        super().__init__(roles=roles)
        for name, value in (("pattern", pattern), ("repl", repl)):
            if not isinstance(value, str):
                raise ValueError(f"{name} is {shown(value)}; give text, in quotes.")
        try:
            self.pattern, self.repl = re.compile(pattern), repl
            self.change("")
        except (re.error, IndexError) as error:
            raise ValueError(
                f"pattern {shown(pattern)} with repl {shown(repl)} is no valid regular expression: {error}. "
                "Put a backslash before a character that is meant literally."
            ) from None

    def change(self, text: str) -> str:
        return self.pattern.sub(self.repl, text)


MAPPERS = (WhitespaceNormalizationMapper, FixUnicodeMapper, ReplaceContentMapper)
