"""Each source's own stream of shuffled indices, pass after pass."""

import hashlib
import json

import numpy as np
from numpy.typing import NDArray

from samplers.endless import torch_permutation
from samplers.jit import compiled
from samplers.splitmix import splitmix

# From this size on torch.randperm switches to another algorithm, which we leave to torch.
_TORCH_LARGE_SIZE = (2**32 - 1) // 20
_BLOCK, _LAG = 624, 397  # The Mersenne Twister's words, and how far ahead it looks.
_splitmix = compiled(splitmix)


def fill_like_torch(stream: NDArray[np.int32], size: int, seed: int) -> None:
    """Pass e equals `torch.randperm(size)` seeded with `seed + e`; ours is quicker and needs no torch."""
    if size < _TORCH_LARGE_SIZE:
        _fill(stream, size, seed, like_torch=True)
        return
    for passes_done, start in enumerate(range(0, len(stream), size)):
        stream[start : start + size] = torch_permutation(size, seed + passes_done)[: len(stream) - start]


def fill_independent(stream: NDArray[np.int32], size: int, seed: int, source: int | str) -> None:
    """Every (seed, source, pass) has an order of its own. A source is its place in the list, or its name."""
    key = hashlib.sha256(f"{seed} {json.dumps(source)}".encode()).digest()[:8]
    _fill(stream, size, int.from_bytes(key, "little"), like_torch=False)


def _fill(stream: NDArray[np.int32], size: int, seed: int, like_torch: bool) -> None:
    # Whole passes are shuffled where they lie. A last, partial one needs the whole source beside it.
    scratch = np.empty(size if len(stream) % size else 0, np.int32)
    _shuffle_passes(stream, size, np.uint64(seed), like_torch, scratch, np.empty((2, _BLOCK), np.uint32))


@compiled
def _shuffle_passes(
    stream: NDArray[np.int32],
    size: int,
    seed: np.uint64,
    like_torch: bool,
    scratch: NDArray[np.int32],
    words: NDArray[np.uint32],
) -> None:
    """Fisher-Yates from the front, so a partial pass is the start of the whole one and stops early."""
    state, jumps = words[0], words[1]
    for start in range(0, len(stream), size):
        whole = start + size <= len(stream)
        order = stream[start : start + size] if whole else scratch
        needed = size if whole else len(stream) - start
        for i in range(size):
            order[i] = i
        pass_seed = seed + np.uint64(start // size)
        if like_torch:
            _seed_twister(state, pass_seed)
        # Jumps are drawn a block ahead of their swaps, which lets the cache misses of a large source overlap.
        for first in range(0, needed, _BLOCK):
            count = _BLOCK if first + _BLOCK < needed else needed - first
            if like_torch:
                _twister_jumps(state, size - first, count, jumps)
            else:
                _splitmix_jumps(pass_seed, size - first, count, jumps)
            for k in range(count):
                here = np.uint64(first + k)
                there = here + jumps[k]
                order[here], order[there] = order[there], order[here]
        if not whole:
            for i in range(needed):
                stream[start + i] = order[i]


@compiled
def _seed_twister(state: NDArray[np.uint32], seed: np.uint64) -> None:
    word = np.uint32(seed)
    for i in range(_BLOCK):
        state[i] = word
        word = np.uint32(1812433253 * (word ^ (word >> 30)) + i + 1)


@compiled
def _twister_jumps(state: NDArray[np.uint32], left: int, count: int, jumps: NDArray[np.uint32]) -> None:
    """The next outputs of MT19937, each modulo the number of samples still to place. The loops vectorise."""
    for i in range(_BLOCK - _LAG):
        state[i] = _twist(state[i], state[i + 1], state[i + _LAG])
    for i in range(_LAG - 1):
        state[i + _BLOCK - _LAG] = _twist(state[i + _BLOCK - _LAG], state[i + _BLOCK - _LAG + 1], state[i])
    state[_BLOCK - 1] = _twist(state[_BLOCK - 1], state[0], state[_LAG - 1])
    for i in range(count):
        word = state[i] ^ (state[i] >> 11)
        word ^= (word << 7) & 0x9D2C5680
        word ^= (word << 15) & 0xEFC60000
        # The remainder is exact in float64 at this size, and much quicker.
        value, modulus = np.float64(np.uint32(word ^ (word >> 18))), np.float64(np.int32(left - i))
        jumps[i] = np.int32(value - np.floor(value / modulus) * modulus)


@compiled
def _twist(word: np.uint32, following: np.uint32, lagged: np.uint32) -> np.uint32:
    mixed = (word & 0x80000000) | (following & 0x7FFFFFFF)
    return np.uint32(lagged ^ (mixed >> 1) ^ ((mixed & 1) * 0x9908B0DF))


@compiled
def _splitmix_jumps(seed: np.uint64, left: int, count: int, jumps: NDArray[np.uint32]) -> None:
    key = _splitmix(seed)
    for i in range(count):
        fraction = np.int64(_splitmix(key + np.uint64(left - i)) >> np.uint64(12)) * 2.0**-52
        jumps[i] = np.int64(fraction * (left - i))
