"""The whole run's draws as flat arrays."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samplers.bridge_schedule import bridge_draws, bridge_sources
from samplers.exact_schedule import exact_counts, exact_sources
from samplers.jit import compiled
from samplers.shuffles import fill_independent, fill_like_torch, fill_sequential


class Schedule(NamedTuple):
    sources: NDArray[np.uint16]
    indices: NDArray[np.int32]
    counts: NDArray[np.int64]  # Draws by [stage, source].


class Mix(NamedTuple):
    """All that decides a schedule."""

    sizes: Sequence[int]
    stages: Sequence[Sequence[float]]  # Epochs by [stage, source].
    sampling: Sequence[str]
    mixing: str
    seed: int
    names: Sequence[str] | None = None  # Seed the shuffles, in place of the sources' positions.

    def counts(self) -> NDArray[np.int64]:
        """Draws by [stage, source]."""
        if self.mixing == "exact":
            return exact_counts(self.sizes, self.stages)
        return _counted([bridge_sources(self.sizes, epochs) for epochs in self.stages], len(self.sizes))

    def fill(self, stream: NDArray[np.int32], source: int) -> None:
        """With the source's indices, pass after pass."""
        if self.sampling[source] == "sequential":
            fill_sequential(stream, self.sizes[source])
        elif self.names or self.mixing == "exact":
            fill_independent(stream, self.sizes[source], self.seed, self.names[source] if self.names else source)
        else:
            fill_like_torch(stream, self.sizes[source], self.seed + source)


def make_schedule(*fields: Any) -> Schedule:
    """Of `Mix(*fields)`: picks the source of every draw, then hands each source's draws its stream of indices in turn.

    The streams run on from stage to stage, and a longer run starts with the draws of a shorter one.
    """
    mix = Mix(*fields)
    if mix.mixing == "exact":
        counts = mix.counts()
        by_stage = [exact_sources(stage) for stage in counts]
    else:
        by_stage = [bridge_sources(mix.sizes, epochs) for epochs in mix.stages]
        counts = _counted(by_stage, len(mix.sizes))
    sources = by_stage[0] if len(by_stage) == 1 else np.concatenate(by_stage)
    del by_stage

    streams = np.empty(len(sources), np.int32)
    for source, (start, stop) in enumerate(pairwise(starts_of(counts.sum(axis=0)))):
        mix.fill(streams[start:stop], source)
    return dealt(sources, streams, counts)


def dealt(sources: NDArray[np.uint16], streams: NDArray[np.int32], counts: NDArray[np.int64]) -> Schedule:
    """Gives each draw the next index of its source. `streams` holds them source after source."""
    indices = np.empty(len(sources), np.int32)
    _deal(sources, streams, starts_of(counts.sum(axis=0)), indices)
    return Schedule(sources, indices, counts)


def _counted(by_stage: Sequence[NDArray[np.uint16]], sources: int) -> NDArray[np.int64]:
    counts = np.zeros((len(by_stage), sources), np.int64)
    for stage, tally in zip(by_stage, counts, strict=True):
        _count(stage, tally)
    return counts


def undrawn(sizes: Sequence[int], stages: Sequence[Sequence[float]], mixing: str) -> list[list[int]]:
    """Each [stage, source] that asks for some epochs and gets no draw. Needs no schedule."""
    if mixing == "exact":
        none = exact_counts(sizes, stages) == 0
    else:  # Bridge starts with one draw from each source in turn.
        none = np.cumsum(np.array(stages) > 0, axis=1) > np.array([[bridge_draws(sizes, epochs)] for epochs in stages])
    return np.argwhere(none & (np.array(stages) > 0)).tolist()


def starts_of(sizes: Sequence[int] | NDArray[np.int64]) -> NDArray[np.int64]:
    """Where each part begins when parts of these sizes are joined, and then the total."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def look_up(schedule: Schedule, values: Sequence[NDArray[np.int32]]) -> NDArray[np.int32]:
    """For each draw, its sample's entry in `values`, which has one array a source."""
    result = np.empty(len(schedule.sources), np.int32)
    starts = starts_of([len(each) for each in values])
    _gather(schedule.sources, schedule.indices, np.concatenate(values), starts, result)
    return result


@compiled
def _count(sources: NDArray[np.uint16], tally: NDArray[np.int64]) -> None:
    for source in sources:
        tally[source] += 1


@compiled
def _deal(
    sources: NDArray[np.uint16], streams: NDArray[np.int32], cursors: NDArray[np.int64], indices: NDArray[np.int32]
) -> None:
    for draw in range(len(sources)):
        indices[draw] = streams[np.uint64(cursors[sources[draw]])]
        cursors[sources[draw]] += 1


@compiled
def _gather(
    sources: NDArray[np.uint16],
    indices: NDArray[np.int32],
    joined: NDArray[np.int32],
    starts: NDArray[np.int64],
    result: NDArray[np.int32],
) -> None:
    for draw in range(len(sources)):
        result[draw] = joined[np.uint64(starts[sources[draw]] + indices[draw])]
