"""One entry of a recipe's `sources`, checked."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packing.core.checks import check_choice, check_positive, check_whole, shown
from packing.core.paths import absolute, is_url
from packing.plan import SAMPLINGS
from packing.prepare import SourceOptions
from packing.prepare.readers import Hub
from packing.prepare.readers.file_names import default_name
from packing.recipe.document import InMemory, check_flag, check_keys, check_path, check_paths, located, with_numbers

HELD_OUT = ("validation", "test")
_OPTIONS = {field.name for field in dataclasses.fields(SourceOptions)} - {"ops_folder"}
_SAME_FOR_ALL = {"tokenizer", "trust_remote_code", "layout"}
_KINDS = ("path", "hub", "dataset")
_OF_HUB = ("subset", "split", "revision")
INHERITED = _OPTIONS | {"sampling", "max_epochs", "oversize", "exclude", "decontaminate", "ops_on_held_out", *HELD_OUT}
SOURCE_KEYS = INHERITED - _SAME_FOR_ALL | {"name", "epochs", "weight", "rows", *_KINDS, *_OF_HUB}

Given = list[str] | Hub | InMemory


@dataclass(frozen=True)
class RecipeSource:
    name: str
    given: Given
    options: SourceOptions
    sampling: str
    max_epochs: float
    fractions: dict[str, float]  # The splits that take a fraction of the rows,
    held_out: dict[str, Given]  # and those that have data of their own,
    held_out_options: SourceOptions  # which is read with these.
    rows: int | None
    splits_documents: bool
    decontaminated: bool
    exclude: list[str]  # Its own entries, without those at the top.

    @property
    def paths(self) -> list[str]:
        return self.given if isinstance(self.given, list) else []

    def takes_part_in(self, split: str) -> bool:
        return split == "train" or split in self.fractions or split in self.held_out

    def data_of(self, split: str) -> tuple[Given, SourceOptions]:
        return (self.held_out[split], self.held_out_options) if split in self.held_out else (self.given, self.options)


def parse_source(entry: dict[str, Any], top: dict[str, Any], root: Path) -> RecipeSource:
    """`top` holds the recipe's top-level keys, with their defaults."""
    given = _parse_given(entry, root)
    merged = {key: value for key, value in top.items() if key in INHERITED} | entry
    parts = {split: _parse_held_out(split, merged[split], entry, root) for split in HELD_OUT if split in merged}
    fractions = {split: part for split, part in parts.items() if isinstance(part, float) and part}
    if sum(fractions.values()) >= 1:
        raise ValueError("`validation` and `test` together take every row; lower the fractions.")
    shared_ops, own_ops = _listed_ops(top), _listed_ops(entry)
    last_ops = _decontamination(merged.get("decontaminate", False))
    options = _parse_options(merged | {"ops": [*shared_ops, *own_ops, *last_ops]}, root)
    held_out = {split: part for split, part in parts.items() if not isinstance(part, float)}
    shares_ops = check_flag("ops_on_held_out", merged.get("ops_on_held_out", False))
    held_out_ops = [*shared_ops, *own_ops] if shares_ops else own_ops
    return RecipeSource(
        name=_parse_name(entry, given),
        given=given,
        options=options,
        sampling=check_choice("sampling", merged.get("sampling", "random"), SAMPLINGS),
        max_epochs=check_positive("max_epochs", merged["max_epochs"]) if "max_epochs" in merged else math.inf,
        fractions=fractions,
        held_out=held_out,
        held_out_options=dataclasses.replace(options, ops=held_out_ops) if held_out else options,
        rows=check_whole("rows", entry["rows"]) if "rows" in entry else None,
        splits_documents=_splits_documents(merged["oversize"]),
        decontaminated=bool(last_ops),
        exclude=parse_exclude(entry),
    )


def parse_exclude(entry: dict[str, Any]) -> list[str]:
    value = [] if entry.get("exclude") is None else entry["exclude"]
    entries = value if isinstance(value, list) else [value]
    if not all(isinstance(each, str) and each for each in entries):
        raise ValueError(
            f'exclude is {shown(value)}; give rows such as "data.jsonl:17", or text files with one of those a line.'
        )
    return [absolute(each) if is_url(each) else each for each in entries]


