"""The shipped filters. Each keeps the rows whose statistic lies within its bounds, ends included."""

import math
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

from packing.prepare.ops.base import Filter
from packing.prepare.ops.batch import TEXT_COLUMNS, Batch
from packing.prepare.ops.content import ROLES, Roles, Translation
from samplers.checks import as_number, check_choice, check_whole, shown

RoleNames = str | Sequence[str] | None
_NOT_LETTERS = Translation(lambda character: None if unicodedata.category(character)[0] in "LM" else character)


def check_roles(roles: RoleNames) -> Roles:
    if roles is None:
        return None
    names = roles if isinstance(roles, list | tuple) and roles else [roles]
    return tuple(sorted({check_choice("roles", name, ROLES) for name in names}))


def _bounds(name: str, low: Any, high: Any, top: float = math.inf) -> tuple[float, float]:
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
    stat: str

    def __init__(self, bounds: tuple[float, float], roles: RoleNames) -> None:
        self.low, self.high = bounds
        self.roles = check_roles(roles)
        self.stat = "_".join((*(self.roles or ()), self.stat))
        self.writes = (self.stat,)

    def value(self, intermediate: Any) -> float:
        return len(intermediate)

    def compute_stats_batched(self, samples: Batch) -> Batch:
        intermediates = self.shared(self.shares[0] if self.shares else "text", samples)
        for stats, each in zip(self.stats(samples), intermediates, strict=True):
            stats[self.stat] = None if each is None else self.value(each)
        return samples

    def process_batched(self, samples: Batch) -> list[bool]:
        values = [stats[self.stat] for stats in self.stats(samples)]
        return [value is None or self.low <= value <= self.high for value in values]


class _LengthFilter(_TextFilter):
    def __init__(self, *, min_len: float | None = None, max_len: float | None = None, roles: RoleNames = None) -> None:
        super().__init__(_bounds("len", min_len, max_len), roles)


class TextLengthFilter(_LengthFilter):
    name, stat = "text_length_filter", "text_len"


class AverageLineLengthFilter(_LengthFilter):
    name, stat, shares = "average_line_length_filter", "avg_line_length", ("lines",)

    def value(self, intermediate: list[str]) -> float:
        return sum(map(len, intermediate)) / max(len(intermediate), 1)


class MaximumLineLengthFilter(_LengthFilter):
    name, stat, shares = "maximum_line_length_filter", "max_line_length", ("lines",)

    def value(self, intermediate: list[str]) -> float:
        return max(map(len, intermediate), default=0)


class WordsNumFilter(_TextFilter):
    name, stat, shares = "words_num_filter", "num_words", ("words",)

    def __init__(self, *, min_num: float | None = None, max_num: float | None = None, roles: RoleNames = None) -> None:
        super().__init__(_bounds("num", min_num, max_num), roles)


class WordRepetitionFilter(_TextFilter):
    """The share of the runs of `rep_len` words that occur more than once in the row."""

    name, stat, shares = "word_repetition_filter", "word_rep_ratio", ("words",)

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

    def value(self, intermediate: list[str]) -> float:
        total = len(intermediate) - self.rep_len + 1
        if total < 2:
            return 0.0
        counts = Counter(zip(*(intermediate[i:] for i in range(self.rep_len)), strict=False))
        return (total - list(counts.values()).count(1)) / total


class SpecialCharactersFilter(_TextFilter):
    """The share of characters that are no letter or accent: digits, punctuation, symbols and white space."""

    name, stat = "special_characters_filter", "special_char_ratio"

    def __init__(
        self, *, min_ratio: float | None = None, max_ratio: float | None = None, roles: RoleNames = None
    ) -> None:
        super().__init__(_bounds("ratio", min_ratio, max_ratio, top=1), roles)

    def value(self, intermediate: str) -> float:
        return len(intermediate.translate(_NOT_LETTERS)) / max(len(intermediate), 1)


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

    def _keeps(self, stats: dict[str, Any]) -> bool:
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
