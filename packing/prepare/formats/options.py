"""The keys of a source that say what its records mean."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    InstanceOf,
    StrictInt,
    StrictStr,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
)

from packing.core.checks import nearest, shown
from packing.core.validation import Keys, Word, as_list, fix, one_of
from packing.media.kinds import FIELDS, KINDS
from packing.prepare.formats.columns import NAMES, PREFERENCE, shapes_for
from packing.prepare.formats.convert import Converter, check_convert

# Raise it whenever the same record comes to give another row. It belongs in a cache's key, and in no fingerprint.
FORMATS_VERSION = 6
_FIELD_SPELLINGS = {kind.name: kind.field for kind in KINDS.values()}
# A kept column is served beside these.
_SERVED = ("input_ids", "labels", "loss_mask", "attention_mask", "position_ids", "tokens", "images", "sequences")
_Names = Annotated[
    Sequence[Word],
    BeforeValidator(as_list, json_schema_input_type=str | list[str]),
    fix("give a list of columns' names, such as [reward]"),
]
_Column = Annotated[
    Word | Annotated[StrictInt, Field(ge=0)] | None, fix("give a column's name, its position from 0, or null")
]
_Columns = Annotated[
    Mapping[str, _Column],
    fix("map each field to a column's name or position, such as {prompt: question, completion: 1}"),
]
_Convert = Annotated[
    Callable[[Any], Any] | InstanceOf[str],  # A `Converter` is text, and must not be made plain.
    fix("give a function as module.function, such as my_rows.convert"),
    WithJsonSchema({"type": "string"}),
]


class RowOptions(Keys):
    """Each value is kept in one spelling, since the options are part of a cache key."""

    task: Annotated[str, one_of("sft", "preference")] | None = None
    """`preference` reads each row as a chosen and a rejected answer; by default a row is one sequence to learn."""
    columns: _Columns | None = None
    """Which column holds each field, as in `{prompt: question, completion: answer}`, where the names do not tell."""
    prompt: Annotated[StrictStr, fix("give the text that asks for a caption")] | None = None
    """What the user asks in rows that have only a caption."""
    convert: _Convert | None = None
    """Your function from one record to any number of rows, as `module.function`."""
    ignore: _Names | None = None
    """Columns that you mean to leave unread, although they seem to matter."""
    keep: _Names | None = None
    """Columns to serve with each sample, such as a reward."""
    split_by: Annotated[Literal[False] | _Names, fix("give a column, a list of them, or false")] | None = None
    """Columns, such as a user's id, whose rows stay on one side of a held-out split; `false` holds only copies so."""

    @field_validator("task")
    @staticmethod
    def _plain_task(task: str) -> str | None:
        return None if task == "sft" else task

    @field_validator("columns")
    @staticmethod
    def _known_columns(columns: Mapping[str, str | int | None], info: ValidationInfo) -> object:
        return _columns(columns, info.data.get("task"))

    @field_validator("convert", mode="wrap")
    @staticmethod
    def _loaded(convert: object, _: object) -> Converter:
        return check_convert(convert, None)

    @field_validator("split_by")
    @staticmethod
    def _sorted_or_false(names: Sequence[str] | Literal[False]) -> object:
        return tuple(sorted(set(names))) if names else False

    @field_validator("ignore", "keep")
    @staticmethod
    def _sorted(names: Sequence[str], info: ValidationInfo) -> Sequence[str] | None:
        if info.field_name == "keep" and (taken := [name for name in names if name in _SERVED]):
            raise ValueError(
                f"keep has {taken[0]!r}, which a sample has of its own; rename that column with `convert`."
            )
        return tuple(sorted(set(names))) or None


def convert_key(options: RowOptions) -> dict[str, str]:
    """What a store's key needs besides the options' own values. Empty without `convert`."""
    return {"convert_code": options.convert.code} if isinstance(options.convert, Converter) else {}


def _columns(given: Mapping[str, str | int | None], task: str | None) -> dict[str, str | int | None] | None:
    columns: dict[str, str | int | None] = {}
    for key, column in given.items():
        name = _FIELD_SPELLINGS.get(key, key)
        if name not in NAMES:
            backwards = isinstance(column, str) and column in NAMES
            hint = f" The field comes first: {{{column}: {key}}}." if backwards else nearest(key, NAMES)
            raise ValueError(f"columns has the field {shown(key)}; use {', '.join(NAMES)}.{hint}")
        columns[name] = column
    if any(columns.get(field) is not None for field in FIELDS) and "text" in columns and "caption" not in columns:
        columns["caption"] = columns.pop("text")
    if task and not shapes_for(columns, task):
        raise ValueError(
            f"columns has {', '.join(columns)}, but under `task: preference` the fields are "
            f"{', '.join((*PREFERENCE.needs, *PREFERENCE.takes))}."
        )
    if not task and any(columns.get(name) is not None for name in PREFERENCE.needs):
        raise ValueError("columns names a chosen or a rejected answer; set `task: preference` too.")
    if not task and not shapes_for(columns):
        raise ValueError(
            f"columns has {', '.join(columns)}, which no one format has together; "
            "name text, or prompt and completion, or messages, or images and caption, or input_ids."
        )
    return dict(sorted(columns.items())) or None
