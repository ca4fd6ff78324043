"""A store's ids and loss masks, be they in its own parts or in Megatron's files, and their hashes."""

import contextlib
import functools
import hashlib
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from packing.core.cache import cache_folder, one_at_a_time, remember
from packing.core.digests import digest
from packing.core.progress import progress_bar
from packing.media.stored import short_digest
from packing.store.columns import running_sum
from packing.store.folder import StoreFolder
from packing.store.manifest import Serving
from packing.store.megatron import open_pairs
from samplers.splitmix import splitmix

Tokens = tuple[NDArray[np.int64], NDArray[np.bool_]]
PlainSample = dict[str, np.ndarray]


def unpacked(ids: np.ndarray, bits: bytes, spans: list[tuple[int, int]]) -> list[PlainSample]:
    """Samples from their joined ids and the joined bytes that hold their loss bits.

    A span is where the sample lay in its part. Widening and unpacking once for all takes a third of the time.
    """
    ids, flags = ids.astype(np.int64), np.unpackbits(np.frombuffer(bits, np.uint8)).view(bool)
    samples, token, bit = [], 0, 0
    for start, end in spans:
        origin = bit - (start & ~7)
        following = token + end - start
        samples.append({"input_ids": ids[token:following], "loss_mask": flags[origin + start : origin + end]})
        token, bit = following, origin + ((end + 7) & ~7)
    return samples


class OwnTokens:
    def __init__(self, folder: StoreFolder) -> None:
        self._folder = folder
        self._kinds = list({part.columns["tokens"].type for part in folder.manifest.parts})

    def one(self, index: int, start: int = 0, stop: int | None = None) -> Tokens:
        ((part, first, end),) = self._folder.spans("token", [index])
        start, stop = min(first + start, end), end if stop is None else min(first + stop, end)
        bits = np.unpackbits(part["loss_bits"].read(start >> 3, (stop + 7) >> 3))
        return part["tokens"].read(start, stop).astype(np.int64), bits[start & 7 : stop - (start & ~7)].view(bool)

    def many(self, indices: list[int]) -> list[PlainSample]:
        ids, bits, spans = [], [], []
        for part, start, end in self._folder.spans("token", indices):
            ids.append(part["tokens"].view(start, end))
            bits.append(part["loss_bits"].view(start >> 3, (end + 7) >> 3))
            spans.append((start, end))
        joined = np.frombuffer(b"".join(ids), self._kinds[0]) if len(self._kinds) == 1 else np.concatenate(ids)
        return unpacked(joined, b"".join(bits), spans)


class MegatronTokens:
    def __init__(self, serving: Serving, digest: str) -> None:
        self._files = open_pairs(serving, digest)

    def one(self, index: int, start: int = 0, stop: int | None = None) -> Tokens:
        ids = self._files.ids(index, start, stop)
        return ids, np.ones(len(ids), bool)

    def many(self, indices: list[int]) -> list[PlainSample]:
        return [{"input_ids": ids, "loss_mask": mask} for ids, mask in map(self.one, indices)]


Hashes = NDArray[np.uint64]

_HASHED_AT_ONCE = 1 << 15
_WORTH_REMEMBERING = 1 << 24  # Tokens.
_BASE = 0x9E3779B97F4A7C15


def hashes_of(ids: np.ndarray, mask: NDArray[np.bool_], lengths: np.ndarray) -> Hashes:
    """For each of the samples that lie here one after the other, a polynomial of its ids and mask."""
    offsets, (powers, inverses) = running_sum(lengths), _powers(_HASHED_AT_ONCE)
    hashes = np.zeros(len(lengths), np.uint64)
    for start in range(0, len(ids), _HASHED_AT_ONCE):  # Few enough to stay in the CPU's cache.
        stop = min(start + _HASHED_AT_ONCE, len(ids))
        terms = ids[start:stop].astype(np.uint64)
        terms += terms
        terms += mask[start:stop]
        terms *= powers[: stop - start]
        samples = np.arange(offsets.searchsorted(start, "right") - 1, offsets.searchsorted(stop))
        samples = samples[lengths[samples] > 0]
        firsts = np.maximum(offsets[samples] - start, 0)
        # Each sum is shifted, so that the powers count from the sample's first token.
        shifts = inverses[firsts]
        shifts[0] = pow(_BASE, start - int(offsets[samples[0]]), 2**64)
        hashes[samples] += np.add.reduceat(terms, firsts) * shifts
    return splitmix(splitmix(hashes) + lengths.astype(np.uint64) + np.uint64(1))


@functools.cache
def _powers(count: int) -> list[np.ndarray]:
    """The first so many of the base, and of its inverse."""
    return [np.cumprod(np.array([1, *[base] * (count - 1)], np.uint64)) for base in (_BASE, pow(_BASE, -1, 2**64))]


def tickets(hashes: Hashes, seed: int, purpose: str) -> NDArray[np.float64]:
    """For each hash a number in [0, 1) that depends on it and the seed alone."""
    salt = np.uint64(int(digest([purpose, seed])[:16], 16))
    return (splitmix(hashes ^ salt) >> np.uint64(11)) * 2.0**-53


def references_hash(references: list[bytes]) -> np.uint64:
    """What a sample's media add to its hash, by exclusive or."""
    return np.uint64(short_digest(hashlib.sha256(b"".join(references)).digest()))


def token_hashes(tokens: OwnTokens | MegatronTokens, lengths: NDArray[np.int32], key: str) -> Hashes:
    """For a store that does not hold them. For a large one, a process works them out and the cache keeps them."""
    if lengths.sum() < _WORTH_REMEMBERING:
        return _read_and_hashed(tokens, lengths, lambda _: None)
    memo = cache_folder() / "digests" / f"{key}.hashes"
    with one_at_a_time(memo):
        with contextlib.suppress(OSError):
            saved = memo.read_bytes()
            if hashlib.sha256(saved[32:]).digest() == saved[:32]:
                return np.frombuffer(saved, np.uint64, offset=32)
        with progress_bar("Hashing the samples", len(lengths)) as advance:
            hashes = _read_and_hashed(tokens, lengths, advance)
        remember(memo, hashlib.sha256(hashes.data).digest() + hashes.tobytes())
    return hashes


def _read_and_hashed(tokens: OwnTokens | MegatronTokens, lengths: np.ndarray, advance: Callable[[int], None]) -> Hashes:
    hashes = []
    for batch in np.split(np.arange(len(lengths)), np.flatnonzero(np.diff(running_sum(lengths)[:-1] >> 20)) + 1):
        samples = tokens.many(batch.tolist())
        ids, mask = (np.concatenate([each[name] for each in samples]) for name in ("input_ids", "loss_mask"))
        hashes.append(hashes_of(ids, mask, lengths[batch]))
        advance(len(batch))
    return np.concatenate(hashes)
