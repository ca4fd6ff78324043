"""Looks over many rows at once: a file's first records for their format, and a shard's for columns left unread."""

import copy
import itertools
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from packing.core.checks import nearest, shown
from packing.media.kinds import FIELDS, KINDS
from packing.prepare.formats.columns import (
    PAIR,
    TOKENS,
    Match,
    RowFormat,
    find_column,
    is_ignored,
    match_columns,
    plain,
)
from packing.prepare.formats.convert import Converter
from packing.prepare.formats.loss_flags import ROW_FLAGS, VERDICTS, is_row_flag
from packing.prepare.formats.options import RowOptions
from packing.prepare.formats.recognise import Recogniser, as_record
from packing.prepare.formats.refusals import is_about_text
from packing.prepare.formats.shapes import short_cut
from packing.prepare.formats.values import as_number
from packing.prepare.formats.winners import Winner, find_winner
from packing.prepare.rows import Record, Row

_MAX_ROWS = 100  # Of those that one record is converted into.
_RARE = 0.1


def survey_records(
    file: str, first: Sequence[tuple[int, object]], options: RowOptions, find_root: Callable[[list[str]], str]
) -> RowFormat:
    """The format of a file, from the line and value of its first records. Raises when none is in a known format.

    `find_root` gets the paths of media as those records give them, and says where relative ones start.
    """
    convert = options.convert if isinstance(options.convert, Converter) else None
    records = []
    for line, value in first:
        for row in convert.rows(copy.deepcopy(value), file, line)[:_MAX_ROWS] if convert else [value]:
            with suppress(ValueError):  # Reading the row reports it.
                records.append(as_record(row))
    row_format = RowFormat(
        tuple((field, _name_of(file, column, records)) for field, column in (options.columns or {}).items()),
        prompt=options.prompt,
        convert=convert,
        ignore=tuple(options.ignore or ()),
        keep=tuple(options.keep or ()),
        task=options.task,
        split_by=options.split_by,
    )
    if options.task and records:
        row_format = replace(row_format, winner=_winner(file, row_format, records))
    recogniser = Recogniser(row_format)
    matched: list[tuple[Record, Match]] = []
    faults = []
    for record in records:
        try:
            matched.append((record, recogniser.match(recogniser.completed(record))))
        except ValueError as error:
            faults.append(error)
    if records:
        _check_named(file, row_format, list(map(recogniser.with_nested, records)), is_fatal=not matched)
        if not matched:
            raise ValueError(f"{file}: {faults[0]}.")
    pairs = [(match.columns["prompt"], match.columns["completion"]) for _, match in matched if match.shape is PAIR]
    if pairs:
        row_format = replace(row_format, pair=pairs[0])
    richer = [record for record, match in matched if not _is_plain(record, match)]
    rows = _readable(Recogniser(row_format), richer) if richer else []
    items = [item for row in rows for item in row.items]
    named = (plain(column) for _, match in matched for field, column in match.columns.items() if field in FIELDS)
    has_media = bool(items) or any(column.startswith(tuple(KINDS)) for column in named)
    root = find_root([str(item.file) for item in items if isinstance(item.file, str)])
    suspects = sum(any(map(is_about_text, row.refusals)) for row in rows)
    is_suspect = has_media or suspects > _RARE * len(records)
    return replace(row_format, image_root=root, has_media=has_media, classes=_classes(records), is_suspect=is_suspect)


def _winner(file: str, row_format: RowFormat, records: Sequence[Record]) -> Winner | None:
    chosen = dict(row_format.columns)
    winner = find_winner(records, [name for name in records[0] if not is_ignored(name, row_format.ignore)])
    if winner and {chosen.get("chosen"), chosen.get("rejected")} == set(winner.answers):
        raise ValueError(
            f"{file}: {winner.column!r} says which answer is the better one, and `columns` would reverse the pairs "
            "that the other wins. Take chosen and rejected out of `columns`, and that column orders each pair."
        )
    return None if match_columns(list(records[0]), chosen, row_format.task) else winner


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
    """Whether it is plain to see that a record has no media and no marker."""
    shorter = short_cut(match) if record.keys() >= set(match.columns.values()) else None
    return match.shape is TOKENS or bool(shorter and shorter(record))


def _readable(recogniser: Recogniser, records: Sequence[Record]) -> list[Row]:
    rows = []
    for record in records:
        with suppress(ValueError):  # Reading the row reports it.
            rows.append(recogniser.row("", 0, record, group=b"any"))
    return rows


def unread_columns(rows: Sequence[Row], options: RowOptions) -> list[str]:
    """The columns that hold something in these rows and that nothing reads, but for those in `ignore`."""
    names: Record = {}
    for row in rows:
        if "meta" in row.fields:
            names.update(row.fields["meta"])
    named = [
        "split_by",
        *(options.split_by or ()),
        *(options.keep or ()),
        *(each for each in (options.columns or {}).values() if isinstance(each, str)),
    ]
    seen = {plain(name) for name in (*(options.ignore or ()), *named, *(name.partition(".")[0] for name in named))}
    return [name for name in names if plain(name) not in seen and not _is_honoured(name, rows)]


def _is_honoured(column: str, rows: Sequence[Row]) -> bool:
    """A loss flag is read, although it stays in `meta` for the operators."""
    holders = (row.fields for row in rows if column in row.fields.get("meta", ()))
    return plain(column) in ROW_FLAGS and all(is_row_flag(column, each["meta"][column], each) for each in holders)
