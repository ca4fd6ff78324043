"""A plan's folder: a versioned JSON manifest, and one .npy file for each array.

Array files are named after their content and the manifest is replaced last, so a save that is cut
short leaves the old plan whole.
"""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from packing.core.digests import digest
from packing.core.files import PARTIAL_SUFFIX, atomic_file
from packing.plan.arrays import BLOCK, Arrays, MappedArrays, block_checksum, block_count, damaged

FORMAT = "packplan-plan"
VERSION = 1
MANIFEST = "manifest.json"
_LOCK = ".plan.lock"
_ARRAY_FILE = re.compile(r"[a-z_0-9]+\.[0-9a-f]{16}\.npy")
# How much of each array is checked on opening; more where it was written to after the save.
_CHECKED_AT_ONCE, _CHECKED_IF_TOUCHED = 2 * BLOCK, 1024 * BLOCK


def write_plan(folder: Path, facts: dict[str, Any], arrays: Arrays) -> None:
    from filelock import FileLock

    contents = arrays.read_all()
    salt = int(facts["fingerprint"][:8], 16)
    sums = [block_checksum(array, block, salt) for array in contents.values() for block in range(block_count(array))]
    contents["checksums"] = np.array(sums, dtype="<u4")
    tag = digest(facts["fingerprint"], contents["checksums"])[:16]
    entries = [
        {"name": name, "file": f"{_file_stem(name, i)}.{tag}.npy", "dtype": array.dtype.str, "size": len(array)}
        for i, (name, array) in enumerate(contents.items())
    ]
    manifest = json.loads(json.dumps({"format": FORMAT, "version": VERSION, **facts, "arrays": entries}))
    manifest["checksum"] = digest(manifest)

    check_destination(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / _LOCK):
        for entry in manifest["arrays"]:
            with atomic_file(folder / entry["file"]) as file:
                np.save(file, contents[entry["name"]], allow_pickle=False)
        with atomic_file(folder / MANIFEST) as file:
            file.write(json.dumps(manifest, indent=1).encode())
        for path in folder.iterdir():
            stale_array = _ARRAY_FILE.fullmatch(path.name) and tag not in path.name
            if stale_array or re.fullmatch(rf"\..+\.[0-9a-f]{{32}}{PARTIAL_SUFFIX}", path.name):
                path.unlink()


def check_destination(folder: Path) -> None:
    """Refuses to save where that would overwrite something that is no plan."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, and a plan is saved as a folder; choose another path.")
    if (folder / MANIFEST).exists() and not is_plan(folder):
        raise FileExistsError(f"{folder} holds a {MANIFEST} that is not a plan's; save into another folder.")


def is_plan(folder: Path) -> bool:
    """Whether the folder holds a plan, be it damaged."""
    if not (folder / MANIFEST).is_file():
        return False
    with (folder / MANIFEST).open("rb") as file:
        return FORMAT.encode() in file.read(256) or any(_ARRAY_FILE.fullmatch(p.name) for p in folder.iterdir())


def read_plan(folder: Path) -> tuple[dict[str, Any], MappedArrays]:
    manifest = _read_manifest(folder)
    while True:
        try:
            return manifest, _map_arrays(folder, manifest)
        except (FileNotFoundError, ValueError):
            earlier, manifest = manifest, _read_manifest(folder)
            if manifest == earlier:  # Otherwise a save removed the arrays just now, and there are new ones.
                raise


def _map_arrays(folder: Path, manifest: dict[str, Any]) -> MappedArrays:
    entries = {entry["name"]: entry for entry in manifest["arrays"]}
    mapped = {name: _map_array(folder, entry) for name, entry in entries.items()}
    checksums = mapped.pop("checksums")
    arrays = MappedArrays(mapped, folder, checksums, salt=int(manifest["fingerprint"][:8], 16))
    saved_at = (folder / MANIFEST).stat().st_mtime_ns
    for name in mapped:
        touched = (folder / entries[name]["file"]).stat().st_mtime_ns > saved_at
        arrays.read(name, 0, _CHECKED_IF_TOUCHED if touched else _CHECKED_AT_ONCE)
    return arrays


def _file_stem(name: str, position: int) -> str:
    """Costs have names that users chose, and those stay out of paths."""
    return name if name.isidentifier() else f"cost_{position}"


def _read_manifest(folder: Path) -> dict[str, Any]:
    if not is_plan(folder):
        raise FileNotFoundError(
            f"there is no plan in {folder}: it has no plan's {MANIFEST}. "
            "Give the folder that `plan.save` or `packplan build` wrote."
        )
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version = manifest["version"]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise damaged(folder, f"{MANIFEST} is cut off or is not valid") from None
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"the plan in {folder} has format version {version}, which is newer than this packplan reads "
            f"({VERSION}); upgrade packplan."
        )
    if manifest.pop("checksum", None) != digest(manifest):
        raise damaged(folder, f"{MANIFEST} was altered and fails its checksum")
    return manifest


def _map_array(folder: Path, entry: dict[str, Any]) -> np.ndarray:
    path = folder / entry["file"]
    if not _ARRAY_FILE.fullmatch(entry["file"]) or not path.is_file():
        raise damaged(folder, f"{entry['file']} is missing")
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except OSError:
        raise
    except Exception:  # numpy has several kinds of error for a bad header.
        raise damaged(folder, f"{path.name} is cut off or altered") from None
    expected = entry["dtype"], (entry["size"],), array.offset + array.nbytes
    if (array.dtype.str, array.shape, path.stat().st_size) != expected:
        raise damaged(folder, f"{path.name} is cut off or altered")
    return np.asarray(array)
