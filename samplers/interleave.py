"""Merges the sources' steady beats into one order, at a cost that does not grow with their number."""

import numpy as np
from numpy.typing import NDArray

from samplers.jit import compiled

_FEW = 4


def interleave(steps: NDArray[np.float64], draws: int, phase: float | None = None) -> NDArray[np.uint16]:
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
