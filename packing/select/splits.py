"""Which samples of which token store each source gives each split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from packing.select.copies import Hashes, Mask, among, row_contents, token_contents
from packing.select.sides import HELD_OUT, History, Side, Sides, Source, choose_sides
from packing.store.token_store import TokenStore
from packing.store.views import Dataset, StoreView, as_view, split_documents

_LEFT_OUT = (Side.beyond_rows, Side.excluded, Side.held_out_elsewhere, Side.withheld, Side.contaminated)
_NOT_EVALUATED = (Side.excluded, Side.served)


class Part(NamedTuple):
    """What one source gives one split."""

    dataset: Dataset
    left_out: dict[str, int]  # Samples, by the reason.


@dataclass(frozen=True)
class Selection:
    parts: dict[str, dict[str, Part]]  # By split and source. A part may be empty.
    notes: dict[str, list[str]]  # By source, for the report.
    excluded: list[tuple[TokenStore, Mask]]  # All that `exclude` names.

    @property
    def held_out(self) -> list[str]:
        return [split for split in self.parts if split != "train"]

    def datasets(self, split: str) -> dict[str, Dataset]:
        """By source. One that has no row for a held-out split is absent from it, and an empty split is refused."""
        if split not in self.parts:
            raise ValueError(f"the recipe has no {split} split; add `{split}: 0.02`, or `{split}: FILE` to a source.")
        found = {name: part.dataset for name, part in self.parts[split].items() if len(part.dataset)}
        if not found:
            raise ValueError(_why_empty(split, *next(iter(self.parts[split].items()))))
        return found


def select(sources: Sequence[Source], seed: int, histories: Mapping[str, History] | None = None) -> Selection:
    """`histories` has an entry for each source if the run is a continued one."""
    histories = histories or {}
    sides = {source.name: choose_sides(source, seed, histories.get(source.name)) for source in sources}
    held_out = _HeldOut(sources, sides, histories)
    parts: dict[str, dict[str, Part]] = {split: {} for split in ("train", *HELD_OUT)}
    notes = {source.name: list(histories[source.name].notes if histories else ()) for source in sources}
    for source in sources:
        name, history = source.name, histories.get(source.name)
        for split in (*source.stores, *source.fractions):
            part = parts[split][name] = _part(source, split, sides[name], held_out, history)
            if not len(part.dataset) and split == "train":
                raise ValueError(_why_empty(split, name, part))
            if not len(part.dataset):
                notes[name].append(_why_empty(split, name, part))
    excluded = [(source.stores[key], mask) for source in sources for key, mask in source.excluded.items()]
    return Selection({split: found for split, found in parts.items() if found}, notes, excluded)


class _HeldOut:
    """All that any source holds out, so that no other trains on a copy."""

    def __init__(self, sources: Sequence[Source], sides: Mapping[str, Sides], histories: Mapping[str, History]) -> None:
        self._is_continued = bool(histories)
        self._largest = {split: max(source.fractions.get(split, 0) for source in sources) for split in HELD_OUT}
        in_fractions, in_files = [], []
        for source in sources:
            if source.fractions:
                is_held = np.isin(sides[source.name], [Side[split] for split in HELD_OUT])
                in_fractions.append(source.store.column("row_hash")[is_held])
            for split in source.files_held_out:
                store, is_held = source.stores[split], ~_excluded(source, split, histories.get(source.name))
                # Tokens find the copies that were read in another way, or that operators have made alike.
                in_files += [row_contents(store)[is_held], token_contents(store)[is_held]]
        self._in_fractions, self._in_files = _in_order(in_fractions), _in_order(in_files)

    def copies_in(self, source: Source) -> Mask:
        store = source.store
        copies = np.zeros(len(store), np.bool_)
        # Under equal fractions copies fall on one side by themselves, unless an earlier plan has placed them.
        own = {} if self._is_continued else source.fractions
        if any(self._largest[split] > own.get(split, 0) for split in HELD_OUT):
            copies |= among(store.column("row_hash"), self._in_fractions)
        if len(self._in_files):
            copies |= among(row_contents(store), self._in_files) | among(token_contents(store), self._in_files)
        return copies


def _in_order(hashes: list[Hashes]) -> Hashes:
    return np.sort(np.concatenate([np.empty(0, np.uint64), *hashes]))


def _part(source: Source, split: str, chosen: Sides, held_out: _HeldOut, history: History | None) -> Part:
    is_file = split in source.files_held_out
    store = source.stores[split if is_file else "train"]
    sides = np.full(len(store), Side[split], np.int8) if is_file else chosen.copy()

    def leave_out(reason: Side, samples: Mask) -> None:
        sides[samples & (sides == Side[split])] = reason

    leave_out(Side.excluded, _excluded(source, split if is_file else "train", history))
    if split == "train":
        leave_out(Side.contaminated, store.column("contaminated"))
        leave_out(Side.held_out_elsewhere, held_out.copies_in(source))
    elif is_file and history:
        leave_out(Side.served, history.too_late[split])
    reasons = _LEFT_OUT if split == "train" else _NOT_EVALUATED
    counts = {reason.name: int(np.count_nonzero(sides == reason)) for reason in reasons}

    dataset: Dataset = store
    if not (taken := sides == Side[split]).all():
        withheld = np.flatnonzero(sides == Side.withheld) if split == "train" else None
        dataset = StoreView(store, np.flatnonzero(taken), withheld=withheld)
    longest: int | np.ndarray = source.longest_piece
    if split == "train" and history:  # A begun document keeps its cuts, or some of its tokens come twice or never.
        cuts = history.cuts[as_view(dataset).rows]
        longest = np.where(cuts > 0, cuts, longest)
    return Part(split_documents(dataset, longest), {reason: count for reason, count in counts.items() if count})


def _excluded(source: Source, store: str, history: History | None) -> Mask:
    return source.excluded[store] | history.excluded[store] if history else source.excluded[store]


def _why_empty(split: str, name: str, part: Part) -> str:
    reasons = [reason.replace("_", " ") for reason in part.left_out]
    if split == "train":
        return (
            f"source {name!r} has no row left for training: all are {' or '.join(['held out', *reasons])}. "
            "Remove the source, or leave out less of it."
        )
    advice = "raise its fraction, or give it a file of its own"
    if reasons:
        advice = f"they are {' or '.join(reasons)} already, so hold out others"
    return f"no row of source {name!r} falls into the {split} split; {advice}."