def _parse_given(entry: dict[str, Any], root: Path) -> Given:
    kinds = [kind for kind in _KINDS if kind in entry]
    if not kinds:
        raise ValueError(
            "the key 'path' is missing; give a file, a folder, a glob, a URL or a list of them, or else `hub`."
        )
    if len(kinds) > 1:
        raise ValueError(f"`{kinds[0]}` and `{kinds[1]}` are both given; make them two sources.")
    if kinds == ["hub"]:
        return _parse_hub(entry, root)
    if stray := [key for key in _OF_HUB if key in entry]:
        raise ValueError(
            f"`{stray[0]}` chooses part of a `hub` dataset, and this source has a `{kinds[0]}`; remove it."
        )
    if kinds == ["path"]:
        return check_paths(entry["path"], root, "path")
    if entry["dataset"] == InMemory.MARK:
        return InMemory(None)
    if not isinstance(entry["dataset"], InMemory):
        raise ValueError(
            f"dataset is {shown(entry['dataset'])}; it takes a datasets.Dataset or a list of rows, from Python. "
            "Give files as `path`, and the name of a Hugging Face dataset as `hub`."
        )
    return entry["dataset"]


def _parse_hub(entry: dict[str, Any], root: Path) -> Hub:
    for key in "hub", *_OF_HUB:
        if key in entry and not (isinstance(entry[key], str) and entry[key]):
            raise ValueError(f"{key} is {shown(entry[key])}; give it as text, in quotes if need be.")
    local = check_path(entry["hub"], root, "hub")
    is_local = Path(local).is_dir() or entry["hub"].startswith((".", "~"))
    return Hub(local if is_local else entry["hub"], *(entry.get(key) for key in _OF_HUB))


def _parse_name(entry: dict[str, Any], given: Given) -> str:
    if "name" in entry:
        name = entry["name"]
        if isinstance(name, bool) or not isinstance(name, str | int) or name == "":
            raise ValueError(f"name is {shown(name)}; give it as text, in quotes if need be.")
        return str(name)
    if isinstance(given, InMemory):
        raise ValueError("a source with a `dataset` needs a `name`; give it one.")
    return Path(given.name).name if isinstance(given, Hub) else default_name(given[0])


def _parse_held_out(split: str, value: Any, entry: dict[str, Any], root: Path) -> float | Given:
    if split in entry and isinstance(value, dict):
        with located(split):
            keys = check_keys(value, (*_KINDS, *_OF_HUB))
            same_dataset = "hub" in entry and not keys.keys() & _KINDS
            inherited = {key: entry[key] for key in ("hub", *_OF_HUB) if same_dataset and key in entry}
            return _parse_given(inherited | keys, root)
    if split in entry and isinstance(value, str | list) and not str(value).endswith("%"):
        if "hub" in entry and isinstance(value, str) and value.isidentifier() and not (root / value).exists():
            raise ValueError(f"{split} is {value!r}, which is no file; for the hub's split write `{{split: {value}}}`.")
        return check_paths(value, root, split)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1:
        raise ValueError(
            f"{split} is {shown(value)}; give a fraction below 1, such as 0.02, or, in an entry of `sources`, files."
        )
    return float(value)


def _listed_ops(entry: dict[str, Any]) -> list[Any]:
    if not isinstance(ops := entry.get("ops", []), list):
        raise ValueError(f"ops is {shown(ops)}; give a list, with a dash before each operator.")
    return ops


def _decontamination(value: Any) -> list[dict[str, Any]]:
    """The operator that the key stands for, which checks its own arguments.

    It marks rows rather than removing them, so that a held-out fraction is the same with it and without.
    """
    if value is False:
        return []
    if not isinstance(value, dict | list | str):
        raise ValueError(
            f"decontaminate is {shown(value)}; give the benchmarks' files, as in {{against: [test.jsonl]}}."
        )
    arguments = with_numbers(value) if isinstance(value, dict) else {"against": value}
    return [{"decontaminate": arguments | ({"action": "mark"} if arguments.get("action") in (None, "remove") else {})}]


def _splits_documents(value: Any) -> bool:
    if value in ("drop", "extend", "error"):
        raise ValueError(
            f"oversize is {value!r}, which is for all sources; write `oversize_policy: {value}` at the top."
        )
    return check_choice("oversize", value, ("split", "keep")) == "split"


def _parse_options(merged: dict[str, Any], root: Path) -> SourceOptions:
    options = {key: value for key, value in merged.items() if key in _OPTIONS}
    tokenizer, template = options.get("tokenizer"), options.get("chat_template")
    if isinstance(tokenizer, str) and tokenizer != "bytes":
        local = check_path(tokenizer, root, "tokenizer")
        options["tokenizer"] = local if Path(local).exists() or tokenizer.startswith((".", "~")) else tokenizer
    if isinstance(template, str) and template.endswith(".jinja"):
        options["chat_template"] = check_path(template, root, "chat_template")
    if "image_root" in options:
        options["image_root"] = check_path(options["image_root"], root, "image_root")
    return SourceOptions(**options, ops_folder=str(root))
