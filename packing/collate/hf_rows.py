"""Packs as rows of an Arrow table, for trainers that collate for themselves."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from packing.collate.collator import Collator
from packing.collate.media import MEDIA_KEYS
from packing.collate.positions import counting
from packing.core.imports import require
from packing.samples import is_pack

_TOKENS_AT_A_TIME = 1 << 20


class Row(NamedTuple):
    """A pack's samples, one after the other."""

    input_ids: np.ndarray
    labels: np.ndarray  # Not shifted: a token's own id where it is learnt, and -100 elsewhere.
    seq_lengths: np.ndarray

    @property
    def position_ids(self) -> np.ndarray:
        return counting(self.seq_lengths).astype(np.int32)


def rows_of(packs: Iterable[object], reader: str) -> Iterator[Row]:
    """Refuses what such a row would lose. `reader` is whom the rows are for."""
    collator = Collator()
    for number, pack in enumerate(packs):
        if not is_pack(pack):
            raise ValueError(
                f"pack {number} is a {type(pack).__name__}; to_hf needs lists of samples, so drop the transform."
            )
        batch = collator([pack])
        for keys, what, remedy in [
            (MEDIA_KEYS, "images or other media", "train with PackTrainer"),
            ({"loss_weights"}, "loss weights", "train with PackTrainer"),
            ({"sample_index"}, "samples of several sequences, such as pairs", "train with PreferenceTrainer"),
        ]:
            if batch.keys() & keys:
                raise ValueError(f"pack {number} has {what}, which {reader}'s packed rows cannot hold; {remedy}.")
        values = batch["input_ids"][0], batch["labels"][0], batch["cu_seq_lens_q"].diff()
        yield Row(*(value.int().numpy() for value in values))


def write_rows(rows: Iterable[Mapping[str, Any]], open_writer: Callable[[Any], Any]) -> None:
    """Writes them a few megabytes at a time. `open_writer` takes their schema, and gives one of Arrow's writers."""
    arrow = require("pyarrow", "writing packs as rows")
    tables = map(arrow.Table.from_pylist, _in_parts(rows))
    first = next(tables)
    with open_writer(first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _in_parts(rows: Iterable[Mapping[str, Any]]) -> Iterator[list[Mapping[str, Any]]]:
    part, tokens = [], 0
    for row in rows:
        part.append(row)
        if (tokens := tokens + len(row["input_ids"])) >= _TOKENS_AT_A_TIME:
            yield part
            part, tokens = [], 0
    if part:
        yield part
