"""The cache folder, and the notes in it that spare the next start some work."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from packing.core.files import atomic_file, locked, writing_to


def cache_folder(cache_dir: str | os.PathLike[str] | None = None) -> Path:
    chosen = cache_dir or os.environ.get("PACKPLAN_CACHE")
    return Path(chosen or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "packplan")).expanduser().absolute()


def warn_unwritable(folder: Path, error: OSError) -> None:
    warnings.warn(f"cannot write to the cache in {folder} ({error}); the next start repeats this work.", stacklevel=3)


def note_use(entry: Path) -> None:
    """An entry's modification time is its last use, by which the cache is pruned."""
    with contextlib.suppress(OSError):
        os.utime(entry)


def writing_to_cache(cache: Path) -> contextlib.AbstractContextManager[None]:
    return writing_to(cache, "the token store", "set PACKPLAN_CACHE (or cache_dir) to another folder")


# A memo only saves work, so a cache that is read-only or has no locks does without.


@contextlib.contextmanager
def one_at_a_time(memo: Path) -> Iterator[None]:
    """So that one process works out the memo, and the others find it."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            memo.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(memo.with_name(f"{memo.name}.lock")))
        yield


def remember(memo: Path, content: bytes) -> None:
    with contextlib.suppress(OSError):
        memo.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(memo) as file:
            file.write(content)
