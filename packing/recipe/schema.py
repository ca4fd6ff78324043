"""A recipe's keys, checked before any file is tokenized."""

import copy
import dataclasses
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from packing.core.checks import check_choice, check_positive, check_whole, shown
from packing.plan import SAMPLINGS, Settings
from packing.prepare import SourceOptions
from packing.recipe.document import check_keys, plain, read_yaml
from packing.recipe.mix import SHARE_KEYS, Stage

HELD_OUT = ("validation", "test")
COSTS = ("images", "image_tokens")
PLAN_DEFAULTS: dict[str, Any] = {
    "oversize_policy": "drop",
    "seed": 1234,
    "mixing": "exact",
    "strategy": "lookahead",
    "window": 4096,
    "align": 1,
    "max_samples": None,
    "limits": {},
}
_OPTIONS = {field.name for field in dataclasses.fields(SourceOptions)} - {"ops_folder"}
_SAME_FOR_ALL = {"tokenizer", "trust_remote_code", "layout"}
_INHERITED = _OPTIONS | {"sampling", "max_epochs", *HELD_OUT}
_SOURCE_KEYS = _INHERITED - _SAME_FOR_ALL | {"name", "path", "epochs", "weight"}
_RUN_KEYS = {"version", "sources", "stages", "max_length", "split_seed", "cache_dir", "num_workers", "root"}
_TOP_KEYS = _INHERITED | _RUN_KEYS | {*PLAN_DEFAULTS, *SHARE_KEYS}
_PLACES = dict.fromkeys(_TOP_KEYS, "at the top of the recipe") | dict.fromkeys(_SOURCE_KEYS, "to an entry of `sources`")


@dataclass(frozen=True)
class RecipeSource:
    name: str
    paths: list[str]
    options: SourceOptions
    sampling: str
    max_epochs: float
    held_out: dict[str, float | list[str]]  # For each split, a fraction of the rows or files of its own.


class Recipe:
    def __init__(self, document: dict[str, Any], folder: Path) -> None:
        top = check_keys(document, _TOP_KEYS, _PLACES)
        self.root = _resolved(top.get("root", "."), folder, "root")
        self._document = top | {"root": str(self.root)}
        for key, example in ("max_length", "2048"), ("sources", "[{path: data.jsonl}]"):
            if key not in top:
                raise ValueError(f"the key {key!r} is missing; add a line such as `{key}: {example}`.")
        if not isinstance(top["sources"], list) or not top["sources"]:
            raise ValueError(f"`sources` is {shown(top['sources'])}; give a list, such as [{{path: data.jsonl}}].")

        entries, self.sources = [], []
        for number, entry in enumerate(top["sources"]):
            with _located(f"sources[{number}]"):
                entries.append(check_keys({"path": entry} if isinstance(entry, str) else entry, _SOURCE_KEYS, _PLACES))
                self.sources.append(_parse_source(entries[-1], top, self.root))
        self.names = [source.name for source in self.sources]
        if len(set(self.names)) < len(self.names):
            twice = next(name for name in self.names if self.names.count(name) > 1)
            raise ValueError(f"two sources are named {twice!r}; give each a `name` of its own.")

        self.stages = _parse_stages(top, entries, self.names)
        self.names_tokenizer = "tokenizer" in top
        self.split_seed = check_whole("split_seed", top.get("split_seed", 1234), low=0, high=2**63 - 1)
        self.cache_dir = _resolved(top["cache_dir"], self.root, "cache_dir") if "cache_dir" in top else None
        self.num_workers = check_whole("num_workers", top["num_workers"], 0, 1024) if "num_workers" in top else None
        planning = {key: top.get(key, default) for key, default in PLAN_DEFAULTS.items()}
        with _located("limits"):
            planning["limits"] = dict(sorted(check_keys(planning["limits"], COSTS).items()))
        # Sizes and epochs are known only after tokenizing; stand-ins let the rest be checked now.
        self.settings = Settings.checked(
            source_sizes=[1], epochs=[1], dataset_sampling="random", max_length=top["max_length"], **planning
        )
        for number, stage in enumerate(self.stages):
            if self.settings.mixing == "bridge" and 0 in (stage.epochs or stage.shares.get("weights", ())):
                raise ValueError(f"stages[{number}] leaves a source out, which needs `mixing: exact`.")

    @classmethod
    def load(cls, recipe: "str | os.PathLike[str] | Mapping[str, Any] | Recipe", **overrides: Any) -> Self:
        """From a YAML file or a mapping. `overrides` replace top-level keys, unless they are None."""
        if isinstance(recipe, Recipe):
            recipe = recipe.as_mapping()
        if not isinstance(recipe, Mapping | str | os.PathLike):
            raise ValueError(f"the recipe is {shown(recipe)}; give the path of a YAML file, or a mapping.")
        path = None if isinstance(recipe, Mapping) else Path(recipe).expanduser()
        with _located(str(path or "the recipe")):
            document = plain(recipe if path is None else read_yaml(path))
            if isinstance(document, dict):
                document |= plain({key: value for key, value in overrides.items() if value is not None})
            return cls(document, path.absolute().parent if path else Path.cwd())

    @classmethod
    def for_files(cls, paths: Sequence[str | os.PathLike[str]], **keys: Any) -> Self:
        """One epoch of each path, as a source of its own."""
        names = [_default_name(os.fspath(path)) for path in paths]
        sources = [
            {"name": name if names.count(name) == 1 else os.fspath(path), "path": path}
            for name, path in zip(names, paths, strict=True)
        ]
        return cls.load({"tokenizer": "bytes", "sources": sources}, **keys)

    def as_mapping(self) -> dict[str, Any]:
        """The recipe as JSON can hold it. Its `root` makes the paths mean the same from anywhere."""
        return copy.deepcopy(self._document)

    @property
    def splits(self) -> list[str]:
        return ["train", *(split for split in HELD_OUT if any(split in source.held_out for source in self.sources))]


