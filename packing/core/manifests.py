"""The manifest of a stored folder: versioned JSON with a checksum of its own, written after what it describes."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packing.core.files import atomic_file

MANIFEST = "manifest.json"

Manifest = dict[str, Any]


class DamagedError(ValueError):
    """Stored bytes are not those that were written."""


@dataclass(frozen=True, kw_only=True)
class FolderFormat:
    name: str
    version: int
    checksum: Callable[[Manifest], str]
    subject: str  # Followed by the folder, it opens a message.
    remedy: str  # For damage.

    def write(self, folder: Path, content: Manifest) -> None:
        manifest = json.loads(json.dumps({"format": self.name, "version": self.version, **content}))
        manifest["checksum"] = self.checksum(manifest)
        with atomic_file(folder / MANIFEST) as file:
            file.write(json.dumps(manifest, indent=1).encode())

    def read(self, folder: Path) -> Manifest:
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            version = manifest["version"]
        except (ValueError, KeyError, TypeError, RecursionError):
            raise self.damaged(folder, f"{MANIFEST} is cut off or is not valid") from None
        if isinstance(version, int) and version > self.version:
            raise ValueError(
                f"{self.subject} {folder} has format version {version}, which is newer than this packplan reads "
                f"({self.version}); upgrade packplan."
            )
        if manifest.pop("checksum", None) != self.checksum(manifest):
            raise self.damaged(folder, f"{MANIFEST} was altered and fails its checksum")
        return manifest

    def is_named_in(self, folder: Path) -> bool:
        """Whether the folder has a manifest that claims this format, be it damaged further on."""
        if not (folder / MANIFEST).is_file():
            return False
        with (folder / MANIFEST).open("rb") as file:
            return self.name.encode() in file.read(256)

    def damaged(self, folder: Path, problem: str) -> DamagedError:
        return DamagedError(f"{self.subject} {folder} is damaged: {problem}. {self.remedy}")


def touched_since_saved(file: Path) -> bool:
    return file.stat().st_mtime_ns > file.with_name(MANIFEST).stat().st_mtime_ns
