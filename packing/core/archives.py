"""Files inside tar and zip archives, which are read where they lie.

A zip's member goes by the path `images.zip/cats/1.jpg`. A tar has no index, so the path of its member also holds the
offset and the size: `shard.tar#1536+2048:1.jpg`.
"""

import functools
import io
import os
import re
import time
import zipfile
from typing import NamedTuple

from packing.core import paths

_IN_TAR = re.compile(r"(?s)(.+?)#(\d+)\+(\d+):(.*)")
_IN_ZIP = re.compile(r"(?is)(.+?\.zip)/(.*)")
_RECENT_SECONDS = 5


class Member(NamedTuple):
    archive: str
    place: str | range  # A name in a zip, or the offsets in a tar.


def tar_member(archive: str, name: str, offset: int, size: int) -> str:
    return f"{archive}#{offset}+{size}:{name}"


def without_place(path: str) -> str:
    """A tar's member by its own name, which stays when the tar is written again. Any other path as it is."""
    return paths.name(found[4]) if "#" in path and (found := _IN_TAR.fullmatch(path)) else path


def member(path: str) -> Member | None:
    """None for an ordinary file, also one in a folder whose name ends in .zip."""
    if "#" in path and (found := _IN_TAR.fullmatch(path)):
        result = Member(found[1], range(int(found[2]), int(found[2]) + int(found[3])))
    elif found := _IN_ZIP.fullmatch(path):
        result = Member(found[1], os.path.normpath(found[2]))
    else:
        return None
    return result if recent_info(result.archive) else None


def recent_info(path: str) -> paths.Info | None:
    """None for no file. A remote store is asked every few seconds, and not for each of an archive's members."""
    if paths.is_url(path):
        return _remote_info(path, time.monotonic() // _RECENT_SECONDS)
    if not paths.is_file(path):
        return None
    status = os.stat(path)  # noqa: PTH116
    return paths.Info(status.st_size, f"{status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}")


@functools.lru_cache(maxsize=4096)
def _remote_info(url: str, _period: float) -> paths.Info | None:
    try:
        return paths.info(url)
    except FileNotFoundError:
        return None


def zip_of(archive: str) -> zipfile.ZipFile:
    return _zip(archive, recent_info(archive), os.getpid())


@functools.lru_cache(maxsize=64)
def _zip(archive: str, _version: paths.Info | None, _process: int) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(io.BufferedReader(paths.RangeFile(archive), 1 << 16))
    except zipfile.BadZipFile as error:
        raise ValueError(f"{archive} is cut short, damaged or no zip archive ({error}); copy it again.") from None


def size_of(path: str) -> int:
    """Of a file or a member. Raises FileNotFoundError where there is none."""
    found = member(path)
    if found is None:
        if not (paths.is_url(path) or paths.is_file(path)):
            raise FileNotFoundError(path)
        return paths.info(path).size
    if isinstance(found.place, range):
        return len(found.place)
    try:
        return zip_of(found.archive).getinfo(found.place).file_size
    except KeyError:
        raise FileNotFoundError(path) from None


def read(path: str, limit: int) -> bytes:
    """A file or a member, of at most `limit` bytes."""
    if (size := size_of(path)) > limit:
        raise ValueError(f"it is larger than the limit of {limit >> 20:,} MiB")
    found = member(path)
    if found is None:
        return paths.read_range(path, 0, size)
    if isinstance(found.place, range):
        return paths.read_range(found.archive, found.place.start, found.place.stop)
    try:
        return zip_of(found.archive).read(found.place)
    except OSError:
        raise
    except Exception as error:  # Each method of compression has its own, and so has a missing password.
        raise ValueError(f"{path} cannot be unpacked ({error})") from None
