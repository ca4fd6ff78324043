"""Whether a store's image files are still those that it was built from, looking at as many as the user asks."""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import NDArray

from packing.core.cache import one_at_a_time, remember
from packing.core.digests import digest_of
from packing.core.stamps import RECORD, file_digests, refreshed
from packing.media.files import MediaPaths
from packing.store.folder import WATCHED
from packing.store.manifest import Manifest

SAMPLED = 1000
# The system rounds a process's start down by up to a second, and the clocks of two machines differ a little.
_START_MARGIN_SECONDS = 2
_relied_on: set[float] = set()  # The checks that this process has made or taken over, by when they began.


class ImageCheck:
    def __init__(self, store: Path, paths: MediaPaths, cache: Path) -> None:
        self._listing, self._paths = store / WATCHED, paths
        listed = Manifest.read(store).files[WATCHED]
        self._has_images = bool(listed["bytes"])
        self._records = cache / "digests" / digest_of([listed["sha256"], paths.files, paths.image_root])
        self._last = self._records.with_suffix(".last")

    def digest(self, how_many: str = "all") -> str:
        """Of the image files as they are now; or, under "sample" and "none", as they were at the last full check."""
        if not self._has_images:
            return hashlib.sha256().hexdigest()
        with one_at_a_time(self._last):
            with contextlib.suppress(OSError, ValueError, KeyError):
                last = json.loads(self._last.read_bytes())
                if how_many == "none" or _is_by_another_rank(last["began"]) or self._sample_agrees(how_many):
                    _relied_on.add(last["began"])
                    return last["digest"]
            began = time.time()
            return self._note(file_digests(self._images(), self._records), began)

    def remember(self, records: NDArray[np.void]) -> None:
        """Takes what a build has just found, so that the images are not read again."""
        if self._has_images:
            remember(self._records, records.tobytes())
            self._note(records["digest"], time.time())

    def _images(self, step: int = 1) -> Iterator[str]:
        with self._listing.open("rb") as lines:
            for file, reference in map(json.loads, islice(lines, 0, None, step)):
                yield self._paths.path(file, os.fsencode(reference))

    def _sample_agrees(self, how_many: str) -> bool:
        if how_many != "sample":
            return False
        records = np.memmap(self._records, RECORD, "r")
        step = -(-len(records) // SAMPLED)
        known = np.array(records[::step])
        return np.array_equal(refreshed(list(self._images(step)), known)["digest"], records["digest"][::step])

    def _note(self, digests: NDArray[np.void], began: float) -> str:
        digest = hashlib.sha256(digests.tobytes()).hexdigest()
        _relied_on.add(began)
        remember(self._last, json.dumps({"digest": digest, "began": began}).encode())
        return digest


def _is_by_another_rank(began: float) -> bool:
    """Ranks start together, so a check that began after this process did is as good as its own, once."""
    is_rank = (os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_NTASKS") or "1") != "1"
    started = psutil.Process().create_time() + _START_MARGIN_SECONDS
    return is_rank and began not in _relied_on and began > started
