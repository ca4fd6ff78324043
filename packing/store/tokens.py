"""A store's ids and loss masks, be they in its own columns or in Megatron's files."""

import contextlib
import hashlib
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from packing.core.cache import cache_folder, one_at_a_time, remember
from packing.core.progress import progress_bar
from packing.store.columns import running_sum
from packing.store.folder import StoreFolder
from packing.store.manifest import Serving
from packing.store.megatron import open_pairs
from samplers.splitmix import splitmix

Tokens = tuple[NDArray[np.int64], NDArray[np.bool_]]


class OwnTokens:
    def __init__(self, folder: StoreFolder) -> None:
        self._folder = folder

    def one(self, index: int, start: int = 0, stop: int | None = None) -> Tokens:
        first, end = self._folder.read("token_offsets", index, index + 2).tolist()
        return self._between(min(first + start, end), end if stop is None else min(first + stop, end))

    def joined(self, first: int, stop: int) -> Tokens:
        """Of the samples `[first, stop)`."""
        return self._between(*self._folder.read("token_offsets", first, stop + 1)[[0, -1]].tolist())

    def many(self, indices: list[int]) -> list[dict[str, np.ndarray]]:
        """Widening and unpacking once for all the samples takes a third of the time."""
        folder, rows = self._folder, np.array(indices)
        offsets = folder.covering("token_offsets", ((index, index + 2) for index in indices))
        spans = list(zip(offsets[rows].tolist(), offsets[rows + 1].tolist(), strict=True))
        bit_spans = [(start >> 3, (end + 7) >> 3) for start, end in spans]
        tokens, bits = folder.covering("tokens", spans), folder.covering("loss_bits", bit_spans).data
        view = tokens.data
        ids = np.frombuffer(b"".join([view[a:b] for a, b in spans]), tokens.dtype).astype(np.int64)
        flags = np.unpackbits(np.frombuffer(b"".join([bits[a:b] for a, b in bit_spans]), np.uint8)).view(bool)
        samples, token, bit = [], 0, 0
        for start, end in spans:
            origin = bit - (start & ~7)
            following = token + end - start
            samples.append({"input_ids": ids[token:following], "loss_mask": flags[origin + start : origin + end]})
            token, bit = following, origin + ((end + 7) & ~7)
        return samples

    def _between(self, start: int, end: int) -> Tokens:
        bits = np.unpackbits(self._folder.read("loss_bits", start >> 3, (end + 7) >> 3))
        ids = self._folder.read("tokens", start, end).astype(np.int64)
        return ids, bits[start & 7 : end - (start & ~7)].view(bool)


class MegatronTokens:
    def __init__(self, serving: Serving, digest: str) -> None:
        self._files = open_pairs(serving, digest)

    def one(self, index: int, start: int = 0, stop: int | None = None) -> Tokens:
        ids = self._files.ids(index, start, stop)
        return ids, np.ones(len(ids), bool)

    def joined(self, first: int, stop: int) -> Tokens:
        ids = np.concatenate([self._files.ids(index) for index in range(first, stop)])
        return ids, np.ones(len(ids), bool)

    def many(self, indices: list[int]) -> list[dict[str, np.ndarray]]:
        return [{"input_ids": ids, "loss_mask": mask} for ids, mask in map(self.one, indices)]


Hashes = NDArray[np.uint64]

_HASHED_AT_ONCE = 1 << 18
_WORTH_REMEMBERING = 1 << 24  # Tokens.
_BASE = 0x9E3779B97F4A7C15


def token_hashes(tokens: OwnTokens | MegatronTokens, lengths: NDArray[np.int32], key: str) -> Hashes:
    """Of ids and mask. For a large store one process works them out, and the cache keeps them under `key`."""
    if lengths.sum() < _WORTH_REMEMBERING:
        return _polynomials(tokens, lengths, lambda _: None)
    memo = cache_folder() / "digests" / f"{key}.hashes"
    with one_at_a_time(memo):
        with contextlib.suppress(OSError):
            saved = memo.read_bytes()
            if hashlib.sha256(saved[32:]).digest() == saved[:32]:
                return np.frombuffer(saved, np.uint64, offset=32).copy()
        with progress_bar("Hashing the samples", len(lengths)) as advance:
            hashes = _polynomials(tokens, lengths, advance)
        remember(memo, hashlib.sha256(hashes.data).digest() + hashes.tobytes())
    return hashes


def _polynomials(
    tokens: OwnTokens | MegatronTokens, lengths: NDArray[np.int32], advance: Callable[[int], None]
) -> Hashes:
    """Many samples share one running sum, from which each one's own is cut out and shifted back."""
    offsets, hashes = running_sum(lengths), np.zeros(len(lengths), np.uint64)
    size = min(max(_HASHED_AT_ONCE, int(lengths.max(initial=0))), int(offsets[-1])) + 1
    powers, inverses = (np.cumprod(np.full(size, base, np.uint64)) for base in (_BASE, pow(_BASE, -1, 2**64)))
    first = 0
    while first < len(lengths):
        stop = max(int(offsets.searchsorted(offsets[first] + _HASHED_AT_ONCE, "right")) - 1, first + 1)
        ids, mask = tokens.joined(first, stop)
        sums = np.zeros(len(ids) + 1, np.uint64)
        np.cumsum((2 * ids + mask).view(np.uint64) * powers[: len(ids)], out=sums[1:])
        cuts = offsets[first : stop + 1] - offsets[first]
        hashes[first:stop] = np.diff(sums[cuts]) * inverses[cuts[:-1]]
        advance(stop - first)
        first = stop
    return splitmix(splitmix(hashes) + lengths.astype(np.uint64) + np.uint64(1))
