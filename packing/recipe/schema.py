"""A recipe's keys, checked before any file is tokenized."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from packing.core.checks import check_choice, check_positive, check_whole, shown
from packing.core.paths import is_url
from packing.plan import OPTIONS, Settings
from packing.prepare import SourceOptions
from packing.prepare.readers.file_names import default_name
from packing.recipe.document import InMemory, check_keys, check_path, located, plain, read_yaml, with_numbers
from packing.recipe.mix import SHARE_KEYS, Stage
from packing.recipe.sources import HELD_OUT, INHERITED, SOURCE_KEYS, parse_exclude, parse_source

SPLIT_SEED = 1234
COSTS = ("images", "image_tokens")
PLAN_DEFAULTS: dict[str, Any] = OPTIONS | {
    "oversize_policy": "drop",
    "mixing": "exact",
    "strategy": "steady",
    "shuffle_by": "name",
}
_RUN_KEYS = {"version", "sources", "stages", "max_length", "continue_from", "split_by", "split_seed"}
_TOP_KEYS = INHERITED | _RUN_KEYS | {"cache_dir", "num_workers", "root", *PLAN_DEFAULTS, *SHARE_KEYS}
_PLACES = dict.fromkeys(_TOP_KEYS, "at the top of the recipe") | dict.fromkeys(SOURCE_KEYS, "to an entry of `sources`")
_PLACES["max_samples"] += ", where it limits the samples in one pack; to take only so many rows of a source, use `rows`"


class ContinueFrom(NamedTuple):
    plan: str
    packs: int
    skip: int


class Recipe:
    def __init__(self, document: dict[str, Any], folder: Path) -> None:
        written = with_numbers(check_keys(document, _TOP_KEYS, _PLACES))
        self.root = _local_path(written.get("root", "."), folder, "root")
        self._document = written | {"root": str(self.root)}
        _check_version(written)
        self.names_oversize_policy = "oversize_policy" in written
        top = PLAN_DEFAULTS | {"oversize": "keep" if self.names_oversize_policy else "split"} | written
        for key, example in ("max_length", "2048"), ("sources", "[{path: data.jsonl}]"):
            if key not in top:
                raise ValueError(f"the key {key!r} is missing; add a line such as `{key}: {example}`.")
        if not isinstance(top["sources"], list) or not top["sources"]:
            raise ValueError(f"`sources` is {shown(top['sources'])}; give a list, such as [{{path: data.jsonl}}].")

        entries, self.sources = [], []
        for number, entry in enumerate(top["sources"]):
            with located(f"sources[{number}]"):
                entry = check_keys({"path": entry} if isinstance(entry, str) else entry, SOURCE_KEYS, _PLACES)
                entries.append(with_numbers(entry))
                self.sources.append(parse_source(entries[-1], top, self.root))
        self.names = [source.name for source in self.sources]
        if twice := [name for name, count in Counter(self.names).items() if count > 1]:
            raise ValueError(f"two sources are named {twice[0]!r}; give each a `name` of its own.")

        self.stages = _parse_stages(top, entries, self.names)
        self.names_tokenizer = "tokenizer" in top
        self.exclude = parse_exclude(top)
        self.continue_from = _parse_continue_from(top["continue_from"], self.root) if "continue_from" in top else None
        self.split_seed = check_whole("split_seed", top.get("split_seed", SPLIT_SEED), low=0, high=2**63 - 1)
        self.cache_dir = _local_path(top["cache_dir"], self.root, "cache_dir") if "cache_dir" in top else None
        self.num_workers = check_whole("num_workers", top["num_workers"], 0, 1024) if "num_workers" in top else None
        planning = {key: top[key] for key in PLAN_DEFAULTS}
        with located("limits"):
            planning["limits"] = dict(sorted(check_keys(planning["limits"], COSTS).items()))
        # Sizes and epochs are known only after tokenizing; stand-ins let the rest be checked now.
        self.settings = Settings.checked(
            source_sizes=[1], epochs=[1], source_names=self.names[:1], max_length=top["max_length"], **planning
        )
        for number, stage in enumerate(self.stages):
            if self.settings.mixing == "bridge" and not all(stage.takes_part):
                where = f"stages[{number}]" if "stages" in top else "an `epochs` or `weight` of 0"
                raise ValueError(f"{where} leaves a source out, which needs `mixing: exact`.")

    @classmethod
    def load(cls, recipe: "str | os.PathLike[str] | Mapping[str, Any] | Recipe", **overrides: Any) -> Self:
        """From a YAML file or a mapping. `overrides` replace top-level keys, unless they are None."""
        if isinstance(recipe, Recipe):
            recipe = recipe._document
        if not isinstance(recipe, Mapping | str | os.PathLike):
            raise ValueError(f"the recipe is {shown(recipe)}; give the path of a YAML file, or a mapping.")
        path = None if isinstance(recipe, Mapping) else Path(recipe).expanduser()
        with located(str(path or "the recipe")):
            document = plain(recipe, _from_python) if path is None else plain(read_yaml(path))
            if isinstance(document, dict):
                document |= plain({key: value for key, value in overrides.items() if value is not None}, _from_python)
            return cls(document, path.absolute().parent if path else Path.cwd())

    @classmethod
    def for_files(cls, paths: Sequence[str | os.PathLike[str]], **keys: Any) -> Self:
        """One epoch of each path, as a source of its own."""
        names = [default_name(os.fspath(path)) for path in paths]
        counts = Counter(names)
        sources = [
            {"name": name if counts[name] == 1 else os.fspath(path), "path": path}
            for name, path in zip(names, paths, strict=True)
        ]
        return cls.load({"tokenizer": "bytes", "sources": sources}, **keys)

    def as_mapping(self) -> dict[str, Any]:
        """The recipe as JSON can hold it, so without rows from memory. Its `root` makes the paths hold anywhere."""
        return dict(plain(self._document, lambda _, value: value.MARK if isinstance(value, InMemory) else value))

    @property
    def splits(self) -> list[str]:
        return [split for split in ("train", *HELD_OUT) if any(each.takes_part_in(split) for each in self.sources)]


def _from_python(key: str, value: Any) -> Any:
    """The objects that a mapping may hold beside plain data."""
    if key == "dataset" and hasattr(value, "__iter__") and not isinstance(value, str | os.PathLike):
        return InMemory(value)
    if key == "tokenizer" and hasattr(value, "save_pretrained"):
        return SourceOptions(tokenizer=value).tokenizer
    return value


def _check_version(written: dict[str, Any]) -> None:
    """The keys `version` and `split_by` choose nothing."""
    if (version := check_whole("version", written.get("version", 2))) > 2:
        raise ValueError(f"version is {version}, which this packplan does not know; upgrade packplan.")
    if version == 1 or written.get("split_by") == "position":
        raise ValueError(
            f"`{'version: 1' if version == 1 else 'split_by: position'}` is no longer read, as it let copies of "
            "held-out rows be trained on. For a new run, remove the line. To go on with a run, build its folder with "
            "the release that began it (`packplan build RECIPE -o FOLDER`), then serve that or `continue_from` it."
        )
    check_choice("split_by", written.get("split_by", "content"), ("content",))


def _local_path(path: Any, root: Path, key: str) -> Path:
    if is_url(checked := check_path(path, root, key)):
        raise ValueError(f"{key} is a URL; give a folder on this machine.")
    return Path(checked)


def _parse_continue_from(value: Any, root: Path) -> ContinueFrom:
    if not (isinstance(value, dict) and value.keys() >= {"plan", "packs"}):
        raise ValueError(
            f"continue_from is {shown(value)}; give the built plan that the run has used, and its optimizer steps "
            "times the global batch size, as in {plan: first-plan, packs: 6400}."
        )
    with located("continue_from"):
        keys = with_numbers(check_keys(value, ContinueFrom._fields))
        packs, skip = check_whole("packs", keys.get("packs"), low=0), check_whole("skip", keys.get("skip", 0), low=0)
        return ContinueFrom(check_path(keys.get("plan"), root, "plan"), packs, skip)


def _parse_stages(top: dict[str, Any], entries: list[dict[str, Any]], names: list[str]) -> list[Stage]:
    shares = {key: top[key] for key in SHARE_KEYS if key in top}
    given = {
        key: {
            name: check_positive(f"{key} of {name!r}", e[key], or_zero=True)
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
            with located(f"stages[{number}]"):
                stages.append(Stage.parse(entry, names, top.get("unit")))
        return stages
    # Either 0 switches a source off, however the others are mixed.
    off = {name: 0.0 for numbers in given.values() for name, number in numbers.items() if not number}
    if len(off) == len(names):
        raise ValueError("every source is switched off; give one a positive `epochs` or `weight`.")
    epochs, weights = ({name: n for name, n in numbers.items() if name not in off} for numbers in given.values())
    if epochs or not (shares or weights):
        shares["epochs"] = dict.fromkeys(names, 1.0) | epochs | off
    if weights:
        if not epochs and (missing := [name for name in names if name not in weights and name not in off]):
            raise ValueError(f"source {missing[0]!r} has no `weight` while others have; give every source one.")
        shares["weights"] = weights
    return [Stage.parse(shares, names, off=off)]
