"""SHA-256 digests. Stored plans, stores and checkpoints hold them, so their bytes never change."""

import functools
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np

_MANY_LINKS = 16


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


def shared_digest(path: Path) -> bytes:
    """`file_digest` of a file that thousands of stores may link to. It is read again only once it is written to."""
    status = path.stat()
    known = _shared_digests(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)
    if not known or status.st_nlink < _MANY_LINKS:
        known[:] = [file_digest(path)]
    return known[0]


@functools.lru_cache(maxsize=64)
def _shared_digests(*_stamp: int) -> list[bytes]:
    return []
