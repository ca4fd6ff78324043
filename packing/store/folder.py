"""A store's folder: a manifest, an index with the short columns, parts with the tokens, and some side files."""

import weakref
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path

import numpy as np

from packing import migrate
from packing.core.digests import shared_digest
from packing.core.published import PARTS
from packing.core.remote import RemoteFile, files_elsewhere
from packing.store.columns import IN_PARTS, NESTINGS, ColumnFile
from packing.store.manifest import FORMAT, ColumnFileEntry, Manifest

INDEX, SKIPPED, WATCHED = "index.bin", "skipped.jsonl", "watched.jsonl"
STORES = "stores"  # The folder that holds them, in the cache and beside a plan.
_MOST_MAPPED = 30_000  # Linux gives a process 65,530 maps.
_mapped: "weakref.WeakValueDictionary[int, ColumnFile]" = weakref.WeakValueDictionary()


def starts_of(per: str) -> str:
    """The column that says where in the parts, counted through, each one's entries begin.

    A store has it only if its parts also hold samples that were left out later, as duplicates are.
    """
    return f"{per}_starts"


class StoreFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.manifest = path, Manifest.read(path)
        self.elsewhere = files_elsewhere(path)
        manifest, self._damaged = self.manifest, partial(FORMAT.damaged, path)
        sizes = {name: entry["bytes"] for name, entry in manifest.files.items()}
        sizes |= {each.name: each.bytes for each in (manifest.index, *manifest.parts)}
        self.places = {name: self._place(name, size) for name, size in sizes.items()}
        self._index = self._open(manifest.index)
        self._parts: dict[int, ColumnFile] = {}
        self.entries = manifest.index.columns
        self.part_entries = {name: entry for part in manifest.parts for name, entry in part.columns.items()}

    @cached_property
    def index(self) -> ColumnFile:
        if migrate.is_damaged(self.path, self.manifest.files):
            raise self._damaged(f"{self.manifest.index.name} does not match its checksum")
        return self._index

    def size(self, name: str) -> int:
        return self.entries[name].size if name in self.entries else 0

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """From a column of the index."""
        return self.index[name].read(start, stop)

    def spans(self, per: str, owners: list[int]) -> Iterator[tuple[ColumnFile, int, int]]:
        """For the tokens of each of these samples, or the bytes of each of these images: a part, a start and a stop."""
        offsets, firsts, parts = self.index[NESTINGS[per].offsets].view, self.firsts[per], self._parts
        starts = self.index[starts_of(per)].view if starts_of(per) in self.entries else None
        for owner in owners:
            first, end = offsets(owner, owner + 2)
            start = starts(owner, owner + 1)[0] if starts else first
            number = bisect_right(firsts, start) - 1
            start -= firsts[number]
            yield parts[number] if number in parts else self.part(number), start, start + end - first

    def entries_of(self, name: str, per: str, owner: int) -> np.ndarray:
        """One sample's or image's stretch of a column that lies in the parts."""
        ((part, start, stop),) = self.spans(per, [owner])
        return part[name].read(start, stop)

    @cached_property
    def firsts(self) -> dict[str, list[int]]:
        """How many tokens, and how many bytes of images, come before each part."""
        columns = [part.columns for part in self.manifest.parts[:-1]]
        sizes = {per: [each[name].size if name in each else 0 for each in columns] for per, name in IN_PARTS.items()}
        return {per: list(accumulate(counts, initial=0)) for per, counts in sizes.items()}

    def part(self, number: int) -> ColumnFile:
        if (part := self._parts.get(number)) is None:
            if len(_mapped) >= _MOST_MAPPED:
                self._parts.clear()
            part = self._parts[number] = self._open(self.manifest.parts[number])
            _mapped[id(part)] = part
        return part

    def side_file(self, name: str) -> Path:
        if problem := self._problem(name):
            raise self._damaged(problem)
        return self.path / name

    def problems(self, *, elsewhere_too: bool = True) -> list[str]:
        """Reads everything afresh, and names each file that fails its checksums."""
        names = [name for name in self.places if elsewhere_too or name not in self.elsewhere]
        return [problem for name in names if (problem := self._problem(name))]

    def columns_are_sound(self) -> bool:
        return not any(map(self._problem, self._column_files))

    def _place(self, name: str, size: int) -> Path | RemoteFile:
        if name in self.elsewhere:
            return self.elsewhere[name]
        # The stores of a plan that was downloaded from an object store have their parts together.
        found = next((each for each in (self.path / name, self.path / "../.." / PARTS / name) if each.is_file()), None)
        if Path(name).name != name or found is None:
            raise self._damaged(f"{name} is missing")
        if (actual := found.stat().st_size) != size:
            raise self._damaged(f"{name} has {actual:,} bytes instead of {size:,}")
        return found

    def _open(self, entry: ColumnFileEntry) -> ColumnFile:
        return ColumnFile(entry, self.places[entry.name], self._damaged)

    @cached_property
    def _column_files(self) -> dict[str, ColumnFileEntry]:
        return {each.name: each for each in (*self.manifest.parts, self.manifest.index)}

    def _problem(self, name: str) -> str | None:
        place = self.places[name]
        shown = place.url if isinstance(place, RemoteFile) else place
        try:
            if name in self.manifest.files:
                is_sound = shared_digest(self.path / name).hex() == self.manifest.files[name]["sha256"]
            else:
                is_sound = self._open(self._column_files[name]).is_sound()
        except OSError as error:
            return f"{shown} cannot be read ({error.strerror or error})"
        return None if is_sound else f"{shown} does not match its checksum"
