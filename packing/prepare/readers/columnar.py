"""Parquet and Arrow files."""

import bisect
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from packing.core.extras import require
from packing.prepare.formats.values import MAX_DEPTH, TOO_DEEP, parse_json
from packing.prepare.readers.cursor import stretch
from packing.prepare.readers.shard import MAX_ROW_BYTES, TOO_LARGE, Records, Shard
from packing.prepare.rows import RowError

# Parquet's sizes are those after dictionary encoding, which can be far below the real ones.
_MAX_SHARD_ROWS = 20_000
_BATCH_ROWS = 256

Convert = Callable[[Any], Any]


@contextmanager
def _reading(file: str, container: str) -> Iterator[None]:
    arrow = require("pyarrow", f"Reading {file}")
    try:
        yield
    except (arrow.ArrowException, OSError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        raise ValueError(f"{file} is cut short, damaged or not {container.title()} ({str(error).strip()}).") from None


def _parquet(file: str) -> Any:
    # With a buffer, a row group is read page by page and not at once.
    return require("pyarrow.parquet", f"Reading {file}").ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)


def _arrow_batches(file: str) -> Iterator[Any]:
    arrow = require("pyarrow", f"Reading {file}")
    with Path(file).open("rb") as stream:
        has_footer = stream.read(6) == b"ARROW1"
    source = arrow.memory_map(file)
    if not has_footer:
        return iter(arrow.ipc.open_stream(source))
    reader = arrow.ipc.open_file(source)
    return map(reader.get_batch, range(reader.num_record_batches))


def _groups(file: str, container: str) -> Iterator[tuple[int, int]]:
    """The rows and bytes of each row group or batch."""
    if container == "arrow":
        return ((len(batch), batch.nbytes) for batch in _arrow_batches(file))
    metadata = _parquet(file).metadata
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    return ((group.num_rows, group.total_byte_size) for group in groups)


def plan_columnar(file: str, container: str, size: int) -> Iterator[Shard]:
    """Small row groups are joined and large ones are split."""
    start = stop = gathered = 0
    with _reading(file, container):
        for rows, group_bytes in _groups(file, container):
            step = max(min(rows * size // max(group_bytes, 1), _MAX_SHARD_ROWS), 1)
            for first in range(0, rows, step):
                taken = min(step, rows - first)
                stop, gathered = stop + taken, gathered + group_bytes * taken // rows
                if (taken == step < rows) or gathered >= size or stop - start >= _MAX_SHARD_ROWS:
                    yield Shard(file, container, start, stop, start + 1, max(gathered, 1))
                    start, gathered = stop, 0
    if stop > start:
        yield Shard(file, container, start, stop, start + 1, max(gathered, 1))


def _batches(shard: Shard) -> list[Any]:
    file = shard.file
    if shard.container == "arrow":
        return stretch(file, "arrow", shard.start, shard.stop, lambda: _arrow_batches(file))
    starts = [0, *itertools.accumulate(rows for rows, _ in _groups(file, "parquet"))]
    first = bisect.bisect_right(starts, shard.start) - 1

    def stream() -> Iterator[Any]:
        parquet, rows = _parquet(file), min(shard.stop - shard.start, _BATCH_ROWS)
        for group in range(first, len(starts) - 1):
            yield from parquet.iter_batches(rows, row_groups=[group], use_threads=False)

    return stretch(file, "parquet", shard.start, shard.stop, stream, origin=starts[first])


def read_columnar(shard: Shard) -> Records:
    with _reading(shard.file, shard.container):
        batches = _batches(shard)
    if not batches:
        return
    schema = batches[0].schema
    if len(set(schema.names)) < len(schema.names):
        raise ValueError(f"{shard.file} has two columns of one name among {schema.names}; rename one.")
    try:
        converters = {field.name: convert for field in schema if (convert := _converter(field.type, 2))}
    except ValueError as error:
        raise ValueError(f"{shard.file}: {error}.") from None
    line = shard.line
    for batch in batches:
        for first in range(0, len(batch), _BATCH_ROWS):
            for record in _records(batch.slice(first, _BATCH_ROWS), converters):
                yield RowError(shard.file, line, record) if isinstance(record, str) else (line, record)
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


def _converter(kind: Any, depth: int) -> Convert | None:
    """What makes a value of this type the JSON that it was written from, or None where it already is.

    A struct has the keys of every row, with nulls for those that this row lacks. Templates would print them.
    """
    types = require("pyarrow", "Reading Arrow").types
    if getattr(kind, "extension_name", None) == "arrow.json":
        return parse_json
    if not kind.num_fields:
        return None
    if depth > MAX_DEPTH:
        raise ValueError(TOO_DEEP)

    def inner(child: Any) -> Convert:
        convert = _converter(child, depth + 1)
        return (lambda value: None if value is None else convert(value)) if convert else (lambda value: value)

    if types.is_struct(kind):
        fields = {field.name: inner(field.type) for field in kind}
        return lambda value: {key: fields[key](item) for key, item in value.items() if item is not None}
    if types.is_map(kind):
        convert_item = inner(kind.item_type)
        return lambda value: {str(key): convert_item(item) for key, item in value}
    convert_each = _converter(kind.value_type, depth + 1) if hasattr(kind, "value_type") else None
    if convert_each is None:
        return None
    return lambda value: [None if item is None else convert_each(item) for item in value]
