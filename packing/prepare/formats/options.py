"""The keys of a source that say what its records mean."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from packing.core.checks import check_choice, nearest, shown
from packing.prepare.formats.columns import NAMES, PREFERENCE, shapes_for
from packing.prepare.formats.convert import Converter, check_convert

# Raise it whenever the same record comes to give another row. It belongs in a cache's key, and in no fingerprint.
FORMATS_VERSION = 5
_FIELD_SPELLINGS = {"image": "images"}
# A kept column is served beside these.
_SERVED = ("input_ids", "labels", "loss_mask", "attention_mask", "position_ids", "tokens", "images", "sequences")


@dataclass(frozen=True, kw_only=True)
class RowOptions:
    columns: Mapping[str, str | int | None] | None = None
    prompt: str | None = None
    convert: str | Callable[[Any], Any] | None = None
    # A refusal that is answered in mid-run must not change a fingerprint.
    ignore: Sequence[str] | None = field(default=None, metadata={"changes": "warnings"})
    keep: Sequence[str] | None = None
    task: str | None = None

    def __post_init__(self) -> None:
        # Each value is stored in one spelling, since the options are part of a cache key.
        checks: dict[str, Callable[[Any], Any]] = {
            "task": lambda given: None if check_choice("task", given, ("sft", "preference")) == "sft" else given,
            "columns": lambda given: _columns(given, self.task),
            "prompt": _prompt,
            # A source's options add the recipe's folder, where its operators are looked for too.
            "convert": lambda given: check_convert(given, getattr(self, "ops_folder", None)),
            "ignore": lambda given: _names("ignore", given),
            "keep": _keep,
        }
        for name, check in checks.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, check(value))


def convert_key(options: RowOptions) -> dict[str, str]:
    """What a store's key needs besides the options' own values. Empty without `convert`."""
    return {"convert_code": options.convert.code} if isinstance(options.convert, Converter) else {}


def _names(key: str, given: object) -> tuple[str, ...] | None:
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, list | tuple | set) or not all(isinstance(name, str) and name for name in names):
        raise ValueError(f"{key} is {shown(given)}; give a list of columns' names, such as [reward].")
    return tuple(sorted(set(names))) or None


def _keep(given: object) -> tuple[str, ...] | None:
    names = _names("keep", given)
    for name in names or ():
        if name in _SERVED:
            raise ValueError(f"keep has {name!r}, which a sample has of its own; rename that column with `convert`.")
    return names


def _columns(given: object, task: str | None) -> dict[str, str | int | None] | None:
    if not isinstance(given, Mapping):
        raise ValueError(
            f"columns is {shown(given)}; map each field to a column's name or position, "
            "such as {prompt: question, completion: 1}."
        )
    columns: dict[str, str | int | None] = {}
    for key, column in given.items():
        name = _FIELD_SPELLINGS.get(key, key)
        if name not in NAMES:
            backwards = isinstance(column, str) and column in NAMES
            hint = f" The field comes first: {{{column}: {key}}}." if backwards else nearest(key, NAMES)
            raise ValueError(f"columns has the field {shown(key)}; use {', '.join(NAMES)}.{hint}")
        if (
            column is None
            or (isinstance(column, str) and column)
            or (isinstance(column, int) and not isinstance(column, bool) and column >= 0)
        ):
            columns[name] = column
        else:
            raise ValueError(f"columns.{key} is {shown(column)}; give a column's name, its position from 0, or null.")
    if columns.get("images") is not None and "text" in columns and "caption" not in columns:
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


def _prompt(given: object) -> str:
    if isinstance(given, str):
        return given
    raise ValueError(f"prompt is {shown(given)}; give the text that asks for a caption.")
