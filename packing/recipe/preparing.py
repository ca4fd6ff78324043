"""The first stage, and the only one that reads the user's files: a recipe's sources become token stores."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from packing.core.cache import cache_folder
from packing.core.checks import MAX_COUNT
from packing.core.paths import resolved
from packing.prepare import TokenStore, prepare_source
from packing.prepare.build.row_limit import RowLimit
from packing.prepare.options import reading_options
from packing.prepare.readers import open_source
from packing.prepare.readers.file_names import looks_like_hub
from packing.prepare.readers.finding import FoundFiles
from packing.recipe.document import InMemory
from packing.recipe.exclude import Exclusions
from packing.recipe.schema import Recipe
from packing.recipe.sources import Given, RecipeSource
from packing.select import Source

Finder = Callable[[tuple[str, ...]], FoundFiles]


class Prepared(NamedTuple):
    sources: list[Source]
    refusals: list[str]  # Why the files that the paths lead to are not to be trained on as they are.


def prepare_sources(
    recipe: Recipe,
    *,
    for_training: bool = True,
    ray: bool | str = False,
    check: bool = False,
    parts_at: str | None = None,
    every_row: bool = False,
) -> Prepared:
    """Tokenizes what the cache lacks. Data `for_training` is refused before that, if at all."""
    find = cache(FoundFiles)
    for source in recipe.sources:
        _check_not_hub(source, recipe.root)
    if recipe.splits != ["train"]:
        _check_files_apart(recipe.sources, find)
    shared = Exclusions(recipe.exclude, recipe.root)
    exclusions = [Exclusions(source.exclude, recipe.root) for source in recipe.sources]
    listed = [source for source in recipe.sources if source.paths]
    refusals = [f"source {source.name!r}: {each}" for source in listed for each in find(tuple(source.paths)).refusals]
    if refusals and for_training:
        raise ValueError("\n".join(refusals))

    every_row |= recipe.continue_from is not None  # It keeps the rows that it has, whatever `rows` would choose now.
    prepare = partial(prepare_source, num_workers=recipe.num_workers, ray=ray, check=check, parts_at=parts_at)
    stores = [
        {split: _store(recipe, source, split, prepare, every_row) for split in ("train", *source.held_out)}
        for source in recipe.sources
    ]
    shared.locate([store for by_split in stores for store in by_split.values()], "any source")
    room = recipe.options.max_length - recipe.options.max_length % recipe.options.align
    sources: list[Source] = []
    for source, by_split, own in zip(recipe.sources, stores, exclusions, strict=True):
        own.locate(list(by_split.values()), f"source {source.name!r} (at the top it is for all sources)")
        sources.append(
            Source(
                name=source.name,
                stores=by_split,
                excluded={split: shared.marks(store) | own.marks(store) for split, store in by_split.items()},
                fractions=source.fractions,
                split_by=source.options.split_by,
                rows=source.rows,
                longest_piece=room if source.splits_documents else MAX_COUNT,
                is_converted=bool(source.options.convert),
                is_drawn=any(stage.takes_part[len(sources)] for stage in recipe.stages),
            )
        )
    return Prepared(sources, refusals)


def _store(
    recipe: Recipe, source: RecipeSource, split: str, prepare: Callable[..., TokenStore], every_row: bool
) -> TokenStore:
    given, options = source.data_of(split)
    data, cache_dir = _data_at(given, source.name), recipe.cache_dir
    finds_words = source.decontaminated and split == "train"
    if finds_words and open_source(data, reading_options(options), cache_folder(cache_dir)).holds_tokens:
        raise ValueError(
            f"source {source.name!r} holds tokens, in which `decontaminate` finds no words; "
            "give this source `decontaminate: false`."
        )
    limit = RowLimit(source.rows, recipe.split_seed) if source.rows and split == "train" and not every_row else None
    store = prepare(data, options, name=source.name, cache_dir=cache_dir, limit=limit)
    if not recipe.names_tokenizer and store.vocab_digest is not None:
        warnings.warn(
            "the recipe names no `tokenizer`, so its text was encoded byte by byte. Name your model's, "
            "or write `tokenizer: bytes`.",
            stacklevel=2,
        )
    return store


def _check_files_apart(sources: Sequence[RecipeSource], find: Finder) -> None:
    """Copies are known by their content, and a file that is read in two ways has two."""
    reader_of: dict[str, RecipeSource] = {}
    for source in sources:
        for file in _files(source, "train", find):
            other = reader_of.setdefault(file, source)
            if other is not source and not _split_alike(source, other):
                raise ValueError(
                    f"sources {other.name!r} and {source.name!r} both read {file}, so rows that one holds out by "
                    "fraction would be trained on through the other. Put the held-out rows in a file of their own."
                )
    for source in sources:
        for split in source.held_out:
            for file in reader_of.keys() & _files(source, split, find):
                raise ValueError(
                    f"{file} is {split} data, and source {reader_of[file].name!r} also trains on it; "
                    "narrow that source's `path`."
                )


def _files(source: RecipeSource, split: str, find: Finder) -> tuple[str, ...]:
    given = source.data_of(split)[0]
    if not isinstance(given, list):
        data = _data_at(given, source.name)
        return (f"the dataset at {id(data):#x}" if isinstance(given, InMemory) else str(data),)
    return tuple(map(resolved, find(tuple(given)).files))


def _data_at(given: Given, name: str) -> object:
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
    are_read_alike = reading_options(source.options) == reading_options(other.options)
    return are_read_alike or not (source.fractions or other.fractions)


def _check_not_hub(source: RecipeSource, root: Path) -> None:
    for path in map(Path, source.paths):
        written = str(path.relative_to(root)) if path.is_relative_to(root) else ""
        if looks_like_hub(written) and not path.parent.exists():
            raise FileNotFoundError(
                f"source {source.name!r}: there is no file or folder {path}. If it is a dataset on the Hugging Face "
                f"hub, write `hub: {written}` in place of `path`."
            )
