"""A plan's tokens once more, pack by pack, so that a rank fetches a pack from an object store in one request.

A record holds a word for each sample of a pack (eight times its tokens, plus the place of its first loss bit in a byte)
and then each sample's ids and loss bits. A sample whose word is 0 is not there, and is read from its store.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from packing.core.digests import digest_of
from packing.core.errors import DamagedError
from packing.core.remote import RemoteFile, files_elsewhere
from packing.store.columns import ColumnFile
from packing.store.manifest import ColumnFileEntry
from packing.store.tokens import PlainSample, unpacked
from packing.store.views import Dataset, store_of

LAYOUT = "packs.json"
RECORDS = "records"  # For each pack: its key, its file's number, where it ends there, its size, and its checksum.
FIELDS = 5
_NEARBY = 4096  # Balancing moves a pack only within its step.


@dataclass(frozen=True)
class Layout:
    id_type: str
    files: list[str]
    index: ColumnFileEntry

    def write(self, folder: Path) -> None:
        (folder / LAYOUT).write_text(json.dumps(asdict(self)))


def salt_of(datasets: Sequence[Dataset]) -> int:
    return int(digest_of([(each.fingerprint, store_of(each).content_digest) for each in datasets])[:16], 16)


def pack_key(sources: np.ndarray, indices: np.ndarray, salt: int) -> int:
    """A record is found by the samples that it holds, so no change to the plan can make it serve others."""
    return xxh3_64_intdigest(sources.astype("<i4").tobytes() + indices.astype("<i4").tobytes(), salt)


class LaidOutPacks:
    def __init__(self, folder: Path, datasets: Sequence[Dataset]) -> None:
        stored = json.loads((folder / LAYOUT).read_bytes())
        self._layout = Layout(**stored | {"index": ColumnFileEntry.from_json(stored["index"])})
        self._files, self._salt = files_elsewhere(folder), salt_of(datasets)
        self._packs = self._layout.index.columns[RECORDS].size // FIELDS

    @cached_property
    def _index(self) -> ColumnFile:
        return ColumnFile(self._layout.index, self._files[self._layout.index.name], _damaged)

    def record(self, pack: int, sources: np.ndarray, indices: np.ndarray) -> bytes | None:
        """None where no record holds just these samples."""
        key = np.uint64(pack_key(sources, indices, self._salt))
        for first, stop in (pack, pack + 1), (max(pack - _NEARBY, 0), pack + _NEARBY):
            entries = self._index[RECORDS].read(first * FIELDS, stop * FIELDS).reshape(-1, FIELDS)
            for _, number, end, size, checksum in entries[entries[:, 0] == key].tolist():
                return _checked(self._files[self._layout.files[number]], end - size, end, checksum)
        return None

    def samples(self, pack: int, sources: np.ndarray, indices: np.ndarray) -> dict[int, PlainSample]:
        """Those that are laid out, by their place in the pack."""
        if (record := self.record(pack, sources, indices)) is None:
            return {}
        kind, at = np.dtype(self._layout.id_type), 8 * len(sources)
        ids, bits, spans = [], [], {}
        for place, word in enumerate(np.frombuffer(record, "<i8", len(sources)).tolist()):
            if word:
                count, shift = divmod(word, 8)
                middle = at + count * kind.itemsize
                end = middle + (shift + count + 7) // 8
                ids.append(record[at:middle])
                bits.append(record[middle:end])
                spans[place], at = (shift, shift + count), end
        samples = unpacked(np.frombuffer(b"".join(ids), kind), b"".join(bits), list(spans.values()))
        return dict(zip(spans, samples, strict=True))


def _checked(file: RemoteFile, start: int, stop: int, checksum: int) -> bytes:
    if (data := file.read(start, stop, lambda data: xxh3_64_intdigest(data) == checksum)) is None:
        raise _damaged(f"{file.url} fails its checksum from byte {start:,} on")
    return data


def _damaged(problem: str) -> DamagedError:
    return DamagedError(f"The plan is damaged: {problem}. Run `packplan build` again, which replaces that file.")
