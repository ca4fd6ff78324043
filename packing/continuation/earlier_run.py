"""`continue_from`: what an earlier plan did with the rows of today's sources, and its packs in today's numbering."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from packing import migrate
from packing.continuation.kept_samples import KeptSamples, joined
from packing.continuation.matching import Match, Matches, OldSource, match_sources
from packing.continuation.served import Continuation
from packing.core.checks import MAX_COUNT
from packing.plan import PackPlan, Past
from packing.select import HELD_OUT, SPLIT_SEED, History, Selection, Side, Source
from packing.select.copies import Copies, Mask, among, row_numbers, token_contents, token_contents_of
from packing.select.groups import Relatives
from packing.select.sides import is_held_out, tickets_of
from packing.store.token_store import TokenStore
from packing.store.views import Dataset, StoreView, as_view

Opened = tuple[list[Dataset], PackPlan]
_MANY_UNMATCHED = 0.05
_SAME_SOURCE = 0.1  # A source is an earlier one if it has more than this share of the rows that were used of that.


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
            OldSource(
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
        self._by_name: defaultdict[str, list[OldSource]] = defaultdict(list)
        for old in self._old:
            self._by_name[old.name].append(old)
        self._matches: Matches = {}
        self._drawn: set[str] = set()
        held = []
        for split in splits.keys() - {"train"}:
            for name, view in zip(splits[split][1].provenance.names, map(as_view, splits[split][0]), strict=True):
                held.append((view.store, view.rows))
                if view.store.fingerprint == (old := self._by_name[name][0]).view.store.fingerprint:
                    old.held_out[split] = view
        self._held_out = Copies(held)
        self._skipped = Copies((old.view.store, old.skipped) for old in self._old)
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
        """Finds the run's rows in today's sources, which `continued` then relies on."""
        if (layout := self._old[0].view.store.layout) != sources[0].store.layout:
            raise ValueError(
                f"the plan to continue has the layout {layout!r}, and the recipe {sources[0].store.layout!r}; keep it."
            )
        self._matches = matches = match_sources(self._old, sources)
        self._drawn = {source.name for source in sources if source.is_drawn}
        served = {source.name: _served_today(source.store, matches[source.name]) for source in sources}
        # Today's stores know the groups of rows that an earlier release served.
        trained = [
            *((old.view.store, old.is_served()) for old in self._old),
            *((s.store, served[s.name]) for s in sources),
        ]
        relatives = Relatives(trained if any(s.fractions or s.files_held_out for s in sources) else ())
        tokens = token_contents_of(trained if any(s.files_held_out for s in sources) else ())
        histories = {}
        for source in sources:
            too_late = {"train": relatives.in_store(source.store, source.split_by)} if source.fractions else {}
            for split in source.files_held_out:
                store = source.stores[split]
                too_late[split] = relatives.in_store(store, source.split_by) | among(token_contents(store), tokens)
            histories[source.name] = self._history(source, matches[source.name], served[source.name], too_late)
        return histories

    def _history(
        self, source: Source, matches: dict[OldSource, Match], served: Mask, too_late: dict[str, Mask]
    ) -> History:
        store = source.store
        size = len(store) + 1  # The last entry takes what is written for samples that are gone.
        sides, cuts, untrained = np.full(size, Side.new, np.int8), np.zeros(size, np.int32), np.ones(size, np.bool_)
        for old, (rows, unchanged) in reversed(matches.items()):
            view = old.view
            sides[rows[view.rows]] = Side.train
            untrained[rows[view.rows]] &= old.is_earlier
            begun = np.flatnonzero((old.is_served() & unchanged)[view.rows])
            is_piece = view.lengths[begun] < view.store.lengths[view.rows[begun]]
            np.maximum.at(cuts, rows[view.rows[begun]], np.where(is_piece, view.lengths[begun], MAX_COUNT))
            for split, held in old.held_out.items():
                sides[rows[held.rows]] = Side[split]
            sides[rows[view.withheld]] = Side.withheld
        for old, match in matches.items():
            sides[match.rows[old.skipped]] = Side.withheld
        sides, untrained = sides[:-1], untrained[:-1]
        sides[self._skipped.in_store(store) & ~is_held_out(sides)] = Side.withheld
        barred = untrained & (untrained.any() and self._barred.in_store(store))
        excluded = {"train": untrained & ~is_held_out(sides) & self._excluded.in_store(store)}
        for split in source.files_held_out:
            of_file = source.stores[split]
            excluded[split] = self._excluded.in_store(of_file) & ~self._held_out.in_store(of_file)
        # Contaminated rows were in no dataset, so they look new every time.
        closed = {each: store.column("contaminated") | self._closed[each].in_store(store) for each in source.fractions}
        notes = self._check_same_rows(source, matches)
        return History(sides, served, barred, closed, cuts[:-1], excluded, too_late, notes)

    def _check_same_rows(self, source: Source, matches: Mapping[OldSource, Match]) -> list[str]:
        """Rows that go while others come may be the same ones in another form. Gives notes for the report."""
        name, store = source.name, source.store
        if name not in self._by_name:
            return []
        old = self._by_name[name][0]
        before, rows, used = old.view.store, matches[old].rows, old.used()
        is_lost = np.all([found[old].rows < 0 for found in self._matches.values() if old in found], axis=0)
        lost, fresh = np.count_nonzero(used & is_lost), len(store) - np.count_nonzero(rows >= 0)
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
        kept = KeptSamples(datasets, self._drawn, sum(len(old.places) for old in self._old))
        for old in self._old:
            kept.add(old, {name: found[old] for name, found in self._matches.items() if old in found})
        past = Past.of(self.plan, self.packs, kept.sources, kept.indices, joined(kept.also_seen), joined(kept.owed))
        earlier = kept.earlier_rows

        held = [as_view(each) for split in selection.held_out for each in selection.datasets(split).values()]
        trained = [*map(as_view, datasets.values()), *(each.view for each in earlier.values())]
        present = Copies([*((view.store, view.rows) for view in held), *((v.store, v.withheld) for v in trained)])
        absent = self._barred.stored(without=present)
        served = self.plan.samples(0, self.packs)
        amounts = {"samples": np.ones(len(served), np.bool_), "tokens": served.tokens}
        amounts["supervised_tokens"] = served.costs.get("supervised_tokens", served.tokens)
        return Continuation(past, earlier, kept.sources_today, amounts, absent, self._excluded.stored())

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


def _served_today(store: TokenStore, matches: Mapping[OldSource, Match]) -> Mask:
    served = np.zeros(len(store) + 1, np.bool_)
    for old, match in matches.items():
        served[match.rows[old.is_served()]] = True
    return served[:-1]


def _whole_rows(dataset: Dataset, indices: NDArray[np.int32]) -> NDArray[np.int32]:
    """The samples of its store that were made from the same rows as these."""
    if not len(indices):
        return indices
    view = as_view(dataset)
    rows = row_numbers(view.store)
    return np.flatnonzero(np.isin(rows, rows[view.rows[indices]])).astype(np.int32)


def _by_source(sources: NDArray[np.uint16], count: int) -> list[NDArray[np.intp]]:
    return np.split(np.argsort(sources, kind="stable"), np.cumsum(np.bincount(sources, minlength=count))[:-1])
