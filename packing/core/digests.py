"""Digests and hashes. Stored plans, stores and checkpoints hold them, so their bytes never change."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


def digest_of(value: Any, *arrays: np.ndarray) -> str:
    """Of anything that JSON can hold, followed by the bytes of any arrays."""
    result = hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode())
    for array in arrays:
        result.update(np.ascontiguousarray(array).data)
    return result.hexdigest()


def digest(description: Any, *arrays: np.ndarray) -> str:
    """`digest_of` that also covers each array's type and length."""
    return digest_of([description, [(array.dtype.str, len(array)) for array in arrays]], *arrays)


def file_digest(path: str | Path) -> bytes:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def scrambled(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finalizer. Sums of these tell whether two collections hold the same, in any order."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))
