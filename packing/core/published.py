"""A stored folder in an object store: putting it there, and the local copy that it is served from.

There are no locks there, so one write has to decide which build the folder holds: that of the manifest. Data files
are named after their content, and all other files are also kept in a listing that is named after the manifest.
The copy of a large folder starts without its bulk, which is read by ranges.
"""

import contextlib
import hashlib
import json
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from packing.core import paths
from packing.core.cache import cache_folder, note_use
from packing.core.files import link_or_copy, locked, remove, writing_to
from packing.core.folders import MANIFEST, Json
from packing.core.progress import progress_bar
from packing.core.remote import (
    ELSEWHERE,
    REQUESTS_AT_ONCE,
    RemoteFile,
    cache_limit,
    files_elsewhere,
    note_elsewhere,
    sizes_under,
    upload,
)

COPIES = "copies"
PARTS = "parts"  # At a URL all stores have their parts in this folder, so that a later build there adds only its own.
SMALL_BYTES = 16 << 20  # A folder with no more bulk than this is fetched whole at once.
_LISTINGS = "builds"
_PART = re.compile(r"part-\w+\.bin")
_BULK = re.compile(r"(part-\w+|index|packs-\w+)\.bin|(?!checksums\.).*\.npy")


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
    copy = _copy_of(url, manifest)
    if not copy.exists():
        with writing_to(copy.parent, f"a copy of {url}", "set PACKPLAN_CACHE to another folder"):
            copy.parent.mkdir(parents=True, exist_ok=True)
            with locked(copy.with_suffix(".lock")):
                if not copy.exists():
                    _fetch(url, manifest, copy)
    note_use(copy)
    return copy


def complete(copy: Path) -> None:
    """Fetches the rest of a copy, if that fits the cache and nobody else is at it."""
    files = [file for file in _elsewhere_in(copy).values() if not file.home.name.startswith("packs-")]
    if copy.parent.name == COPIES and sum(file.size for file in files) <= cache_limit():
        with contextlib.suppress(BlockingIOError), locked(copy / ".completing.lock", wait=False):
            for file in files:
                if not file.home.exists():
                    file.download(file.home)


def publish(folder: Path, url: str) -> Path:
    """Uploads a folder, which then moves into the cache as the URL's local copy. Nothing at the URL is deleted."""
    manifest, elsewhere = (folder / MANIFEST).read_bytes(), _elsewhere_in(folder)
    files = {str(path.relative_to(folder)): path for path in sorted(folder.rglob("[!.]*")) if path.is_file()}
    del files[MANIFEST]
    # Each store links to the one tokenizer, which has to travel only once.
    firsts: dict[tuple[int, int], str] = {}
    same = {name: firsts.setdefault(_inode(path), name) for name, path in files.items() if not _is_bulk(name)}
    same = {name: first for name, first in same.items() if name != first}
    texts = {
        name: path.read_text("utf-8") for name, path in files.items() if name.endswith(".json") and name not in same
    }
    sizes = {name: path.stat().st_size for name, path in files.items() if name not in same and name not in texts}
    sizes = dict(sorted((sizes | {name: file.size for name, file in elsewhere.items()}).items()))
    moved = {name: f"{PARTS}/{paths.name(name)}" for name in sizes if _PART.fullmatch(paths.name(name))}
    there = sizes_under(paths.join(url, PARTS))

    def send(name: str) -> None:
        target = paths.join(url, moved.get(name, name))
        if name in elsewhere:
            _repeat(elsewhere[name], target)
        elif name in same:
            _repeat(RemoteFile(paths.join(url, same[name]), files[name].stat().st_size, files[name]), target)
        else:
            upload(target, files[name])

    lacking = [name for name in (*sizes, *texts) if name not in moved or there.get(paths.name(name)) != sizes[name]]
    for names in lacking, same:
        _each(f"Uploading to {url}", names, send)
    listing = {"same": same, "sizes": sizes, "texts": texts, "moved": moved}
    upload(_listing_of(url, manifest), json.dumps(listing).encode())
    upload(paths.join(url, MANIFEST), manifest)
    _note(folder, url, listing, elsewhere)
    copy = _copy_of(url, manifest)
    copy.parent.mkdir(parents=True, exist_ok=True)
    with locked(copy.with_suffix(".lock")):
        remove(copy)  # It may be damaged.
        return folder.rename(copy)