@contextmanager
def _located(where: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None


def _parse_source(entry: dict[str, Any], top: dict[str, Any], root: Path) -> RecipeSource:
    if "path" not in entry:
        raise ValueError("the key 'path' is missing; give a file, a folder, a glob or a list of them.")
    paths = _paths(entry["path"], root, "path")
    name = entry.get("name", _default_name(paths[0]))
    if isinstance(name, bool) or not isinstance(name, str | int) or name == "":
        raise ValueError(f"name is {shown(name)}; give it as text, in quotes if need be.")
    merged = {key: value for key, value in top.items() if key in _INHERITED} | entry
    held_out = {
        split: _parse_held_out(split, merged[split], split in entry, root) for split in HELD_OUT if split in merged
    }
    if sum(part for part in held_out.values() if isinstance(part, float)) >= 1:
        raise ValueError("`validation` and `test` together take every row; lower the fractions.")
    return RecipeSource(
        name=str(name),
        paths=paths,
        options=_parse_options(merged, top.get("ops"), entry.get("ops"), root),
        sampling=check_choice("sampling", merged.get("sampling", "random"), SAMPLINGS),
        max_epochs=check_positive("max_epochs", merged["max_epochs"]) if "max_epochs" in merged else math.inf,
        held_out={split: part for split, part in held_out.items() if part},
    )


def _parse_options(merged: dict[str, Any], shared_ops: Any, own_ops: Any, root: Path) -> SourceOptions:
    options = {key: value for key, value in merged.items() if key in _OPTIONS}
    for ops in shared_ops, own_ops:
        if not isinstance(ops, list | None):
            raise ValueError(f"ops is {shown(ops)}; give a list, with a dash before each operator.")
    options["ops"] = [*(shared_ops or ()), *(own_ops or ())]
    tokenizer, template = options.get("tokenizer"), options.get("chat_template")
    if isinstance(tokenizer, str) and tokenizer != "bytes":
        local = _resolved(tokenizer, root, "tokenizer")
        options["tokenizer"] = str(local) if local.exists() or tokenizer.startswith((".", "~")) else tokenizer
    if isinstance(template, str) and template.endswith(".jinja"):
        options["chat_template"] = str(_resolved(template, root, "chat_template"))
    if "image_root" in options:
        options["image_root"] = str(_resolved(options["image_root"], root, "image_root"))
    return SourceOptions(**options, ops_folder=str(root))


def _parse_held_out(split: str, value: Any, in_source: bool, root: Path) -> float | list[str]:
    if isinstance(value, str | list) and in_source and not str(value).endswith("%"):
        return _paths(value, root, split)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1:
        raise ValueError(
            f"{split} is {shown(value)}; give a fraction below 1, such as 0.02, or, in an entry of `sources`, files."
        )
    return float(value)


def _parse_stages(top: dict[str, Any], entries: list[dict[str, Any]], names: list[str]) -> list[Stage]:
    shares = {key: top[key] for key in SHARE_KEYS if key in top}
    given = {
        key: {
            name: check_positive(f"{key} of {name!r}", e[key])
            for name, e in zip(names, entries, strict=True)
            if key in e
        }
        for key in ("epochs", "weight")
    }
    if "stages" in top:
        stray = [key for key in (*shares, *given) if key != "unit" and (shares.get(key) or given.get(key))]
        if stray:
            raise ValueError(
                f"`stages` sets the mix, so `{stray[0]}` outside it would be ignored; move it into a stage."
            )
        if not isinstance(top["stages"], list) or not top["stages"]:
            raise ValueError(f"`stages` is {shown(top['stages'])}; give a list, with a dash before each stage.")
        stages = []
        for number, entry in enumerate(top["stages"]):
            with _located(f"stages[{number}]"):
                stages.append(Stage.parse(entry, names, top.get("unit")))
        return stages
    if given["epochs"] or not (shares or given["weight"]):
        shares["epochs"] = dict.fromkeys(names, 1.0) | given["epochs"]
    if given["weight"]:
        if not given["epochs"] and (missing := [name for name in names if name not in given["weight"]]):
            raise ValueError(f"source {missing[0]!r} has no `weight` while others have; give every source one.")
        shares["weights"] = given["weight"]
    return [Stage.parse(shares, names)]


def _resolved(path: Any, root: Path, key: str) -> Path:
    if not isinstance(path, str) or not path:
        raise ValueError(f"{key} is {shown(path)}; give a path, in quotes if need be.")
    return root / Path(path).expanduser()


def _paths(value: Any, root: Path, key: str) -> list[str]:
    return [str(_resolved(each, root, key)) for each in (value if isinstance(value, list) and value else [value])]


def _default_name(path: str) -> str:
    """`data/maths.jsonl.gz` is "maths", and `chats/*.json` is "chats"."""
    plain_parts = [part for part in Path(path).parts if not set(part) & set("*?[")] or [path]
    return re.sub(r"(?<=.)(\.[A-Za-z]+)?(\.(gz|zst|zstd))?$", "", plain_parts[-1], count=1)
