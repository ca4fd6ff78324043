"""From a file's records to its rows."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from packing.prepare.formats.columns import plain
from packing.prepare.formats.fields import Record, RowFormat
from packing.prepare.formats.hashing import ORIGIN, value_hash
from packing.prepare.formats.loss_flags import ROW_FLAGS, is_row_flag
from packing.prepare.formats.options import RowOptions
from packing.prepare.formats.readings import with_convert
from packing.prepare.formats.recognise import Recogniser, as_record
from packing.prepare.rows import Row, RowError

# The only field of a row that stands for a record of which `convert` made nothing. The operators count and remove it.
NO_ROWS = "no_rows"
# Set on each row but the first that `convert` made of one record.
FURTHER = "further"
_SPLIT_BY = "split_by"


def rows_of(
    file: str, row_format: RowFormat, records: Iterable[tuple[int, Any] | RowError]
) -> Iterator[Row | RowError]:
    """The rows of records, each given as its line and value. A broken one is yielded as its error."""
    recognise = Recogniser(row_format)
    for record in records:
        if isinstance(record, RowError):
            yield record
            continue
        line, value = record
        if row_format.convert:
            yield from _converted(file, line, value, row_format.convert, recognise)
            continue
        try:
            yield Row(file, line, recognise(value if type(value) is dict else as_record(value)))
        except ValueError as error:
            yield RowError(file, line, with_convert(str(error)))


def _converted(file: str, line: int, value: Any, convert: Any, recognise: Recogniser) -> Iterator[Row | RowError]:
    origin = value_hash(value)  # Now, as the function may change the record.
    made = convert.rows(value, file, line)
    if not made:
        yield Row(file, line, {NO_ROWS: True})
    further: Record = {}
    for number, each in enumerate(made, 1):
        try:
            record = as_record(each)
            split_by = record.pop(_SPLIT_BY, None)
            fields = recognise(record) | further
        except ValueError as error:
            yield RowError(file, line, f"in row {number} that {convert} made of it, {error}")
            continue
        if split_by is not None or len(made) > 1:
            fields[ORIGIN] = origin if split_by is None else value_hash({_SPLIT_BY: split_by})
        further = {FURTHER: True}
        yield Row(file, line, fields)


def images_of(fields: Record) -> list[str | bytes]:
    """A row's images, also those of its sequences."""
    if "sequences" in fields:
        return [image for sequence in fields["sequences"] for image in sequence.get("images", ())]
    return fields.get("images", [])


def unread_columns(rows: Sequence[Row], options: RowOptions) -> list[str]:
    """The columns that hold something in these rows and that nothing reads, but for those in `ignore`."""
    names: Record = {}
    for row in rows:
        if "meta" in row.fields:
            names.update(row.fields["meta"])
    named = [*(options.keep or ()), *(each for each in (options.columns or {}).values() if isinstance(each, str))]
    seen = {plain(name) for name in (*(options.ignore or ()), *named, *(name.partition(".")[0] for name in named))}
    return [name for name in names if plain(name) not in seen and not _is_honoured(name, rows)]


def _is_honoured(column: str, rows: Sequence[Row]) -> bool:
    """A loss flag is read, although it stays in `meta` for the operators."""
    holders = (row.fields for row in rows if column in row.fields.get("meta", ()))
    return plain(column) in ROW_FLAGS and all(is_row_flag(column, each["meta"][column], each) for each in holders)
