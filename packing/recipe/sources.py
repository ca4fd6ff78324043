"""One of a recipe's sources, with the keys that it inherits and its paths in full."""

import math
from dataclasses import dataclass
from pathlib import Path

from packing.core.checks import shown
from packing.core.paths import absolute, is_url
from packing.core.validation import located, read_number
from packing.prepare import SourceOptions
from packing.prepare.readers import Hub
from packing.prepare.readers.file_names import default_name
from packing.recipe.document import InMemory
from packing.recipe.keys import DataKeys, RecipeKeys, SharedKeys, SourceKeys
from packing.select import HELD_OUT

_KINDS = ("path", "hub", "dataset")
_OF_HUB = ("subset", "split", "revision")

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


def source_of(own: SourceKeys, top: RecipeKeys, root: Path) -> RecipeSource:
    inherited = {key: value for key, value in top.given().items() if key in SharedKeys.model_fields}
    keys = own.model_copy(update=inherited | own.given())
    given = _given(keys, root)
    parts = {split: part for split in HELD_OUT if (part := getattr(keys, split))}
    fractions = {split: part for split, part in parts.items() if isinstance(part, float)}
    if sum(fractions.values()) >= 1:
        raise ValueError("`validation` and `test` together take every row; lower the fractions.")
    held_out = {split: _held_out(split, part, keys, root) for split, part in parts.items() if split not in fractions}
    options = _options(top, keys, root, ops=[*top.ops, *own.ops, *_decontamination(keys)])
    held_out_ops = [*top.ops, *own.ops] if keys.ops_on_held_out else own.ops
    return RecipeSource(
        name=_default_name(given) if keys.name is None else str(keys.name),
        given=given,
        options=options,
        sampling=keys.sampling,
        max_epochs=keys.max_epochs or math.inf,
        fractions=fractions,
        held_out=held_out,
        held_out_options=options.changed(ops=held_out_ops) if held_out else options,
        rows=keys.rows,
        splits_documents=keys.oversize == "split" if keys.oversize else top.oversize_policy is None,
        decontaminated=keys.decontaminate is not False,
        exclude=excluded_by(own),
    )


def excluded_by(keys: SharedKeys) -> list[str]:
    return [absolute(each) if is_url(each) else each for each in keys.exclude]


def _given(keys: DataKeys, root: Path) -> Given:
    kinds = [kind for kind in _KINDS if kind in keys.model_fields_set]
    if not kinds:
        raise ValueError(
            "the key 'path' is missing; give a file, a folder, a glob, a URL or a list of them, or else `hub`."
        )
    if len(kinds) > 1:
        raise ValueError(f"`{kinds[0]}` and `{kinds[1]}` are both given; make them two sources.")
    if keys.hub:
        return Hub(_local_or_hub(keys.hub, root), keys.subset, keys.split, keys.revision)
    if stray := [key for key in _OF_HUB if getattr(keys, key)]:
        raise ValueError(
            f"`{stray[0]}` chooses part of a `hub` dataset, and this source has a `{kinds[0]}`; remove it."
        )
    if keys.path:
        return [absolute(each, root) for each in keys.path]
    if keys.dataset == InMemory.MARK:
        return InMemory(None)
    if not isinstance(keys.dataset, InMemory):
        raise ValueError(
            f"dataset is {shown(keys.dataset)}; it takes a datasets.Dataset or a list of rows, from Python. "
            "Give files as `path`, and the name of a Hugging Face dataset as `hub`."
        )
    return keys.dataset


def _local_or_hub(name: str, root: Path) -> str:
    local = absolute(name, root)
    return local if Path(local).exists() or name.startswith((".", "~")) else name


def _default_name(given: Given) -> str:
    if isinstance(given, InMemory):
        raise ValueError("a source with a `dataset` needs a `name`; give it one.")
    return Path(given.name).name if isinstance(given, Hub) else default_name(given[0])


def _held_out(split: str, part: list[str] | DataKeys, source: SourceKeys, root: Path) -> Given:
    if isinstance(part, DataKeys):
        if source.hub and not part.model_fields_set & set(_KINDS):  # Another part of the same dataset.
            part = DataKeys(**{key: getattr(source, key) for key in ("hub", *_OF_HUB)} | part.given())
        with located(split):
            return _given(part, root)
    if source.hub and part[0].isidentifier() and not (root / part[0]).exists():
        raise ValueError(f"{split} is {part[0]!r}, which is no file; for the hub's split write `{{split: {part[0]}}}`.")
    return [absolute(each, root) for each in part]


def _decontamination(keys: SharedKeys) -> list[object]:
    """The operator that the key stands for, which checks its own arguments.

    It marks rows rather than removing them, so that a held-out fraction is the same with it and without.
    """
    if keys.decontaminate is False:
        return []
    given = keys.decontaminate
    arguments: dict[str, object] = dict(given) if isinstance(given, dict) else {"against": given}
    if "ngram" in arguments:
        arguments["ngram"] = read_number(arguments["ngram"])
    if arguments.get("action") in (None, "remove"):
        arguments["action"] = "mark"
    return [{"decontaminate": arguments}]


def _options(top: RecipeKeys, keys: SourceKeys, root: Path, ops: list[object]) -> SourceOptions:
    options = {key: value for key, value in (top.given() | keys.given()).items() if key in SourceOptions.model_fields}
    if isinstance(top.tokenizer, str) and top.tokenizer not in ("bytes", ""):
        options["tokenizer"] = _local_or_hub(top.tokenizer, root)
    if keys.chat_template and keys.chat_template.endswith(".jinja"):
        options["chat_template"] = absolute(keys.chat_template, root)
    if keys.image_root:
        options["image_root"] = absolute(keys.image_root, root)
    options["ops"] = ops
    return SourceOptions(**options, ops_folder=str(root))
