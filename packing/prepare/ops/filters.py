"""The shipped filters. Each keeps the rows whose statistic lies within its bounds, ends included."""

import math
import string
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packing.prepare.ops.base import Filter
from packing.prepare.ops.batch import TEXT_COLUMNS, Batch
from packing.prepare.ops.content import ROLES, Roles, Translation
from samplers.checks import as_number, check_choice, check_whole, shown

RoleNames = str | Sequence[str] | None
_ASCII_LETTERS = string.ascii_letters.encode()
_HASH_BASE = 0x2545F4914F6CDD1D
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
    batch_size = 128  # Larger ones are slower, as their words no longer fit in the cache.
    stat: str

    def __init__(self, bounds: tuple[float, float], roles: RoleNames) -> None:
        self.low, self.high = bounds
        self.roles = check_roles(roles)
        self.stat = "_".join((*(self.roles or ()), self.stat))
        self.writes = (self.stat,)

    def value(self, intermediate: Any) -> float:
        return len(intermediate)

    def values(self, intermediates: list[Any]) -> list[float]:
        return [self.value(each) for each in intermediates]

    def compute_stats_batched(self, samples: Batch) -> Batch:
        intermediates = self.shared(self.shares[0] if self.shares else "text", samples)
        values = iter(self.values([each for each in intermediates if each is not None]))
        for stats, each in zip(self.stats(samples), intermediates, strict=True):
            stats[self.stat] = None if each is None else next(values)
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

    def values(self, intermediates: list[list[str]]) -> list[float]:
        """Compares hashes of the runs, for all rows at once, which is several times as quick as counting tuples."""
        counts = np.array([len(words) for words in intermediates], dtype=np.int64)
        totals, firsts = np.maximum(counts - self.rep_len + 1, 0), counts.cumsum() - counts
        runs = _run_hashes(" ".join([" ".join(words) for words in intermediates if words]), self.rep_len)
        for first, total in zip(firsts.tolist(), totals.tolist(), strict=True):
            runs[first : first + total].sort()
        twins = np.flatnonzero(runs[1:] == runs[:-1])
        twins = twins[twins + 1 < (firsts + totals)[np.searchsorted(firsts, twins, side="right") - 1]]  # Within a row.
        repeated = np.union1d(twins, twins + 1)
        found = np.searchsorted(repeated, firsts + totals) - np.searchsorted(repeated, firsts)
        return (found / np.maximum(totals, 1)).tolist()


def _run_hashes(words: str, length: int) -> NDArray[np.int64]:
    """A 64-bit polynomial hash of each run of `length` words in a text that has one space between words."""
    data = np.frombuffer(f" {words} ".encode(errors="surrogatepass"), np.uint8)
    powers = np.full(len(data), _HASH_BASE, np.int64).cumprod()
    sums = (powers * data).cumsum()
    spaces = np.flatnonzero(data == ord(" "))
    starts, stops = spaces[:-length], spaces[length:]
    return (sums[stops] - sums[starts]) * powers[::-1][starts]  # The factor undoes where in the text a run lies.


class SpecialCharactersFilter(_TextFilter):
    """The share of characters that are no letter or accent: digits, punctuation, symbols and white space."""

    name, stat = "special_characters_filter", "special_char_ratio"

    def __init__(
        self, *, min_ratio: float | None = None, max_ratio: float | None = None, roles: RoleNames = None
    ) -> None:
        super().__init__(_bounds("ratio", min_ratio, max_ratio, top=1), roles)

    def value(self, intermediate: str) -> float:
        # Bytes translate far quicker than text, and for most rows they settle it.
        rest = intermediate.encode(errors="replace").translate(None, _ASCII_LETTERS).decode()
        return len(rest if rest.isascii() else rest.translate(_NOT_LETTERS)) / max(len(intermediate), 1)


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
