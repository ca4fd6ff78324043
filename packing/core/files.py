"""Writing files and folders so that a crash leaves the old content or the new, never a part."""

import errno
import fcntl
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

PARTIAL_SUFFIX = ".partial"
_PARTIAL = re.compile(rf"(\..+\.[0-9a-f]{{32}}\{PARTIAL_SUFFIX})(\.lock)?")
_SWEEP_SECONDS = 60
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_FORBIDDEN = (errno.EACCES, errno.EPERM, errno.EROFS)


@contextmanager
def _partial(path: Path) -> Iterator[Path]:
    """A name beside `path` to write under. Its lock tells others that the writer is alive."""
    partial = path.with_name(f".{path.name[:64]}.{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    _swept(path.parent, time.monotonic() // _SWEEP_SECONDS)
    with ExitStack() as stack:
        with suppress(OSError):  # Where there are no locks, nothing is swept either.
            stack.enter_context(locked(partial.with_name(f"{partial.name}.lock")))
        stack.callback(_erase, partial)
        yield partial


def _erase(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def remove_partials(folder: Path) -> None:
    """Removes what killed writers left."""
    with suppress(OSError):
        for found in filter(None, map(_PARTIAL.fullmatch, os.listdir(folder))):  # noqa: PTH208 (quicker)
            with suppress(OSError), locked(folder / f"{found[1]}.lock", wait=False):
                _erase(folder / found[1])


@lru_cache(maxsize=256)
def _swept(folder: Path, _period: float) -> None:
    remove_partials(folder)


@contextmanager
def atomic_file(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Yields a file that takes the place of `path` once the block has ended and, if durable, the bytes are on disk."""
    with _partial(path) as partial:
        with partial.open("wb") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        partial.replace(path)


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, which becomes `folder` if the block ends well."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with _partial(folder) as partial:
        partial.mkdir()
        yield partial
        try:
            partial.rename(folder)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            for file in sorted(partial.iterdir()):  # The folder stays in place for those who are using it.
                file.replace(folder / file.name)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """An empty folder that is removed afterwards, also after a kill."""
    parent.mkdir(parents=True, exist_ok=True)
    with _partial(parent / "scratch") as partial:
        partial.mkdir()
        yield partial


def link_or_copy(target: Path, source: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)


def remove(path: Path) -> None:
    """Removes a file or a folder, which nobody sees half gone."""
    with suppress(FileNotFoundError):
        if path.is_dir() and not path.is_symlink():
            with _partial(path) as partial:
                path.rename(partial)
        else:
            path.unlink()


@contextmanager
def writing_to(place: Path, what: str, remedy: str) -> Iterator[None]:
    """Says where a full or read-only disk is. `remedy` names the way to another place."""
    try:
        yield
    except OSError as error:
        is_explained = isinstance(error.__cause__, OSError)
        if error.errno in _FULL and not is_explained:
            problem = f"There is no room for {what} in {place}. Free some space and build again, or {remedy}."
        elif error.errno in _FORBIDDEN and not is_explained and _concerns(error, place):
            problem = f"{place} cannot take {what} ({error.strerror}). Make it writable, or {remedy}."
        else:
            raise
        raise OSError(error.errno, problem) from error


def _concerns(error: OSError, place: Path) -> bool:
    """An input that may not be read gives the same codes."""
    path = Path(str(error.filename)).absolute()
    return path.is_relative_to(place.absolute()) or place.absolute().is_relative_to(path)


_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def locked(path: Path, *, shared: bool = False, wait: bool = True) -> Iterator[None]:
    """Holds a lock file, and removes it afterwards unless it is shared. Without `wait`, may raise BlockingIOError."""
    while True:
        with path.open("a+b") as file:
            try:
                fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
                raise OSError(
                    error.errno,
                    f"The file system of {path.parent} has no locks (flock), so processes could overwrite each "
                    "other's work there. Use a folder on a local disk (PACKPLAN_CACHE sets the cache), and copy the "
                    "built plan over afterwards.",
                ) from error
            try:
                if _is_still_at(path, file.fileno()):  # Or else the holder before has removed it.
                    try:
                        yield
                    finally:
                        if not shared:
                            path.unlink(missing_ok=True)
                    return
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # Closing would leave it to any child that was forked meanwhile.


def _is_still_at(path: Path, descriptor: int) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    return False
