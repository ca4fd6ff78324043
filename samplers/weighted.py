"""The sampler that picks the source of each draw."""

import heapq
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samplers.base import EndlessSampler
from samplers.checks import check_per_source, check_positive, check_whole


def score_steps(weights: Iterable[float]) -> NDArray[np.float64]:
    """What a draw adds to its source's score. The quotient is taken in float32: its rounding decides the order."""
    with np.errstate(over="ignore", divide="ignore"):
        return (np.float32(1) / np.array(weights, dtype=np.float32)).astype(np.float64)


class WeightedRandomSampler(EndlessSampler):
    """Draws sources in proportion to `weights`. Despite the name, nothing is random.

    Every source has a score from 0. The lowest is drawn, ties going to the lower index, and its
    score grows by `1 / weight`. `base_seed` only fills the `rng_state` entry of the state dict.
    """

    def __init__(self, size: int, base_seed: int = 1234, weights: Iterable[float] | None = None) -> None:
        super().__init__(size)
        self.base_seed = base_seed
        given = [1.0] * self.size if weights is None else check_per_source("weights", weights, self.size)
        self._steps = score_steps([check_positive(f"weights[{i}]", each) for i, each in enumerate(given)]).tolist()
        self._restart([0] * self.size)

    def _restart(self, counts: list[int]) -> None:
        self._counts = counts
        self._queue = sorted((count * self._steps[i] if count else 0.0, i) for i, count in enumerate(counts))

    def get(self) -> int:
        return self._queue[0][1]

    def update(self) -> None:
        score, source = self._queue[0]
        heapq.heapreplace(self._queue, (score + self._steps[source], source))
        self._counts[source] += 1
        super().update()

    def state_dict(self) -> dict[str, Any]:
        import torch

        rng_state = torch.Generator().manual_seed(self.base_seed).get_state().tolist()
        return super().state_dict() | {"counts": [float(count) for count in self._counts], "rng_state": rng_state}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        saved = state_dict.get("counts")
        entries = [0] * self.size if saved is None else check_per_source("the state's counts", saved, self.size)
        counts = [check_whole(f"the state's counts[{i}]", each, low=0, high=2**53) for i, each in enumerate(entries)]
        self._restart(counts)
