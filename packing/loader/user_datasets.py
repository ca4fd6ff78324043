"""What a user's dataset can tell or do beyond `len()` and indexing."""

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from packing.core.checks import MAX_COUNT, check_per_source
from packing.samples import TOKEN_KEYS

LengthFn = Callable[[Any], int]


class Indexable(Protocol):
    """All that a dataset must be."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


def check_datasets(datasets: Sequence[Indexable]) -> list[int]:
    """The size of each dataset."""
    if not isinstance(datasets, list | tuple):
        raise ValueError(f"datasets is a {type(datasets).__name__}; give a list of datasets, such as [dataset].")
    sizes = []
    for number, dataset in enumerate(check_per_source("datasets", datasets)):
        if isinstance(dataset, str) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise ValueError(
                f"datasets[{number}] is a {type(dataset).__name__}; give a dataset that has a length and can be "
                "indexed. For files, use MixedPackedDataloader.from_recipe."
            )
        if len(dataset) == 0:
            raise ValueError(f"datasets[{number}] is empty; leave it out of the mix.")
        if len(dataset) > MAX_COUNT:
            raise ValueError(f"datasets[{number}] has {len(dataset):,} samples; the limit is {MAX_COUNT:,}. Split it.")
        sizes.append(len(dataset))
    return sizes


def check_same_datasets(datasets: Sequence[Indexable], sizes: list[int], fingerprints: list[str | None]) -> None:
    """Refuses datasets that are evidently not those that a plan was made for."""
    fix = "give the datasets that the plan was made for, in the same order, or build a new plan."
    found = check_datasets(datasets)
    if len(found) != len(sizes):
        raise ValueError(f"the plan is for {len(sizes)} datasets, and datasets has {len(found)}; {fix}")
    for number, (size, planned) in enumerate(zip(found, sizes, strict=True)):
        if size != planned:
            raise ValueError(f"datasets[{number}] has {size:,} samples, and the plan is for {planned:,}; {fix}")
    for number, recorded in enumerate(fingerprints):
        if recorded is not None and (current := declared_fingerprint(datasets[number])) not in (None, recorded):
            raise ValueError(f"datasets[{number}] has fingerprint {current!r}, and the plan is for {recorded!r}; {fix}")


def fetches_in_bulk(dataset: Any) -> bool:
    """Whether `__getitems__` exists and can be trusted to give what indexing gives."""
    if _is_hugging_face(dataset):  # A transform sees the whole batch, and may pad to its longest row.
        return _serves_arrow_rows(dataset)
    for kind in type(dataset).__mro__:
        if (kind.__module__, kind.__name__) == ("torch.utils.data.dataset", "Subset"):  # It only hands the call on.
            return fetches_in_bulk(dataset.dataset)
        if "__getitems__" in vars(kind):
            return callable(vars(kind)["__getitems__"])
        if "__getitem__" in vars(kind):  # An inherited `__getitems__` may bypass this override.
            return False
    return False


def fetch(dataset: Any, indices: list[int], in_bulk: bool) -> list[Any]:
    if not in_bulk:
        return [dataset[index] for index in indices]
    samples = list(dataset.__getitems__(indices))
    if len(samples) != len(indices):
        raise ValueError(
            f"{type(dataset).__name__}.__getitems__ gave {len(samples)} items for {len(indices)} indices; "
            "it must return a list with one sample for each."
        )
    return samples


def own_attribute(dataset: object, name: str) -> Any:
    """An attribute or a method's result. One that `__getattr__` forwards describes another dataset, and is None."""
    if inspect.getattr_static(dataset, name, None) is None:
        return None
    value = getattr(dataset, name, None)
    return value() if callable(value) else value


def declared_fingerprint(dataset: object) -> str | None:
    """The dataset's own `fingerprint`: its promise that the same value means the same samples."""
    value = own_attribute(dataset, "fingerprint")
    return str(value) if isinstance(value, str | bytes | int) else None


def cache_fingerprint(dataset: Any) -> str | None:
    """Also takes Hugging Face's, which is safe for a cache but may differ between copies of the same data."""
    return declared_fingerprint(dataset) or (dataset._fingerprint if _serves_arrow_rows(dataset) else None)


def arrow_lengths(dataset: Any) -> np.ndarray | None:
    """A Hugging Face dataset's token counts, from the offsets of its Arrow column. No row is decoded."""
    if not _serves_arrow_rows(dataset):
        return None
    import pyarrow as pa
    import pyarrow.compute as pc

    served = dataset.column_names if dataset.format["output_all_columns"] else dataset.format["columns"]
    key = next((key for key in TOKEN_KEYS if key in served), None)
    if key is None:
        return None
    column = dataset.data.column(key)
    is_list = isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    if not is_list or pa.types.is_nested(column.type.value_type):
        return None
    counts = pc.list_value_length(column)
    if dataset._indices is not None:  # Left by shuffle, select and filter.
        counts = counts.take(dataset._indices.column(0))
    return None if counts.null_count else counts.to_numpy()


def _is_hugging_face(dataset: object) -> bool:
    kind = getattr(sys.modules.get("datasets"), "Dataset", None)
    return isinstance(kind, type) and hasattr(kind, "from_parquet") and isinstance(dataset, kind)


def _serves_arrow_rows(dataset: Any) -> bool:
    return (
        _is_hugging_face(dataset)
        and type(dataset).__getitem__ is sys.modules["datasets"].Dataset.__getitem__
        and dataset.format["type"] in (None, "python", "numpy", "torch")
    )
