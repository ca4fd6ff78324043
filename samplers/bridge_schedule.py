"""The source of each draw, exactly as Megatron-Bridge's loader picks it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from samplers.interleave import interleave
from samplers.weighted import score_steps


def bridge_sources(sizes: Sequence[int], epochs: Sequence[float]) -> NDArray[np.uint16]:
    weights, draws = np.multiply(epochs, sizes), bridge_draws(sizes, epochs)
    if weights.all():
        return interleave(score_steps(weights), draws)
    present = np.flatnonzero(weights).astype(np.uint16)  # Only a continued plan switches sources off.
    return present[interleave(score_steps(weights[present]), draws)]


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
