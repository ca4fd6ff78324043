"""Megatron-Bridge's three samplers: endless streams of draws, which can be saved and resumed."""

import heapq
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from samplers.checks import check_per_source, check_positive, check_whole


class EndlessSampler(Iterator[int]):
    """An endless stream of numbers below `size`. `data_idx` counts the draws so far."""

    def __init__(self, size: int) -> None:
        self.size = check_whole("size", size)
        self.data_idx = 0

    @abstractmethod
    def get(self) -> int:
        """The next draw, without taking it."""

    def update(self) -> None:
        """Moves on by one draw."""
        self.data_idx += 1

    def __next__(self) -> int:
        draw = self.get()
        self.update()
        return draw

    def state_dict(self) -> dict[str, object]:
        return {"size": self.size, "data_idx": self.data_idx}

    def load_state_dict(self, state_dict: Mapping[str, object]) -> None:
        if state_dict.get("size", self.size) != self.size:
            raise ValueError(
                f"the state was saved by a sampler of size {state_dict['size']}, and this one has size {self.size}; "
                "resume on the same data."
            )
        self.data_idx = check_whole("the state's data_idx", state_dict.get("data_idx"), low=0, high=2**63 - 1)


def torch_permutation(size: int, seed: int) -> NDArray[np.int32]:
    import torch

    generator = torch.Generator().manual_seed(seed)
    return torch.randperm(size, generator=generator, dtype=torch.int32, device="cpu").numpy()


class LoopedSequentialSampler(EndlessSampler):
    """Counts from 0 to `size - 1` and starts over."""

    def get(self) -> int:
        return self.data_idx % self.size

    def state_dict(self) -> dict[str, object]:
        return {"data_idx": self.data_idx}


class LoopedShuffleSampler(EndlessSampler):
    """Pass e is `torch.randperm(size)` seeded with `base_seed + e`, or always with `base_seed` on request."""

    def __init__(self, size: int, base_seed: int = 1234, same_order_for_each_epoch: bool = False) -> None:
        super().__init__(size)
        self.base_seed = base_seed
        self.same_order_for_each_epoch = same_order_for_each_epoch
        self._order_seed = base_seed
        self._order = torch_permutation(self.size, base_seed)

    def get(self) -> int:
        passes_done, place = divmod(self.data_idx, self.size)
        seed = self.base_seed if self.same_order_for_each_epoch else self.base_seed + passes_done
        if seed != self._order_seed:
            self._order_seed, self._order = seed, torch_permutation(self.size, seed)
        return int(self._order[place])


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

    def state_dict(self) -> dict[str, object]:
        import torch

        rng_state = torch.Generator().manual_seed(self.base_seed).get_state().tolist()
        return super().state_dict() | {"counts": [float(count) for count in self._counts], "rng_state": rng_state}

    def load_state_dict(self, state_dict: Mapping[str, object]) -> None:
        super().load_state_dict(state_dict)
        saved = state_dict.get("counts")
        entries = [0] * self.size if saved is None else check_per_source("the state's counts", saved, self.size)
        counts = [check_whole(f"the state's counts[{i}]", each, low=0, high=2**53) for i, each in enumerate(entries)]
        self._restart(counts)
