"""Packs as the rows of a `datasets.Dataset`, in the columns that TRL gives its own packs."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from packing.collate.collator import Collator
from packing.collate.media import MEDIA_KEYS
from packing.core.imports import require
from packing.samples import is_pack

_COLUMNS = ("input_ids", "labels", "seq_lengths")
_PACKS_AT_A_TIME = 256


def to_hf(packs: Iterable[Any]) -> Any:
    """One row a pack, held in memory at eight bytes a token."""
    datasets, arrow = require("datasets", "to_hf"), require("pyarrow", "to_hf")
    schema = arrow.schema([(name, arrow.list_(arrow.int32())) for name in _COLUMNS])
    collator = Collator()
    rows = (_row(collator, number, pack) for number, pack in enumerate(packs))
    parts = iter(lambda: list(islice(rows, _PACKS_AT_A_TIME)), [])
    batches = [arrow.RecordBatch.from_pylist(part, schema) for part in parts]
    return datasets.Dataset(arrow.Table.from_batches(batches, schema))


def _row(collator: Collator, number: int, pack: Any) -> dict[str, Any]:
    if not is_pack(pack):
        raise ValueError(
            f"pack {number} is a {type(pack).__name__}; to_hf needs lists of samples, so drop the transform."
        )
    batch = collator([pack])
    for keys, what, remedy in [
        (MEDIA_KEYS, "images or other media", "train with PackTrainer"),
        ({"loss_weights"}, "loss weights", "train with PackTrainer"),
        ({"sample_index"}, "samples of several sequences", "collate them with PackCollator, in a loop of your own"),
    ]:
        if batch.keys() & keys:
            raise ValueError(f"pack {number} has {what}, which TRL's packed rows cannot hold; {remedy}.")
    values = batch["input_ids"][0], batch["labels"][0], batch["cu_seq_lens_q"].diff()
    return {name: value.int().numpy() for name, value in zip(_COLUMNS, values, strict=True)}
