"""Columns: named flat arrays, each with one entry a sample, or a token, sequence or image of one."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

KEPT = "keep."  # Starts the name of a column that the rows brought along.

Columns = dict[str, dict[str, NDArray[Any]]]  # By what there is one entry for, and then by name.


class Nesting(NamedTuple):
    within: str
    counts: str  # The column that says how many each of those has.
    offsets: str  # Its running sum from 0, which a store holds too.


NESTINGS = {
    "token": Nesting("sample", "lengths", "token_offsets"),
    "sequence": Nesting("sample", "sequences", "first_sequences"),
    "image": Nesting("sample", "images", "first_images"),
    "image_byte": Nesting("image", "image_sizes", "image_offsets"),
}


def selected(columns: Columns, samples: NDArray[np.bool_]) -> Columns:
    """What belongs to the marked samples."""
    masks = {"sample": samples}
    for per, (within, counts, _) in NESTINGS.items():
        if per in columns:
            masks[per] = np.repeat(masks[within], columns[within][counts])
    return {per: {name: array[masks[per]] for name, array in named.items()} for per, named in columns.items()}


def running_sum(counts: NDArray[Any]) -> NDArray[np.int64]:
    """From 0, so one entry longer."""
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(counts, dtype=np.int64)])
