"""Lists of pairs that are read from a plan's arrays on demand."""

import operator
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from packing.plan.prefixes import TOKENS
from packing.plan.storage import Arrays

Pair = tuple[int, int]
COST_PREFIX = "cost:"
ALSO_SEEN = ("also_seen_sources", "also_seen_indices")  # `Past.also_seen`, in a plan that has any.
_CHUNK = 65_536


def position(index: SupportsIndex, size: int, what: str) -> int:
    """An index as a list takes it: negative ones count from the end."""
    number = operator.index(index)
    if not -size <= number < size:
        raise IndexError(f"{what} {number} is out of range; there are {size:,}")
    return number % size


class PairView(Sequence[Pair]):
    """Indexes, slices and compares like a list of pairs, with no Python object for each entry."""

    def __init__(self, size: int) -> None:
        self._size = size

    @abstractmethod
    def _columns(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]: ...

    def _pairs(self, start: int, stop: int) -> list[Pair]:
        first, second = self._columns(start, stop)
        return list(zip(first.tolist(), second.tolist(), strict=True))

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            start = position(index, len(self), "entry")
            return self._pairs(start, start + 1)[0]
        wanted = range(len(self))[index]
        return self._pairs(wanted.start, wanted.stop) if wanted and wanted.step == 1 else [self[i] for i in wanted]

    def __iter__(self) -> Iterator[Pair]:
        for start in range(0, len(self), _CHUNK):
            yield from self[start : start + _CHUNK]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | PairView):
            return NotImplemented
        chunks = (slice(start, start + _CHUNK) for start in range(0, len(self), _CHUNK))
        return len(self) == len(other) and all(self[chunk] == other[chunk] for chunk in chunks)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.stack(self._columns(0, len(self)), axis=1).astype(dtype or np.int64)

    def __repr__(self) -> str:
        return repr(self[:]) if len(self) <= 20 else f"{repr(self[:10])[:-1]}, ... {len(self):,} in all]"


class Samples(PairView):
    """A run of a plan's samples as `(source, index)` pairs, with their columns as arrays."""

    def __init__(self, arrays: Arrays, start: int, stop: int) -> None:
        super().__init__(stop - start)
        self._arrays, self._start = arrays, start

    def _read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        return self._arrays.read(name, self._start + start, self._start + (self._size if stop is None else stop))

    def _columns(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        return self._read("sources", start, stop), self._read("indices", start, stop)

    @property
    def sources(self) -> NDArray[np.uint16]:
        return self._read("sources")

    @property
    def indices(self) -> NDArray[np.int32]:
        return self._read("indices")

    @property
    def lengths(self) -> NDArray[np.int32]:
        return self._read("lengths")

    @property
    def tokens(self) -> NDArray[np.int32]:
        """As `PackPlan.tokens`."""
        return self._read(COST_PREFIX + TOKENS if COST_PREFIX + TOKENS in self._arrays.names() else "lengths")

    @property
    def costs(self) -> dict[str, NDArray[np.int32]]:
        names = (name for name in self._arrays.names() if name.startswith(COST_PREFIX))
        return {name.removeprefix(COST_PREFIX): self._read(name) for name in names}


class PieceOrder(PairView):
    """Every draw in serving order, with each dropped one before the pack that followed it."""

    def __init__(self, arrays: Arrays) -> None:
        super().__init__(arrays.size("sources"))
        self._arrays = arrays

    @cached_property
    def _dropped_places(self) -> NDArray[np.int64]:
        before = self._arrays.read("dropped_before")
        return self._arrays.read("offsets")[before] + np.arange(len(before))

    def _columns(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        first, last = np.searchsorted(self._dropped_places, [start, stop]).tolist()
        packed = len(self) - len(self._dropped_places)
        gaps = self._dropped_places[first:last] - start - np.arange(last - first)

        def merged(name: str) -> np.ndarray:
            dropped = self._arrays.read(name, packed + first, packed + last)
            return np.insert(self._arrays.read(name, start - first, stop - last), gaps, dropped)

        return merged("sources"), merged("indices")


class PackRanges(PairView):
    """Each pack as `(first draw, count)` in `PieceOrder`."""

    def __init__(self, arrays: Arrays) -> None:
        super().__init__(arrays.size("offsets") - 1)
        self._arrays = arrays

    def _columns(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        offsets = self._arrays.read("offsets", start, stop + 1)
        packs = np.arange(start, stop, dtype=np.int32)
        return offsets[:-1] + np.searchsorted(self._arrays.read("dropped_before"), packs, "right"), np.diff(offsets)


@dataclass
class PackingResult:
    """`packed_sample_ranges` has a `(first draw, count)` for each pack. `num_droped` is Bridge's spelling."""

    num_packed_samples: int
    num_droped: int
    packed_sample_ranges: Sequence[tuple[int, int]]
