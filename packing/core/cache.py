"""The cache folder."""

import contextlib
import os
import warnings
from pathlib import Path

from packing.core.files import writing_to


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
