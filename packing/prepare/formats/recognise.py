"""Chooses how to read each record, and accounts for the columns that this leaves unused."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from packing.core.checks import shown
from packing.prepare.formats import images
from packing.prepare.formats.columns import (
    CAPTION,
    KNOWN_NAMES,
    NAMES,
    PAIR,
    PREFERENCE,
    TEXT,
    TOKENS,
    Match,
    find_column,
    match_columns,
    plain,
)
from packing.prepare.formats.context import Context
from packing.prepare.formats.fields import (
    Record,
    RowFormat,
    caption_fields,
    messages_fields,
    pair_fields,
    template_arguments,
)
from packing.prepare.formats.kept import kept_value
from packing.prepare.formats.loss_flags import ROW_FLAGS, apply_row_flag
from packing.prepare.formats.messages import holds_chat, is_turn
from packing.prepare.formats.preference import preference_fields
from packing.prepare.formats.tokens import tokenized
from packing.prepare.formats.unread import check_column, check_document, check_markers, suspicion_of_name
from packing.prepare.formats.values import as_list, as_string, is_empty

_FILE_NAMES = ("filename", "filenames")
_CONTENT_NAMES = (KNOWN_NAMES - {*_FILE_NAMES, "tokens"}) | {"choices", "options"}
_CONTENT_PATTERN = re.compile(
    r"caption\d+|reasoning.*|think(?:ing)?|thoughts?|(?:complex)?cot|rationale|role|explanation|summary|code|answers"
    r"|[a-d]|(?:op|option|choice)[a-d1-4]"  # The answers to choose from.
    r"|hints?|passages?|documents|contexts"
)
_VERDICTS = ("label", "iscorrect", "correct", "ktotag")
_MEDIA = ("audio", "audios", "video", "videos")
_PACKED = ("seqstartid", "seqlengths", "cuseqlens", "positionids")
_PIXELS = ("image", "images", "imagepaths", "pixelvalues")
_REPLIES = ("replies", "children")
_MAKERS = {"messages": messages_fields, "prompt": pair_fields, "images": caption_fields, "chosen": preference_fields}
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
        "Name the columns to read with `columns`, or list these in `ignore`; either ends this warning."
    )


def with_convert(reason: str) -> str:
    """Whatever is wrong with a row's shape, there is this way forward."""
    if "`convert`" in reason:
        return reason
    return f"{reason}{'' if reason.endswith(('.', '?')) else '.'} A `convert` function can rewrite or drop such rows"


def unknown_columns(names: Sequence[str], task: str | None = None) -> str:
    found = ", ".join(map(shown, names[:20])) or "none"
    if task:
        return with_convert(
            f"the columns ({found}) hold no preference pair. Say which is which, such as "
            "`columns: {prompt: NAME, chosen: NAME, rejected: NAME}`"
        )
    if pairs := match_columns(names, {}, "preference"):
        chosen = pairs[0].columns["chosen"]
        field = "completion" if "prompt" in pairs[0].columns else "messages"
        return with_convert(
            f"the columns ({found}) are preference data. To train on the pairs, set `task: preference`. To learn the "
            f"chosen answers alone, set `columns: {{{field}: {chosen}}}`, or `{{text: {chosen}}}` for plain documents"
        )
    return with_convert(
        f"the columns ({found}) fit no known format. A row needs `text`; `prompt` and `completion`; `messages`; "
        "`image` and `caption`; or `input_ids`. Say which is which, such as `columns: {prompt: NAME, completion: NAME}`"
    )


@dataclass(slots=True)
class _Reading:
    """One way to read the records that have a certain set of columns."""

    match: Match
    unused: list[str]  # These become the row's `meta`.
    unread: list[str]  # Those of them that the user has not accounted for.
    flags: list[str]  # Unread columns that may say what is not to be learnt.
    refused: list[str]  # Unread columns without which the row would mean something else.
    unreported: list[str]
    is_chosen: bool  # The user picked the columns, and so knows that the others are left.
    file_names: bool  # The images come from a column that may as well name documents.


