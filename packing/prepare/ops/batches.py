"""Batches: dictionaries of columns, with None where a row lacks a field."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from packing.media.kinds import FIELDS
from packing.prepare.rows import Record

Batch = dict[str, list[Any]]
Dataset: TypeAlias = Any  # A dictionary of columns, a list of rows or a Hugging Face dataset.

# Two columns of dictionaries, named as in Data-Juicer: what filters measured, and what operators share.
STATS = "__dj__stats__"
CONTEXT = "__dj__context__"

SEQUENCES = "sequences"
SIDES = ("chosen", "rejected")
TEXT_COLUMNS = ("text", "prompt", "completion", "messages")
SEQUENCE_COLUMNS = (*TEXT_COLUMNS, "tools", *sorted(FIELDS), "input_ids", "loss_mask", "gap", "plain", "unlearnt")
CONTENT_COLUMNS = (*SEQUENCE_COLUMNS, SEQUENCES, "template_args", "keep")


def row_count(batch: Batch) -> int:
    return len(next(iter(batch.values()), ()))


def select(batch: Batch, positions: Sequence[int]) -> Batch:
    return {name: [column[i] for i in positions] for name, column in batch.items()}


def where(batch: Batch, keep: Sequence[bool]) -> Batch:
    return {name: list(itertools.compress(column, keep)) for name, column in batch.items()}


def split(batch: Batch, size: int) -> Iterator[Batch]:
    for start in range(0, row_count(batch), size):
        yield {name: column[start : start + size] for name, column in batch.items()}


def join(batches: Sequence[Batch]) -> Batch:
    names = dict.fromkeys(name for batch in batches for name in batch)
    return {name: list(itertools.chain(*(column_of(batch, name) for batch in batches))) for name in names}


def column_of(batch: Batch, name: str) -> list[Any]:
    return batch[name] if name in batch else [None] * row_count(batch)


def without(batch: Batch, *names: str) -> Batch:
    return {name: column for name, column in batch.items() if name not in names}


def with_scratch(batch: Batch) -> Batch:
    """A view of the batch in which operators can share their work, which goes when the view does."""
    return batch if CONTEXT in batch else {**batch, CONTEXT: [{} for _ in range(row_count(batch))]}


def with_own_stats(batch: Batch) -> Batch:
    """A view of the batch whose statistics can be written without changing the original's."""
    return {**batch, STATS: [{**stats} if stats else {} for stats in column_of(batch, STATS)]}


def from_rows(rows: Sequence[Mapping[str, object]]) -> Batch:
    names = dict.fromkeys(itertools.chain.from_iterable(rows))
    return {name: [row.get(name) for row in rows] for name in names}


def to_rows(batch: Batch) -> list[Record]:
    rows: list[Record] = [{} for _ in range(row_count(batch))]
    for name, column in batch.items():
        for row, value in zip(rows, column, strict=True):
            if value is not None:
                row[name] = value
    return rows


def dataset_size(dataset: Dataset) -> int:
    return row_count(dict(dataset)) if isinstance(dataset, Mapping) else len(dataset)


def subset(dataset: Dataset, positions: Sequence[int]) -> Dataset:
    if isinstance(dataset, Mapping):
        return select(dict(dataset), positions)
    return dataset.select(positions) if hasattr(dataset, "select") else [dataset[i] for i in positions]


def to_batch(dataset: Dataset) -> Batch:
    if isinstance(dataset, Mapping):
        batch = {name: list(column) for name, column in dataset.items()}
        if len(sizes := {len(column) for column in batch.values()}) > 1:
            raise ValueError(f"the columns have different lengths, {sorted(sizes)}; give each one value a row.")
        return batch
    return dataset[:] if hasattr(dataset, "from_dict") else from_rows(dataset)


def in_form_of(dataset: Dataset, batch: Batch) -> Dataset:
    if isinstance(dataset, Mapping):
        return batch
    return dataset.from_dict(batch) if hasattr(dataset, "from_dict") else to_rows(batch)


def has_pairs(batch: Batch) -> bool:
    return SEQUENCES in batch and any(batch[SEQUENCES])


def sides_of(batch: Batch) -> tuple[Batch, list[int]]:
    """A batch with an ordinary row for each side of a preference pair, and the pair that each belongs to.

    A side's statistics and intermediates lie within its pair's, under the side's name.
    """
    rows, owners = [], []
    for position, row in enumerate(to_rows(batch)):
        sequences = row.pop(SEQUENCES, None)
        for side, sequence in zip(SIDES, sequences, strict=True) if sequences else [("", Record())]:
            own = {name: row[name].setdefault(side, {}) for name in (STATS, CONTEXT) if side and name in row}
            rows.append(row | sequence | own)
            owners.append(position)
    return from_rows(rows), owners


def pairs_of(sides: Batch, owners: list[int], original: Batch) -> Batch:
    """Undoes `sides_of`. Columns that belong to a whole pair are taken from its chosen side."""
    rows: dict[int, Record] = {}
    for owner, row in zip(owners, to_rows(sides), strict=True):
        if not original[SEQUENCES][owner]:
            rows[owner] = row
            continue
        sequence = {name: row.pop(name) for name in SEQUENCE_COLUMNS if name in row}
        rows.setdefault(owner, row | {SEQUENCES: []})[SEQUENCES].append(sequence)
    return from_rows(list(rows.values()))
