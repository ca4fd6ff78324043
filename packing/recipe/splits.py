"""A split's datasets: whole token stores, or a seeded part of their rows."""

import math
import warnings
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packing.core.checks import check_choice
from packing.core.digests import digest
from packing.prepare import TokenStore, prepare_source
from packing.prepare.readers import find_files
from packing.recipe.schema import HELD_OUT, Recipe, RecipeSource


class StoreRows:
    """The rows at places `[start, stop)` of a seeded shuffle of a store, kept in file order.

    The shuffle depends on the seed and the store's size alone, so ranges that do not overlap share no row.
    """

    def __init__(self, store: TokenStore, seed: int, start: int, stop: int) -> None:
        from samplers.shuffles import fill_independent

        self.store, self.part = store, [seed, start, stop]
        shuffled = np.empty(len(store), np.int32)
        fill_independent(shuffled, len(store), seed, source=-1)
        chosen = np.zeros(len(store), np.bool_)
        chosen[shuffled[start:stop]] = True
        self.rows = np.flatnonzero(chosen).astype(np.int32)
        self.fingerprint = digest([store.fingerprint, self.part])

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return StoreRows, (self.store, *self.part)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return self.store[int(self.rows[index])]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        return self.store.__getitems__(self.rows[list(indices)].tolist())

    def origin(self, index: int) -> tuple[str, int]:
        return self.store.origin(int(self.rows[index]))

    def tokens(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self.store.tokens(int(self.rows[index]))

    def decode(self, ids: Any) -> str:
        return self.store.decode(ids)

    @cached_property
    def lengths(self) -> NDArray[np.int32]:
        return self.store.lengths[self.rows]

    @cached_property
    def supervised(self) -> NDArray[np.int32]:
        return self.store.supervised[self.rows]

    @cached_property
    def images(self) -> NDArray[np.int32]:
        return self.store.images[self.rows]

    @cached_property
    def image_tokens(self) -> NDArray[np.int32]:
        return self.store.image_tokens[self.rows]


Dataset = TokenStore | StoreRows


def store_of(dataset: Dataset) -> TokenStore:
    return dataset.store if isinstance(dataset, StoreRows) else dataset


def sources_in(recipe: Recipe, split: str) -> list[tuple[RecipeSource, list[str]]]:
    """The sources that take part in a split, each with the paths that its rows come from."""
    if check_choice("split", split, ("train", *HELD_OUT)) not in recipe.splits:
        raise ValueError(f"the recipe has no {split} split; add `{split}: 0.02`, or `{split}: FILE` to a source.")
    present = [source for source in recipe.sources if split == "train" or split in source.held_out]
    return [
        (source, part if isinstance(part := source.held_out.get(split), list) else source.paths) for source in present
    ]


def prepare_split(recipe: Recipe, split: str, **preparing: Any) -> dict[str, Dataset]:
    """Tokenizes what is not yet cached, and gives each source's dataset by name."""
    present = sources_in(recipe, split)
    _check_files_apart(recipe)
    datasets: dict[str, Dataset] = {}
    for source, paths in present:
        store = prepare_source(
            paths,
            source.options,
            cache_dir=recipe.cache_dir,
            num_workers=recipe.num_workers,
            name=source.name,
            **preparing,
        )
        span = _span(source, split, len(store))
        datasets[source.name] = store if span == (0, len(store)) else StoreRows(store, recipe.split_seed, *span)
        if not recipe.names_tokenizer and store.vocab_digest is not None:
            warnings.warn(
                "the recipe names no `tokenizer`, so its text was encoded byte by byte. Name your model's, "
                "or write `tokenizer: bytes`.",
                stacklevel=2,
            )
    return datasets


def _fractions(source: RecipeSource) -> dict[str, float]:
    return {split: part for split, part in source.held_out.items() if isinstance(part, float)}


def _span(source: RecipeSource, split: str, rows: int) -> tuple[int, int]:
    """Validation takes the start of the shuffle and test its end, so changing one fraction leaves the other's rows."""
    if isinstance(source.held_out.get(split), list):
        return 0, rows
    taken = {name: max(1, math.floor(fraction * rows + 0.5)) for name, fraction in _fractions(source).items()}
    start, stop = taken.get("validation", 0), rows - taken.get("test", 0)
    if start >= stop:
        raise ValueError(
            f"source {source.name!r} has {rows} rows, and {' and '.join(taken)} would leave none for training; "
            f"set `{next(iter(taken))}: 0` for this source."
        )
    return {"validation": (0, start), "train": (start, stop), "test": (stop, rows)}[split]


def _check_files_apart(recipe: Recipe) -> None:
    """Refuses the ways in which one file's rows could be both trained on and held out."""
    if recipe.splits == ["train"]:
        return
    with warnings.catch_warnings(action="ignore"):  # Preparing the files gives the same ones.
        trained = [(source, [file.resolve() for file in find_files(source.paths)]) for source in recipe.sources]
        held_out = [
            (split, file.resolve())
            for source in recipe.sources
            for split, part in source.held_out.items()
            if isinstance(part, list)
            for file in find_files(part)
        ]
    reader_of: dict[Any, tuple[RecipeSource, list[Any]]] = {}
    for source, files in trained:
        if _fractions(source) and (twice := [file for file, count in Counter(files).items() if count > 1]):
            raise ValueError(
                f"source {source.name!r} reads {twice[0]} twice, through a link, so rows that it holds out would also "
                "be trained on; narrow its `path`."
            )
        for file in files:
            other, other_files = reader_of.setdefault(file, (source, files))
            same_rows = files == other_files and source.options == other.options
            if (_fractions(source) or _fractions(other)) and not (
                same_rows and _fractions(source) == _fractions(other)
            ):
                raise ValueError(
                    f"sources {other.name!r} and {source.name!r} both read {file}, so rows that one holds out by "
                    "fraction would be trained on through the other. Put the held-out rows in a file of their own."
                )
    for split, file in held_out:
        if file in reader_of:
            raise ValueError(
                f"{file} is {split} data, and source {reader_of[file][0].name!r} also trains on it; "
                "narrow that source's `path`."
            )
