"""What the reports ask of a plan's scheduled samples: their limits, their hashes, and stretches of the run."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from packing.plan import Draws, Settings
from samplers.splitmix import splitmix

SUPERVISED = "supervised_tokens"  # The name among a plan's costs.


def stretches(start: int, stop: int, count: int) -> list[tuple[int, int]]:
    """`[start, stop)` in `count` nearly equal parts, or in fewer if some would be empty."""
    count = min(count, stop - start)
    return list(pairwise(start + (stop - start) * part // max(count, 1) for part in range(count + 1)))


def longest_allowed(settings: Settings) -> int:
    """The longest sample that fits a pack once it is padded for `align`."""
    return settings.max_length - settings.max_length % settings.align


def over_limits(settings: Settings, draws: Draws) -> list[tuple[str, NDArray[np.bool_]]]:
    """For each limit of a pack, which samples break it alone. A sample counts against the first that it breaks."""
    tests = [("max_length", draws.lengths > settings.max_length), ("align", draws.lengths > longest_allowed(settings))]
    tests += [(name, draws.costs[name] > budget) for name, budget in settings.limits.items()]
    seen, result = np.zeros(len(draws.lengths), bool), []
    for name, over in tests:
        result.append((name, over & ~seen))
        seen |= over
    return result


def oversize(settings: Settings, draws: Draws) -> NDArray[np.bool_]:
    return np.logical_or.reduce([over for _, over in over_limits(settings, draws)])


def sample_hashes(sources: np.ndarray, indices: np.ndarray) -> NDArray[np.uint64]:
    """Sums of these tell whether two collections hold the same samples, in any order."""
    return splitmix((sources.astype(np.uint64) << np.uint64(32) | indices.astype(np.uint64)) + np.uint64(1))
