"""Rows from files, here or behind URLs."""

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

import xxhash

from packing.core import paths
from packing.core.digests import digest_of
from packing.core.files import atomic_file
from packing.core.stamps import data_digests, stamps_of, unchanged
from packing.media.image_files import find_root
from packing.prepare.formats.options import convert_key
from packing.prepare.readers.file_formats import Planner, read_together, records_in, rows_in
from packing.prepare.readers.file_names import stem_and_ending
from packing.prepare.readers.finding import FoundFiles
from packing.prepare.readers.options import ReadOptions
from packing.prepare.readers.source import READING_VERSION, RowSource, Shard, Sizes, SourceShard, gathered, piece_key
from packing.prepare.readers.webdataset import is_tar
from packing.prepare.rows import Row, RowError

# Among many files, a small one is not opened for planning. The worker that reads it also finds its format.
_MANY_FILES, _SMALL_BYTES, _UNOPENED = 32, 32 << 10, "unopened"
_BYTES_FOR_AN_IMAGE = 4096  # A shard's size stands for its work.


class FileSource(RowSource):
    def __init__(self, found: FoundFiles, options: ReadOptions, cache: Path) -> None:
        self.files, self.warnings, self.name = found.files, found.warnings, paths.name(found.files[0])
        self.image_root = options.image_root and paths.absolute(options.image_root)
        self._options, self._beside = options, found.beside
        self._memo = cache / "digests" / f"{digest_of(found.given[0])}.json"
        watched = [*self.files, *(facts for _, *more in found.beside.values() for facts in more)]
        self._stamps = dict(zip(watched, stamps_of(watched), strict=True))

    @cached_property
    def _digests(self) -> dict[str, str]:
        return data_digests(self._stamps, self._memo)

    def file_digests(self) -> str:
        return "".join(self._digests.values())

    def identity(self) -> str:
        return self._identity

    @cached_property
    def _identity(self) -> str:
        # A file's ending has a say in how it is read; the rest of its name has none.
        return digest_of([self.file_digests(), [stem_and_ending(file)[1] for file in self.files]])

    def key(self) -> str:
        return digest_of([self._key_of_files, self._moved_roots()])

    @cached_property
    def _key_of_files(self) -> str:
        # A store finds an image by the name of the tar that holds it, or by the name that it has beside its caption.
        named = [each for file in self.files for each in self._beside.get(file, (file,) if is_tar(file) else ())]
        return digest_of([super().key(), list(map(self._name_in_keys, named))])

    @cached_property
    def _roots_memo(self) -> Path:
        """Where the first build found images. A warm start reads no rows, so it needs their names to look again."""
        name = digest_of([self._key_of_files, ascii(self._options), convert_key(self._options)])
        return self._memo.with_name(f"{name}.roots")

    def _moved_roots(self) -> list[tuple[int, str]]:
        """The files whose images would now be found in another folder, say one that has been unpacked since."""
        try:
            searches = json.loads(self._roots_memo.read_bytes())
        except (OSError, ValueError):
            return []
        moved = []
        for number, names, before in searches:
            file = self.files[number]
            folder = self.image_root or paths.parent(file)
            if (root := find_root(file, folder, bool(self.image_root), names).removeprefix(folder)) != before:
                moved.append((number, root))
        return moved

    def _remember_roots(self, planner: Planner) -> None:
        if planner.roots and not self._roots_memo.exists():
            numbers = {file: number for number, file in enumerate(self.files)}
            with contextlib.suppress(OSError):
                self._roots_memo.parent.mkdir(parents=True, exist_ok=True)
                with atomic_file(self._roots_memo) as memo:
                    memo.write(json.dumps([(numbers[file], *rest) for file, *rest in planner.roots.values()]).encode())

    def _name_in_keys(self, file: str) -> str:
        # Under an `image_root`, a store knows the images of a tar or a pair by their whole path.
        return file if self.image_root and (self._beside or is_tar(file)) else paths.name(file)

    def shards(self, shard_bytes: int = Sizes().least) -> Iterator[SourceShard]:
        with self._unchanged(list(self._stamps)):
            yield from gathered(self._keyed_pieces(Sizes.growing_from(shard_bytes)), shard_bytes)

    def _keyed_pieces(self, sizes: Sizes) -> Iterator[tuple[str, Shard]]:
        planner = Planner(self._options)
        for file in self.files:
            name, beside, size = self._name_in_keys(file), self._beside.get(file, ()), self._stamps[file][0]
            if planner.has_rows and len(self.files) > _MANY_FILES and size <= _SMALL_BYTES:
                contents = [self._digests[each] for each in (file, *beside[1:])]
                root = planner.roots.get(paths.parent(file), ())[2:]
                key = xxhash.xxh3_128_hexdigest(
                    ascii((READING_VERSION, name, [*map(paths.name, beside)], contents, root)).encode()
                )
                work = size + _BYTES_FOR_AN_IMAGE * bool(beside)
                yield key, Shard(file, _UNOPENED, 0, size, 1, work)
                continue
            for piece in planner.shards_of(file, beside, sizes):
                yield piece_key(piece, name, self.image_root or paths.parent(file)), piece
        planner.finish()
        self._remember_roots(planner)

    def read(self, shard: SourceShard) -> Iterator[Row | RowError]:
        files = shard.files
        with self._unchanged([*files, *(facts for file in files for facts in self._beside.get(file, ())[1:])]):
            for is_unopened, run in itertools.groupby(shard.pieces, lambda piece: piece.container == _UNOPENED):
                pieces = list(run)
                yield from self._read_unopened(pieces) if is_unopened else _rows(pieces)

    def _read_unopened(self, pieces: list[Shard]) -> Iterator[Row | RowError]:
        planner = Planner(self._options)
        planner.has_rows = True  # An earlier file had.
        if not self._beside and (rows := read_together(pieces, self._options, planner)):
            yield from rows
            return
        for file in (piece.file for piece in pieces):
            yield from _rows(planner.shards_of(file, self._beside.get(file, ()), Sizes(keeps_text=True)))
        planner.finish()

    def _unchanged(self, files: list[str]) -> contextlib.AbstractContextManager[None]:
        return unchanged({file: self._stamps[file] for file in files})


def _rows(pieces: Iterable[Shard]) -> Iterator[Row | RowError]:
    return itertools.chain.from_iterable(rows_in(piece, records_in(piece)) for piece in pieces)
