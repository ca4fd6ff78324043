"""How a store names images, so that the data can move."""

import os
from dataclasses import dataclass

from packing.core.paths import is_url

_RELATIVE, _ABSOLUTE, _EMBEDDED = b"r", b"a", b"e"


@dataclass(frozen=True)
class ImagePaths:
    """A reference is the image itself, or a path: in full, or from `image_root` or else its row's file's folder."""

    files: list[str]
    image_root: str | None

    def reference(self, file: int, image: str | bytes, *, absolute: bool) -> bytes:
        """`absolute` is for a path that the row itself gives in full, which stays when the data moves."""
        if isinstance(image, bytes):
            return _EMBEDDED + image
        folder = self._folder(file)
        if not absolute and image.startswith(f"{folder}/"):
            return _RELATIVE + os.fsencode(image[len(folder) + 1 :])
        if absolute or is_url(image) or not folder.startswith("/"):
            return _ABSOLUTE + os.fsencode(image)
        return _RELATIVE + os.fsencode(os.path.relpath(image, folder))

    def image(self, file: int, reference: bytes) -> str | bytes:
        return reference[1:] if reference[:1] == _EMBEDDED else self.path(file, reference)

    def path(self, file: int, reference: bytes) -> str:
        path = os.fsdecode(reference[1:])
        return path if reference[:1] == _ABSOLUTE else f"{self._folder(file)}/{path}"

    def _folder(self, file: int) -> str:
        return (self.image_root or self.files[file].rpartition("/")[0]).rstrip("/")