def _is_bulk(name: str) -> bool:
    return _BULK.fullmatch(paths.name(name)) is not None


def _elsewhere_in(folder: Path) -> dict[str, RemoteFile]:
    files = [file for note in sorted(folder.rglob(ELSEWHERE)) for file in files_elsewhere(note.parent).values()]
    return {str(file.home.relative_to(folder)): file for file in files}


def _note(folder: Path, url: str, listing: Json, names: Iterable[str]) -> None:
    """Tells the readers of each folder where at the URL these files are."""
    by_folder: defaultdict[Path, dict[str, tuple[str, int]]] = defaultdict(dict)
    for name in names:
        there = paths.join(url, listing.get("moved", {}).get(name, name))
        by_folder[(folder / name).parent][paths.name(name)] = there, listing["sizes"][name]
    for inner, files in by_folder.items():
        note_elsewhere(inner, files)


def _inode(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _repeat(file: RemoteFile, target: str) -> None:
    (system, inner), (other, copy) = paths.filesystem(file.url), paths.filesystem(target)
    if file.url == target:
        return
    if system.async_impl and system.protocol == other.protocol:  # An object store copies by itself.
        paths.retried(target, lambda: system.cp_file(inner, copy))
        return
    with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
        file.download(Path(scratch, "file"))
        upload(target, Path(scratch, "file"))


def _copy_of(url: str, manifest: bytes) -> Path:
    return cache_folder() / COPIES / hashlib.sha256(url.encode() + manifest).hexdigest()[:32]


def _listing_of(url: str, manifest: bytes) -> str:
    return paths.join(url, f"{_LISTINGS}/{hashlib.sha256(manifest).hexdigest()[:32]}.json")


def _fetch(url: str, manifest: bytes, copy: Path) -> None:
    """A fetch that is cut short leaves its whole files for the next."""
    partial, listing = copy.with_suffix(".fetching"), _listing(url, manifest)
    sizes, moved = listing["sizes"], listing.get("moved", {})
    for name in (
        *sizes,
        *listing["texts"],
        *listing.get("same", {}),
        *listing.get("same", {}).values(),
        *moved.values(),
    ):
        if name.startswith("/") or ".." in name.split("/"):
            raise ValueError(f"the plan at {url} names the file {name!r}, which lies outside it; build it again.")
    for inner in {(partial / name).parent for name in (*sizes, *listing["texts"], *listing.get("same", {}))}:
        inner.mkdir(parents=True, exist_ok=True)
    bulk = set(filter(_is_bulk, sizes))
    left = bulk if sum(sizes[name] for name in bulk) > SMALL_BYTES else set()

    def get(name: str) -> None:
        if not (partial / name).exists():
            RemoteFile(paths.join(url, moved.get(name, name)), sizes[name], partial / name).download(partial / name)

    _each(f"Fetching {url}", sizes.keys() - left, get)
    _note(partial, url, listing, sorted(left))
    for name, text in listing["texts"].items():
        (partial / name).write_text(text, "utf-8")
    for name, first in listing.get("same", {}).items():
        (partial / name).unlink(missing_ok=True)
        link_or_copy(partial / name, partial / first)
    (partial / MANIFEST).write_bytes(manifest)
    partial.rename(copy)


def _listing(url: str, manifest: bytes) -> Json:
    try:
        return json.loads(paths.read_bytes(_listing_of(url, manifest)))
    except FileNotFoundError:  # The folder was uploaded with another tool.
        sizes = {name: size for name, size in sizes_under(url).items() if not paths.name(name).startswith(".")}
        texts = {name: paths.read_bytes(paths.join(url, name)).decode() for name in sizes if name.endswith(".json")}
        return {"sizes": {name: size for name, size in sizes.items() if name not in texts}, "texts": texts}


def _each(description: str, names: Iterable[str], move: Callable[[str], None]) -> None:
    names = list(names)
    with progress_bar(description, len(names)) as advance, ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        for _ in pool.map(move, names):
            advance(1)
