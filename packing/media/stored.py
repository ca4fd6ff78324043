"""A store's images as they are served: found, held against the build's digests, and turned into pixels."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from packing.core.stamps import NO_STAMP, stamp_of
from packing.media.image_files import ImagePaths
from packing.store.folder import StoreFolder


class StoredImage(NamedTuple):
    image: str | bytes
    digest: int  # 0 where there is none, as for an image that the store itself holds.


def short_digest(sha256: bytes) -> int:
    return int.from_bytes(sha256[:8], "little")


class StoreImages:
    def __init__(self, folder: StoreFolder, serving: dict[str, Any], trust_remote_code: bool) -> None:
        self._folder, self._serving, self._trust_remote_code = folder, serving, trust_remote_code
        self._paths = ImagePaths(serving["files"], serving["image_root"])

    def references(self, index: int) -> list[bytes]:
        first, last = self._folder.read("first_images", index, index + 2).tolist()
        spans = pairwise(self._folder.read("image_offsets", first, last + 1).tolist())
        return [self._folder.read("image_data", start, stop).tobytes() for start, stop in spans]

    def of(self, index: int, file: int) -> list[StoredImage]:
        images = [self._where_it_is_now(self._paths.image(file, each)) for each in self.references(index)]
        span = self._folder.read("first_images", index, index + 2).tolist()
        digests = self._folder.read("image_digests", *span).tolist() or [0] * len(images)
        return list(map(StoredImage, images, digests))

    def paths(self, images: Sequence[StoredImage]) -> list[tuple[str | bytes, int]]:
        """For a model that opens the files itself."""
        if self._serving["check_images"] != "none":
            for each in images:
                if each.digest:
                    _checked_bytes(each)
        return [(each.image, 0) for each in images]

    def media(self, images: Sequence[StoredImage], ids: NDArray[np.int64], token_ids: Sequence[int]) -> dict[str, Any]:
        from packing.media.image_files import decode_image
        from packing.media.processor import fixed_pixels

        pictures = [decode_image(each.image, _checked_bytes(each)) for each in images]
        if self.processor is None:
            return {"pixel_values": fixed_pixels(pictures, self._serving["image_size"])}
        return self.processor.media(pictures, ids, token_ids)

    @cached_property
    def processor(self) -> Any:
        planned = self._folder.manifest.tokenizer.processor
        if planned is None:
            return None
        from packing.prepare.tokenize.pretrained import open_processor

        for name in self._folder.manifest.tokenizer_files:
            self._folder.side_file(name)
        name = self._serving["tokenizer"]
        return open_processor(self._folder.path, name, self._trust_remote_code, planned["arguments"])

    def _where_it_is_now(self, image: str | bytes) -> str | bytes:
        """In the folder that images were moved to, the longest end of the old path that names a file."""
        root = self._serving.get("moved_images")
        if root is None or isinstance(image, bytes):
            return image
        steps = image.split("/")
        paths = ["/".join([root.rstrip("/"), *steps[first:]]) for first in range(1, len(steps)) if steps[first]]
        return next((path for path in paths if stamp_of(path) != NO_STAMP), paths[-1])


def _checked_bytes(stored: StoredImage) -> bytes:
    from packing.media.image_files import read_image

    data = read_image(stored.image)
    if stored.digest and short_digest(hashlib.sha256(data).digest()) != stored.digest:
        raise ValueError(f"the image {stored.image!s} has changed since the build; restore it, or build again")
    return data
