"""Rows from files, here or behind URLs."""

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

import xxhash

from packing.core import paths
from packing.core.cache import remember
from packing.core.digests import digest_of
from packing.core.stamps import data_digests, stamps_of, unchanged
from packing.media.files import find_root
from packing.prepare.formats.options import convert_key
from packing.prepare.formats.recognise import rows_of
from packing.prepare.readers.file_formats import Planner, cut_file, records_in, rows_in
from packing.prepare.readers.file_names import format_of_name, stem_and_ending
from packing.prepare.readers.finding import FoundFiles
from packing.prepare.readers.json_files import plain_objects
from packing.prepare.readers.options import ReadOptions
from packing.prepare.readers.source import READING_VERSION, Records, RowSource, Shard, Sizes, SourceShard, piece_key
from packing.prepare.readers.webdataset import is_tar
from packing.prepare.rows import Row, RowError

# Among many files, a small one is not opened for planning. The worker that reads it also finds its format.
_MANY_FILES, _SMALL_BYTES, _UNOPENED = 32, 32 << 10, "unopened"
_FILES_A_SHARD = 256  # On average, where they are tiny.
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
            searches = [(numbers[file], *rest) for file, *rest in planner.roots.values()]
            remember(self._roots_memo, json.dumps(searches).encode())

    def _name_in_keys(self, file: str) -> str:
        # Under an `image_root`, a store knows the images of a tar or a pair by their whole path.
        return file if self.image_root and (self._beside or is_tar(file)) else paths.name(file)

    def shards(self, shard_bytes: int = Sizes().least) -> Iterator[SourceShard]:
        with self._unchanged(list(self._stamps)):
            yield from _gathered(self._keyed_pieces(Sizes.growing_from(shard_bytes)), shard_bytes)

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

    def _read_unopened(self, pieces: list[Shard]) -> Iterable[Row | RowError]:
        planner = Planner(self._options)
        planner.has_rows = True  # An earlier file had.
        together = None if self._beside else _read_together(pieces, self._options, planner)
        return together or self._rows_of([piece.file for piece in pieces], planner)

    def rows(self) -> Iterator[Row | RowError]:
        """All of them, read in this process. The first comes at once, as nothing is keyed."""
        return self._rows_of(self.files, Planner(self._options))

    def _rows_of(self, files: list[str], planner: Planner) -> Iterator[Row | RowError]:
        for file in files:
            yield from _rows(planner.shards_of(file, self._beside.get(file, ()), Sizes(keeps_text=True)))
        planner.finish()

    def records(self) -> Iterator[tuple[str, Records]]:
        for file in self.files:
            for piece in cut_file(file, self._beside.get(file, ()), self._options, Sizes(keeps_text=True), raw=True):
                yield file, records_in(piece)

    def _unchanged(self, files: list[str]) -> contextlib.AbstractContextManager[None]:
        return unchanged({file: self._stamps[file] for file in files})


def _rows(pieces: Iterable[Shard]) -> Iterator[Row | RowError]:
    return itertools.chain.from_iterable(rows_in(piece, records_in(piece)) for piece in pieces)


def _read_together(pieces: list[Shard], options: ReadOptions, planner: Planner) -> list[Row] | None:
    """Small JSON files as if they were one. None unless that surely gives the rows that they give one by one."""
    if options.convert or options.encoding or options.format not in (None, "json", "jsonl"):
        return None
    places, records = [], []
    for piece in pieces:
        data = paths.read_range(piece.file, 0, piece.stop) if format_of_name(piece.file) == "json" else b""
        if not (objects := plain_objects(data)):
            return None
        places += [(piece.file, line) for line, _ in objects]
        records += [record for _, record in objects]
    if len(set(map(tuple, records))) > 1:
        return None
    file, numbered = pieces[0].file, list(enumerate(records))  # Only `convert` changes a record, so these serve twice.
    row_format = planner.row_format(file, numbered[:1], paths.parent(file))
    if row_format.has_media or row_format.classes:  # These depend on each file's folder, or its own first records.
        return None
    rows = []
    for place, row in zip(places, rows_of(file, row_format, numbered), strict=True):
        if isinstance(row, RowError) or row.refusals or row.notes or row.items:
            return None
        rows.append(Row(*place, row.fields))
    return rows


def _gathered(keyed: Iterable[tuple[str, Shard]], size: int) -> Iterator[SourceShard]:
    """Joins the pieces that are whole small files. Their keys say where a shard ends, so a new file changes one."""
    keys: list[str] = []
    pieces: list[Shard] = []
    total = 0

    def taken() -> SourceShard:
        nonlocal keys, pieces, total
        shard = SourceShard(xxhash.xxh3_128_hexdigest("".join(keys).encode()), tuple(pieces))
        keys, pieces, total = [], [], 0
        return shard

    for key, piece in keyed:
        if pieces and (piece.size >= size // 2 or piece.file == pieces[-1].file):
            yield taken()
        keys.append(key)
        pieces.append(piece)
        total += piece.size
        share = max(piece.size / size, 1 / _FILES_A_SHARD)
        if share >= 0.5 or int(key[:8], 16) < share * 16**8 or total >= 4 * size or len(keys) >= 4 * _FILES_A_SHARD:
            yield taken()
    if pieces:
        yield taken()
