"""What `steady` adds to the search: it counts how far each source is ahead of the schedule.

Draw t of the schedule is a turn of its source, which any of the source's samples may take. A source that is too far
ahead is refused, and while one is too far behind, so is every source that is not behind.

Only invited samples are in the pool's list by age. A little before each turn the source's oldest sample is invited,
unless one was taken uninvited for its size. So the list has the scheduled mix, however the pool has been picked over.

Compiled into `lookahead.py`.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from packing.algorithms.problem import Counts, Ints
from samplers.jit import compiled, inlined, signed, tally

INVITED_AHEAD = 16
_PACKS_AHEAD, _LEAST_AHEAD = 3, 8  # The most that a source may lead: so many packs' samples, or so many samples.
# What a source gains at the start of a run it lacks at the end. So its leeway starts at one sample, and grows by one
# for every `_RAMP` of its samples from the nearer end. Short samples fill gaps, so their sources have a head start.
_RAMP, _HEAD_START = 256, 192
_RARE, _RARE_IN_WINDOW = 256, 16  # A rare source has at most one draw in so many, and so many in a window.
_WAITING, _INVITED, _SERVED = 0, 1, 2
# Columns of `Turns.of_source`.
_LEAD, _LEEWAY, _LATE, _DONE, _DRAWS, _UNINVITED, _NEXT_INVITED, _OLDEST, _START = range(9)


class Turns(NamedTuple):
    sources: NDArray[np.uint16]
    following: Counts  # For each draw, the next of its source.
    states: NDArray[np.uint8]
    of_source: Counts
    late: Counts  # One number: how many sources are too far behind.
    most_leeway: int


def with_rare_ones_joined(sources: NDArray[np.uint16], window: int) -> NDArray[np.uint16]:
    """Sources so rare that the window alone keeps each near its share take their turns as one.

    Taken singly, each would hold a lead for hundreds of draws, and together they would use up the others' leeway.
    """
    draws = tally(sources, int(sources.max()) + 1)
    rare = draws <= min(len(sources) // _RARE, len(sources) * _RARE_IN_WINDOW // max(window, 1))
    if np.count_nonzero(draws[rare]) < 2:
        return sources
    return np.where(rare, rare.argmax(), np.arange(len(draws))).astype(np.uint16)[sources]


def first_turns(sources: NDArray[np.uint16], sizes: NDArray[np.uint32], mean: int, samples_a_pack: int) -> Turns:
    following, of_source = np.empty(len(sources), np.int32), np.zeros((int(sources.max()) + 1, 9), np.int32)
    totals = np.zeros(len(of_source), np.int64)
    _link(sources, sizes, following, of_source, totals)
    of_source[totals < of_source[:, _DRAWS].astype(np.int64) * mean, _START] = _HEAD_START
    of_source[:, _LEEWAY], of_source[:, _NEXT_INVITED] = 1, of_source[:, _OLDEST]
    of_source[sources[0], _LEAD] = -1
    most_leeway = max(_PACKS_AHEAD * samples_a_pack, _LEAST_AHEAD)
    states = np.zeros(len(sources) + 1, np.uint8)
    return Turns(sources, following, states, of_source, np.zeros(1, np.int32), most_leeway)


@compiled
def _link(
    sources: NDArray[np.uint16], sizes: NDArray[np.uint32], following: Counts, of_source: Counts, totals: Ints
) -> None:
    for draw in range(len(sources) - 1, -1, -1):
        following[draw], of_source[sources[draw], _OLDEST] = of_source[sources[draw], _OLDEST], draw
        of_source[sources[draw], _DRAWS] += 1
        totals[sources[draw]] += sizes[draw] if sizes[draw] < 2**31 else 0  # Or else it is oversize.


@inlined
def is_ahead(turns: Turns, sample: np.uint32) -> bool:
    source = turns.sources[sample]
    return turns.of_source[source, _LEAD] >= (0 if turns.late[0] else turns.of_source[source, _LEEWAY])


@inlined
def is_due(turns: Turns, sample: np.uint32) -> bool:
    return turns.of_source[turns.sources[sample], _LEAD] < 0


@inlined
def leads(turns: Turns, sample: np.uint32) -> bool:
    return turns.of_source[turns.sources[sample], _LEAD] > 0


@inlined
def first_unserved(turns: Turns, start: int) -> int:
    while turns.states[np.uint32(start)] == _SERVED:
        start += 1
    return start


@inlined
def elder_of(turns: Turns, sample: np.uint32) -> int:
    """The oldest unserved sample of this one's source, or -1 if this one is invited, and so among the oldest."""
    if turns.states[sample] == _INVITED:
        return -1
    source = turns.sources[sample]
    oldest = np.uint32(turns.of_source[source, _OLDEST])
    while turns.states[oldest] == _SERVED:
        oldest = np.uint32(turns.following[oldest])
    turns.of_source[source, _OLDEST] = oldest
    return signed(oldest)


@inlined
def invite(turns: Turns, turn: int) -> int:
    """The sample that is invited for this turn, or -1."""
    source = turns.sources[np.uint32(turn)]
    if turns.of_source[source, _UNINVITED]:
        turns.of_source[source, _UNINVITED] -= 1
        return -1
    sample = np.uint32(turns.of_source[source, _NEXT_INVITED])
    while turns.states[sample] != _WAITING:
        sample = np.uint32(turns.following[sample])
    turns.states[sample], turns.of_source[source, _NEXT_INVITED] = _INVITED, turns.following[sample]
    return signed(sample)


@inlined
def take(turns: Turns, sample: np.uint32, turn: int) -> None:
    """Serves the sample in this turn, and begins the next."""
    source = turns.sources[sample]
    turns.of_source[source, _UNINVITED] += turns.states[sample] == _WAITING
    turns.states[sample] = _SERVED
    turns.of_source[source, _DONE] += 1
    done = turns.of_source[source, _DONE]
    from_end = min(done, turns.of_source[source, _DRAWS] - done)
    turns.of_source[source, _LEEWAY] = min(1 + (from_end + turns.of_source[source, _START]) // _RAMP, turns.most_leeway)
    _move(turns, source, 1)
    if turn + 1 < len(turns.sources):
        _move(turns, turns.sources[np.uint32(turn + 1)], -1)


@inlined
def _move(turns: Turns, source: np.uint16, step: int) -> None:
    turns.of_source[source, _LEAD] += step
    late = -turns.of_source[source, _LEAD] > turns.of_source[source, _LEEWAY] + 1
    turns.late[0] += late - turns.of_source[source, _LATE]
    turns.of_source[source, _LATE] = late
