"""A split's datasets: which samples of which token store each source gives it."""

from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packing.continuation.earlier_run import EarlierRun, Renumbered
from packing.continuation.matching import Copies, Hashes, among, row_contents, token_contents
from packing.core.checks import MAX_COUNT, check_choice
from packing.core.paths import is_url
from packing.recipe.document import located
from packing.recipe.schema import Recipe
from packing.recipe.sources import HELD_OUT, RecipeSource
from packing.recipe.stores import Stores
from packing.select.exclude import Exclusions
from packing.select.held_out import History, Side, Sides, choose_sides
from packing.store.views import Dataset, StoreView, as_view, split_documents

_LEFT_OUT = (Side.beyond_rows, Side.excluded, Side.held_out_elsewhere, Side.withheld, Side.contaminated)
_NOT_EVALUATED = (Side.excluded, Side.served)


def prepare_split(recipe: Recipe, split: str, **preparing: Any) -> dict[str, Dataset]:
    """Tokenizes what is not yet cached, and gives the datasets of the split's plan by name."""
    return Splits(recipe, **preparing).with_earlier_rows(split)


class Splits:
    def __init__(self, recipe: Recipe, **preparing: Any) -> None:
        self.recipe, self.stores = recipe, Stores(recipe, preparing)
        self.earlier_run = _earlier_run(recipe)
        self._shared_exclusions = Exclusions(recipe.exclude, recipe.root)
        self._exclusions = {source.name: Exclusions(source.exclude, recipe.root) for source in recipe.sources}
        if self._shared_exclusions:
            stores = (store for source in recipe.sources for store in self.stores.all_of(source))
            self._shared_exclusions.locate(stores, "any source")
        for source in recipe.sources:
            if own := self._exclusions[source.name]:
                own.locate(self.stores.all_of(source), f"source {source.name!r} (at the top it is for all sources)")
        self._histories: dict[str, History] = {}
        self._chosen: dict[str, Sides] = {}
        self._datasets: dict[str, dict[str, Dataset]] = {}
        self.left_out: dict[tuple[str, str], dict[str, int]] = {}  # By split and source, the rows for each reason.
        self.notes: defaultdict[str, list[str]] = defaultdict(list)  # By source, for the report.

    def datasets(self, split: str) -> dict[str, Dataset]:
        """Of the recipe's sources. One that has no row for a held-out split is absent from it."""
        if check_choice("split", split, ("train", *HELD_OUT)) not in self.recipe.splits:
            raise ValueError(f"the recipe has no {split} split; add `{split}: 0.02`, or `{split}: FILE` to a source.")
        if split not in self._datasets:
            found = {each.name: self._dataset(each, split) for each in self.recipe.sources if each.takes_part_in(split)}
            self._datasets[split] = {name: dataset for name, dataset in found.items() if len(dataset)}
            if empty := [name for name, dataset in found.items() if not len(dataset)]:
                self._tell_of_empty(split, empty)
        return self._datasets[split]

    def with_earlier_rows(self, split: str) -> dict[str, Dataset]:
        earlier = self.renumbered.earlier if split == "train" and self.renumbered else {}
        return self.datasets(split) | {name: view for name, (_, view) in earlier.items()}

    @cached_property
    def renumbered(self) -> Renumbered | None:
        return self.earlier_run.renumbered(self.datasets("train")) if self.earlier_run else None

    def absent_held_out(self) -> dict[str, str] | None:
        """The rows that a continued run must not train on, and of which this plan's datasets hold no trace."""
        if self.earlier_run is None:
            return None
        held = [as_view(each) for split in self.recipe.splits[1:] for each in self.datasets(split).values()]
        trained = map(as_view, self.with_earlier_rows("train").values())
        known = Copies([*((view.store, view.rows) for view in held), *((v.store, v.withheld) for v in trained)])
        return self.earlier_run.barred.stored(without=known) or None

    def ever_excluded(self) -> dict[str, str] | None:
        """Of a continued run, whose data may no longer hold all of them."""
        if self.earlier_run is None:
            return None
        now = [
            (self.stores.of(source, split), np.flatnonzero(self._excluded(source, split)))
            for source in self.recipe.sources
            for split in ("train", *source.held_out)
        ]
        return Copies(now, self.earlier_run.excluded.stored()).stored()

    def _dataset(self, source: RecipeSource, split: str) -> Dataset:
        store, is_file = self.stores.of(source, split), split in source.held_out
        sides = np.full(len(store), Side[split], np.int8) if is_file else self._sides(source).copy()

        def leave_out(reason: Side, samples: NDArray[np.bool_]) -> None:
            sides[samples & (sides == Side[split])] = reason

        leave_out(Side.excluded, self._excluded(source, split))
        if split == "train":
            leave_out(Side.contaminated, store.column("contaminated"))
            leave_out(Side.held_out_elsewhere, self._copies_of_held_out(source))
        elif is_file and (run := self.earlier_run):
            leave_out(Side.served, run.served.in_store(store) & ~run.held_out.in_store(store))
        reasons = _LEFT_OUT if split == "train" else _NOT_EVALUATED
        counts = {reason.name: int(np.count_nonzero(sides == reason)) for reason in reasons}
        self.left_out[split, source.name] = {reason: count for reason, count in counts.items() if count}
        chosen: Dataset = store
        if not (taken := sides == Side[split]).all():
            withheld = np.flatnonzero(sides == Side.withheld) if split == "train" else None
            chosen = StoreView(store, np.flatnonzero(taken), withheld=withheld)
        return self._in_pieces(source, chosen, self._history(source) if split == "train" else None)

    def _excluded(self, source: RecipeSource, split: str) -> NDArray[np.bool_]:
        store = self.stores.of(source, split)
        excluded = np.zeros(len(store), np.bool_)
        for each in self._shared_exclusions, self._exclusions[source.name]:
            excluded[each.rows_of(store)] = True
        if (run := self.earlier_run) and split in source.held_out:
            excluded |= run.excluded.in_store(store) & ~run.held_out.in_store(store)
        elif history := self._history(source):
            excluded |= history.excluded
        return excluded

    def _in_pieces(self, source: RecipeSource, dataset: Dataset, history: History | None) -> Dataset:
        """A document that a continued run has begun keeps its cuts, or some of its tokens would come twice or never."""
        settings = self.recipe.settings
        longest = settings.max_length - settings.max_length % settings.align if source.splits_documents else MAX_COUNT
        if history is not None:
            cuts = history.cuts[as_view(dataset).rows]
            return split_documents(dataset, np.where(cuts > 0, cuts, longest))
        return split_documents(dataset, longest) if source.splits_documents else dataset

    def _history(self, source: RecipeSource) -> History | None:
        if self.earlier_run and source.name not in self._histories:
            store = self.stores.of(source)
            self._histories[source.name] = self.earlier_run.history(source.name, store, source.fractions)
            self.notes[source.name] += self.earlier_run.check_same_rows(source.name, store)
        return self._histories.get(source.name)

    def _sides(self, source: RecipeSource) -> Sides:
        if source.name not in self._chosen:
            store, seed = self.stores.of(source), self.recipe.split_seed
            self._chosen[source.name] = choose_sides(source, store, seed, self._history(source))
        return self._chosen[source.name]

    def _copies_of_held_out(self, source: RecipeSource) -> NDArray[np.bool_]:
        store = self.stores.of(source)
        copies = np.zeros(len(store), np.bool_)
        # Under equal fractions copies fall on one side by themselves, unless an earlier plan has placed them.
        largest = self._largest_fractions
        if any(largest[split] > (0 if self.earlier_run else source.fractions.get(split, 0)) for split in HELD_OUT):
            copies |= among(store.column("row_hash"), self._in_fractions)
        if len(self._in_files):
            copies |= among(row_contents(store), self._in_files) | among(token_contents(store), self._in_files)
        return copies

    @cached_property
    def _largest_fractions(self) -> dict[str, float]:
        return {split: max(source.fractions.get(split, 0) for source in self.recipe.sources) for split in HELD_OUT}

    @cached_property
    def _in_fractions(self) -> Hashes:
        sources = [source for source in self.recipe.sources if source.fractions]
        held = [Side[split] for split in HELD_OUT]
        return np.sort(
            np.concatenate([self.stores.of(s).column("row_hash")[np.isin(self._sides(s), held)] for s in sources])
        )

    @cached_property
    def _in_files(self) -> Hashes:
        """Tokens find the copies that were read in another way, or that operators have made alike."""
        hashes = [np.empty(0, np.uint64)]
        for source in self.recipe.sources:
            for split in source.held_out:
                store, held = self.stores.of(source, split), ~self._excluded(source, split)
                hashes += [row_contents(store)[held], token_contents(store)[held]]
        return np.sort(np.concatenate(hashes))

    def _tell_of_empty(self, split: str, empty: list[str]) -> None:
        if split == "train":
            reasons = [reason.replace("_", " ") for reason in self.left_out[split, empty[0]]]
            raise ValueError(
                f"source {empty[0]!r} has no row left for training: all are {' or '.join(['held out', *reasons])}. "
                "Remove the source, or leave out less of it."
            )
        for name in empty:
            reasons = list(self.left_out[split, name])
            advice = "raise its fraction, or give it a file of its own"
            if reasons:
                advice = f"they are {' or '.join(reasons)} already, so hold out others"
            self.notes[name].append(f"no row of source {name!r} falls into the {split} split; {advice}.")
        if not self._datasets[split]:
            raise ValueError(self.notes[empty[0]][-1])


