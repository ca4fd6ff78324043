"""Arrow's record batches as the JSON records that they were written from."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import xxhash

from packing.core.extras import require
from packing.prepare.formats.columns import KNOWN_NAMES, plain
from packing.prepare.formats.records import rows_of
from packing.prepare.formats.values import MAX_DEPTH, TOO_DEEP, parse_json
from packing.prepare.readers.shard import MAX_ROW_BYTES, TOO_LARGE, Labels, Records, Shard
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
