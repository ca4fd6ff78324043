"""Digests of files that are not computed twice: a file is read again only when its stamp has changed."""

import contextlib
import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from packing.core.digests import file_digest
from packing.core.files import atomic_file

Stamp = tuple[int, int, int, int]
NO_STAMP: Stamp = (0, 0, 0, 0)
NO_DIGEST = bytes(32)
RECORD = np.dtype([("stamp", "<i8", 4), ("digest", "V32")])

# File systems round their times, so a file this fresh could change again and keep its stamp.
_SETTLING_NS = 2 * 10**9


def stamp_of(path: str | Path) -> Stamp:
    """What the file system says of a file. Any write moves the change time, which no program can set back."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each of a million images would double the time)
    except (OSError, ValueError):
        return NO_STAMP
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino % 2**63


def settled(stamp: Stamp) -> Stamp:
    """The stamp where it can vouch for the content that is read next."""
    return stamp if time.time_ns() - stamp[2] > _SETTLING_NS else NO_STAMP


def file_digests(paths: Iterable[str], memo: Path) -> NDArray[np.void]:
    """Each file's SHA-256, zeros for one that cannot be read. Reads only files whose stamp is not in `memo`."""
    known, is_locked = _recall(memo), False
    chunks = [np.zeros(0, RECORD)]
    done, remaining = 0, iter(paths)
    with contextlib.ExitStack() as stack:
        while chunk := list(islice(remaining, 4096)):
            records, stale = _look_up(chunk, known[done:])
            if stale and not is_locked:  # One rank reads the files, and the others its memo.
                _lock(memo, stack)
                known, is_locked = _recall(memo), True
                records, stale = _look_up(chunk, known[done:])
            if stale:
                with ThreadPoolExecutor(8) as pool:
                    records["digest"][stale] = list(pool.map(digest_or_zeros, [chunk[i] for i in stale]))
            chunks.append(records)
            done += len(chunk)
        everything = np.concatenate(chunks)
        if is_locked:
            remember(everything, memo)
    return np.ascontiguousarray(everything["digest"])


def _look_up(paths: list[str], known: NDArray[np.void]) -> tuple[NDArray[np.void], list[int]]:
    """The files' records, and which of them still lack their digest."""
    stamps = [stamp_of(path) for path in paths]
    records = np.zeros(len(paths), RECORD)
    records[: len(known)] = known[: len(paths)]
    records[[stamp == NO_STAMP for stamp in stamps]] = np.zeros(1, RECORD)
    stale = np.flatnonzero((records["stamp"] != stamps).any(axis=1)).tolist()
    for i in stale:
        records["stamp"][i] = settled(stamps[i])
    return records, stale


def _lock(memo: Path, stack: contextlib.ExitStack) -> None:
    from filelock import FileLock

    with contextlib.suppress(OSError, NotImplementedError):  # It only saves work, so a read-only cache does without.
        memo.parent.mkdir(parents=True, exist_ok=True)
        stack.enter_context(FileLock(memo.with_suffix(".lock")))


def remember(records: NDArray[np.void], memo: Path) -> None:
    with contextlib.suppress(OSError):  # A read-only cache still serves its stores.
        memo.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(memo) as file:
            np.save(file, records)


def _recall(memo: Path) -> NDArray[np.void]:
    with contextlib.suppress(OSError, ValueError, EOFError):
        if (records := np.load(memo)).dtype == RECORD:
            return records
    return np.zeros(0, RECORD)


def digest_or_zeros(path: str) -> bytes:
    try:
        return file_digest(path) if Path(path).is_file() else NO_DIGEST
    except (OSError, ValueError):
        return NO_DIGEST
