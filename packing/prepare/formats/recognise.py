"""Gives each record's fields, and accounts for the columns that are left unused."""

from typing import Any

from packing.core.checks import shown
from packing.prepare.formats.chats import is_turn
from packing.prepare.formats.column_choice import MAX_REMEMBERED, Reading, Readings, check_harmless, images_in
from packing.prepare.formats.columns import TEXT, TOKENS, Context, Match, find_column, plain
from packing.prepare.formats.loss_flags import apply_row_flag, is_bad
from packing.prepare.formats.markers import check_document
from packing.prepare.formats.preference import preference_fields
from packing.prepare.formats.shapes import (
    Record,
    RowFormat,
    ShortCut,
    caption_fields,
    messages_fields,
    pair_fields,
    short_cut,
    template_arguments,
)
from packing.prepare.formats.token_ids import tokenized
from packing.prepare.formats.unread import check_column
from packing.prepare.formats.values import as_string, is_empty, kept_value

_MAKERS = {"messages": messages_fields, "prompt": pair_fields, "images": caption_fields, "chosen": preference_fields}
_NOT_USUAL: tuple[None, ShortCut] = None, lambda record: None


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


class Recogniser:
    """Gives the fields of one file's records."""

    def __init__(self, row_format: RowFormat) -> None:
        self._format = row_format
        reads_images = ("images", None) not in row_format.columns
        self._context = Context(row_format.ignore, reads_images=reads_images, is_suspect=row_format.is_suspect)
        self._readings = Readings(row_format, self._context)
        self._usual: dict[tuple[str, ...], tuple[Reading | None, ShortCut]] = {}

    def __call__(self, record: Record) -> Record:
        names, context = tuple(record), self._context
        reading, shorter = self._usual.get(names, _NOT_USUAL)
        if reading is not None and (fields := shorter(record)):
            if not reading.unused:
                return fields
            context.notes, context.refusals = [], {}
        else:
            context.notes, context.refusals, context.tools = [], {}, []
            record = self.completed(record)
            reading = self._readings.choose(record)
            for column in reading.refused:
                check_harmless(column, record[column])
            fields = self._fields(reading, record)
            if names not in self._usual and len(names) == len(record):
                self._learn_short_cut(names, reading)
        if reading.unused and (meta := {key: record[key] for key in reading.unused if record[key] is not None}):
            fields["meta"] = meta
            self._account_for(reading, meta, fields)
        if context.notes:
            fields["notes"] = list(dict.fromkeys(context.notes))
        if context.refusals:
            fields["refusals"] = context.refusals
        return fields

    def _learn_short_cut(self, names: tuple[str, ...], reading: Reading) -> None:
        if reading.refused or self._readings.nested or self._format.keep:
            return
        if self._readings.is_settled(names) and len(self._usual) < MAX_REMEMBERED:
            self._usual[names] = (reading, shorter) if (shorter := short_cut(reading.match)) else _NOT_USUAL

    def _account_for(self, reading: Reading, meta: Record, fields: Record) -> None:
        applied = [name for name in reading.flags if name in meta and apply_row_flag(name, meta[name], fields)]
        for column in reading.unread:
            if (value := meta.get(column)) is None or column in applied:
                continue
            if column in reading.verdicts and _has_a_bad_answer(column, value, fields):
                self._context.refuse(
                    column,
                    f"its {shown(column)} is {shown(value)}, and it would be learnt as a good answer. For KTO add "
                    f"`keep: [{column}]`; to learn such rows too, add `ignore: [{column}]`",
                )
            else:
                check_column(column, value, fields, self._context, reading.match, is_chosen=reading.is_chosen)

    def _fields(self, reading: Reading, record: Record) -> Record:
        (shape, columns), context = reading.match, self._context
        kept = self._format.keep and {name: _kept(name, record) for name in self._format.keep}
        fields: Record
        if shape is TEXT:
            fields = {"text": (text := as_string(columns["text"], record[columns["text"]]))}
            check_document(text, context)
        else:
            values = {field: record[column] for field, column in columns.items()}
            if "images" in values:
                values["images"] = images_in(reading, values["images"])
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
        for column in self._readings.nested:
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
        return self._readings.choose(record).match


def _has_a_bad_answer(column: str, value: Any, fields: Record) -> bool:
    if not is_bad(value) or "unlearnt" in fields:
        return False
    if "input_ids" in fields and "loss_mask" not in fields:  # A document.
        return not plain(column).startswith("label")
    # The label of a question that is answered with yes or no is that answer.
    answer = fields["messages"][-1]["content"] if "messages" in fields else fields.get("completion")
    return not (plain(column) == "label" and str(value).lower() == "no" == str(answer)[:2].lower())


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
