"""`continue_from`: what an earlier plan did with the rows of today's sources, and its packs in today's numbering."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

import numpy as np
from numpy.typing import NDArray

from packing import migrate
from packing.continuation.matching import Match, match_samples
from packing.continuation.served import Continuation, EarlierRows
from packing.core.checks import MAX_COUNT
from packing.plan import PackPlan, Past
from packing.select import HELD_OUT, SPLIT_SEED, History, Selection, Side, Source
from packing.select.copies import Copies, row_numbers
from packing.select.sides import tickets_of
from packing.store.token_store import TokenStore
from packing.store.views import Dataset, StoreView, as_view, entries_of, stretches

Opened = tuple[list[Dataset], PackPlan]
_MANY_UNMATCHED = 0.05
_SAME_SOURCE = 0.1  # A source is an earlier one if it has more than this share of the rows that were used of that.


@dataclass(eq=False)
class _OldSource:
    name: str  # In the recipe. A plan that was itself continued may have several parts of one.
    is_earlier: bool  # A part that only holds rows which were served before.
    view: StoreView
    places: NDArray[np.intp]  # Where its samples are among those served.
    served: NDArray[np.int32]  # Their indices in the view.
    skipped: NDArray[np.int32]  # Samples of its store.
    also_seen: NDArray[np.int32]  # Those that were served in another form, which a further part holds.
    held_out: dict[str, StoreView] = field(default_factory=dict)  # Views of the same store.

    def kept_from_training(self) -> NDArray[np.int32]:
        """Samples of its store: the withheld, the skipped and the held out."""
        held_out = (view.rows for view in self.held_out.values())
        return np.unique(np.concatenate([self.view.withheld, self.skipped, *held_out]))

    def used(self) -> NDArray[np.bool_]:
        """For each sample of its store, whether it was served or kept from training."""
        used = np.zeros(len(self.view.store), np.bool_)
        used[self.view.rows[self.served]] = used[self.view.rows[self.also_seen]] = True
        used[self.kept_from_training()] = True
        return used

    def closed_to(self, split: str) -> NDArray[np.int32]:
        """Samples of its store that the split may not take. Only a new split takes any that are to be trained on."""
        return self.view.rows if split in self.held_out else self.view.rows[self.served]


class EarlierRun:
    """The splits of a plan, of which the first `packs` have been served and the next `skip` are never to be."""

    def __init__(self, splits: Mapping[str, Opened], packs: int, skip: int) -> None:
        datasets, self.plan = splits["train"]
        self.packs = packs
        if packs + skip > len(self.plan):
            raise ValueError(
                f"it asks for {packs + skip:,} packs, and that plan has {len(self.plan):,}. "
                "Give the optimizer steps done times the global batch size. A run that has gone past its plan's end, "
                "into a further pass, cannot be continued: continue from a checkpoint before that, or start a new run "
                "from its weights."
            )
        served, skipped = self.plan.samples(0, packs), self.plan.samples(packs, packs + skip)
        also_in, also_seen = self.plan.also_seen or (served.sources[:0], served.indices[:0])
        groups = (_by_source(each, len(datasets)) for each in (served.sources, skipped.sources, also_in))
        self._old = [
            _OldSource(
                facts.earlier_rows_of or str(facts.name),
                bool(facts.earlier_rows_of),
                as_view(dataset),
                at,
                served.indices[at],
                _whole_rows(dataset, skipped.indices[out]),
                also_seen[also],
            )
            for facts, dataset, at, out, also in zip(self.plan.provenance.sources, datasets, *groups, strict=True)
        ]
        self._by_name: defaultdict[str, list[_OldSource]] = defaultdict(list)
        for old in self._old:
            self._by_name[old.name].append(old)
        self._matches: dict[str, dict[_OldSource, Match]] = {}
        held = []
        for split in splits.keys() - {"train"}:
            for name, view in zip(splits[split][1].provenance.names, map(as_view, splits[split][0]), strict=True):
                held.append((view.store, view.rows))
                if view.store.fingerprint == (old := self._by_name[name][0]).view.store.fingerprint:
                    old.held_out[split] = view
        self._held_out = Copies(held)
        self._served = Copies((old.view.store, old.view.rows[old.served]) for old in self._old)
        barred = held + [(old.view.store, old.kept_from_training()) for old in self._old]
        self._barred = Copies(barred, self.plan.provenance.absent_held_out)  # From training.
        recorded = self.plan.provenance.excluded
        self._excluded = Copies((), recorded) if recorded else Copies(self._excluded_samples(splits))
        self._closed = {split: Copies((o.view.store, o.closed_to(split)) for o in self._old) for split in HELD_OUT}

    def _excluded_samples(self, splits: Mapping[str, Opened]) -> Iterator[tuple[TokenStore, NDArray[np.intp]]]:
        """They are still in the plan's stores: in no split, and left out for no other reason."""
        by_store: defaultdict[tuple[str | None, str], list[tuple[StoreView, int]]] = defaultdict(list)
        for datasets, plan in splits.values():
            for facts, view in zip(plan.provenance.sources, map(as_view, datasets), strict=True):
                by_store[facts.name, view.store.fingerprint].append((view, (facts.left_out or {}).get("excluded", 0)))
        seed = (self.plan.provenance.recipe or {}).get("split_seed", SPLIT_SEED)
        for parts in by_store.values():
            if excluded := sum(number for _, number in parts):
                store = parts[0][0].store
                explained = store.column("contaminated") | self._barred.in_store(store)
                placed = np.zeros(len(store), np.bool_)
                for view, _ in parts:
                    placed[view.rows] = placed[view.withheld] = True
                # Those that `rows` leaves out have the highest tickets.
                yield store, np.lexsort([tickets_of(store, seed, "rows"), explained, placed])[:excluded]

    def histories(self, sources: Sequence[Source]) -> dict[str, History]:
        return {source.name: self._history(source) for source in sources}

    def _history(self, source: Source) -> History:
        name, store = source.name, source.store
        if store.layout != (layout := self._old[0].view.store.layout):
            raise ValueError(
                f"the plan to continue has the layout {layout!r}, and the recipe {store.layout!r}; keep it."
            )
        size = len(store) + 1  # The last entry takes what is written for samples that are gone.
        sides, served, cuts = np.full(size, Side.new, np.int8), np.zeros(size, np.bool_), np.zeros(size, np.int32)
        for old in reversed(self._by_name.get(name, [])):
            view, rows = old.view, self._match(old, store).rows
            sides[rows[view.rows]] = Side.train
            served[rows[view.rows[old.served]]] = True
            begun = np.flatnonzero(served[rows[view.rows]])
            is_piece = view.lengths[begun] < view.store.lengths[view.rows[begun]]
            np.maximum.at(cuts, rows[view.rows[begun]], np.where(is_piece, view.lengths[begun], MAX_COUNT))
            for split, held in old.held_out.items():
                sides[rows[held.rows]] = Side[split]
            sides[rows[view.withheld]] = Side.withheld
        for old in self._by_name.get(name, []):
            sides[self._match(old, store).rows[old.skipped]] = Side.withheld
        untrained = np.ones(size, np.bool_)
        for old in self._by_name.get(name, []):
            if not old.is_earlier:
                untrained[self._match(old, store).rows[old.view.rows]] = False
        barred = untrained[:-1] & (untrained[:-1].any() and self._barred.in_store(store))
        unplaced = untrained & ~np.isin(sides, [Side[split] for split in HELD_OUT])
        excluded, too_late = {"train": unplaced[:-1] & self._excluded.in_store(store)}, {}
        for split in source.files_held_out:
            is_new = ~self._held_out.in_store(source.stores[split])
            excluded[split] = is_new & self._excluded.in_store(source.stores[split])
            too_late[split] = is_new & self._served.in_store(source.stores[split])
        # Contaminated rows were in no dataset, so they look new every time.
        taken = served[:-1] | store.column("contaminated")
        closed = {split: taken | self._closed[split].in_store(store) for split in source.fractions}
        notes = self._check_same_rows(name, store)
        return History(sides[:-1], served[:-1], barred, closed, cuts[:-1], excluded, too_late, notes)

    def _check_same_rows(self, name: str, store: TokenStore) -> list[str]:
        """Rows that go while others come may be the same ones in another form. Gives notes for the report."""
        if name not in self._by_name:
            return []
        old = self._by_name[name][0]
        before, rows, used = old.view.store, self._match(old, store).rows, old.used()
        lost, fresh = np.count_nonzero(used & (rows < 0)), len(store) - np.count_nonzero(rows >= 0)
        finding = (
            f"source {name!r}: {lost:,} of the {used.sum():,} samples that were served or held out are no longer "
            f"found, and {fresh:,} are new."
        )
        risk = "If they are the same rows in another form, served ones would come again and held-out ones be trained on"
        changed = {part for part, value in migrate.key_for(before.key, store).items() if store.key.get(part) != value}
        if lost and fresh and not before.has_row_hashes and changed > {"data"}:
            raise ValueError(
                f"{finding} {risk}. That plan knows them only by their tokens or their lines; change either the files "
                "or the tokenizing, and the other in a second continuation at the same step."
            )
        if lost and min(lost, fresh) >= (1 - _SAME_SOURCE) * used.sum():
            raise ValueError(
                f"{finding} {risk}: restore the files, and rewrite the rows with `ops`. If they are other rows, give "
                "the source a new `name`."
            )
        is_many = min(lost, fresh) > _MANY_UNMATCHED * used.sum()
        return [f"{finding} A row that was edited counts as a new one."] if is_many else []

    def continued(self, selection: Selection) -> Continuation:
        datasets = selection.datasets("train")
        self._check_not_renamed(datasets)
        numbers = {name: number for number, name in enumerate(datasets)}
        # For each served sample, where its row is today, and where the very same tokens are.
        today = np.full((2, sum(len(old.places) for old in self._old)), -1, np.int32)
        kept, earlier = today.copy(), dict[str, EarlierRows]()
        for old in self._old:
            same = np.zeros(len(old.served), np.bool_)
            if old.name in datasets:
                indices, same = self._entries_today(old, as_view(datasets[old.name]))
                today[:, old.places] = kept[:, old.places] = np.where(indices >= 0, numbers[old.name], -1), indices
            if not same.all():
                # A document's other pieces go with it, as they show how to cut it if it comes back.
                gone = np.flatnonzero(np.isin(old.view.rows, old.view.rows[old.served[~same]]))
                kept[0, old.places[~same]] = len(datasets) + len(earlier)
                kept[1, old.places[~same]] = np.searchsorted(gone, old.served[~same])
                names = (f"{old.name} (earlier{f' {n}' * (n > 1)})" if n else old.name for n in count())
                name = next(name for name in names if name not in datasets and name not in earlier)
                # A source that was removed may come back, and must then know what not to train on.
                withheld = None if old.name in datasets else old.kept_from_training()
                earlier[name] = EarlierRows(old.name, entries_of(old.view, gone, withheld))
        also_seen = today[:, (today[0] >= 0) & (today[0] != kept[0])]
        past = Past.of(self.plan, self.packs, kept[0], kept[1], list(also_seen))

        held = [as_view(each) for split in selection.held_out for each in selection.datasets(split).values()]
        trained = [*map(as_view, datasets.values()), *(each.view for each in earlier.values())]
        present = Copies([*((view.store, view.rows) for view in held), *((v.store, v.withheld) for v in trained)])
        absent = self._barred.stored(without=present)
        return Continuation(past, earlier, today[0], today[1], absent, self._excluded.stored())

    def _check_not_renamed(self, datasets: Mapping[str, Dataset]) -> None:
        added = {name: as_view(dataset) for name, dataset in datasets.items() if name not in self._by_name}
        for old in (parts[0] for name, parts in self._by_name.items() if name not in datasets):
            served = np.unique(old.view.rows[old.served])
            copies = Copies([(old.view.store, served)])
            for name, view in added.items():
                again = np.count_nonzero(copies.in_store(view.store)[np.unique(view.rows)])
                if again > _SAME_SOURCE * len(served):
                    raise ValueError(
                        f"source {name!r} is new, but {again:,} of its samples have been served as {old.name!r}, and "
                        f"would come again. If it is the same source, give it `name: {old.name}`; if they are to come "
                        f"again, keep {old.name!r} in the recipe with `epochs: 0`."
                    )

    def _entries_today(self, old: _OldSource, view: StoreView) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
        """For each sample served, its index in `view` or -1, and whether that is the very same sample."""
        match, rows = self._match(old, view.store), old.view.rows[old.served]
        (old_starts, old_stops), (starts, stops) = stretches(old.view), stretches(view)
        keys, wanted = view.rows.astype(np.int64) << 32 | starts, match.rows[rows] << 32 | old_starts[old.served]
        indices = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
        found = keys[indices] == wanted
        return np.where(found, indices, -1), found & match.unchanged[rows] & (stops[indices] == old_stops[old.served])

    def _match(self, old: _OldSource, store: TokenStore) -> Match:
        if old.name not in self._matches:
            self._matches[old.name] = dict(_matched(self._by_name[old.name], store))
        return self._matches[old.name][old]


def _matched(parts: list[_OldSource], store: TokenStore) -> Iterator[tuple[_OldSource, Match]]:
    """Two served copies must not both stand for one sample, or it counts twice and another loses its turn."""
    room = np.ones(len(store) + 1, np.int32)  # How many further parts may claim each. The last entry is for -1.
    for old in parts:
        wanted = old.used()
        match = match_samples(old.view.store, store, wanted, room[:-1] > 0)
        room[match.rows[wanted]] -= 1
        np.add.at(room, match.rows[old.view.rows[old.also_seen]], 1)
        yield old, match


def _whole_rows(dataset: Dataset, indices: NDArray[np.int32]) -> NDArray[np.int32]:
    """The samples of its store that were made from the same rows as these."""
    if not len(indices):
        return indices
    view = as_view(dataset)
    rows = row_numbers(view.store)
    return np.flatnonzero(np.isin(rows, rows[view.rows[indices]])).astype(np.int32)


def _by_source(sources: NDArray[np.uint16], count: int) -> list[NDArray[np.intp]]:
    return np.split(np.argsort(sources, kind="stable"), np.cumsum(np.bincount(sources, minlength=count))[:-1])
