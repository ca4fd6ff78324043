"""Where rows come from. A build uses `open_source`; `read_rows` and `read_records` show how files are read."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from packing.core.cache import cache_folder
from packing.prepare.readers.file_source import FileSource
from packing.prepare.readers.finding import FoundFiles, PathLike, is_path
from packing.prepare.readers.hub import Hub, HubSource
from packing.prepare.readers.in_memory import DatasetSource, ListSource
from packing.prepare.readers.megatron import MegatronSource, is_megatron
from packing.prepare.readers.options import ReadOptions
from packing.prepare.readers.source import Records, RowSource, Section, SourceShard
from packing.prepare.rows import Row, RowError

__all__ = ["Hub", "ReadOptions", "RowSource", "Section", "SourceShard", "open_source", "read_records", "read_rows"]


def open_source(given: object, options: ReadOptions, cache: Path) -> RowSource:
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


def read_rows(paths: PathLike | Sequence[PathLike], options: ReadOptions | None = None) -> Iterator[Row | RowError]:
    """Each row in order. A broken one is yielded as its error, so that the caller may stop or go on."""
    yield from (row for row in _files(paths, options).rows() if isinstance(row, RowError) or row.fields)


def read_records(paths: PathLike | Sequence[PathLike], options: ReadOptions | None = None) -> Records:
    """Each record's line and value, with nothing recognised."""
    for _, records in _files(paths, options).records():
        yield from records


def _files(paths: PathLike | Sequence[PathLike], options: ReadOptions | None) -> FileSource:
    source = FileSource(FoundFiles(paths), options or ReadOptions(), cache_folder())
    for message in source.warnings:
        warnings.warn(message, stacklevel=3)
    return source