class Recogniser:
    """Gives the fields of one file's records. Columns are matched once for each set of keys, not for each row."""

    def __init__(self, file: str, row_format: RowFormat) -> None:
        self._file, self._format = file, row_format
        self._chosen = dict(row_format.columns)
        self._nested = [column for column in (*self._chosen.values(), *row_format.keep) if column and "." in column]
        self._context = Context(row_format.ignore, reads_images=self._chosen.get("images", "") is not None)
        self._reported = set(row_format.reported)
        self._readings: dict[tuple[str, ...], list[_Reading]] = {}

    def __call__(self, record: Record) -> Record:
        context = self._context
        context.notes, context.tools = [], []
        if self._nested or self._format.pair:
            record = self.completed(record)
        reading = self._choose(record)
        for column in reading.refused:
            _check_harmless(column, record[column])
        if reading.unreported:
            self._report(reading, record)
        fields = self._fields(reading, record)
        if reading.unused:
            if meta := {key: record[key] for key in reading.unused if record[key] is not None}:
                fields["meta"] = meta
            is_document = "text" in fields
            for column in reading.unread:
                if column in meta and not (
                    column in reading.flags and apply_row_flag(column, meta[column], fields, context)
                ):
                    check_column(column, meta[column], context, is_document=is_document)
        if context.notes:
            fields["notes"] = list(dict.fromkeys(context.notes))
        return fields

    def _fields(self, reading: _Reading, record: Record) -> Record:
        (shape, columns), context = reading.match, self._context
        kept = self._format.keep and {name: _kept(name, record) for name in self._format.keep}
        if shape is TEXT:
            fields = {"text": (text := as_string(columns["text"], record[columns["text"]]))}
            if "<" in text:
                check_markers(text, context)
            if not reading.is_chosen:
                check_document(text, context)
        else:
            values = {field: record[column] for field, column in columns.items()}
            if "images" in values:
                values["images"] = _images(reading, values["images"])
            if type(values.get("prompt")) is dict and "messages" in values["prompt"]:
                columns, values = _with_request(columns, values, context)
            if shape is TOKENS:
                fields = tokenized(values, kept or {})
            else:
                fields = _MAKERS[shape.needs[0]](columns, values, self._format, context)
            if "template_args" in values and (
                arguments := template_arguments(columns["template_args"], values["template_args"])
            ):
                fields["template_args"] = arguments
        if kept:
            fields["keep"] = kept
        return fields

    def completed(self, record: Record) -> Record:
        """Adds the values that options name with dots, as in `answers.text.0`, and a pair's missing half."""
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
        """The unread columns that seem, by name or by length, to hold content."""
        reading = self._choose(record)
        if reading.is_chosen:
            return []
        long = [name for name in reading.unread if _is_long(record[name]) and not suspicion_of_name(name)]
        return [name for name in reading.unreported + long if not is_empty(record[name])]

    def verdicts(self, record: Record) -> list[str]:
        """The unread columns that mark this row's answer as a bad one, as in KTO's preference data."""
        reading = self._choose(record)
        if reading.match.shape is TEXT or reading.is_chosen:
            return []
        return [name for name in reading.unread if plain(name) in _VERDICTS and str(record[name]).lower() == "false"]

    def _choose(self, record: Record) -> _Reading:
        names = tuple(record)
        readings = self._readings.get(names)
        if readings is None:
            if len(self._readings) == _MAX_REMEMBERED:
                self._readings.clear()
            readings = self._readings[names] = self._readings_of(names, self._chosen)
        if len(readings) == 1:
            return readings[0]
        if not readings:
            return self._by_values(record)
        # A table that joins several formats has nulls in the columns of the others.
        half_filled = None
        for reading in readings:
            shape, columns = reading.match
            if shape is CAPTION and not _images(reading, record[columns["images"]]):
                continue
            values = [record[columns[field]] for field in shape.needs]
            if half_filled is not None and shape is not PAIR:
                break  # An Alpaca row that lost its answer must not pass as `text`.
            if not any(map(is_empty, values)) or (shape is PREFERENCE and None not in values):
                return reading
            if half_filled is None and shape is PAIR and not all(map(is_empty, values)):
                half_filled = reading
                if None not in values:
                    break
        return half_filled or (readings[-1] if readings[0].match.shape is CAPTION else readings[0])

    def _by_values(self, record: Record) -> _Reading:
        """Where no names fit, the one column that holds turns is the chat, or the prompt of a named completion."""
        names = tuple(record)
        for column in filter(None, self._chosen.values()):
            if find_column(column, names) is None:
                raise ValueError(f"the row has no {shown(column)}, which `columns` names")
        field = "prompt" if self._chosen.get("completion") else "messages"
        free = [name for name in names if name not in self._chosen.values() and not self._context.ignores(name)]
        chats = [name for name in free if holds_chat(record[name])]
        is_pair = field == "messages" and not {"chosen", "rejected"}.isdisjoint(map(plain, free))
        if len(chats) == 1 and field not in self._chosen and not is_pair:
            key = (*names, "", chats[0])
            if key not in self._readings:
                self._readings[key] = self._readings_of(names, self._chosen | {field: chats[0]})
            if self._readings[key]:
                return self._readings[key][0]
        raise ValueError(
            unknown_columns([name for name in free if name not in self._nested] or names, self._format.task)
        )

    def _readings_of(self, names: tuple[str, ...], chosen: dict[str, str | None]) -> list[_Reading]:
        named = {plain(column) for column in chosen.values() if column}
        usable = tuple(name for name in names if plain(name) in named or not self._context.ignores(name))
        return [self._reading(match, names) for match in _matches(usable, tuple(chosen.items()), self._format.task)]

    def _reading(self, match: Match, names: Sequence[str]) -> _Reading:
        shape, chosen = match.shape, self._chosen
        unused = [name for name in names if name not in match.columns.values()]
        turned_off = [name for field, column in chosen.items() if not column for name in NAMES[field]]
        reached_into = [column.partition(".")[0] for column in self._nested]
        accounted = set(map(plain, (*turned_off, *reached_into, *self._format.keep)))
        unread = [name for name in unused if plain(name) not in accounted and not self._context.ignores(name)]
        is_chosen = any(field in chosen for field in shape.needs)
        suspects: tuple[str, ...] = _PACKED if shape is TOKENS else ()
        if shape is not TEXT and not is_chosen:
            suspects += _MEDIA + (_PIXELS if shape is TOKENS else ())
        if shape is TEXT and "role" in map(plain, names) and not is_chosen:
            suspects += _REPLIES
        refused = [name for name in unread if plain(name) in suspects]
        content = [name for name in unread if _names_content(name) and not suspicion_of_name(name)]
        return _Reading(
            match,
            unused,
            unread,
            flags=[name for name in unread if plain(name) in ROW_FLAGS],
            refused=refused,
            unreported=[] if is_chosen else [name for name in content if name not in refused],
            is_chosen=is_chosen,
            file_names="images" not in chosen and plain(match.columns.get("images", "")) in _FILE_NAMES,
        )

    def _report(self, reading: _Reading, record: Record) -> None:
        """Warns of a column that first turns up after the records that planning looked at."""
        new = [name for name in reading.unreported if name not in self._reported and not is_empty(record[name])]
        if new:
            warnings.warn(unused_warning(self._file, new), stacklevel=2)
            self._reported.update(new)
        reading.unreported = [name for name in reading.unreported if name not in self._reported]


