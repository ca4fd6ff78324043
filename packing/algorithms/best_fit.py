"""Best-fit decreasing on the histogram: longest first, each into the fullest pack that has room.

Packs with the same contents are one group and are filled together, so the work follows the number of distinct
sizes. Groups too full for the current size wait in a heap. As sizes fall they leave it roomiest first, each fuller
than all that left before, so the groups with room form a stack whose top is always the best fit.
"""

import numpy as np

from packing.algorithms.histogram import Histogram, Patterns, histogram, histogram_bound
from packing.algorithms.problem import Counts, Groups, Ints, Problem
from packing.algorithms.unsorting import unsorted
from samplers.jit import compiled
from samplers.schedule import starts_of

# A group: its free room, samples in each pack, number of packs and latest step.
_ROOM, _HELD, _PACKS, _STEP = range(4)
# A step adds copies of a size to an earlier step. Step -1 is the empty pack, and -2 - i is started pattern i.
_EARLIER, _SIZE, _COPIES = range(3)


def best_fit(problem: Problem) -> Groups:
    counted = histogram(problem.sizes, problem.capacity)
    bound = histogram_bound(counted, problem.capacity, problem.max_samples)
    return unsorted(problem, counted, completed(Patterns.none(), counted, problem.capacity, problem.max_samples), bound)


def completed(started: Patterns, counted: Histogram, capacity: int, max_samples: int) -> Patterns:
    """Adds the rest of the histogram to the packs already started, and to as many new ones as it takes."""
    left = started.left_of(counted)
    if not len(left.sizes):
        return started
    first = len(started.uses)
    most_groups = first + min(3 * len(left.sizes), 2 * left.samples)
    most_steps = min(2 * most_groups, left.samples)
    spread_empty = max_samples >= counted.samples
    count = -1
    while count < 0:
        groups, steps = np.empty((most_groups + 2, 4), np.int32), np.empty((most_steps + 2, 3), np.int32)
        groups[:first] = np.column_stack((capacity - started.loads, started.held, started.uses, -2 - np.arange(first)))
        queue = np.empty(len(groups), np.int64)
        count = _place(left.sizes, left.counts, capacity, max_samples, spread_empty, groups, first, steps, queue)
        most_steps *= 4
    offsets = starts_of(groups[:count, _HELD])
    sizes = np.empty(offsets[-1], np.int32)
    _spell_out(groups, steps, started.sizes, started.offsets, sizes, offsets)
    return Patterns(sizes, offsets, groups[:count, _PACKS].astype(np.int64))


@compiled
def _place(
    sizes: Ints,
    counts: Ints,
    capacity: int,
    max_samples: int,
    spread_empty: bool,
    groups: Counts,
    group_count: int,
    steps: Counts,
    queue: Ints,
) -> int:
    """Returns the number of groups, or -1 if `steps` is too short. The heap and the stack share `queue`."""
    waiting, top, step_count, packs = 0, len(queue), 0, 0
    for group in range(group_count):
        packs += groups[group, _PACKS]
        if groups[group, _HELD] < max_samples:
            _push(queue, waiting, groups[group, _ROOM] << 32 | group)
            waiting += 1
    for row in range(len(sizes) - 1, -1, -1):
        size, left = sizes[row], counts[row]
        while waiting and queue[0] >> 32 >= size:
            waiting -= 1
            group = _pop(queue, waiting) & 0xFFFFFFFF
            top -= 1
            queue[top] = group
        # Empty samples fit anywhere, and would otherwise all land in one pack.
        most = left // max(packs, 1) + 1 if size == 0 and spread_empty else left
        while left:
            if step_count == len(steps):
                return -1
            opens = top == len(queue)
            if opens:
                room, held, available, step = capacity, 0, left, -1
            else:
                group = queue[top]
                room, held = groups[group, _ROOM], groups[group, _HELD]
                available, step = groups[group, _PACKS], groups[group, _STEP]
            copies = min(room // size if size else most, min(max_samples - held, left))
            filled = min(available, left // copies)
            if opens or filled < available:
                if not opens:
                    groups[group, _PACKS] -= filled
                group = group_count
                group_count += 1
                packs += filled * opens
            else:
                top += 1
            left -= filled * copies
            room -= copies * size
            steps[step_count, _EARLIER], steps[step_count, _SIZE], steps[step_count, _COPIES] = step, size, copies
            groups[group, _ROOM], groups[group, _HELD] = room, held + copies
            groups[group, _PACKS], groups[group, _STEP] = filled, step_count
            step_count += 1
            if held + copies < max_samples and room >= sizes[0]:
                if row and room >= sizes[row - 1] and not left and not (waiting and queue[0] >> 32 > room):
                    top -= 1  # Still the best fit for the next size.
                    queue[top] = group
                else:
                    _push(queue, waiting, room << 32 | group)
                    waiting += 1
    return group_count


@compiled
def _push(heap: Ints, at: int, key: int) -> None:
    while at and heap[(at - 1) >> 1] < key:
        heap[at] = heap[(at - 1) >> 1]
        at = (at - 1) >> 1
    heap[at] = key


@compiled
def _pop(heap: Ints, last: int) -> int:
    largest, at = heap[0], 0
    while 2 * at + 1 < last:
        child = 2 * at + 1
        child += heap[np.uint64(child + 1)] > heap[np.uint64(child)]
        heap[np.uint64(at)] = heap[np.uint64(child)]
        at = child
    if at != last:
        _push(heap, at, heap[last])
    return largest


@compiled
def _spell_out(
    groups: Counts,
    steps: Counts,
    started_sizes: Counts,
    started_offsets: Ints,
    sizes: Counts,
    offsets: Ints,
) -> None:
    for group in range(len(offsets) - 1):
        end, step = offsets[group + 1], groups[group, _STEP]
        while step >= 0:
            for _ in range(steps[step, _COPIES]):
                end -= 1
                sizes[end] = steps[step, _SIZE]
            step = steps[step, _EARLIER]
        for place in range(end - offsets[group]):
            sizes[offsets[group] + place] = started_sizes[started_offsets[-2 - step] + place]
