"""Where a store's data lies, and how a store names images so that the data can move."""

import copy
import os
from dataclasses import dataclass
from typing import Any

_RELATIVE, _ABSOLUTE, _EMBEDDED = b"r", b"a", b"e"


@dataclass(frozen=True)
class ImagePaths:
    files: list[str]
    image_root: str | None

    def reference(self, file: int, image: str | bytes, *, absolute: bool) -> bytes:
        """`absolute` is for a path that the row itself gives in full, which stays when the data moves."""
        if isinstance(image, bytes):
            return _EMBEDDED + image
        if absolute:
            return _ABSOLUTE + os.fsencode(image)
        folder = self._folder(file)
        inside = image.startswith(folder + os.sep)
        return _RELATIVE + os.fsencode(image[len(folder) + 1 :] if inside else os.path.relpath(image, folder))

    def image(self, file: int, reference: bytes) -> str | bytes:
        return reference[1:] if reference[:1] == _EMBEDDED else self.path(file, reference)

    def path(self, file: int, reference: bytes) -> str:
        path = os.fsdecode(reference[1:])
        return path if reference[:1] == _ABSOLUTE else f"{self._folder(file)}{os.sep}{path}"

    def _folder(self, file: int) -> str:
        return (self.image_root or self.files[file].rpartition(os.sep)[0]).rstrip(os.sep)


def with_example_files(ops_report: dict[str, Any], renamed: dict[Any, Any]) -> dict[str, Any]:
    """A copy of the operators' report in which the removed rows' files go by other names."""
    report = copy.deepcopy(ops_report)
    for step in report["steps"]:
        for example in step["examples"]:
            example["file"] = renamed.get(example["file"], example["file"])
    return report
