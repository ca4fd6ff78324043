"""From what a user gives as a source to its `RowSource`."""

import sys
from pathlib import Path
from typing import Any

from packing.prepare.readers.datasets import DatasetSource, Hub, HubSource, ListSource
from packing.prepare.readers.file_source import FileSource
from packing.prepare.readers.finding import FoundFiles, is_path
from packing.prepare.readers.megatron import MegatronSource, is_megatron
from packing.prepare.readers.options import ReadOptions
from packing.prepare.readers.source import RowSource


def open_source(given: Any, options: ReadOptions, cache: Path) -> RowSource:
    """`given` is a path, a URL or a list of them, a `Hub`, a `datasets.Dataset`, or a list of rows."""
    if isinstance(given, Hub):
        return HubSource(given, options, cache)
    if datasets := sys.modules.get("datasets"):  # Whoever holds one of its objects has imported it.
        if isinstance(given, datasets.Dataset):
            return DatasetSource(given, options)
        if isinstance(given, datasets.DatasetDict):
            raise ValueError(
                f"The source has the splits {list(given)}; give one, such as dataset[{next(iter(given))!r}]."
            )
        if isinstance(given, datasets.IterableDataset | datasets.IterableDatasetDict):
            raise ValueError("A streamed dataset has no fixed rows to plan; load it without `streaming`, or use `hub`.")
    if isinstance(given, list | tuple) and given and not is_path(given[0]) and not isinstance(given[0], str):
        return ListSource(given, options)
    found = FoundFiles(given)
    return (MegatronSource if is_megatron(found.files) else FileSource)(found, options, cache)
