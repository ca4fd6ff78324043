"""A plan's folder: a versioned JSON manifest, and one .npy file for each array.

Array files are named after their content and the manifest is replaced last, so a save that is cut
short leaves the old plan whole.
"""

import os
import re
import zlib
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np

from packing import migrate
from packing.core import paths
from packing.core.digests import digest
from packing.core.files import atomic_file, locked, remove_partials, writing_to
from packing.core.folders import (
    MANIFEST,
    Blocks,
    CheckedArray,
    FolderFormat,
    block_checksums,
    block_count,
    map_file,
    touched_since_saved,
)
from packing.core.remote import RemoteArray, files_elsewhere
from packing.plan.provenance import Json

BLOCK = 16_384  # Entries under one checksum.


class Arrays:
    folder: Path | None = None

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._arrays, self._sizes = dict(arrays), {name: len(array) for name, array in arrays.items()}
        for array in self._arrays.values():
            array.flags.writeable = False

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Arrays, (self.read_all(),)

    def names(self) -> list[str]:
        return list(self._sizes)

    def size(self, name: str) -> int:
        return self._sizes[name]

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        return self._arrays[name][start:stop]

    def read_all(self) -> dict[str, np.ndarray]:
        return {name: self.read(name) for name in self._sizes}


class MappedArrays(Arrays):
    folder: Path

    def __init__(self, sizes: dict[str, int], folder: Path, checked: Mapping[str, CheckedArray | RemoteArray]) -> None:
        self._sizes, self.folder, self._checked = sizes, folder, checked

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        return self._checked[name].read(start, stop)


VERSION = 3
_FORMAT = FolderFormat(
    name="packplan-plan",
    version=VERSION,
    checksum=digest,
    subject="the plan in",
    remedy="Copy the folder again, or rebuild the plan.",
)
_LOCK = ".plan.lock"
_ARRAY_FILE = re.compile(r"[a-z_0-9]+\.[0-9a-f]{16}\.npy")
# How much of each array is checked on opening; more where it was written to after the save.
_CHECKED_AT_ONCE, _CHECKED_IF_TOUCHED = 2 * BLOCK, 1024 * BLOCK


def write_plan(folder: Path, facts: Json, arrays: Arrays) -> None:
    contents = arrays.read_all()
    contents["checksums"] = np.concatenate([block_checksums(each, BLOCK, _salt(facts)) for each in contents.values()])
    tag = digest(facts["fingerprint"], contents["checksums"])[:16]
    files = {name: f"{_file_stem(name, i)}.{tag}.npy" for i, name in enumerate(contents)}
    entries = [
        {"name": n, "file": files[n], "dtype": each.dtype.str, "size": len(each)} for n, each in contents.items()
    ]

    check_destination(folder)
    with writing_to(folder, "the plan", "save it elsewhere"):
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder / _LOCK):
            for name, array in contents.items():
                with atomic_file(folder / files[name]) as file:
                    np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
                    file.write(array.data)  # Not np.save, whose error on a full disk does not say so.
            _FORMAT.write(folder, {**facts, "arrays": entries})
            for path in folder.iterdir():
                if _ARRAY_FILE.fullmatch(path.name) and tag not in path.name:
                    path.unlink()
            remove_partials(folder)


def _salt(facts: Json) -> int:
    return int(facts["fingerprint"][:8], 16)


def check_destination(place: str | os.PathLike[str]) -> None:
    """Refuses to save, to a folder or a URL, where that would overwrite something that is no plan."""
    if paths.is_url(place):
        manifest = paths.join(paths.absolute(place), MANIFEST)
        if paths.is_file(manifest) and _FORMAT.name.encode() not in paths.read_bytes(manifest)[:256]:
            raise FileExistsError(f"{place} holds a {MANIFEST} that is not a plan's; save into another folder.")
        return
    folder = Path(place)
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, and a plan is saved as a folder; choose another path.")
    if (folder / MANIFEST).exists() and not is_plan(folder):
        raise FileExistsError(f"{folder} holds a {MANIFEST} that is not a plan's; save into another folder.")