def _earlier_run(recipe: Recipe) -> EarlierRun | None:
    if recipe.continue_from is None:
        return None
    from packing.recipe.folder import open_split  # Both import this module.
    from packing.recipe.planning import plan_split

    path, packs, skip = recipe.continue_from
    with located("continue_from"):
        if Path(path).is_file():
            earlier = _recipe_without_loop(path)
            planned = {split: plan_split(earlier, split, for_training=False) for split in earlier.splits}
            return EarlierRun(planned, packs, skip)
        if not (is_url(path) or Path(path).is_dir()):
            raise ValueError(f"there is nothing at {path}; give the folder that `packplan build` wrote for the run.")
        train = open_split(path)
        if (held_out := train[1].provenance.splits) is None:
            raise ValueError(f"{path} is not the top folder that `packplan build` wrote; give that, or its recipe.")
        return EarlierRun({"train": train} | {split: open_split(path, split) for split in held_out}, packs, skip)


def _recipe_without_loop(path: str) -> Recipe:
    first = recipe = Recipe.load(path)
    seen = {Path(path).resolve()}
    while recipe.continue_from and (further := Path(recipe.continue_from.plan)).is_file():
        if further.resolve() in seen:
            raise ValueError(f"{further} continues itself; give the folder that `packplan build` wrote for the run.")
        seen.add(further.resolve())
        recipe = Recipe.load(further)
    return first
