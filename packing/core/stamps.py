"""Digests of files that are not computed twice: a file is read again only when its stamp has changed."""

import contextlib
import hashlib
import json
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from packing.core import archives, paths
from packing.core.cache import one_at_a_time, remember
from packing.core.digests import digest_of
from packing.core.folders import Json
from packing.core.progress import printable, progress_bar

Stamp = tuple[int, int, int, int]
NO_STAMP: Stamp = (0, 0, 0, 0)
NO_DIGEST = bytes(32)
RECORD = np.dtype([("stamp", "<i8", 4), ("digest", "V32")])

# File systems round their times, so a file this fresh could change again and keep its stamp.
_SETTLING_NS = 2 * 10**9
_FOREVER_FRESH = 2**63 - 1
_REQUESTS_AT_ONCE = 16
_WORTH_A_BAR = 256 << 20
_BLOCK_BYTES, _BLOCKS_A_STEP = 1 << 16, 1 << 10
_MAX_MEMBER_BYTES = 1 << 30

logger = logging.getLogger("packplan")


def stamp_of(path: str | Path) -> Stamp:
    """What the file system says of a file. Any write moves the change time, which no program can set back."""
    if paths.is_url(path):
        return _remote_stamp(str(path))
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each of a million images would double the time)
    except (OSError, ValueError):
        found = archives.member(str(path))
        return _of_member(stamp_of(found.archive), found) if found else NO_STAMP
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino % 2**63


def _remote_stamp(url: str) -> Stamp:
    found = archives.member(url)
    try:
        info = archives.recent_info(found.archive) if found else paths.info(url)
    except FileNotFoundError:
        info = None
    if info is None:
        return NO_STAMP
    # Without a version tag it counts as always fresh, so it vouches for nothing.
    stamp = info.size, _number(info.version), 0 if info.version else _FOREVER_FRESH, 1
    return _of_member(stamp, found) if found else stamp


def _of_member(archive: Stamp, member: archives.Member) -> Stamp:
    return *archive[:3], archive[3] ^ _number(member.place)


def _number(value: object) -> int:
    return int(digest_of(str(value))[:15], 16)


def stamps_of(files: Sequence[str]) -> list[Stamp]:
    if not any(map(paths.is_url, files)):
        return [stamp_of(file) for file in files]
    with paths.one_listing(), ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(stamp_of, files))


@contextlib.contextmanager
def unchanged(stamps: dict[str, Stamp]) -> Iterator[None]:
    """Raises after the block unless each file still has its stamp. A change also explains any other error."""

    def check() -> None:
        for (file, before), now in zip(stamps.items(), stamps_of(list(stamps)), strict=True):
            if now != before:
                raise ValueError(f"{file} changed while it was being read; start again once it is at rest.") from None

    try:
        yield
    except ConnectionError:
        raise
    except (ValueError, OSError):
        check()
        raise
    check()


def settled(stamp: Stamp) -> Stamp:
    """The stamp where it can vouch for the content that is read next."""
    return stamp if time.time_ns() - stamp[2] > _SETTLING_NS else NO_STAMP


def file_digests(files: Iterable[str], memo: Path) -> NDArray[np.void]:
    """Each file's SHA-256, zeros for one that cannot be read. Reads only files whose stamp is not in `memo`."""
    known, is_locked = recall(memo), False
    chunks = [np.zeros(0, RECORD)]
    done, remaining = 0, iter(files)
    with contextlib.ExitStack() as stack:
        while chunk := list(islice(remaining, 4096)):
            records, stale = _look_up(chunk, known[done:])
            if stale and not is_locked:  # One rank reads the files, and the others its memo.
                stack.enter_context(one_at_a_time(memo))
                known, is_locked = recall(memo), True
                records, stale = _look_up(chunk, known[done:])
            chunks.append(_with_digests(chunk, records, stale))
            done += len(chunk)
        everything = np.concatenate(chunks)
        if is_locked:
            remember(memo, everything.tobytes())
    return np.ascontiguousarray(everything["digest"])


