"""Locks between processes. The system frees them when their holder dies."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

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
