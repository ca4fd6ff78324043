"""Views of a token store: some of its samples, with long documents in pieces. A view copies no token."""

import re
import zipfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packing import migrate
from packing.core.checks import MAX_COUNT, check_counts
from packing.core.digests import digest
from packing.core.files import atomic_file
from packing.plan import PackPlan
from packing.store.token_store import TokenStore

Rows = NDArray[np.int32]
_VIEW_FILE = re.compile(r"view-[0-9a-f]{20}\.npz")


class StoreView:
    """The samples `rows` of a store. With `starts` and `stops`, entry i is only that stretch of its sample's tokens.

    `withheld` are samples of the store that no continuation of the run may train on.
    """

    def __init__(
        self,
        store: TokenStore,
        rows: np.ndarray,
        starts: np.ndarray | None = None,
        stops: np.ndarray | None = None,
        withheld: np.ndarray | None = None,
    ) -> None:
        given = {"rows": rows, "starts": starts, "stops": stops, "withheld": withheld}
        self.arrays = {name: np.asarray(array, "<i4") for name, array in given.items() if array is not None}
        self.store, self.rows = store, self.arrays["rows"]
        self.starts, self.stops = self.arrays.get("starts"), self.arrays.get("stops")
        self.withheld = self.arrays.get("withheld", self.rows[:0])

    def __reduce__(self) -> tuple[Any, ...]:
        return StoreView, (self.store, self.rows, self.starts, self.stops), {"fingerprint": self.fingerprint}

    @cached_property
    def fingerprint(self) -> str:
        return self.fingerprint_over(self.store.fingerprint)

    def fingerprint_over(self, of_store: str) -> str:
        return digest(of_store, *(array for name, array in self.arrays.items() if name != "withheld"))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        row, piece = int(self.rows[index]), self.piece(index)
        return self.store[row] if piece is None else self.store.sample(row, *piece[:2])

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        wanted = list(indices)
        if self.starts is not None and any(map(self.piece, wanted)):
            return [self[index] for index in wanted]
        return self.store.__getitems__(self.rows[wanted].tolist())

    def piece(self, index: int) -> tuple[int, int, int] | None:
        """For a piece of a document: its first token, the one after its last, and the document's tokens."""
        if self.starts is None or self.stops is None:
            return None
        start, stop, whole = int(self.starts[index]), int(self.stops[index]), int(self._whole[self.rows[index]])
        return None if stop - start == whole else (start, stop, whole)

    def origin(self, index: int) -> tuple[str, int]:
        return self.store.origin(int(self.rows[index]))

    def tokens(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self.store.tokens(int(self.rows[index]), *(self.piece(index) or ())[:2])

    def sequence_tokens(self, index: int) -> list[tuple[np.ndarray, np.ndarray]]:
        return [self.tokens(index)] if self.piece(index) else self.store.sequence_tokens(int(self.rows[index]))

    def decode(self, ids: Any) -> str:
        return self.store.decode(ids)

    @property
    def has_groups(self) -> bool:
        return self.store.has_groups

    def aligned_lengths(self, align: int) -> Rows:
        return self._by_entry(self.store.aligned_lengths(align), self.lengths + -self.lengths % align)

    @cached_property
    def lengths(self) -> Rows:
        lengths = self.store.lengths[self.rows]
        if self.starts is None or self.stops is None:
            return lengths
        return lengths - (self._whole[self.rows] - (self.stops - self.starts))

    @cached_property
    def supervised(self) -> Rows:
        # A document's tokens are all targets, but nothing predicts the first of a piece.
        return self._by_entry(self.store.supervised, self.lengths - (self.store.layout != "pack_samples"))

    @cached_property
    def images(self) -> Rows:
        return self.store.images[self.rows]

    @cached_property
    def image_tokens(self) -> Rows:
        return self.store.image_tokens[self.rows]

    def per_row(self, name: str) -> Rows:
        """A column of the store that no cut changes, such as "media" or a kind's cost."""
        return self.store.column(name)[self.rows]

    @cached_property
    def _whole(self) -> Rows:
        return self.store.column("lengths")

    def _by_entry(self, of_samples: Rows, of_pieces: Rows) -> Rows:
        """A count for each entry: the store's for a whole sample, and the given one for a piece."""
        if self.starts is None or self.stops is None:
            return of_samples[self.rows]
        return np.where(self.stops - self.starts < self._whole[self.rows], of_pieces, of_samples[self.rows])


Dataset = TokenStore | StoreView


def store_of(dataset: Dataset) -> TokenStore:
    return dataset.store if isinstance(dataset, StoreView) else dataset


def content_of(dataset: Dataset) -> str:
    """A digest of the data and of the samples made from it. No option, default or version of ours is part of it."""
    store = store_of(dataset)
    content = digest([store.key["data"], store.key["images"], store.vocab_digest, store.content_digest])
    return dataset.fingerprint_over(content) if isinstance(dataset, StoreView) else content


def lengths_of(datasets: Sequence[Dataset], align: int) -> list[Rows]:
    """As a plan wants them: it pads a sample itself, but not each sequence of a group."""
    arrays = (each.aligned_lengths(align) if align > 1 and each.has_groups else each.lengths for each in datasets)
    return [check_counts("lengths", array) for array in arrays]


def costs_of(datasets: Sequence[Dataset], name: str) -> list[Rows]:
    arrays = (each.supervised if name == "supervised_tokens" else as_view(each).per_row(name) for each in datasets)
    return [check_counts(name, array) for array in arrays]


def as_view(dataset: Dataset) -> StoreView:
    return dataset if isinstance(dataset, StoreView) else StoreView(dataset, np.arange(len(dataset), dtype=np.int32))


def stretches(view: StoreView) -> tuple[Rows, Rows]:
    """The first token of each entry and the one after its last."""
    if view.starts is None or view.stops is None:
        return np.zeros(len(view), np.int32), view.store.column("lengths")[view.rows]
    return view.starts, view.stops


def entries_of(view: StoreView, indices: np.ndarray, withheld: Rows | None) -> StoreView:
    starts, stops = (None if array is None else array[indices] for array in (view.starts, view.stops))
    return StoreView(view.store, view.rows[indices], starts, stops, withheld)


def split_documents(dataset: Dataset, positions: int | np.ndarray) -> Dataset:
    """Cuts each document that takes more than `positions` into pieces of that many, and a remainder.

    `positions` is one number for all samples, or one for each.
    """
    view = as_view(dataset)
    store, lengths = view.store, view.lengths.astype(np.int64)
    too_long = (lengths > positions) & store.column("is_document")[view.rows] & (view.per_row("media") == 0)
    if not too_long.any():
        return dataset
    counts = np.where(too_long, -(-lengths // positions), 1)
    if counts.sum() > MAX_COUNT:
        raise ValueError(f"splitting gives {counts.sum():,} pieces, and the limit is {MAX_COUNT:,}; raise max_length.")
    rows, firsts = np.repeat(view.rows, counts), np.repeat(np.cumsum(counts) - counts, counts)
    positions = positions if isinstance(positions, int) else np.repeat(positions, counts).astype(np.int64)
    starts, whole = (np.arange(len(rows)) - firsts) * positions, store.column("lengths")[rows]
    # Under `pack_samples` a sample's last token takes no position: it is the target, and the next piece's first input.
    stops = np.minimum(starts + positions + (store.layout == "pack_samples"), whole)
    # Nothing predicts a piece's first token, so the end token takes the one before it along.
    alone = np.flatnonzero((starts > 0) & (starts == whole - 1) & (positions > 1))
    starts[alone] -= 1
    stops[alone - 1] -= 1
    return StoreView(store, rows, starts, np.where(np.repeat(too_long, counts), stops, whole), view.withheld)


def view_part(dataset: Dataset, store_folder: Path) -> Any:
    """What `open_view` needs beside the store, as JSON. Arrays are written into the folder of the store's copy."""
    if not isinstance(dataset, StoreView):
        return None
    arrays = {name: array for name, array in dataset.arrays.items() if len(array)}
    with atomic_file(store_folder / _file_name(arrays)) as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]
    return {"file": _file_name(arrays)}


def open_view(store: TokenStore, part: Any) -> Dataset:
    if not part:
        return store
    if migrated := migrate.view(store, part):
        view = StoreView(store, migrated[0])
        view.fingerprint = migrated[1]
        return view
    arrays = None
    try:
        if _VIEW_FILE.fullmatch(part["file"]):
            with np.load(store.folder / part["file"], allow_pickle=False) as saved:
                arrays = dict(saved)
    except (FileNotFoundError, ValueError, EOFError, zipfile.BadZipFile):
        pass
    if arrays is None or _file_name(arrays) != part["file"]:
        raise ValueError(f"{store.folder / part['file']} is missing or damaged; copy the plan again, or rebuild it.")
    return StoreView(store, **arrays)


def as_planned(plan: PackPlan, source: int, dataset: Dataset) -> Dataset:
    """A dataset that the plan's recipe gives now, divided as it was by the release that made the plan."""
    if part := migrate.part(plan, source, store_of(dataset)):
        return open_view(store_of(dataset), part)
    if isinstance(dataset, StoreView) and dataset.starts is not None:
        return StoreView(dataset.store, dataset.rows, *migrate.pieces(plan, dataset), dataset.arrays.get("withheld"))
    return dataset


def _file_name(arrays: dict[str, np.ndarray]) -> str:
    return f"view-{digest(list(arrays), *arrays.values())[:20]}.npz"
