"""The source of each draw: just as Megatron-Bridge's loader picks it, or always within one draw of each share.

Either way each source has a steady beat, and the beats are merged at a cost that does not grow with their number.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from samplers.endless import score_steps
from samplers.jit import compiled

_FEW = 4


def bridge_sources(sizes: Sequence[int], epochs: Sequence[float]) -> NDArray[np.uint16]:
    weights, draws = np.multiply(epochs, sizes), bridge_draws(sizes, epochs)
    if weights.all():
        return _interleave(score_steps(weights), draws)
    present = np.flatnonzero(weights).astype(np.uint16)  # Only a continued plan switches sources off.
    return present[_interleave(score_steps(weights[present]), draws)]


def bridge_draws(sizes: Sequence[int], epochs: Sequence[float]) -> int:
    return int(compensated_sum(np.multiply(epochs, sizes).tolist()))


def compensated_sum(values: Sequence[float]) -> float:
    """Neumaier's sum, which is Python's own from 3.12 on. Bridge runs there, and the last bit can add a draw."""
    total = lost = 0.0
    for value in values:
        small, large = (total, value) if abs(total) < abs(value) else (value, total)
        total = large + small
        lost += (large - total) + small
    return total + lost


def exact_counts(sizes: Sequence[int], stages: Sequence[Sequence[float]]) -> NDArray[np.int64]:
    """Draws by [stage, source]: epochs times size, to the nearest, halves up.

    The running total is what is rounded, so stages that add up to an epoch draw every sample once.
    """
    wanted = np.cumsum(np.array(stages, dtype=np.float64), axis=0) * np.array(sizes, dtype=np.float64)
    # 100 * 0.145 is a hair under 14.5 in floats, and the user meant a half.
    totals = np.floor(wanted * (1 + 1e-14) + 0.5).astype(np.int64)
    return np.diff(totals, axis=0, prepend=0)


def exact_sources(counts: NDArray[np.int64]) -> NDArray[np.uint16]:
    """Orders `counts[i]` draws of each source i by Tijdeman's chairman assignment.

    With m sources and d = 1 / (2m - 2), draw k of a source may come once its share has reached
    k - 1 + d, and is due when the share reaches k - d. Taking the draws by due date and giving each the
    first free place that it may have meets every date, so no source strays more than 1 - d from its share.
    """
    present = np.flatnonzero(counts).astype(np.uint16)
    draws, parts = int(counts.sum()), max(2 * len(present) - 2, 2)
    by_due_date = _interleave(1 / counts[present], draws, phase=1 - 1 / parts)
    result = np.empty(draws, np.uint16)
    earliest = np.full(len(present), max(draws // parts - 1, 0), np.int64)
    _place(by_due_date, present, counts[present], earliest, np.arange(draws + 1, dtype=np.uint32), result)
    return result


@compiled
def _place(
    by_due_date: NDArray[np.uint16],
    present: NDArray[np.uint16],
    counts: NDArray[np.int64],
    earliest: NDArray[np.int64],
    next_free: NDArray[np.uint32],
    result: NDArray[np.uint16],
) -> None:
    """`earliest` is each source's first allowed place times its count, which keeps the arithmetic whole."""
    for source in by_due_date:
        place = np.uint32(earliest[source] // counts[source])
        earliest[source] += len(result)
        while next_free[place] != place:  # Union-find with path halving.
            next_free[place] = next_free[next_free[place]]
            place = next_free[place]
        next_free[place] = place + 1
        result[place] = present[source]


def _interleave(steps: NDArray[np.float64], draws: int, phase: float | None = None) -> NDArray[np.uint16]:
    """The sources of the first `draws` beats, ties going to the lower source.

    Source i beats at `(k + phase) * steps[i]` for k from 0. Without a phase it beats at 0 and then
    at running sums of its step, which round differently once a source has 2**29 beats.

    With more than a few sources, time is cut into windows of a few thousand beats. Those of a window are dealt into as
    many buckets by their time, which leaves next to nothing to sort.
    """
    result = np.empty(draws, np.uint16)
    if draws == 0:
        return result
    first_times = np.zeros(len(steps)) if phase is None else phase * steps
    if len(steps) <= _FEW:
        absent = np.full(_FEW - len(steps), np.inf)
        _scan(np.append(steps, absent), np.append(first_times, absent), phase or 0.0, result)
        return result
    per_window = max(4096, 8 * len(steps))
    room = per_window + 2 * len(steps) + 2  # Rounding adds at most a beat or two for each source.
    scratch = np.empty((2, room)), np.empty((2, room), np.uint16), np.empty(per_window + 2, np.uint32)
    span = per_window / float((1 / steps).sum())
    _merge(steps, first_times, phase or 0.0, np.zeros(len(steps), np.int64), span, *scratch, result)
    return result


@compiled
def _following(time: float, step: float, phase: float, taken: int) -> float:
    return (taken + phase) * step if phase else time + step


@compiled
def _scan(steps: NDArray[np.float64], times: NDArray[np.float64], phase: float, result: NDArray[np.uint16]) -> None:
    """Four sources, spelled out so that their times stay in registers. An absent one is never due."""
    a, b, c, d = times[0], times[1], times[2], times[3]
    taken_a = taken_b = taken_c = taken_d = 0
    for draw in range(len(result)):
        if a <= b and a <= c and a <= d:
            result[draw], taken_a, a = 0, taken_a + 1, _following(a, steps[0], phase, taken_a + 1)
        elif b <= c and b <= d:
            result[draw], taken_b, b = 1, taken_b + 1, _following(b, steps[1], phase, taken_b + 1)
        elif c <= d:
            result[draw], taken_c, c = 2, taken_c + 1, _following(c, steps[2], phase, taken_c + 1)
        else:
            result[draw], taken_d, d = 3, taken_d + 1, _following(d, steps[3], phase, taken_d + 1)


@compiled
def _merge(
    steps: NDArray[np.float64],
    next_time: NDArray[np.float64],
    phase: float,
    taken: NDArray[np.int64],
    span: float,
    times: NDArray[np.float64],
    owners: NDArray[np.uint16],
    starts: NDArray[np.uint32],
    result: NDArray[np.uint16],
) -> None:
    scale = (len(starts) - 3) / span
    done, begin = 0, 0.0
    while done < len(result):
        end = begin + span
        for bucket in range(len(starts)):
            starts[bucket] = 0
        count = 0
        for source in range(len(steps)):
            time, step, first = next_time[source], steps[source], count
            while time < end:
                times[0, count], owners[0, count] = time, source
                starts[np.uint32((time - begin) * scale) + 1] += 1
                count += 1
                time = _following(time, step, phase, taken[source] + count - first)
            next_time[source] = time
            taken[source] += count - first

        fullest, total = 0, 0
        for bucket in range(len(starts)):
            if starts[bucket] > fullest:
                fullest = starts[bucket]
            total += starts[bucket]
            starts[bucket] = total
        for beat in range(count):
            slot = np.uint32((times[0, beat] - begin) * scale)
            place = starts[slot]
            starts[slot] = place + 1
            times[1, place], owners[1, place] = times[0, beat], owners[0, beat]

        # Shell sort. It is plain insertion unless many sources of nearly equal weight crowd a bucket.
        gap = 1
        while gap * 64 < fullest:
            gap = gap * 8 + 1
        while gap > 0:
            for beat in range(gap, count):
                time, owner, at = times[1, beat], owners[1, beat], beat
                while at >= gap and (
                    times[1, at - gap] > time or (times[1, at - gap] == time and owners[1, at - gap] > owner)
                ):
                    times[1, at], owners[1, at] = times[1, at - gap], owners[1, at - gap]
                    at -= gap
                times[1, at], owners[1, at] = time, owner
            gap //= 8

        for beat in range(count if count < len(result) - done else len(result) - done):
            result[done + beat] = owners[1, beat]
        done += count
        begin = end
