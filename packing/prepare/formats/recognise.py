"""From a file's records to its rows, with an account of the columns that are left unused."""

from collections.abc import Iterable, Iterator
from typing import Any, cast

from packing.core.checks import shown
from packing.media.kinds import FIELDS, KINDS
from packing.prepare.formats.chats import check_one_chat, is_turn
from packing.prepare.formats.column_choice import (
    MAX_REMEMBERED,
    Reading,
    Readings,
    check_harmless,
    with_convert,
)
from packing.prepare.formats.columns import (
    NAMES,
    PREFERENCE,
    REJECTED_MEDIA,
    TEXT,
    TOKENS,
    Context,
    Match,
    RowFormat,
    find_column,
    plain,
)
from packing.prepare.formats.content_parts import is_item
from packing.prepare.formats.convert import Converter
from packing.prepare.formats.hashing import key_hash, prompt_hash, value_hash
from packing.prepare.formats.loss_flags import apply_kept_verdicts, apply_row_flag, is_bad
from packing.prepare.formats.preference import preference_fields
from packing.prepare.formats.refusals import check_document
from packing.prepare.formats.shapes import (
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
from packing.prepare.formats.winners import check_order
from packing.prepare.rows import Fields, Record, Row, RowError

_MAKERS = {
    "messages": messages_fields,
    "prompt": pair_fields,
    "chosen": preference_fields,
    **dict.fromkeys(FIELDS, caption_fields),
}
_SPLIT_BY = "split_by"
_NOT_USUAL: tuple[None, ShortCut] = None, lambda record: None


def rows_of(
    file: str, row_format: RowFormat, records: Iterable[tuple[int, object] | RowError]
) -> Iterator[Row | RowError]:
    """The rows of records, each given as its line and value. A broken one is yielded as its error."""
    recogniser = Recogniser(row_format)
    for record in records:
        if isinstance(record, RowError):
            yield record
            continue
        line, value = record
        if row_format.convert:
            yield from _converted(file, line, value, row_format.convert, recogniser)
            continue
        try:
            yield recogniser.row(file, line, value if type(value) is dict else as_record(value))
        except ValueError as error:
            yield RowError(file, line, with_convert(str(error)))


def _converted(
    file: str, line: int, value: object, convert: Converter, recogniser: "Recogniser"
) -> Iterator[Row | RowError]:
    whole = value_hash(value)  # Now, as the function may change the record.
    given = recogniser.group_in(value) if isinstance(value, dict) else b""
    made, is_further = convert.rows(value, file, line), False
    if not made:
        yield Row(file, line, {})
    for number, each in enumerate(made, 1):
        try:
            record = as_record(each)
            split_by = record.pop(_SPLIT_BY, None)
            row = recogniser.row(file, line, record, given)
        except ValueError as error:
            yield RowError(file, line, f"in row {number} that {convert} made of it, {error}")
            continue
        origin = value_hash({_SPLIT_BY: split_by}) if split_by is not None else whole if len(made) > 1 else b""
        yield row._replace(origin=origin, is_further=is_further, group=row.group if split_by is None else origin)
        is_further = True


def as_record(value: object) -> Record:
    """A JSON value that is not an object stands for the column that it can only be."""
    if isinstance(value, dict):
        return value
    if isinstance(value, str):
        return {"text": value}
    if not isinstance(value, list) or not value:
        raise ValueError(f"the row is {'null' if value is None else shown(value)}; it must be a JSON object")
    if is_turn(value[0]) or is_item(value[0]):
        check_one_chat(value)
        return {"messages": value}
    if all(type(item) is int for item in value):
        return {"input_ids": value}
    return {str(position): item for position, item in enumerate(value)}


class Recogniser:
    """Makes a row of each of one file's records."""

    def __init__(self, row_format: RowFormat) -> None:
        self._format, self._context = row_format, Context(row_format)
        self._readings = Readings(self._context)
        self._usual: dict[tuple[str, ...], tuple[Reading | None, ShortCut]] = {}

    def row(self, file: str, line: int, record: Record, group: bytes = b"") -> Row:
        """`group` is that of the record which `convert` made this one of."""
        names, context = tuple(record), self._context
        reading, shorter = self._usual.get(names, _NOT_USUAL)
        if reading is not None and (fields := shorter(record)):
            if not reading.unused and not group:
                return Row(file, line, cast(Fields, fields))
            context.notes, context.refusals = [], {}
        else:
            context.notes, context.refusals, context.tools = [], {}, []
            record = self.completed(record)
            reading = self._readings.choose(record)
            for column in reading.refused:
                check_harmless(column, record[column])
            fields = self._fields(reading, record)
            if names not in self._usual and names == tuple(record):
                self._learn_short_cut(names, reading)
        if reading.unused and (meta := {key: record[key] for key in reading.unused if record[key] is not None}):
            fields["meta"] = meta
            self._account_for(reading, meta, fields)
        if "keep" in fields:
            apply_kept_verdicts(fields)
        group = self.group_in(record) or group or self._own_group(reading, fields)
        return Row(file, line, cast(Fields, fields), tuple(dict.fromkeys(context.notes)), context.refusals, group=group)

    def group_in(self, record: Record) -> bytes:
        """By the columns that `split_by` names, or else by a column of that name. Empty if the record has none."""
        named = self._format.split_by
        if named is False or not (named or _SPLIT_BY in record):
            return b""
        values = [_value_of(name, self.with_nested(record)) for name in named or [_SPLIT_BY]]
        return b"" if all(map(is_empty, values)) else key_hash(values)

    def _own_group(self, reading: Reading, fields: Record) -> bytes:
        if named := self._format.split_by:
            raise ValueError(f"the row has no value in {' or '.join(map(shown, named))}, which `split_by` names")
        return prompt_hash(fields.get("sequences", [fields])[0]) if reading.is_scored and named is None else b""

    def _learn_short_cut(self, names: tuple[str, ...], reading: Reading) -> None:
        if reading.refused or self._readings.nested or self._format.keep or self._format.split_by:
            return
        if self._readings.is_settled(names) and len(self._usual) < MAX_REMEMBERED:
            self._usual[names] = (reading, shorter) if (shorter := short_cut(reading.match)) else _NOT_USUAL

    def _account_for(self, reading: Reading, meta: Record, fields: Record) -> None:
        applied = [name for name in reading.flags if name in meta and apply_row_flag(name, meta[name], fields)]
        if reading.match.shape is PREFERENCE:
            check_order(reading.match.columns, reading.unread, self._context)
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
            values |= {kind.field: reading.items(kind, record) for kind in KINDS.values() if kind.field in values}
            if type(values.get("prompt")) is dict and "messages" in values["prompt"]:
                columns, values = _with_request(columns, values, context)
            if shape is TOKENS:
                fields = tokenized(values, kept or {})
            else:
                fields = _MAKERS[shape.needs[0]](columns, values, context)
            if "template_args" in values and (
                arguments := template_arguments(columns["template_args"], values["template_args"])
            ):
                fields["template_args"] = arguments
        if kept:
            fields["keep"] = kept
        return fields

    def with_nested(self, record: Record) -> Record:
        """Adds the values that options name with dots, as in `answers.text.0`."""
        for column in self._readings.nested:
            value: Any = record
            for step in column.split("."):
                if isinstance(value, list):
                    value = value[int(step)] if step.isdecimal() and int(step) < len(value) else None
                else:
                    value = value.get(step) if isinstance(value, dict) else None
            if value is not None:
                record = {column: value, **record}
        return record

    def completed(self, record: Record) -> Record:
        """With the columns that follow from the others: nested values, a pair's missing half, or its better one."""
        record, pair = self.with_nested(record), self._format.pair
        if self._format.winner:
            return self._format.winner.ordered(record)
        if self._format.task:
            record = _with_rejected(record)
        if pair and (pair[0] in record) != (pair[1] in record):
            record = record | {column: None for column in pair if find_column(column, list(record)) is None}
        return record

    def match(self, record: Record) -> Match:
        return self._readings.choose(record).match


def _has_a_bad_answer(column: str, value: object, fields: Record) -> bool:
    if not is_bad(value) or "unlearnt" in fields:
        return False
    if "input_ids" in fields and "loss_mask" not in fields:  # A document.
        return not plain(column).startswith("label")
    # The label of a question that is answered with yes or no is that answer.
    answer = fields["messages"][-1]["content"] if "messages" in fields else fields.get("completion")
    return not (plain(column) == "label" and str(value).lower() == "no" == str(answer)[:2].lower())


def _kept(name: str, record: Record) -> float | list[float]:
    return kept_value(name, _value_of(name, record))


def _value_of(name: str, record: Record) -> object:
    return record[name] if name in record else record.get(find_column(name, list(record)) or name)


def _with_rejected(record: Record) -> Record:
    """Where only the images are rejected, as ms-swift allows, that side has the same chat."""
    if "messages" not in record or all(is_empty(record.get(name)) for name in REJECTED_MEDIA):
        return record
    given = [name for name in NAMES["rejected"] if record.get(name) is not None]
    return record if given else record | {"rejected_messages": record["messages"]}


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
