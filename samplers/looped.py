"""Samplers that pass over one source again and again."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from samplers.base import EndlessSampler


def torch_permutation(size: int, seed: int) -> NDArray[np.int32]:
    import torch

    generator = torch.Generator().manual_seed(seed)
    return torch.randperm(size, generator=generator, dtype=torch.int32, device="cpu").numpy()


class LoopedSequentialSampler(EndlessSampler):
    """Counts from 0 to `size - 1` and starts over."""

    def get(self) -> int:
        return self.data_idx % self.size

    def state_dict(self) -> dict[str, Any]:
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
