"""A stored folder in an object store: putting it there, and the local copy that it is served from.

There are no locks there, so one write has to decide which build the folder holds: that of the manifest. Data files
are named after their content, and all other files are also kept in a listing that is named after the manifest.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from packing.core import paths
from packing.core.cache import cache_folder, note_use
from packing.core.files import link_or_copy, locked, remove, writing_to
from packing.core.folders import MANIFEST, Json
from packing.core.progress import progress_bar

COPIES = "copies"
_LISTINGS = "builds"
_FILES_AT_ONCE = 8


def local_folder(folder: str | os.PathLike[str]) -> Path:
    """The folder itself, or for a URL its copy in the cache. Of the processes that ask, one fetches it."""
    url = paths.absolute(folder)
    if not paths.is_url(url):
        return Path(os.fspath(folder).removeprefix("file://")).expanduser()
    try:
        manifest = paths.read_bytes(paths.join(url, MANIFEST))
    except FileNotFoundError:
        raise FileNotFoundError(
            f"there is no plan at {url}: it has no {MANIFEST}. Give the URL that `packplan build -o` wrote to."
        ) from None
    copy = _copy_of(manifest)
    if not copy.exists():
        with writing_to(copy.parent, f"a copy of {url}", "set PACKPLAN_CACHE to another folder"):
            copy.parent.mkdir(parents=True, exist_ok=True)
            with locked(copy.with_suffix(".lock")):
                if not copy.exists():
                    _fetch(url, manifest, copy)
    note_use(copy)
    return copy


def publish(folder: Path, url: str) -> Path:
    """Uploads a folder, which then moves into the cache as the URL's local copy. Nothing at the URL is deleted."""
    manifest = (folder / MANIFEST).read_bytes()
    files = {str(path.relative_to(folder)): path for path in sorted(folder.rglob("[!.]*")) if path.is_file()}
    del files[MANIFEST]
    # Each store links to the one tokenizer, which has to travel only once.
    firsts: dict[tuple[int, int], str] = {}
    same = {name: firsts.setdefault(_inode(path), name) for name, path in files.items()}
    same = {name: first for name, first in same.items() if name != first}
    files = {name: files[name] for name in firsts.values()}
    listing = {
        "same": same,
        "sizes": {name: path.stat().st_size for name, path in files.items() if not name.endswith(".json")},
        "texts": {name: path.read_text("utf-8") for name, path in files.items() if name.endswith(".json")},
    }
    _each(f"Uploading to {url}", files, lambda name: _write(paths.join(url, name), files[name]))
    _each(f"Uploading to {url}", same, lambda name: _repeat(url, same[name], name, files[same[name]]))
    _write(_listing_of(url, manifest), json.dumps(listing).encode())
    _write(paths.join(url, MANIFEST), manifest)
    copy = _copy_of(manifest)
    copy.parent.mkdir(parents=True, exist_ok=True)
    with locked(copy.with_suffix(".lock")):
        remove(copy)  # It may be damaged.
        return folder.rename(copy)


def _inode(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _repeat(url: str, first: str, name: str, content: Path) -> None:
    system, inner = paths.filesystem(url)
    if system.async_impl:  # An object store copies by itself.
        paths.retried(url, lambda: system.cp_file(paths.join(inner, first), paths.join(inner, name)))
    else:
        _write(paths.join(url, name), content)


def _copy_of(manifest: bytes) -> Path:
    return cache_folder() / COPIES / hashlib.sha256(manifest).hexdigest()[:32]


def _listing_of(url: str, manifest: bytes) -> str:
    return paths.join(url, f"{_LISTINGS}/{_copy_of(manifest).name}.json")


def _write(url: str, content: Path | bytes) -> None:
    system, inner = paths.filesystem(url)

    def put() -> None:
        if not system.async_impl:  # Object stores have no folders, and would make a bucket.
            system.makedirs(paths.parent(inner), exist_ok=True)
        system.pipe_file(inner, content) if isinstance(content, bytes) else system.put_file(str(content), inner)

    paths.retried(url, put)


def _fetch(url: str, manifest: bytes, copy: Path) -> None:
    """A fetch that is cut short leaves its whole files for the next."""
    partial = copy.with_suffix(".fetching")
    listing = _listing(url, manifest)

    def place(name: str) -> Path:
        if name.startswith("/") or ".." in name.split("/"):
            raise ValueError(f"the plan at {url} names the file {name!r}, which lies outside it; build it again.")
        (partial / name).parent.mkdir(parents=True, exist_ok=True)
        return partial / name

    def get(name: str) -> None:
        path, size = place(name), listing["sizes"][name]
        if not path.exists() or path.stat().st_size != size:
            with paths.open_file(paths.join(url, name)) as source, path.open("wb") as file:
                while block := source.read(16 << 20):
                    file.write(block)
                file.flush()
                os.fsync(file.fileno())
        if path.stat().st_size != size:
            raise ValueError(
                f"{paths.join(url, name)} does not have the {size:,} bytes that were uploaded; build it again."
            )

    _each(f"Fetching {url}", listing["sizes"], get)
    for name, text in listing["texts"].items():
        place(name).write_text(text, "utf-8")
    for name, first in listing.get("same", {}).items():
        place(name).unlink(missing_ok=True)
        link_or_copy(place(name), place(first))
    place(MANIFEST).write_bytes(manifest)
    partial.rename(copy)


def _listing(url: str, manifest: bytes) -> Json:
    try:
        return json.loads(paths.read_bytes(_listing_of(url, manifest)))
    except FileNotFoundError:  # The folder was uploaded with another tool.
        system, inner = paths.filesystem(url)
        found = paths.retried(url, lambda: system.find(inner, detail=True))
        sizes = {path[len(inner) + 1 :]: each["size"] for path, each in found.items() if not path.endswith("/")}
        texts = {name: paths.read_bytes(paths.join(url, name)).decode() for name in sizes if name.endswith(".json")}
        return {"sizes": {name: size for name, size in sizes.items() if name not in texts}, "texts": texts}


def _each(description: str, names: Iterable[str], move: Callable[[str], None]) -> None:
    names = list(names)
    with progress_bar(description, len(names)) as advance, ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        for _ in pool.map(move, names):
            advance(1)
