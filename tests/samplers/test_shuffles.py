from itertools import islice

import numpy as np
import pytest
import torch

from samplers import LoopedShuffleSampler, shuffles


@pytest.mark.parametrize("size", [1, 2, 7, 623, 624, 625, 1249, 50_000])
@pytest.mark.parametrize("seed", [0, 1234, 2**32 - 1, 2**62 + 5])
def test_the_compiled_shuffle_equals_torchs(size, seed):
    stream = np.empty(size * 2 + size // 3, np.int32)
    shuffles.fill_like_torch(stream, size, seed)
    passes = [torch.randperm(size, generator=torch.Generator().manual_seed(seed + e)) for e in range(3)]
    assert stream.tolist() == torch.cat(passes)[: len(stream)].tolist()


def test_very_large_sources_are_shuffled_by_torch(monkeypatch):
    monkeypatch.setattr(shuffles, "_TORCH_LARGE_SIZE", 5)
    stream = np.empty(17, np.int32)
    shuffles.fill_like_torch(stream, 7, 3)
    assert stream.tolist() == list(islice(LoopedShuffleSampler(7, 3), 17))
