"""A hash of each sample's tokens. Plans store these, so their bytes never change."""

import contextlib
import zipfile
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from packing.core.cache import cache_folder
from packing.core.files import atomic_file
from packing.core.locks import locked
from packing.core.progress import progress_bar
from packing.prepare.store.columns import running_sum
from packing.prepare.store.tokens import MegatronTokens, OwnTokens
from samplers.splitmix import splitmix

Hashes = NDArray[np.uint64]

_HASHED_AT_ONCE = 1 << 18
_WORTH_REMEMBERING = 1 << 24  # Tokens.
_BASE = 0x9E3779B97F4A7C15


def token_hashes(tokens: OwnTokens | MegatronTokens, lengths: NDArray[np.int32], key: str) -> Hashes:
    """Of ids and mask. For a large store one process works them out, and the cache keeps them under `key`."""
    if lengths.sum() < _WORTH_REMEMBERING:
        return _polynomials(tokens, lengths, lambda _: None)
    memo = cache_folder() / "digests" / f"{key}.hashes"
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # It only saves work, so a read-only cache does without.
            memo.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(memo.with_suffix(".lock")))
        with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(memo) as saved:
            return saved["hashes"]
        with progress_bar("Hashing the samples", len(lengths)) as advance:
            hashes = _polynomials(tokens, lengths, advance)
        with contextlib.suppress(OSError), atomic_file(memo) as file:
            np.savez(file, hashes=hashes)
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
