"""Which samples of which token store each source gives each split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from packing.select.copies import Mask, among, token_contents, token_contents_of
from packing.select.groups import WAYS_OUT, Relatives, has_groups
from packing.select.sides import HELD_OUT, History, Side, Sides, Source, choose_sides, is_held_out
from packing.store.token_store import TokenStore
from packing.store.views import Dataset, StoreView, as_view, split_documents

_LEFT_OUT = (Side.beyond_rows, Side.excluded, Side.held_out_elsewhere, Side.withheld, Side.contaminated)
_NOT_EVALUATED = (Side.excluded, Side.served)
_MOST_SHARED = 0.25  # Of a source's training samples.


class Part(NamedTuple):
    """What one source gives one split."""

    dataset: Dataset
    left_out: dict[str, int]  # Samples, by the reason.
    why_empty: str | None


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
            raise ValueError(next(iter(self.parts[split].values())).why_empty)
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
            if part.why_empty and split == "train":
                raise ValueError(part.why_empty)
            notes[name] += [part.why_empty] if part.why_empty else []
        if history and (lost := _no_longer_evaluated(source, sides[name], history)):
            notes[name].append(
                f"source {name!r}: {lost:,} samples that were held out share a prompt, an image or a `split_by` value "
                "with rows that are trained on. They are now neither evaluated nor trained on."
            )
    excluded = [(source.stores[key], mask) for source in sources for key, mask in source.excluded.items()]
    return Selection({split: found for split, found in parts.items() if found}, notes, excluded)


class _HeldOut:
    """All that any source holds out, so that none trains on a copy, or on a row of the same group."""

    def __init__(self, sources: Sequence[Source], sides: Mapping[str, Sides], histories: Mapping[str, History]) -> None:
        in_files = [
            (source.stores[split], ~_excluded(source, split, histories.get(source.name)))
            for source in sources
            for split in source.files_held_out
        ]
        in_fractions = [(source.store, is_held_out(sides[source.name])) for source in sources if source.fractions]
        # Under equal fractions copies fall on one side by themselves, unless a group or an earlier plan places them.
        if all(source.fractions == sources[0].fractions for source in sources) and not histories:
            in_fractions *= any(has_groups(source.store, source.split_by) for source in sources if source.fractions)
        self._relatives = Relatives(in_files + in_fractions) if in_files or in_fractions else None
        # Tokens find the copies that were read in another way, or that operators have made alike.
        self._tokens = token_contents_of(in_files)

    def shared_with(self, source: Source, trained: Mask) -> Mask:
        store = source.store
        if self._relatives is None:
            return np.zeros(len(store), np.bool_)
        shared = self._relatives.in_store(store, source.split_by) & trained
        if np.count_nonzero(shared) > _MOST_SHARED * np.count_nonzero(trained):
            no_copies = np.count_nonzero(shared & ~self._relatives.copies_in(store))
            if no_copies > _MOST_SHARED * np.count_nonzero(trained):
                raise ValueError(
                    f"source {source.name!r}: {no_copies:,} of its {trained.sum():,} training samples share a prompt, "
                    f"an image or a `split_by` value with held-out data, and would be left out. {WAYS_OUT}"
                )
        return shared | among(token_contents(store), self._tokens) if len(self._tokens) else shared


def _part(source: Source, split: str, chosen: Sides, held_out: _HeldOut, history: History | None) -> Part:
    is_file = split in source.files_held_out
    store = source.stores[split if is_file else "train"]
    sides = np.full(len(store), Side[split], np.int8) if is_file else chosen.copy()

    def leave_out(reason: Side, samples: Mask) -> None:
        sides[samples & (sides == Side[split])] = reason

    leave_out(Side.excluded, _excluded(source, split if is_file else "train", history))
    if split == "train":
        leave_out(Side.contaminated, store.column("contaminated"))
        leave_out(Side.held_out_elsewhere, held_out.shared_with(source, sides == Side.train))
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
    left_out = {reason: count for reason, count in counts.items() if count}
    return Part(
        split_documents(dataset, longest), left_out, None if taken.any() else _why_empty(split, source, left_out)
    )


def _excluded(source: Source, store: str, history: History | None) -> Mask:
    return source.excluded[store] | history.excluded[store] if history else source.excluded[store]


def _no_longer_evaluated(source: Source, sides: Sides, history: History) -> int:
    was_held = np.isin(history.sides, [Side[split] for split in source.fractions])
    return int(np.count_nonzero(was_held & (sides == Side.withheld)))


def _why_empty(split: str, source: Source, left_out: Mapping[str, int]) -> str:
    name, reasons = source.name, [reason.replace("_", " ") for reason in left_out]
    store = source.stores.get(split, source.store)
    grouped = f" Rows that share a prompt or an image stay together. {WAYS_OUT}" * has_groups(store, source.split_by)
    if split == "train":
        return (
            f"source {name!r} has no row left for training: all are {' or '.join(['held out', *reasons])}. "
            f"Remove the source, or leave out less of it.{grouped}"
        )
    advice = "raise its fraction, or give it a file of its own"
    if reasons:
        advice = f"they are {' or '.join(reasons)} already, so hold out others"
    return f"no row of source {name!r} falls into the {split} split; {advice}.{grouped}"
