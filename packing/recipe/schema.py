"""A recipe, checked as a whole before any file is read."""

import os
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from packing.core.checks import shown
from packing.core.paths import absolute, is_url
from packing.core.validation import check_keys, located
from packing.prepare import SourceOptions
from packing.prepare.formats.convert import check_convert
from packing.prepare.readers.file_names import default_name
from packing.recipe.document import InMemory, change_inside, plain, read_yaml
from packing.recipe.keys import RecipeKeys, ShareKeys, StageKeys
from packing.recipe.mix import Stage
from packing.recipe.sources import excluded_by, source_of
from packing.select import HELD_OUT


class ContinueFrom(NamedTuple):
    plan: str
    packs: int
    skip: int


class Recipe:
    def __init__(self, document: dict[str, Any], folder: Path) -> None:
        written = check_keys(document, RecipeKeys.model_fields, RecipeKeys.misplaced)
        self.keys = keys = RecipeKeys(**written)
        self.root = _local_path(keys.root or ".", folder, "root")
        numbers = {key: value for key, value in keys.given().items() if isinstance(value, int | float)}
        self._document = written | numbers | {"root": str(self.root)}

        self.sources = []
        for number, entry in enumerate(keys.sources):
            with located(f"sources[{number}]"):
                self.sources.append(source_of(entry, keys, self.root))
        self.names = [source.name for source in self.sources]
        if twice := [name for name, count in Counter(self.names).items() if count > 1]:
            raise ValueError(f"two sources are named {twice[0]!r}; give each a `name` of its own.")

        self.options = keys.plan_options()
        self.stages = _stages(keys, self.names) if keys.stages else [_only_stage(keys, self.names)]
        for number, stage in enumerate(self.stages):
            if keys.mixing == "bridge" and not all(stage.takes_part):
                where = f"stages[{number}]" if keys.stages else "an `epochs` or `weight` of 0"
                raise ValueError(f"{where} leaves a source out, which needs `mixing: exact`.")

        self.total_packs = keys.total_packs
        if keys.total_packs and (
            rivals := [key for key in written if key.startswith("total_") and key != "total_packs"]
        ):
            raise ValueError(f"`total_packs` and `{rivals[0]}` are both given; keep one of them.")

        self.names_tokenizer = "tokenizer" in written
        self.names_oversize_policy = "oversize_policy" in written
        self.exclude = excluded_by(keys)
        self.split_seed, self.num_workers = keys.split_seed, keys.num_workers
        self.cache_dir = _local_path(keys.cache_dir, self.root, "cache_dir") if keys.cache_dir else None
        past = keys.continue_from
        self.continue_from = ContinueFrom(absolute(past.plan, self.root), past.packs, past.skip) if past else None

    @classmethod
    def load(cls, recipe: "str | os.PathLike[str] | Mapping[str, Any] | Recipe", /, **changes: object) -> Self:
        """From a YAML file or a mapping, with `changes` as if they were written there.

        None removes a key, a budget replaces any other, and a key such as `sources.maths.weight` reaches inside.
        """
        if isinstance(recipe, Recipe):
            recipe = recipe._document
        if not isinstance(recipe, Mapping | str | os.PathLike):
            raise ValueError(f"the recipe is {shown(recipe)}; give the path of a YAML file, or a mapping.")
        path = None if isinstance(recipe, Mapping) else Path(recipe).expanduser()
        folder = path.absolute().parent if path else Path.cwd()
        with located(str(path or "the recipe")):
            document = plain(recipe, _from_python) if path is None else plain(read_yaml(path))
            document = check_keys(document, RecipeKeys.model_fields, RecipeKeys.misplaced)
            if any(key.startswith("total_") and value is not None for key, value in changes.items()):
                document = {key: value for key, value in document.items() if not key.startswith("total_")}
            changes = plain(changes, _from_python)
            document |= {key: value for key, value in changes.items() if "." not in key}
            inner = {key: value for key, value in changes.items() if "." in key}
            names = cls(document, folder).names if any(key.startswith("sources.") for key in inner) else []
            for key, value in inner.items():
                change_inside(document, key, value, names)
            return cls(document, folder)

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
    key = str(key).rpartition(".")[2]
    if key == "convert" and callable(value):
        return check_convert(value, None)
    if key == "dataset" and hasattr(value, "__iter__") and not isinstance(value, str | os.PathLike):
        return InMemory(value)
    if key == "tokenizer" and hasattr(value, "save_pretrained"):
        return SourceOptions(tokenizer=value).tokenizer
    return value


