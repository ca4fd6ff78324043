"""Numbers of packs that no packing can go below."""

import numpy as np

from packing.algorithms.histogram import Histogram, histogram
from packing.algorithms.problem import Problem


def lower_bound(problem: Problem) -> int:
    """The strongest bound that any one limit gives, plus the packs of oversize samples."""
    dimensions = [(problem.sizes, problem.capacity)]
    if len(problem.budgets):
        fits = ~problem.oversize()
        dimensions += zip(problem.costs, problem.budgets.tolist(), strict=True)
        dimensions = [(sizes[fits], capacity) for sizes, capacity in dimensions]
    bound = 0
    for sizes, capacity in dimensions:
        counted = histogram(sizes, capacity)
        bound = max(bound, histogram_bound(counted, capacity, problem.max_samples))
    return bound + (len(problem.sizes) - counted.samples if problem.extend else 0)


def histogram_bound(counted: Histogram, capacity: int, max_samples: int) -> int:
    """The better of two bounds, each tried with every size as the threshold below which samples are ignored.

    By room (Martello and Toth's L2): a sample that leaves less than the threshold beside it uses up its pack, and
    no two samples above half the capacity share one. By number: a pack holds no more samples than the smallest
    ones that fit together, nor more than `max_samples`.
    """
    sizes, counts = counted.sizes, counted.counts
    if not len(sizes):
        return 0
    samples_below = np.concatenate(([0], np.cumsum(counts)))
    room_below = np.concatenate(([0], np.cumsum(sizes * counts)))
    samples = int(samples_below[-1])
    small = int(np.searchsorted(sizes, capacity // 2, side="right"))
    bound = samples - int(samples_below[small])
    if not small:
        return bound

    alone = np.searchsorted(sizes, capacity - sizes[:small], side="right")
    shared_room = room_below[alone] - room_below[:small]
    by_room = samples - samples_below[alone] - (-shared_room // max(capacity, 1))

    reach = room_below[:small] + capacity
    last = np.minimum(np.searchsorted(room_below, reach, side="right"), len(sizes)) - 1
    of_last = np.minimum((reach - room_below[last]) // np.maximum(sizes[last], 1), counts[last])
    of_last[sizes[last] == 0] = counts[0]
    most = np.minimum(samples_below[last] - samples_below[:small] + of_last, max_samples)
    by_number = -((samples_below[:small] - samples) // most)
    return max(bound, int(by_room.max()), int(by_number.max()))
