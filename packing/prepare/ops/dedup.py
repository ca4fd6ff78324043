"""Exact de-duplication."""

import hashlib
import json
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from packing.prepare.ops.batches import CONTENT_COLUMNS, Batch, Dataset, in_form_of, select, to_batch, to_rows
from packing.prepare.ops.operators import Operator

DIGEST = np.dtype("S16")
_PARTS = 128
_SCAN = 1 << 18


class DocumentDeduplicator(Operator):
    """Keeps the first of the rows that are equal in everything but `meta`. No operator ever moves past it."""

    name = "document_deduplicator"
    reads, writes = CONTENT_COLUMNS, ()

    def run(self, dataset: Dataset, *, exporter: object = None, tracer: object = None) -> Dataset:
        return in_form_of(dataset, self._apply(to_batch(dataset)))

    def _apply(self, batch: Batch, rank: int | None = None) -> Batch:
        firsts = first_equal(digests(batch))
        return select(batch, np.flatnonzero(firsts == np.arange(len(firsts))).tolist())


def _plain(value: object) -> object:
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    return value.tolist() if hasattr(value, "tolist") else str(value)


_encode = json.JSONEncoder(sort_keys=True, default=_plain).encode


def digests(batch: Batch) -> NDArray[np.bytes_]:
    """128 bits a row, so that a billion rows meet by chance with odds below 1e-20."""
    content = {name: batch[name] for name in CONTENT_COLUMNS if name in batch}
    if batch and not content:
        raise ValueError(f"there is nothing to compare: the rows have none of the columns {CONTENT_COLUMNS}.")
    return np.array([hashlib.sha256(_encode(row).encode()).digest() for row in to_rows(content)], dtype=DIGEST)


def first_equal(values: NDArray[np.bytes_]) -> NDArray[np.intp]:
    """For each value, the position of the first that equals it."""
    halves = values.view(np.uint64).reshape(-1, 2)
    order = np.lexsort(halves.T)  # Stable, so the first of equals leads them.
    leads = np.ones(len(order), bool)
    leads[1:] = np.diff(halves[order], axis=0).any(axis=1)
    firsts = np.empty_like(order)
    firsts[order] = order[leads][np.cumsum(leads) - 1]
    return firsts


def repeats_among(
    values: NDArray[np.bytes_], fates: NDArray[np.integer], step: int
) -> Iterator[tuple[NDArray[np.intp], NDArray[np.intp]]]:
    """Of the rows that reach a step, those that repeat an earlier one, each with that one.

    They come in parts, by the first byte of their digest, so that sorting takes little memory beside the digests.
    """
    parts = values.view(np.uint8)[:: DIGEST.itemsize] % np.uint8(_PARTS)
    stretches = [slice(start, start + _SCAN) for start in range(0, len(parts) + 1, _SCAN)]
    for part in range(_PARTS):
        found = [at.start + np.flatnonzero((parts[at] == part) & (fates[at] >= step)) for at in stretches]
        rows = np.concatenate(found)
        firsts = rows[first_equal(values[rows])]
        yield rows[firsts != rows], firsts[firsts != rows]