def _local_path(path: str, root: Path, key: str) -> Path:
    if is_url(place := absolute(path, root)):
        raise ValueError(f"{key} is a URL; give a folder on this machine.")
    return Path(place)


def _stages(keys: RecipeKeys, names: list[str]) -> list[Stage]:
    outside = [key for key in ShareKeys.model_fields if key != "unit" and getattr(keys, key)]
    outside += [key for source in keys.sources for key in ("epochs", "weight") if getattr(source, key) is not None]
    if outside:
        raise ValueError(f"`stages` sets the mix, so `{outside[0]}` outside it would be ignored; move it into a stage.")
    stages = []
    for number, entry in enumerate(keys.stages or ()):
        with located(f"stages[{number}]"):
            stages.append(_stage(entry, names, keys.unit))
    return stages


def _only_stage(keys: RecipeKeys, names: list[str]) -> Stage:
    """From the sources' `epochs` or `weight`, and the shares at the top."""
    sources = dict(zip(names, keys.sources, strict=True))
    # Either 0 switches a source off, however the others are mixed.
    off = {name for name, source in sources.items() if 0 in (source.epochs, source.weight)}
    if len(off) == len(names):
        raise ValueError("every source is switched off; give one a positive `epochs` or `weight`.")
    on = {name: source for name, source in sources.items() if name not in off}
    has_epochs = any(source.epochs for source in on.values())
    weights = {name: source.weight for name, source in on.items() if source.weight}
    stage = {key: value for key, value in keys.given().items() if key in ShareKeys.model_fields}
    if has_epochs or not (stage or weights):
        stage["epochs"] = {name: source.epochs or 1 for name, source in on.items()}
    elif weights and (missing := [name for name in on if name not in weights]):
        raise ValueError(f"source {missing[0]!r} has no `weight` while others have; give every source one.")
    stage["weights"] = weights or None
    return _stage(StageKeys(**stage), names, keys.unit, off)


def _stage(keys: StageKeys, names: list[str], default_unit: str, off: Container[str] = ()) -> Stage:
    shares = keys.given()
    if not shares:
        raise ValueError("give `epochs` or `weights`, such as `epochs: {" + names[0] + ": 1}`.")
    if shares.pop("epochs", None) is not None:
        if shares:
            raise ValueError(
                f"`epochs` and `{next(iter(shares))}` are both given. Epochs fix the mix by themselves; give "
                "either epochs, or weights or a temperature with an optional budget."
            )
        epochs = _by_source("epochs", keys.epochs, names)
        return Stage(epochs, {}, list(map(bool, epochs)))
    for rivals in ["weights", "temperature"], [key for key in shares if key.startswith("total_")]:
        if len(both := [key for key in rivals if key in shares]) > 1:
            raise ValueError(f"`{both[0]}` and `{both[1]}` are both given; keep one of them.")
    shares.setdefault("unit", default_unit)
    if keys.weights is None:
        return Stage(None, shares, [name not in off for name in names])
    weights = _by_source("weights", keys.weights, names)
    return Stage(None, shares | {"weights": weights}, list(map(bool, weights)))


def _by_source(key: str, numbers: object, names: list[str]) -> list[float]:
    with located(f"`{key}` maps the names of sources to numbers"):
        known = check_keys(numbers, names)
    if not any(known.values()):
        raise ValueError(f"`{key}` leaves every source out; give one a positive number.")
    return [known.get(name, 0.0) for name in names]
