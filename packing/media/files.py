"""The files that rows name: where relative paths start, reading them, and how a store refers to them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from packing.core import archives, paths
from packing.media.kinds import AUDIO, IMAGE, VIDEO, Item

MAX_FILE_BYTES = 1 << 30
_RELATIVE, _ABSOLUTE, _EMBEDDED = b"r", b"a", b"e"
# What goes before the reference of any item but an image: for its kind, or for a first or a later frame.
_TAGS = {(VIDEO, None): b"V", (AUDIO, None): b"S", (VIDEO, 0): b"F", (VIDEO, 1): b"G"}
_TAGGED = {tag: meaning for meaning, tag in _TAGS.items()}


class AbsolutePath(str):
    """A path that its row gave in full. Unlike the others, it stays the same when the data moves."""

    __slots__ = ()


class Fault(Exception):
    """What is wrong with an item, as the rest of a sentence that starts with its name."""


@contextmanager
def faults_of(item: Item) -> Iterator[None]:
    """Makes any fault of the item a ValueError that names it."""
    try:
        yield
    except (ConnectionError, PermissionError, ModuleNotFoundError):  # Not the item's, so its row must not be skipped.
        raise
    except FileNotFoundError:
        where = f"the folder of the {item.kind.field}"
        raise ValueError(f"{item} is missing; restore it, or set image_root to {where}") from None
    except Fault as fault:
        raise ValueError(f"{item} {fault}") from None
    except Exception as error:  # Decoders raise many kinds on damaged files.
        raise ValueError(f"{item} cannot be read ({error})") from error


def read_file(item: Item) -> bytes:
    if isinstance(item.file, bytes):
        return item.file
    with faults_of(item):
        return archives.read(item.file, MAX_FILE_BYTES)


def checked_root(given: str) -> str:
    """`image_root` in full: a folder, a zip archive, a folder in one, or the URL of any of these."""
    root = paths.absolute(given)
    # A web server need not show its folders.
    if not (paths.is_web(root) or archives.member(root + "/") or paths.is_dir(root)):
        raise ValueError(f"image_root is {given!r}, which is not a folder or a zip archive.")
    return root


def find_root(file: str, folder: str, is_given: bool, names: Sequence[str]) -> str:
    """`folder` or, as in Flickr8k and LLaVA, the one folder in it that has the first rows' images."""
    relative = [name for name in names if not os.path.isabs(name) and not paths.is_url(name)]  # noqa: PTH117
    in_zip = archives.member(folder + "/") if relative else None

    def has_them(root: str) -> bool:
        return any(_exists(paths.join(root, name)) for name in relative)

    if not relative or (is_given and not in_zip) or (paths.is_web(folder) and not in_zip) or has_them(folder):
        return folder
    if in_zip:
        inside = sorted({name.partition("/")[0] for name in archives.zip_of(in_zip.archive).namelist() if "/" in name})
    else:
        inside = [name for name, is_folder in paths.children(folder) if is_folder]
    inner = [root for root in (paths.join(folder, name) for name in inside) if has_them(root)]
    if len(inner) > 1:
        raise ValueError(f"{file}: its images are in both {inner[0]} and {inner[1]}; choose one with `image_root`.")
    return inner[0] if inner else folder


def _exists(path: str) -> bool:
    try:
        archives.size_of(path)
    except FileNotFoundError:
        return False
    return True


@dataclass(frozen=True)
class MediaPaths:
    """A reference is the item itself, or a path: in full, or from `image_root` or else its row's file's folder."""

    files: list[str]  # Those of the rows.
    image_root: str | None

    def reference(self, file: int, item: Item) -> bytes:
        return _TAGS.get((item.kind, item.frame and 1), b"") + self._untagged(file, item.file)

    def item(self, file: int, reference: bytes) -> Item:
        kind, frame = _TAGGED.get(reference[:1], (IMAGE, None))
        rest = reference if kind is IMAGE else reference[1:]
        if rest[:1] == _EMBEDDED:
            return Item(kind, rest[1:], frame)
        path = os.fsdecode(rest[1:])
        return Item(kind, path if rest[:1] == _ABSOLUTE else f"{self._folder(file)}/{path}", frame)

    def path(self, file: int, reference: bytes) -> str:
        return os.fsdecode(self.item(file, reference).file)

    def _untagged(self, file: int, path: str | bytes) -> bytes:
        if isinstance(path, bytes):
            return _EMBEDDED + path
        folder, is_absolute = self._folder(file), isinstance(path, AbsolutePath)
        if not is_absolute and path.startswith(f"{folder}/"):
            return _RELATIVE + os.fsencode(path[len(folder) + 1 :])
        if is_absolute or paths.is_url(path) or not folder.startswith("/"):
            return _ABSOLUTE + os.fsencode(path)
        return _RELATIVE + os.fsencode(os.path.relpath(path, folder))

    def _folder(self, file: int) -> str:
        return (self.image_root or self.files[file].rpartition("/")[0]).rstrip("/")