@lru_cache(_MAX_REMEMBERED)
def _matches(names: tuple[str, ...], chosen: tuple[tuple[str, str | None], ...], task: str | None) -> list[Match]:
    """A source may have thousands of small files with the same columns."""
    return match_columns(names, dict(chosen), task)


def _kept(name: str, record: Record) -> float | list[float]:
    return kept_value(name, record[name] if name in record else record.get(find_column(name, list(record)) or name))


def _with_request(columns: dict[str, str], values: Record, context: Context) -> tuple[dict[str, str], Record]:
    """OpenAI's preference rows have a whole request for a prompt."""
    request = values["prompt"]
    for key, value in request.items():
        if key not in ("messages", "tools", "parallel_tool_calls") and not is_empty(value):
            context.note_unread(key, f"nothing reads the key {shown(key)} of {columns['prompt']}")
    values = {**values, "prompt": request["messages"]}
    if not is_empty(request.get("tools")):
        return {**columns, "tools": "tools"}, {**values, "tools": request["tools"]}
    return columns, values


def _images(reading: _Reading, value: Any) -> list[Any]:
    found = images.listed(value)
    if reading.file_names and not all(isinstance(name, str) and images.IMAGE_NAME.fullmatch(name) for name in found):
        return []
    return found


def _check_harmless(column: str, value: Any) -> None:
    if is_empty(value):
        return
    name = plain(column)
    if name in _REPLIES:
        raise ValueError(
            f"the row is a tree of turns, and its {column!r} would be lost; "
            "give each path through it as `messages`, with a `convert` function"
        )
    if name not in _PACKED:
        raise ValueError(
            f"the row's {column!r} cannot be read, and the text would refer to nothing; "
            f"to train on the rest anyway, set `ignore: [{column}]`"
        )
    entries = as_list(column, value)
    several = 0 in entries[1:] and entries[0] == 0 and 1 in entries[entries.index(0, 1) :]
    if several if name == "positionids" else len(entries) > (2 if name == "cuseqlens" else 1):
        raise ValueError(f"{column} shows that the row is already packed; give one sample a row")
