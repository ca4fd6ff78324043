"""Chooses how to read each record, and accounts for the columns that this leaves unused."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from packing.core.checks import shown
from packing.prepare.formats import images
from packing.prepare.formats.columns import (
    CAPTION,
    KNOWN_NAMES,
    NAMES,
    PAIR,
    TEXT,
    TOKENS,
    Match,
    find_column,
    match_columns,
    plain,
)
from packing.prepare.formats.fields import Record, RowFormat, row_fields
from packing.prepare.formats.messages import is_turn
from packing.prepare.formats.values import as_list, is_empty

_FILE_NAMES = ("filename", "filenames")
_CONTENT_NAMES = (KNOWN_NAMES - {*_FILE_NAMES, "tokens"}) | {"chosen", "rejected", "choices", "options", "passage"}
_CONTENT_PATTERN = re.compile(
    r"caption\d+|reasoning.*|think(?:ing)?|thoughts?|(?:complex)?cot|rationale|role|explanation|summary|code|answers"
    r"|[a-d]|(?:op|option|choice)[a-d1-4]"  # The answers to choose from.
    r"|audios?|videos?|(?:image|img|picture|photo)s?(?:urls?|paths?|bytes|base64)?"
)
_VERDICTS = ("label", "iscorrect", "correct")
_MEDIA = ("audio", "audios", "video", "videos")
_PACKED = ("seqstartid", "seqlengths", "cuseqlens", "positionids")
_PIXELS = ("image", "images", "imagepaths", "pixelvalues")
_MAX_REMEMBERED = 1024
# An unused column with more characters than this is taken for content, not for a label.
_LONG_TEXT = 200


def as_record(value: Any) -> Record:
    """A JSON value that is not an object stands for the column that it can only be."""
    if isinstance(value, dict):
        return value
    if isinstance(value, str):
        return {"text": value}
    if not isinstance(value, list) or not value:
        raise ValueError(f"the row is {'null' if value is None else shown(value)}; it must be a JSON object")
    if is_turn(value[0]):
        return {"messages": value}
    if all(type(item) is int for item in value):
        return {"input_ids": value}
    return {str(position): item for position, item in enumerate(value)}


def _is_long(value: Any) -> bool:
    return isinstance(value, str) and len(value) > _LONG_TEXT and not value.startswith(("http", "{"))


def _names_content(column: str) -> bool:
    """Whether a column's name alone says that it holds something to train on."""
    name = plain(column)
    return name in _CONTENT_NAMES or _CONTENT_PATTERN.fullmatch(name) is not None


def unused_warning(file: str, columns: Sequence[str]) -> str:
    return (
        f"{file}: nothing is learnt from the column(s) {', '.join(map(shown, columns))}. "
        "Name the columns to read with `columns`, which also ends this warning."
    )


def unknown_columns(names: Sequence[str]) -> str:
    found = ", ".join(map(shown, names[:20])) or "none"
    if "chosen" in names:
        return (
            f"the columns ({found}) are preference data. To learn the chosen answers, name them: "
            "`columns: {completion: chosen}` beside a prompt, `{messages: chosen}` for chats, or `{text: chosen}`"
        )
    return (
        f"the columns ({found}) fit no known format. A row needs `text`; `prompt` and `completion`; `messages`; "
        "`image` and `caption`; or `input_ids`. Say which is which, such as `columns: {prompt: NAME, completion: NAME}`"
    )


@dataclass
class _Reading:
    """One way to read the records that have a certain set of columns."""

    match: Match
    unused: list[str]
    refused: list[str]  # Unused columns without which the row would mean something else.
    unreported: list[str]
    file_names: bool  # The images come from a column that may as well name documents.


