"""From a file's records to its rows."""

import copy
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from packing.core.checks import nearest, shown
from packing.media import in_rows as images
from packing.prepare.formats.column_choice import with_convert
from packing.prepare.formats.columns import PAIR, TOKENS, Match, find_column, plain
from packing.prepare.formats.convert import Converter
from packing.prepare.formats.hashing import ORIGIN, value_hash
from packing.prepare.formats.loss_flags import ROW_FLAGS, VERDICTS, is_row_flag
from packing.prepare.formats.options import RowOptions
from packing.prepare.formats.recognise import Recogniser, as_record
from packing.prepare.formats.refusals import is_about_text
from packing.prepare.formats.shapes import Record, RowFormat, short_cut
from packing.prepare.formats.values import as_number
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


_MAX_ROWS = 100  # Of those that one record is converted into.
_RARE = 0.1


def survey_records(
    file: str, first: Sequence[tuple[int, Any]], options: RowOptions, find_root: Callable[[list[str]], str]
) -> RowFormat:
    """The format of a file, from the line and value of its first records. Raises when none is in a known format.

    `find_root` gets the images' paths as those records give them, and says where relative ones start.
    """
    convert = options.convert if isinstance(options.convert, Converter) else None
    records = []
    for line, value in first:
        for row in convert.rows(copy.deepcopy(value), file, line)[:_MAX_ROWS] if convert else [value]:
            with suppress(ValueError):  # Reading the row reports it.
                records.append(as_record(row))
    row_format = RowFormat(
        tuple((field, _name_of(file, column, records)) for field, column in (options.columns or {}).items()),
        prompt=images.DEFAULT_PROMPT if options.prompt is None else options.prompt,
        convert=convert,
        ignore=tuple(options.ignore or ()),
        keep=tuple(options.keep or ()),
        task=options.task,
    )
    recogniser = Recogniser(row_format)
    records = [recogniser.completed(record) for record in records]
    matched: list[tuple[Record, Match]] = []
    faults = []
    for record in records:
        try:
            matched.append((record, recogniser.match(record)))
        except ValueError as error:
            faults.append(error)
    if records:
        _check_named(file, row_format, records, is_fatal=not matched)
        if not matched:
            raise ValueError(f"{file}: {faults[0]}.")
    pairs = [(match.columns["prompt"], match.columns["completion"]) for _, match in matched if match.shape is PAIR]
    if pairs:
        row_format = replace(row_format, pair=pairs[0])
    richer = [record for record, match in matched if not _is_plain(record, match)]
    rows = _readable(Recogniser(row_format), richer) if richer else []
    paths = [image for row in rows for image in images_of(row)]
    has_images = bool(paths) or any(plain(match.columns.get("images", "")).startswith("image") for _, match in matched)
    root = find_root([str(path) for path in paths if isinstance(path, str)])
    suspects = sum(any(map(is_about_text, row.get("refusals", ()))) for row in rows)
    is_suspect = has_images or suspects > _RARE * len(records)
    return replace(row_format, image_root=root, has_images=has_images, classes=_classes(records), is_suspect=is_suspect)


def _classes(records: Sequence[Record]) -> tuple[str, ...]:
    verdicts = [name for name in dict.fromkeys(itertools.chain(*records)) if plain(name) in VERDICTS]
    return tuple(name for name in verdicts if any((as_number(record.get(name)) or 0) >= 2 for record in records))


def _name_of(file: str, column: str | int | None, records: Sequence[Record]) -> str | None:
    """Positions count in the first record, since the keys of later JSON objects may come in another order."""
    if not isinstance(column, int):
        return column
    names = list(records[0]) if records else [str(position) for position in range(min(column + 1, 1024))]
    if column >= len(names):
        raise ValueError(f"{file}: `columns` asks for position {column}, but there are {len(names)}, counted from 0.")
    return names[column]


def _check_named(file: str, row_format: RowFormat, records: Sequence[Record], *, is_fatal: bool) -> None:
    names = list(dict.fromkeys(name for record in records for name in record))
    for field, column in row_format.columns:
        if column is not None and all(find_column(column, list(record)) is None for record in records):
            message = (
                f"{file}: `columns` reads {field} from {shown(column)}, but the first rows have only "
                f"{', '.join(map(shown, names[:20]))}.{nearest(column, names)}"
            )
            # A column may first turn up in later rows, unless it is a slip for one that is there.
            if is_fatal or nearest(column, [name for name in names if name not in row_format.ignore]):
                raise ValueError(message)
            warnings.warn(message, stacklevel=2)


def _is_plain(record: Record, match: Match) -> bool:
    """Whether it is plain to see that a record has no image and no marker."""
    return match.shape is TOKENS or bool((shorter := short_cut(match)) and shorter(record))


def _readable(recogniser: Recogniser, records: Sequence[Record]) -> list[Record]:
    rows = []
    for record in records:
        with suppress(ValueError):  # Reading the row reports it.
            rows.append(recogniser(record))
    return rows
