"""Parquet and Arrow files."""

import bisect
import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import xxhash

from packing.core import paths
from packing.core.imports import require
from packing.core.stamps import NO_STAMP, Stamp, settled, stamp_of
from packing.prepare.formats.columns import KNOWN_NAMES, plain
from packing.prepare.formats.recognise import rows_of
from packing.prepare.formats.values import MAX_DEPTH, TOO_DEEP, parse_json
from packing.prepare.readers.source import MAX_ROW_BYTES, TOO_LARGE, Labels, Records, Shard, Sizes
from packing.prepare.readers.streams import CHUNK_BYTES, stretch
from packing.prepare.rows import Row, RowError

BATCH_ROWS = 256
_ARGUMENTS = ("arguments", "args", "input")  # What the vendors call a tool call's arguments.

Convert = Callable[[Any], Any]


def serialised(batch: Any) -> memoryview:
    """All that a batch or a table holds, with its schema and dictionaries."""
    arrow = require("pyarrow", "Reading Arrow")
    sink = arrow.BufferOutputStream()
    with arrow.ipc.new_stream(sink, batch.schema) as writer:
        writer.write(batch)
    return memoryview(sink.getvalue())


def batch_digest(batch: Any) -> str:
    return xxhash.xxh3_128_hexdigest(serialised(batch))


def records_of(file: str, line: int, batches: Iterable[Any]) -> Records:
    converters = None
    for batch in batches:
        converters = _Converters(file, batch.schema) if converters is None else converters
        for first in range(0, len(batch), BATCH_ROWS):
            for record in _records(batch.slice(first, BATCH_ROWS), converters.by_column):
                yield RowError(file, line, record) if isinstance(record, str) else (line, record)
                line += 1


def _records(batch: Any, converters: dict[str, Convert]) -> list[dict[str, Any] | str]:
    """Each row, or the reason why it is broken."""
    try:
        if batch.nbytes > MAX_ROW_BYTES:
            raise ValueError(f"{TOO_LARGE}; split it")
        records = batch.to_pylist()
        for name, convert in converters.items():
            for record in records:
                if record[name] is not None:
                    record[name] = convert(record[name])
        return records
    except (ValueError, OverflowError) as error:
        if len(batch) == 1:
            return [str(error)]
    return [record for row in range(len(batch)) for record in _records(batch.slice(row, 1), converters)]


class _Converters:
    """What makes each column's values JSON, for the columns that are not so already."""

    def __init__(self, file: str, schema: Any) -> None:
        if len(set(schema.names)) < len(schema.names):
            raise ValueError(f"{file} has two columns of one name among {schema.names}; rename one.")
        self._file, self._types = file, require("pyarrow", "Reading Arrow").types
        self.by_column = {field.name: convert for field in schema if (convert := self._of(field.type, (field.name,)))}

    def _of(self, kind: Any, path: tuple[str, ...]) -> Convert | None:
        types = self._types
        if getattr(kind, "extension_name", None) == "arrow.json":
            return parse_json
        if not kind.num_fields:
            is_argument = any(name in _ARGUMENTS for name in path[1:-1])
            return _as_written if is_argument and types.is_floating(kind) else None
        if len(path) >= MAX_DEPTH:
            raise ValueError(f"{self._file}: {TOO_DEEP}.")

        def inner(child: Any, name: str) -> Convert | None:
            convert = self._of(child, (*path, name))
            return convert and (lambda value: None if value is None else convert(value))

        if types.is_struct(kind):
            # A struct has the keys of every row, with nulls for those that this row lacks. Templates would print them.
            fields = {field.name: convert for field in kind if (convert := inner(field.type, field.name))}
            return lambda value: {
                key: fields[key](item) if key in fields else item for key, item in value.items() if item is not None
            }
        if types.is_map(kind):
            convert_item = inner(kind.item_type, "") or (lambda item: item)
            return lambda value: {str(key): convert_item(item) for key, item in value}
        convert_each = inner(kind.value_type, "") if hasattr(kind, "value_type") else None
        return convert_each and (lambda value: list(map(convert_each, value)))


def _as_written(argument: float) -> float:
    """One 0.5 among a tool's arguments makes floats of them all. As 3.0, a 3 would teach calls that tools refuse."""
    return int(argument) if argument.is_integer() and abs(argument) < 2**53 else argument


