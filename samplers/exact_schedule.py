"""The source of each draw, with every source always within one draw of its share."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from samplers.interleave import interleave
from samplers.jit import compiled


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
    by_due_date = interleave(1 / counts[present], draws, phase=1 - 1 / parts)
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
