"""A store's folder: flat little-endian arrays in one file, and a manifest with their places and the checksums."""

import contextlib
import errno
import json
import mmap
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from packing.core.digests import digest_of, file_digest
from packing.core.files import PARTIAL_SUFFIX

FORMAT = "packplan-token-store"
VERSION = 1
MANIFEST = "manifest.json"
ARRAYS = "arrays.bin"
_WORTH_MAPPING = 64 << 10

Manifest = dict[str, Any]


class StoreWriter:
    """Appends to the arrays and side files of a new store, so that none has to fit in memory."""

    def __init__(self, folder: Path, types: dict[str, DTypeLike], side_files: Sequence[str]) -> None:
        self._types = {name: np.dtype(kind).newbyteorder("<") for name, kind in types.items()}
        self._folder, self._side_files = folder, side_files
        self._files: dict[str, BinaryIO] = {}

    def __enter__(self) -> "StoreWriter":
        with contextlib.ExitStack() as stack:
            for name in (*self._types, *self._side_files):
                self._files[name] = stack.enter_context((self._folder / name).open("w+b"))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def append(self, name: str, values: ArrayLike) -> None:
        self._files[name].write(np.ascontiguousarray(values, self._types[name]).data)

    def write(self, side_file: str, data: bytes) -> None:
        self._files[side_file].write(data)

    def finish(self) -> Manifest:
        """Joins the arrays behind the first, which should be the largest: each mapped file holds a descriptor."""
        first, *others = self._types
        joined = self._files[first]
        arrays = {first: {"type": self._types[first].str, "offset": 0, "bytes": joined.tell()}}
        for name in others:
            joined.write(bytes(-joined.tell() % 8))
            arrays[name] = {"type": self._types[name].str, "offset": joined.tell(), "bytes": self._files[name].tell()}
            self._files[name].seek(0)
            shutil.copyfileobj(self._files[name], joined)
            (self._folder / name).unlink()
        (self._folder / first).rename(self._folder / ARRAYS)
        files = {}
        for name, file in [(ARRAYS, joined), *((name, self._files[name]) for name in self._side_files)]:
            file.flush()
            os.fsync(file.fileno())
            files[name] = {"bytes": file.tell(), "sha256": file_digest(self._folder / name).hex()}
        return {"arrays": arrays, "files": files}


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
    files = manifest.get("files", ())
    if manifest.get("checksum") != _checksum(manifest) or not files or any(Path(name).name != name for name in files):
        raise damaged(folder, f"its {MANIFEST} was changed")
    return manifest


def map_arrays(folder: Path, manifest: Manifest) -> dict[str, NDArray[Any]]:
    for name, entry in manifest["files"].items():
        if not (folder / name).is_file():
            raise damaged(folder, f"{name} is missing")
        if (size := (folder / name).stat().st_size) != entry["bytes"]:
            raise damaged(folder, f"{name} has {size:,} bytes instead of {entry['bytes']:,}")
    with (folder / ARRAYS).open("rb") as file:
        is_small = manifest["files"][ARRAYS]["bytes"] < _WORTH_MAPPING
        # Not np.memmap, whose slices cost several times as much.
        data = memoryview(file.read() if is_small else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return {
        name: np.frombuffer(data[entry["offset"] : entry["offset"] + entry["bytes"]], entry["type"])
        for name, entry in manifest["arrays"].items()
    }


def checksum_problems(folder: Path, manifest: Manifest) -> list[str]:
    problems = []
    for name, entry in manifest["files"].items():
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
