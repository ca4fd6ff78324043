"""A recipe's token stores, and the check that no file is both trained on and held out."""

import warnings
from functools import cache
from pathlib import Path
from typing import Any

from packing.core.cache import cache_folder
from packing.core.paths import resolved
from packing.prepare import TokenStore, prepare_source
from packing.prepare.options import reading_options
from packing.prepare.readers import open_source
from packing.prepare.readers.file_names import looks_like_hub
from packing.prepare.readers.finding import FoundFiles
from packing.recipe.document import InMemory
from packing.recipe.schema import Recipe
from packing.recipe.sources import Given, RecipeSource


class Stores:
    """Prepares each store when it is first asked for."""

    def __init__(self, recipe: Recipe, preparing: dict[str, Any]) -> None:
        self.recipe, self._preparing = recipe, preparing
        self._prepared: dict[tuple[str, str], TokenStore] = {}
        self._found = cache(FoundFiles)
        for source in recipe.sources:
            _check_not_hub(source, recipe.root)
        if recipe.splits != ["train"]:
            self._check_files_apart()

    def of(self, source: RecipeSource, split: str = "train") -> TokenStore:
        key = source.name, split if split in source.held_out else "train"
        if key not in self._prepared:
            self._prepared[key] = self._prepare(source, key[1])
        return self._prepared[key]

    def all_of(self, source: RecipeSource) -> list[TokenStore]:
        return [self.of(source, split) for split in ("train", *source.held_out)]

    def refusals(self) -> list[str]:
        """Why the files that the sources' paths lead to are not to be trained on as they are."""
        listed = [source for source in self.recipe.sources if source.paths]
        return [f"source {s.name!r}: {each}" for s in listed for each in self._found(tuple(s.paths)).refusals]

    def _prepare(self, source: RecipeSource, split: str) -> TokenStore:
        recipe, (given, options) = self.recipe, source.data_of(split)
        if source.decontaminated and split == "train" and self._holds_tokens(source):
            raise ValueError(
                f"source {source.name!r} holds tokens, in which `decontaminate` finds no words; "
                "give this source `decontaminate: false`."
            )
        how: dict[str, Any] = {"cache_dir": recipe.cache_dir, "num_workers": recipe.num_workers} | self._preparing
        store = prepare_source(_data_at(given, source.name), options, name=source.name, **how)
        if not recipe.names_tokenizer and store.vocab_digest is not None:
            warnings.warn(
                "the recipe names no `tokenizer`, so its text was encoded byte by byte. Name your model's, "
                "or write `tokenizer: bytes`.",
                stacklevel=2,
            )
        return store

    def _holds_tokens(self, source: RecipeSource) -> bool:
        data, options = _data_at(source.given, source.name), reading_options(source.options)
        return open_source(data, options, cache_folder(self.recipe.cache_dir)).holds_tokens

    def _files(self, source: RecipeSource, split: str) -> tuple[str, ...]:
        given = source.data_of(split)[0]
        if not isinstance(given, list):
            data = _data_at(given, source.name)
            return (f"the dataset at {id(data):#x}" if isinstance(given, InMemory) else str(data),)
        return tuple(map(resolved, self._found(tuple(given)).files))

    def _check_files_apart(self) -> None:
        """Copies are known by their content, and a file that is read in two ways has two."""
        reader_of: dict[str, RecipeSource] = {}
        for source in self.recipe.sources:
            for file in self._files(source, "train"):
                other = reader_of.setdefault(file, source)
                if other is not source and not _split_alike(source, other):
                    raise ValueError(
                        f"sources {other.name!r} and {source.name!r} both read {file}, so rows that one holds out by "
                        "fraction would be trained on through the other. Put the held-out rows in a file of their own."
                    )
        for source in self.recipe.sources:
            for split in source.held_out:
                for file in reader_of.keys() & self._files(source, split):
                    raise ValueError(
                        f"{file} is {split} data, and source {reader_of[file].name!r} also trains on it; "
                        "narrow that source's `path`."
                    )


def _data_at(given: Given, name: str) -> Any:
    """What `prepare_source` takes."""
    if not isinstance(given, InMemory):
        return given
    if given.rows is None:
        raise ValueError(
            f"the rows of source {name!r} were given from Python, and a saved recipe does not hold them. Give its "
            "`dataset` again, or serve the folder that `build_folder` writes, which has their tokens."
        )
    return given.rows


def _split_alike(source: RecipeSource, other: RecipeSource) -> bool:
    return not (source.fractions or other.fractions) or reading_options(source.options) == reading_options(
        other.options
    )


def _check_not_hub(source: RecipeSource, root: Path) -> None:
    for path in map(Path, source.paths):
        written = str(path.relative_to(root)) if path.is_relative_to(root) else ""
        if looks_like_hub(written) and not path.parent.exists():
            raise FileNotFoundError(
                f"source {source.name!r}: there is no file or folder {path}. If it is a dataset on the Hugging Face "
                f"hub, write `hub: {written}` in place of `path`."
            )
