"""A store's folder: flat little-endian arrays, and a manifest that gives each one's type, size and checksum."""

import contextlib
import errno
import hashlib
import json
import mmap
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from packing.files import PARTIAL_SUFFIX
from packing.prepare.cache import digest_of, file_digest

FORMAT = "packplan-token-store"
VERSION = 1
MANIFEST = "manifest.json"

Manifest = dict[str, Any]


class ArrayWriter:
    """Appends to the arrays of a new store, so that none has to fit in memory."""

    def __init__(self, folder: Path, types: dict[str, DTypeLike]) -> None:
        self._types = {name: np.dtype(kind).newbyteorder("<") for name, kind in types.items()}
        self._hashes = {name: hashlib.sha256() for name in types}
        self._files: dict[str, BinaryIO] = {}
        self._folder = folder

    def __enter__(self) -> "ArrayWriter":
        with contextlib.ExitStack() as stack:
            self._files = {name: stack.enter_context((self._folder / name).open("wb")) for name in self._types}
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def append(self, name: str, values: ArrayLike | bytes) -> None:
        data = values if isinstance(values, bytes) else np.ascontiguousarray(values, self._types[name]).data
        self._files[name].write(data)
        self._hashes[name].update(data)

    def finish(self) -> dict[str, Any]:
        """The manifest's entry for each array, once all are on disk."""
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())
        return {
            name: {"type": self._types[name].str, "bytes": file.tell(), "sha256": self._hashes[name].hexdigest()}
            for name, file in self._files.items()
        }


@contextlib.contextmanager
def new_folder(folder: Path, beside: Path) -> Iterator[Path]:
    """Yields an empty folder inside `beside`, which becomes `folder` if the block ends well."""
    partial = beside / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
    partial.mkdir(parents=True)
    try:
        yield partial
        folder.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.rename(folder)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            for file in partial.iterdir():  # It holds the same store, which stays whole for those who are using it.
                file.replace(folder / file.name)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_manifest(folder: Path, content: Manifest) -> None:
    manifest = json.loads(json.dumps({"format": FORMAT, "version": VERSION, **content}))
    manifest["checksum"] = _checksum(manifest)
    with (folder / MANIFEST).open("w", encoding="utf-8") as file:
        json.dump(manifest, file, indent=1)
        file.flush()
        os.fsync(file.fileno())


def read_manifest(folder: Path) -> Manifest:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise ValueError(f"{folder} is not a token store: it has no {MANIFEST}.") from None
    except (ValueError, RecursionError):
        raise damaged(folder, f"its {MANIFEST} is not JSON") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"{folder} is not a token store: its {MANIFEST} is another program's.")
    if manifest.get("version") != VERSION:
        raise ValueError(
            f"The token store {folder} has format version {manifest.get('version')!r}, and this packplan reads "
            f"version {VERSION}. Upgrade packplan, or build the store again."
        )
    if manifest.get("checksum") != _checksum(manifest) or any(Path(name).name != name for name in manifest["arrays"]):
        raise damaged(folder, f"its {MANIFEST} was changed")
    return manifest


def map_array(folder: Path, name: str, entry: dict[str, Any]) -> NDArray[Any]:
    try:
        with (folder / name).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size != entry["bytes"]:
                raise damaged(folder, f"{name} has {size:,} bytes instead of {entry['bytes']:,}")
            # Not np.memmap, whose slices cost several times as much.
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else b"", entry["type"])
    except FileNotFoundError:
        raise damaged(folder, f"{name} is missing") from None


def checksum_problems(folder: Path, manifest: Manifest) -> list[str]:
    problems = []
    for name, entry in manifest["arrays"].items():
        try:
            if file_digest(folder / name).hex() != entry["sha256"]:
                problems.append(f"{folder / name} does not match its checksum")
        except OSError as error:
            problems.append(f"{folder / name} cannot be read ({error.strerror})")
    return problems


def damaged(folder: Path, cause: str) -> ValueError:
    return ValueError(f"The token store {folder} is damaged: {cause}. Delete it and build it again.")


def _checksum(manifest: Manifest) -> str:
    return digest_of({name: value for name, value in manifest.items() if name != "checksum"})
