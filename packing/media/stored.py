"""A store's items as they are served: found, held against the build's digests, and loaded for the model."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from packing.core.stamps import NO_STAMP, stamp_of
from packing.media.files import MediaPaths, read_file
from packing.media.kinds import Item
from packing.media.medium import Inputs
from packing.pretrained.loading import load_saved_processor

if TYPE_CHECKING:
    from packing.media.processor import Processor


class StoredItem(NamedTuple):
    item: Item
    digest: int  # 0 where there is none, as for an item that the store itself holds.


def short_digest(sha256: bytes) -> int:
    return int.from_bytes(sha256[:8], "little")


@dataclass
class StoredMedia:
    """pillow and the processor are imported only once a sample needs them."""

    media_paths: MediaPaths
    settings: Mapping[str, Any] | None  # As `processor_settings` gave them.
    image_token_ids: Sequence[int]
    tokenizer: str
    trust_remote_code: bool
    processor_file: Callable[[], Path]
    image_size: int
    moved_to: str | None = None

    def items(self, file: int, references: Sequence[bytes], digests: Sequence[int]) -> list[StoredItem]:
        """Those of a sample from this file of rows. A store of an earlier release has no `digests`."""
        items = [self._where_it_is_now(self.media_paths.item(file, reference)) for reference in references]
        return list(map(StoredItem, items, digests or [0] * len(items)))

    def inputs(self, items: Sequence[StoredItem], ids: NDArray[np.int64]) -> Inputs:
        """What the model takes beside these `ids`."""
        digests = dict(items)

        def read(item: Item) -> bytes:
            return _checked_bytes(StoredItem(item, digests[item]))

        if self.settings is not None:
            return self._processor.inputs([each.item for each in items], read, ids, self.image_token_ids)
        from packing.media.images import decode_image, fixed_pixels

        return {
            "pixel_values": fixed_pixels([decode_image(item.file, read(item)) for item, _ in items], self.image_size)
        }

    def paths(self, items: Sequence[StoredItem], *, check: bool) -> list[tuple[str | bytes, int]]:
        """For a model that opens the files itself."""
        for each in items:
            if check and each.digest:
                _checked_bytes(each)
        return [(each.item.file, 0) for each in items]

    @cached_property
    def _processor(self) -> "Processor":
        from packing.media.processor import Processor

        settings = self.settings or {}
        how = self.tokenizer, self.trust_remote_code, settings["arguments"]
        return Processor(load_saved_processor(self.processor_file(), *how), settings)

    def _where_it_is_now(self, item: Item) -> Item:
        """In the folder that the files were moved to, the longest end of the old path that names one."""
        if self.moved_to is None or isinstance(item.file, bytes):
            return item
        root, steps = self.moved_to.rstrip("/"), item.file.split("/")
        paths = ["/".join([root, *steps[first:]]) for first in range(1, len(steps)) if steps[first]]
        return item._replace(file=next((path for path in paths if stamp_of(path) != NO_STAMP), paths[-1]))


def _checked_bytes(stored: StoredItem) -> bytes:
    data = read_file(stored.item)
    if stored.digest and short_digest(hashlib.sha256(data).digest()) != stored.digest:
        raise ValueError(f"{stored.item} has changed since the build; restore it, or build again")
    return data
