"""Walks a plan a few thousand samples at a time, so that memory does not grow with the plan."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from packing.plan.prefixes import TOKENS

if TYPE_CHECKING:
    from packing.plan.plan import PackPlan

SAMPLES_AT_ONCE = 1 << 16  # Few enough that numpy's temporaries stay in the processor's cache.


@dataclass(frozen=True)
class Draws:
    """Some of a plan's samples, column by column."""

    sources: NDArray[np.intp]
    indices: NDArray[np.int32]
    lengths: NDArray[np.int32]
    costs: dict[str, NDArray[np.int32]]

    @property
    def tokens(self) -> NDArray[np.int32]:
        """As `PackPlan.tokens`."""
        return self.costs.get(TOKENS, self.lengths)

    def by_source(self, count: int, values: np.ndarray | None = None) -> NDArray[np.int64]:
        """For each of `count` sources, its samples here, or the sum of their `values`."""
        return np.bincount(self.sources, values, minlength=count).astype(np.int64, copy=False)


class Chunk:
    """The packs `[start, stop)`."""

    def __init__(self, plan: "PackPlan", start: int, stop: int) -> None:
        self.plan, self.start, self.stop = plan, start, stop
        offsets = plan.pack_offsets(start, stop)
        self.offsets = offsets - offsets[0]

    @cached_property
    def draws(self) -> Draws:
        samples = self.plan.samples(self.start, self.stop)
        return Draws(samples.sources.astype(np.intp), samples.indices, samples.lengths, samples.costs)

    @cached_property
    def sizes(self) -> NDArray[np.int32]:
        """The samples in each pack."""
        return np.diff(self.offsets)

    def by_pack(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.offsets[:-1], dtype=np.result_type(values, np.uint32))

    def pack_of(self, places: np.ndarray) -> NDArray[np.intp]:
        """The number in the plan of the pack that holds each of these samples of the chunk."""
        return self.start + np.searchsorted(self.offsets, places, "right") - 1


def chunks(plan: "PackPlan", start: int = 0, stop: int | None = None, multiple: int = 1) -> Iterator[Chunk]:
    """Covers the packs `[start, stop)`. Every chunk but the last holds a multiple of `multiple` packs."""
    stop = len(plan) if stop is None else stop
    # Once it has freed a large block, glibc keeps smaller ones for reuse. Without this, every temporary is paged in
    # anew, which takes longer than all the counting.
    np.empty(256 * SAMPLES_AT_ONCE, np.uint8)
    while start < stop:
        offsets = plan.pack_offsets(start, min(start + SAMPLES_AT_ONCE, stop))
        reach = np.int32(min(int(offsets[0]) + SAMPLES_AT_ONCE, int(offsets[-1])))
        fitting = int(offsets.searchsorted(reach, "right")) - 1
        end = min(start + max(fitting // multiple, 1) * multiple, stop)
        yield Chunk(plan, start, end)
        start = end


def dropped_draws(plan: "PackPlan") -> Iterator[Draws]:
    dropped = plan.dropped
    sources, indices, lengths, costs = dropped.sources, dropped.indices, dropped.lengths, dropped.costs
    for start in range(0, len(dropped), SAMPLES_AT_ONCE):
        part = slice(start, start + SAMPLES_AT_ONCE)
        of_part = {name: values[part] for name, values in costs.items()}
        yield Draws(sources[part].astype(np.intp), indices[part], lengths[part], of_part)


def all_draws(plan: "PackPlan") -> Iterator[Draws]:
    yield from (chunk.draws for chunk in chunks(plan))
    yield from dropped_draws(plan)
