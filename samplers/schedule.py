"""A whole run's draws as flat arrays, or those that are left of it."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from samplers.jit import compiled, tally
from samplers.mixing import bridge_draws, bridge_sources, exact_counts, exact_sources
from samplers.shuffles import fill_independent, fill_like_torch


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
        return np.array([tally(bridge_sources(self.sizes, each), len(self.sizes)) for each in self.stages], np.int64)

    def fill(self, stream: NDArray[np.int32], source: int) -> None:
        """With the source's indices, pass after pass."""
        if self.sampling[source] == "sequential":
            np.remainder(np.arange(len(stream), dtype=np.int32), self.sizes[source], out=stream)
        elif self.names or self.mixing == "exact":
            fill_independent(stream, self.sizes[source], self.seed, self.names[source] if self.names else source)
        else:
            fill_like_torch(stream, self.sizes[source], self.seed + source)


def make_schedule(mix: Mix) -> Schedule:
    """Picks the source of every draw, then hands each source's draws its stream of indices in turn.

    The streams run on from stage to stage, and a longer run starts with the draws of a shorter one.
    """
    if mix.mixing == "exact":
        counts = mix.counts()
        by_stage = [exact_sources(stage) for stage in counts]
    else:
        by_stage = [bridge_sources(mix.sizes, epochs) for epochs in mix.stages]
        counts = np.array([tally(stage, len(mix.sizes)) for stage in by_stage], np.int64)
    sources = by_stage[0] if len(by_stage) == 1 else np.concatenate(by_stage)
    del by_stage

    streams = np.empty(len(sources), np.int32)
    for source, (start, stop) in enumerate(pairwise(starts_of(counts.sum(axis=0)))):
        mix.fill(streams[start:stop], source)
    return _with_indices(sources, streams, counts)


class Served(NamedTuple):
    """How far a run has come."""

    seen: Sequence[NDArray[np.integer]]  # How often, for each sample of each source.
    stage: int
    owed: tuple[NDArray[np.uint16], NDArray[np.int32]]  # Sources without epochs, and samples to draw all the same.
    by_epochs: NDArray[np.bool_]  # Sources in which a whole epoch means every row, however often others have come.


def rest_of(mix: Mix, served: Served, left_out: Sequence[NDArray[np.bool_]], least: int) -> Schedule:
    """The draws that are still due.

    Pass p over a source leaves out the samples seen more than p times. So the unseen come first, none repeats before
    the others have caught up, and an unchanged mix goes on with the draws that it would have made anyway.

    What is still due in the stages before the present one moves into it, and on into the next if that comes to fewer
    than `least` draws.

    Draws of the samples in `left_out` make a further, last stage: they are never seen, so they would otherwise come
    first, in place of their source's other samples. They are those that a run from the start would make.
    """
    asked, (seen, stage, (owing, owed), by_epochs) = mix.counts().cumsum(axis=0), served
    counts = np.zeros((len(asked) + 1, len(mix.sizes)), np.int64)
    streams = []
    for source, size in enumerate(mix.sizes):
        stream = np.empty(asked[-1, source], np.int32)
        mix.fill(stream, source)
        lost, due = left_out[source][stream], seen[source][stream] <= np.arange(len(stream), dtype=np.int32) // size
        fitting = asked[stage:, source] - np.searchsorted(np.flatnonzero(lost), asked[stage:, source])
        ends = np.maximum(fitting - seen[source].sum(where=~left_out[source]), 0)
        if by_epochs[source]:
            ends = np.maximum(ends, np.searchsorted(np.flatnonzero(due & ~lost), asked[stage:, source] // size * size))
        rest = owed[owing == source]
        streams += [rest, stream[due & ~lost][: ends[-1]], stream[due & lost]]
        counts[stage:, source] = *np.diff(ends + len(rest), prepend=0), len(streams[-1])
    if stage + 1 < len(asked) and counts[stage].sum() < least:
        counts[stage + 1] += counts[stage]
        counts[stage] = 0
    sources = np.concatenate([exact_sources(of_stage) for of_stage in counts])
    return _with_indices(sources, np.concatenate(streams), counts)


def _with_indices(sources: NDArray[np.uint16], streams: NDArray[np.int32], counts: NDArray[np.int64]) -> Schedule:
    """Gives each draw the next index of its source. `streams` holds them source after source."""
    indices = np.empty(len(sources), np.int32)
    _deal(sources, streams, starts_of(counts.sum(axis=0)), indices)
    return Schedule(sources, indices, counts)


def undrawn(sizes: Sequence[int], stages: Sequence[Sequence[float]], mixing: str) -> list[list[int]]:
    """Each [stage, source] that asks for some epochs and gets no draw. Needs no schedule."""
    if mixing == "exact":
        none = exact_counts(sizes, stages) == 0
    else:  # Bridge starts with one draw from each source in turn.
        none = np.cumsum(np.array(stages) > 0, axis=1) > np.array([[bridge_draws(sizes, epochs)] for epochs in stages])
    return np.argwhere(none & (np.array(stages) > 0)).tolist()


def starts_of(sizes: Sequence[int] | NDArray[np.integer]) -> NDArray[np.int64]:
    """Where each part begins when parts of these sizes are joined, and then the total."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def look_up(schedule: Schedule, values: Sequence[NDArray[np.int32]]) -> NDArray[np.int32]:
    """For each draw, its sample's entry in `values`, which has one array a source."""
    result = np.empty(len(schedule.sources), np.int32)
    starts = starts_of([len(each) for each in values])
    _gather(schedule.sources, schedule.indices, np.concatenate(values), starts, result)
    return result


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