def is_plan(folder: Path) -> bool:
    """Whether the folder holds a plan, be it damaged."""
    if not (folder / MANIFEST).is_file():
        return False
    return _FORMAT.is_named_in(folder) or any(_ARRAY_FILE.fullmatch(p.name) for p in folder.iterdir())


def read_plan(folder: Path) -> tuple[Json, MappedArrays]:
    manifest = _read_manifest(folder)
    while True:
        try:
            return manifest, _map_arrays(folder, manifest)
        except (FileNotFoundError, ValueError):
            earlier, manifest = manifest, _read_manifest(folder)
            if manifest == earlier:  # Otherwise a save removed the arrays just now, and there are new ones.
                raise


def _map_arrays(folder: Path, manifest: Json) -> MappedArrays:
    entries = {entry["name"]: entry for entry in manifest["arrays"]}
    all_checksums, elsewhere = _map_array(folder, entries.pop("checksums")), files_elsewhere(folder)
    ends = np.cumsum([block_count(entry["size"], BLOCK) for entry in entries.values()])
    checked: dict[str, CheckedArray | RemoteArray] = {}
    for (name, entry), checksums in zip(entries.items(), np.split(all_checksums, ends[:-1]), strict=True):
        blocks = Blocks(BLOCK, checksums, zlib.crc32, _salt(manifest), partial(_altered, folder, name))
        if file := elsewhere.get(entry["file"]):
            kind, size = np.dtype(entry["dtype"]), entry["size"]
            checked[name] = RemoteArray(file, file.size - size * kind.itemsize, kind, size, blocks)
        else:
            checked[name] = CheckedArray(_map_array(folder, entry), blocks)
            checked[name].read(
                0, _CHECKED_IF_TOUCHED if touched_since_saved(folder / entry["file"]) else _CHECKED_AT_ONCE
            )
    return MappedArrays({name: entry["size"] for name, entry in entries.items()}, folder, checked)


def _altered(folder: Path, name: str, entry: int) -> ValueError:
    return _FORMAT.damaged(folder, f"its {name} fail their checksum from entry {entry:,} on")


def _file_stem(name: str, position: int) -> str:
    """Costs have names that users chose, and those stay out of paths."""
    return name if name.isidentifier() else f"cost_{position}"


def _read_manifest(folder: Path) -> Json:
    if not is_plan(folder):
        raise FileNotFoundError(
            f"there is no plan in {folder}: it has no plan's {MANIFEST}. "
            "Give the folder that `plan.save` or `packplan build` wrote."
        )
    return migrate.plan(_FORMAT.read(folder))


def _map_array(folder: Path, entry: Json) -> np.ndarray:
    path = folder / entry["file"]
    if not _ARRAY_FILE.fullmatch(entry["file"]) or not path.is_file():
        raise _FORMAT.damaged(folder, f"{entry['file']} is missing")
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except OSError:
        raise
    except Exception:  # numpy has several kinds of error for a bad header.
        raise _FORMAT.damaged(folder, f"{path.name} is cut off or altered") from None
    expected = entry["dtype"], (entry["size"],), array.offset + array.nbytes
    if (array.dtype.str, array.shape, path.stat().st_size) != expected:
        raise _FORMAT.damaged(folder, f"{path.name} is cut off or altered")
    return map_file(path)[array.offset :].view(array.dtype)


def reordered(column: np.ndarray, *orders: np.ndarray) -> np.ndarray:
    """`column[concatenate(orders)]` without the wide copy of the index that numpy would make."""
    result = np.empty(sum(map(len, orders)), column.dtype)
    done = 0
    for order in orders:
        for start in range(0, len(order), 1 << 16):
            chunk = order[start : start + (1 << 16)]
            column.take(chunk, out=result[done : done + len(chunk)], mode="clip")
            done += len(chunk)
    return result
