"""The rest of a run of which some draws have been served."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from samplers.exact_schedule import exact_sources
from samplers.schedule import Mix, Schedule, dealt


def rest_of(
    mix: Mix, seen: Sequence[NDArray[np.integer]], stage: int, left_out: Sequence[NDArray[np.bool_]], least: int
) -> Schedule:
    """The draws that are still due, given how often each sample has been `seen`.

    Pass p over a source leaves out the samples seen more than p times. So the unseen come first, none repeats before
    the others have caught up, and an unchanged mix goes on with the draws that it would have made anyway.

    What is still due in the stages before `stage` moves into it, and on into the next if that comes to fewer than
    `least` draws.

    Draws of the samples in `left_out` make a further, last stage: they are never seen, so they would otherwise come
    first, in place of their source's other samples. They are those that a run from the start would make.
    """
    asked = mix.counts().cumsum(axis=0)
    counts = np.zeros((len(asked) + 1, len(mix.sizes)), np.int64)
    streams = []
    for source, size in enumerate(mix.sizes):
        stream = np.empty(asked[-1, source], np.int32)
        mix.fill(stream, source)
        lost, due = left_out[source][stream], seen[source][stream] <= np.arange(len(stream), dtype=np.int32) // size
        fitting = asked[stage:, source] - np.searchsorted(np.flatnonzero(lost), asked[stage:, source])
        ends = np.maximum(fitting - seen[source].sum(where=~left_out[source]), 0)
        streams += [stream[due & ~lost][: ends[-1]], stream[due & lost]]
        counts[stage:, source] = *np.diff(ends, prepend=0), len(streams[-1])
    if stage + 1 < len(asked) and counts[stage].sum() < least:
        counts[stage + 1] += counts[stage]
        counts[stage] = 0
    sources = np.concatenate([exact_sources(of_stage) for of_stage in counts])
    return dealt(sources, np.concatenate(streams), counts)
