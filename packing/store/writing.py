"""Writing a store: its parts, each by whoever has made its samples, and then the index over them."""

import contextlib
import io
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from packing.core.digests import digest, digest_of, shared_digest
from packing.core.errors import DamagedError
from packing.core.files import atomic_folder, link_or_copy
from packing.core.remote import RemoteFile, note_elsewhere
from packing.pretrained.tokenizers import TOKENIZER_FILE
from packing.store.columns import IN_PARTS, KEPT, NESTINGS, Columns, ColumnWriter, Types, running_sum
from packing.store.folder import INDEX, StoreFolder, starts_of
from packing.store.manifest import ColumnFileEntry, FileEntry, Manifest

_CONTENT = ("token_hash", "sequence_lengths")


def write_part(batches: Sequence[Columns]) -> tuple[ColumnFileEntry, bytes]:
    """The tokens and images of these batches of samples. Ids get the narrowest type, and `loss` one bit each."""
    file = io.BytesIO()
    with ColumnWriter(file) as writer:
        for per in IN_PARTS:
            for name in batches[0].get(per, ()):
                arrays = [batch[per][name] for batch in batches]
                if name == "loss":
                    writer.start("loss_bits", np.uint8).append(np.packbits(np.concatenate(arrays)))
                elif any(map(len, arrays)) or per == "token":
                    highest = max(int(each.max(initial=0)) for each in arrays) if name == "tokens" else None
                    column = writer.start(
                        name, arrays[0].dtype if highest is None else np.min_scalar_type(highest), per
                    )
                    for each in arrays:
                        column.append(each)
        return writer.finish("part-{}.bin"), file.getvalue()


class StoreWriter(contextlib.ExitStack):
    """Takes each part with its samples' short columns, of which it stores those in `types`.

    `has_gaps` says that some of the parts' samples will be left out.
    """

    def __init__(self, folder: Path, types: Types, *, has_gaps: bool = False) -> None:
        super().__init__()
        self._folder, self.types = folder, types
        self._files: dict[str, IO[bytes]] = {INDEX: self.enter_context((folder / INDEX).open("wb"))}
        self._index = self.enter_context(ColumnWriter(self._files[INDEX], folder))
        self._linked: list[str] = []
        self._elsewhere: dict[str, tuple[str, int]] = {}
        self.parts: list[ColumnFileEntry] = []
        self._totals = {per: 0 for per in NESTINGS if per in types}
        self._in_parts = {per: 0 for per in IN_PARTS if per in types and has_gaps}
        for per in sorted(types.keys() - IN_PARTS):
            for name in sorted(types[per]):
                self._index.start(name, types[per][name], per)
        for per in self._totals:
            self._index.start(NESTINGS[per].offsets, np.int64).append([0])
        for per in self._in_parts:
            self._index.start(starts_of(per), np.int64)

    def add(self, columns: Columns, keep: NDArray[np.bool_] | None = None) -> None:
        """`keep` marks the samples to store, if not all."""
        masks: dict[str, NDArray[np.bool_] | slice] = {"sample": slice(None) if keep is None else keep}
        for per, total in self._totals.items():
            within, counted_by, offsets = NESTINGS[per]
            counts, mask = columns[within][counted_by], masks[within]
            ends = total + running_sum(counts[mask])
            self._index.columns[offsets].append(ends[1:])
            self._totals[per] = int(ends[-1])
            if per in self._in_parts:
                starts = self._in_parts[per] + running_sum(counts)
                self._index.columns[starts_of(per)].append(starts[:-1][mask])
                self._in_parts[per] = int(starts[-1])
            elif per not in IN_PARTS:
                masks[per] = mask if isinstance(mask, slice) else np.repeat(mask, counts)
        for per, mask in masks.items():
            for name in self.types[per]:
                self._index.columns[name].append(columns[per][name][mask])

    def add_part(self, part: ColumnFileEntry, place: Path | RemoteFile | bytes) -> None:
        """It is linked, or stays in its object store."""
        target = self._folder / part.name
        if isinstance(place, RemoteFile):
            self._elsewhere[part.name] = place.url, place.size
        elif isinstance(place, bytes):
            self.write(part.name, place)
        elif not target.exists():  # A source may repeat itself.
            link_or_copy(target, place)
        self.parts.append(part)

    def write(self, side_file: str, data: bytes) -> None:
        if side_file not in self._files:
            self._files[side_file] = self.enter_context((self._folder / side_file).open("wb"))
        self._files[side_file].write(data)

    def link(self, side_file: str, source: Path) -> None:
        """For a file that many stores have, such as their tokenizer."""
        link_or_copy(self._folder / side_file, source)
        self._linked.append(side_file)

    def content_digest(self) -> str | None:
        """Of the samples as they are served, however they are divided into parts."""
        columns = self._index.columns
        kept = sorted(name for names in self.types.values() for name in names if name.startswith(KEPT))
        served = [np.array(columns[name].checksums, "<u8") for name in (*_CONTENT, *kept) if name in columns]
        return digest(kept, *served) if "token" in self.types else None

    def finish(self) -> tuple[ColumnFileEntry, dict[str, FileEntry]]:
        """The index, and the side files."""
        index = self._index.finish(INDEX)
        note_elsewhere(self._folder, self._elsewhere)
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())
        of_columns = {INDEX, *(part.name for part in self.parts)}
        side = [self._folder / name for name in (*self._files, *self._linked) if name not in of_columns]
        return index, {
            each.name: FileEntry(bytes=each.stat().st_size, sha256=shared_digest(each).hex()) for each in side
        }


# By folder and digest, so that a plan's stores share one also where they cannot link to the cache.
_copied_tokenizers: dict[tuple[Path, str], Path] = {}


def copy_store(stored: StoreFolder, manifest: Manifest, target: Path, *, fetch: bool = True) -> None:
    """Without `fetch`, files that lie in an object store stay there."""
    with contextlib.suppress(DamagedError):  # The copy mends it.
        if target.exists() and Manifest.read(target).key != manifest.key:
            raise ValueError(f"{target} holds another token store; give a new folder.")
    places, tokenizer = dict(stored.places), manifest.files[TOKENIZER_FILE]["sha256"]
    with contextlib.suppress(KeyError, OSError):
        if shared_digest(earlier := _copied_tokenizers[target.parent, tokenizer]).hex() == tokenizer:
            places[TOKENIZER_FILE] = earlier
    with atomic_folder(target) as partial:
        for name, place in places.items():
            if isinstance(place, Path):
                link_or_copy(partial / name, place)
            elif fetch:
                place.download(partial / name)
        if not fetch:
            note_elsewhere(partial, {name: (file.url, file.size) for name, file in stored.elsewhere.items()})
        manifest.write(partial)
    _copied_tokenizers[target.parent, tokenizer] = target / TOKENIZER_FILE


def name_of_copy(manifest: Manifest) -> str:
    """Differs wherever two stores' copies would."""
    return digest_of(asdict(replace(manifest, serving=replace(manifest.serving, name=""))))[:20]