def label_names(schema: Any) -> Labels:
    """The columns that `datasets` marks as a ClassLabel, each with the names that its numbers stand for."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        labels = {name: each for name, each in features.items() if isinstance(each, dict) and "names" in each}
        return tuple((name, tuple(each["names"])) for name, each in labels.items() if each.get("_type") == "ClassLabel")
    except (TypeError, KeyError, ValueError, AttributeError):
        return ()


def with_label_names(shard: Shard, records: Records) -> Iterator[Row | RowError]:
    """A label that is learnt is its name. For `convert`, `keep` and the operators it stays the number."""
    row_format = shard.row_format
    read = KNOWN_NAMES | {plain(column) for _, column in row_format.columns if column}
    labels = {
        column: dict(enumerate(names))
        for column, names in shard.labels
        if plain(column) in read and column not in row_format.keep and not row_format.convert
    }
    numbers: dict[str, int] = {}

    def named() -> Records:
        for record in records:
            numbers.clear()
            if not isinstance(record, RowError):
                numbers.update({column: record[1][column] for column in labels if record[1].get(column) is not None})
                record[1].update({column: labels[column].get(number) for column, number in numbers.items()})
            yield record

    for row in rows_of(shard.file, row_format, named()):
        if isinstance(row, Row):
            meta = row.fields.get("meta", {})
            meta.update({column: number for column, number in numbers.items() if column in meta})
        yield row


# Parquet's sizes are those after dictionary encoding, which can be far below the real ones.
_MAX_SHARD_ROWS = 20_000


class _Group(NamedTuple):
    """A row group or a batch."""

    rows: int
    size: int
    digest: str
    schema: Any


@contextmanager
def _reading(file: str, container: str) -> Iterator[None]:
    arrow = require("pyarrow", f"Reading {file}")
    try:
        yield
    except (arrow.ArrowException, OSError) as error:
        is_systems = isinstance(error, MemoryError | ConnectionError | PermissionError | FileNotFoundError)
        if is_systems or getattr(error, "errno", None):
            raise
        raise ValueError(f"{file} is cut short, damaged or not {container.title()} ({str(error).strip()}).") from None


def _parquet(file: str, metadata: Any = None) -> Any:
    source = paths.RangeFile(file) if paths.is_url(file) else file
    # With a buffer, a row group is read page by page and not at once.
    parquet = require("pyarrow.parquet", f"Reading {file}")
    return parquet.ParquetFile(source, metadata=metadata, buffer_size=1 << 20, pre_buffer=False)


@functools.lru_cache(maxsize=4)
def _footer(file: str, _stamp: Stamp) -> tuple[Any, list[int]]:
    """The metadata and each row group's first row, which every shard of the file needs."""
    metadata = _parquet(file).metadata
    return metadata, [0, *itertools.accumulate(metadata.row_group(n).num_rows for n in range(metadata.num_row_groups))]


def _arrow_batches(file: str) -> Iterator[Any]:
    arrow = require("pyarrow", f"Reading {file}")
    has_footer = paths.read_range(file, 0, min(paths.info(file).size, 6)) == b"ARROW1"
    # Not mapped into memory, where a file that is cut meanwhile would end the process.
    source = paths.open_file(file) if paths.is_url(file) else arrow.OSFile(file)
    if not has_footer:
        return iter(arrow.ipc.open_stream(source))
    reader = arrow.ipc.open_file(source, options=arrow.ipc.IpcReadOptions(use_threads=False))
    return map(reader.get_batch, range(reader.num_record_batches))


def _groups(file: str, container: str) -> Iterator[_Group]:
    if container == "arrow":
        yield from (
            _Group(len(batch), batch.nbytes, batch_digest(batch), batch.schema) for batch in _arrow_batches(file)
        )
        return
    parquet = _parquet(file)
    schema, metadata = parquet.schema_arrow, parquet.metadata
    # A remote file goes by its version, which saves fetching it twice.
    version = settled(stamp_of(file)) if paths.is_url(file) else NO_STAMP
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        digest = xxhash.xxh3_128(schema.remove_metadata().serialize().to_pybytes() + repr(version).encode())
        for column in map(group.column, range(group.num_columns if version == NO_STAMP else 0)):
            start = column.dictionary_page_offset or column.data_page_offset
            stop = start + column.total_compressed_size
            for at in range(start, stop, CHUNK_BYTES):
                digest.update(paths.read_range(file, at, min(at + CHUNK_BYTES, stop)))
        yield _Group(group.num_rows, group.total_byte_size, digest.hexdigest(), schema)


def plan_columnar(file: str, container: str, sizes: Sizes) -> Iterator[Shard]:
    """Small row groups are joined and large ones are split."""
    start = stop = gathered = offset = 0
    covered: list[tuple[str, int, int]] = []

    def cut(schema: Any) -> Shard:
        digest = xxhash.xxh3_128_hexdigest(repr(covered).encode())
        labels = label_names(schema)
        return Shard(file, container, start, stop, start + 1, max(gathered, 1), digest=digest, labels=labels)

    with _reading(file, container):
        for group in _groups(file, container):
            first = 0
            while first < group.rows:
                size = sizes.at(offset)
                step = max(min(group.rows * size // max(group.size, 1), _MAX_SHARD_ROWS), 1)
                taken = min(step, group.rows - first)
                covered.append((group.digest, first, taken))
                first, stop, gathered = first + taken, stop + taken, gathered + group.size * taken // group.rows
                if (taken == step < group.rows) or gathered >= size or stop - start >= _MAX_SHARD_ROWS:
                    yield cut(group.schema)
                    start, offset, gathered, covered = stop, offset + gathered, 0, []
    if stop > start:
        yield cut(group.schema)


def _batches(shard: Shard) -> list[Any]:
    file = shard.file
    if shard.container == "arrow":
        return stretch(file, "arrow", shard.start, shard.stop, lambda: _arrow_batches(file))
    metadata, starts = _footer(file, stamp_of(file))
    first = bisect.bisect_right(starts, shard.start) - 1

    def stream() -> Iterator[Any]:
        parquet, rows = _parquet(file, metadata), min(shard.stop - shard.start, BATCH_ROWS)
        for group in range(first, len(starts) - 1):
            yield from parquet.iter_batches(rows, row_groups=[group], use_threads=False)

    return stretch(file, "parquet", shard.start, shard.stop, stream, origin=starts[first])


def read_columnar(shard: Shard) -> Records:
    with _reading(shard.file, shard.container):
        batches = _batches(shard)
    return records_of(shard.file, shard.line, batches)