def refreshed(files: list[str], records: NDArray[np.void] | None = None) -> NDArray[np.void]:
    """Each file's stamp and digest. A file is read only if `records` lacks it or has another stamp for it."""
    return _with_digests(files, *_look_up(files, np.zeros(0, RECORD) if records is None else records))


def _with_digests(files: list[str], records: NDArray[np.void], stale: list[int]) -> NDArray[np.void]:
    if stale:
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE if paths.is_url(files[0]) else 8) as pool:
            records["digest"][stale] = list(pool.map(digest_or_zeros, [files[i] for i in stale]))
    return records


def data_digests(stamps: dict[str, Stamp], memo: Path) -> dict[str, str]:
    """The hex digest of each file, given with its stamp. `memo` holds them by name, so that files may be added.

    A remote file goes by its size and version tag, and is not read.
    """

    def recalled() -> tuple[Json, dict[str, Stamp]]:
        try:
            known = dict(json.loads(memo.read_bytes()))
        except (OSError, ValueError, TypeError):
            known = {}
        for file, stamp in stamps.items():
            if paths.is_url(file) and settled(stamp) != NO_STAMP:
                known[file] = [*stamp, digest_of(stamp)]
        return known, {file: stamp for file, stamp in stamps.items() if tuple(known.get(file, ())[:4]) != stamp}

    known, stale = recalled()
    with contextlib.ExitStack() as stack:
        if stale:  # One process reads the files, and the others its memo.
            stack.enter_context(one_at_a_time(memo))
            known, stale = recalled()
        if stale:
            vouching = [settled(stamp) for stamp in stale.values()]
            for file, stamp, digest in zip(stale, vouching, _digests_with_progress(stale), strict=True):
                known[file] = [*stamp, digest.hex()]
            remember(memo, json.dumps(known).encode())
    return {file: known[file][4] for file in stamps}


def _digests_with_progress(files: dict[str, Stamp]) -> list[bytes]:
    total = sum(stamp[0] for stamp in files.values())
    if total < _WORTH_A_BAR:
        return [_digest(file) for file in files]
    what = paths.name(next(iter(files))) + (f" and {len(files) - 1:,} more" if len(files) > 1 else "")
    logger.info("Reading %s once (%s MiB), to learn whether the content is new.", printable(what), f"{total >> 20:,}")
    with progress_bar(f"Checking {what} (MiB)", total >> 20) as advance, ThreadPoolExecutor(8) as pool:
        return list(pool.map(lambda file: _digest(file, advance), files))


def _digest(file: str, advance: Callable[[int], None] | None = None) -> bytes:
    result = hashlib.sha256()
    with paths.open_file(file) as stream:
        for count, block in enumerate(iter(lambda: stream.read(_BLOCK_BYTES), b""), 1):
            result.update(block)
            if advance and count % _BLOCKS_A_STEP == 0:
                advance(_BLOCKS_A_STEP * _BLOCK_BYTES >> 20)
    return result.digest()


def _look_up(files: list[str], known: NDArray[np.void]) -> tuple[NDArray[np.void], list[int]]:
    """The files' records, and which of them still lack their digest."""
    stamps = stamps_of(files)
    records = np.zeros(len(files), RECORD)
    records[: len(known)] = known[: len(files)]
    records[[stamp == NO_STAMP for stamp in stamps]] = np.zeros(1, RECORD)
    stale = np.flatnonzero((records["stamp"] != stamps).any(axis=1)).tolist()
    for i in stale:
        records["stamp"][i] = settled(stamps[i])
    return records, stale


def recall(memo: Path) -> NDArray[np.void]:
    try:
        return np.fromfile(memo, RECORD)
    except OSError:
        return np.zeros(0, RECORD)


def digest_or_zeros(path: str) -> bytes:
    try:
        if archives.member(path):
            return hashlib.sha256(archives.read(path, _MAX_MEMBER_BYTES)).digest()
        return _digest(path) if paths.is_url(path) or paths.is_file(path) else NO_DIGEST
    except ConnectionError:
        raise
    except (OSError, ValueError):
        return NO_DIGEST