class Recogniser:
    """Gives the fields of one file's records. Columns are matched once for each set of keys, not for each row."""

    def __init__(self, file: str, row_format: RowFormat) -> None:
        self._file, self._format = file, row_format
        self._chosen = dict(row_format.columns)
        self._nested = [column for column in self._chosen.values() if column and "." in column]
        self._turned_off = {plain(name) for field, column in row_format.columns if not column for name in NAMES[field]}
        self._reported = set(row_format.reported)
        self._readings: dict[tuple[str, ...], list[_Reading]] = {}

    def __call__(self, record: Record) -> Record:
        record = self.completed(record)
        reading = self._choose(record)
        for column in reading.refused:
            _check_harmless(column, record[column])
        if reading.unreported:
            self._report(reading, record)
        values = {field: record[column] for field, column in reading.match.columns.items()}
        if "images" in values:
            values["images"] = _images(reading, values["images"])
        fields = row_fields(reading.match, values, self._format)
        if reading.unused and (meta := {key: record[key] for key in reading.unused if record[key] is not None}):
            fields["meta"] = meta
        return fields

    def completed(self, record: Record) -> Record:
        """Adds the values that `columns` names with dots, as in `answers.text.0`, and a pair's missing half."""
        for column in self._nested:
            value: Any = record
            for step in column.split("."):
                if isinstance(value, list):
                    value = value[int(step)] if step.isdecimal() and int(step) < len(value) else None
                else:
                    value = value.get(step) if isinstance(value, dict) else None
            if value is not None:
                record = {column: value, **record}
        pair = self._format.pair
        if pair and (pair[0] in record) != (pair[1] in record):
            record = record | {column: None for column in pair if find_column(column, list(record)) is None}
        return record

    def match(self, record: Record) -> Match:
        return self._choose(record).match

    def left_out(self, record: Record) -> list[str]:
        """The unused columns that seem, by name or by length, to hold content."""
        reading = self._choose(record)
        if self._is_chosen(reading.match):
            return []
        long = [name for name in reading.unused if _is_long(record[name]) and plain(name) not in self._turned_off]
        return [name for name in reading.unreported + long if not is_empty(record[name])]

    def verdicts(self, record: Record) -> list[str]:
        """The unused columns that mark this row's answer as a bad one, as in KTO's preference data."""
        reading = self._choose(record)
        if reading.match.shape is TEXT or self._is_chosen(reading.match):
            return []
        return [name for name in reading.unused if plain(name) in _VERDICTS and str(record[name]).lower() == "false"]

    def _is_chosen(self, match: Match) -> bool:
        """Whether the user picked the columns, and so knows that the others are left."""
        return any(field in self._chosen for field in match.shape.needs)

    def _choose(self, record: Record) -> _Reading:
        names = tuple(record)
        readings = self._readings.get(names)
        if readings is None:
            if len(self._readings) == _MAX_REMEMBERED:
                self._readings.clear()
            readings = [self._reading(match, names) for match in match_columns(names, self._chosen)]
            self._readings[names] = readings
        if not readings:
            for column in filter(None, self._chosen.values()):
                if find_column(column, names) is None:
                    raise ValueError(f"the row has no {shown(column)}, which `columns` names")
            raise ValueError(unknown_columns(names))
        if len(readings) == 1:
            return readings[0]
        # A table that joins several formats has nulls in the columns of the others.
        half_filled = None
        for reading in readings:
            shape, columns = reading.match
            if shape is CAPTION and not _images(reading, record[columns["images"]]):
                continue
            values = [record[columns[field]] for field in shape.needs]
            if half_filled is not None and shape is not PAIR:
                break  # An Alpaca row that lost its answer must not pass as `text`.
            if not any(map(is_empty, values)):
                return reading
            if half_filled is None and shape is PAIR and not all(map(is_empty, values)):
                half_filled = reading
                if None not in values:
                    break
        return half_filled or (readings[-1] if readings[0].match.shape is CAPTION else readings[0])

    def _reading(self, match: Match, names: Sequence[str]) -> _Reading:
        unused = [name for name in names if name not in match.columns.values()]
        suspects: tuple[str, ...] = _PACKED if match.shape is TOKENS else ()
        is_chosen = self._is_chosen(match)
        if match.shape is not TEXT and not is_chosen:
            suspects += _MEDIA + (_PIXELS if match.shape is TOKENS else ())
        wanted = [name for name in unused if plain(name) not in self._turned_off]
        refused = [name for name in wanted if plain(name) in suspects]
        return _Reading(
            match,
            unused,
            refused,
            unreported=[] if is_chosen else [name for name in wanted if _names_content(name) and name not in refused],
            file_names="images" not in self._chosen and plain(match.columns.get("images", "")) in _FILE_NAMES,
        )

    def _report(self, reading: _Reading, record: Record) -> None:
        """Warns of a column that first turns up after the records that planning looked at."""
        new = [name for name in reading.unreported if name not in self._reported and not is_empty(record[name])]
        if new:
            warnings.warn(unused_warning(self._file, new), stacklevel=2)
            self._reported.update(new)
        reading.unreported = [name for name in reading.unreported if name not in self._reported]


def _images(reading: _Reading, value: Any) -> list[Any]:
    found = images.listed(value)
    if reading.file_names and not all(isinstance(name, str) and images.IMAGE_NAME.fullmatch(name) for name in found):
        return []
    return found


def _check_harmless(column: str, value: Any) -> None:
    if is_empty(value):
        return
    name = plain(column)
    if name not in _PACKED:
        raise ValueError(
            f"the row's {column!r} cannot be read, and the text would refer to nothing; "
            "to train on the rest anyway, name it with `columns`"
        )
    entries = as_list(column, value)
    several = 0 in entries[1:] and entries[0] == 0 and 1 in entries[entries.index(0, 1) :]
    if several if name == "positionids" else len(entries) > (2 if name == "cuseqlens" else 1):
        raise ValueError(f"{column} shows that the row is already packed; give one sample a row")
