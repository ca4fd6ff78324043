"""What the cache folder holds, and removing what has gone unused."""

import contextlib
import fcntl
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISREG

from packing.core.files import locked, remove
from packing.core.published import COPIES
from packing.core.remote import RANGES
from packing.prepare.build.results import IN_USE, PART_SUFFIX, SHARDS
from packing.pretrained.tokenizers import TOKENIZER_FILE
from packing.store.folder import STORES
from packing.store.manifest import Manifest

_FOLDERS = {STORES: "store", "plans": "plan", COPIES: "copy", RANGES: "copy"}


@dataclass(frozen=True)
class Entry:
    kind: str  # "store", "plan", "copy" (of a plan at a URL) or "shard".
    path: Path
    bytes: int
    last_use: float

    def about(self) -> dict[str, object]:
        """For a store, where it came from."""
        with contextlib.suppress(ValueError, OSError):
            serving = Manifest.read(self.path).serving
            return {"source": serving.name, "files": serving.files, "tokenizer": serving.tokenizer}
        return {"source": None, "files": [], "tokenizer": None}


def entries(cache: Path) -> list[Entry]:
    """The least recently used first. What a killed process left is among them."""
    places = [(kind, path) for folder, kind in _FOLDERS.items() for path in (cache / folder).glob("*")]
    for path in (cache / SHARDS).glob("*/*"):
        if path.suffix != PART_SUFFIX or not path.with_suffix("").exists():  # A part goes with its result.
            places.append(("shard", path))
    found = []
    for kind, path in places:
        with contextlib.suppress(FileNotFoundError):  # A build has just renamed it.
            if path.suffix != ".lock":
                found.append((path.stat().st_mtime, path, kind))
    counted: set[tuple[int, int]] = set()
    newest_first = sorted(found, reverse=True)
    return [Entry(kind, path, _new_bytes(path, counted), last_use) for last_use, path, kind in newest_first][::-1]


def _new_bytes(path: Path, counted: set[tuple[int, int]]) -> int:
    """A file that several entries link to counts for the one that will be the last to go."""
    total = 0
    for file in (path, path.with_suffix(PART_SUFFIX), *path.rglob("*")):
        with contextlib.suppress(FileNotFoundError):
            status = file.stat()
            is_shared = file.name == TOKENIZER_FILE and status.st_nlink > 1
            if S_ISREG(status.st_mode) and not is_shared and (status.st_dev, status.st_ino) not in counted:
                counted.add((status.st_dev, status.st_ino))
                total += status.st_size
    return total


def prune(
    cache: Path, *, older_than: float | None = None, max_bytes: int | None = None, dry_run: bool = False
) -> tuple[list[Entry], list[Entry]]:
    """Removes entries unused for `older_than` seconds, then the oldest until `max_bytes` are left.

    Gives those that were removed, and those that stay only because they are in use.
    """
    found, removed, in_use = entries(cache), [], []
    left, now = sum(entry.bytes for entry in found), time.time()
    for entry in found:
        is_old = older_than is not None and now - entry.last_use >= older_than
        if not is_old and (max_bytes is None or left <= max_bytes):
            break
        try:
            with _alone_with(entry):
                if not dry_run:
                    remove(entry.path)
                    remove(entry.path.with_suffix(PART_SUFFIX))
        except BlockingIOError:
            in_use.append(entry)
            continue
        removed.append(entry)
        left -= entry.bytes
    return removed, in_use


@contextlib.contextmanager
def _alone_with(entry: Entry) -> Iterator[None]:
    """Takes the lock that a writer of the entry holds, and those that come with mapping its files."""
    path = entry.path
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            locked(path.with_name(IN_USE if entry.kind == "shard" else f"{path.name}.lock"), wait=False)
        )
        for mapped in (*path.rglob("*.bin"), *path.rglob("checksums.*.npy")):
            if mapped.name.startswith("part-"):  # Other stores may have it too.
                continue
            # Over NFS, only a file that is open for writing can be locked alone.
            fcntl.flock(stack.enter_context(mapped.open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
