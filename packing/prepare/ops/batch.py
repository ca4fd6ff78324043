"""Batches: dictionaries of columns, with None where a row lacks a field."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Batch = dict[str, list[Any]]

# Two columns of dictionaries, named as in Data-Juicer: what filters measured, and what operators share.
STATS = "__dj__stats__"
CONTEXT = "__dj__context__"

TEXT_COLUMNS = ("text", "prompt", "completion", "messages")
SEQUENCE_COLUMNS = (*TEXT_COLUMNS, "tools", "images", "input_ids", "loss_mask", "plain", "unlearnt")
CONTENT_COLUMNS = (*SEQUENCE_COLUMNS, "sequences", "template_args", "keep")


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


def from_rows(rows: Sequence[Mapping[str, Any]]) -> Batch:
    names = dict.fromkeys(itertools.chain.from_iterable(rows))
    return {name: [row.get(name) for row in rows] for name in names}


def to_rows(batch: Batch) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [{} for _ in range(row_count(batch))]
    for name, column in batch.items():
        for row, value in zip(rows, column, strict=True):
            if value is not None:
                row[name] = value
    return rows


# A dataset is a dictionary of columns, a list of rows or a Hugging Face dataset.


def dataset_size(dataset: Any) -> int:
    return row_count(dict(dataset)) if isinstance(dataset, Mapping) else len(dataset)


def subset(dataset: Any, positions: Sequence[int]) -> Any:
    if isinstance(dataset, Mapping):
        return select(dict(dataset), positions)
    return dataset.select(positions) if hasattr(dataset, "select") else [dataset[i] for i in positions]


def to_batch(dataset: Any) -> Batch:
    if isinstance(dataset, Mapping):
        batch = {name: list(column) for name, column in dataset.items()}
        if len(sizes := {len(column) for column in batch.values()}) > 1:
            raise ValueError(f"the columns have different lengths, {sorted(sizes)}; give each one value a row.")
        return batch
    return dataset[:] if hasattr(dataset, "from_dict") else from_rows(dataset)


def in_form_of(dataset: Any, batch: Batch) -> Any:
    if isinstance(dataset, Mapping):
        return batch
    return dataset.from_dict(batch) if hasattr(dataset, "from_dict") else to_rows(batch)
