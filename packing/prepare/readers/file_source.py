"""Rows from files, here or behind URLs."""

import contextlib
import itertools
import json
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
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
from packing.prepare.readers.source import (
    READING_VERSION,
    Records,
    RowSource,
    Section,
    Shard,
    Sizes,
    SourceShard,
    piece_key,
)
from packing.prepare.readers.webdataset import is_tar
from packing.prepare.rows import Row, RowError

_MANY_FILES = 32  # Among more, small ones share a shard. The worker that reads it also finds their formats.
_FILES_A_RUN = 256  # On average, where they are tiny.
_BYTES_FOR_AN_ITEM = 4096  # A shard's size stands for its work.
_UNOPENED = "unopened"


class FileSource(RowSource):
    def __init__(self, found: FoundFiles, options: ReadOptions, cache: Path) -> None:
        self.files, self.warnings, self.name = found.files, found.warnings, paths.name(found.files[0])
        self.image_root = options.image_root and paths.absolute(options.image_root)
        self._options, self._beside, self._memos = options, found.beside, cache / "digests"
        self._facts = {facts: None for _, *more in found.beside.values() for facts in more}  # JSON beside a caption.
        watched = [*self.files, *self._facts]
        self._stamps = dict(zip(watched, stamps_of(watched), strict=True))
        self._digests: dict[str, str] = {}

    def sections(self) -> list[Section]:
        return self._sections

    @cached_property
    def _sections(self) -> list[Section]:
        runs = _runs({file: self._work(file) for file in self.files}) if len(self.files) > _MANY_FILES else None
        opened = (self._with_facts(run) for run in runs or ([file] for file in self.files))
        return [Section(files, sum(self._stamps[file][0] for file in files)) for files in opened]

    def _work(self, file: str) -> int:
        return self._stamps[file][0] + _BYTES_FOR_AN_ITEM * (file in self._beside)

    def _with_facts(self, files: Iterable[str]) -> tuple[str, ...]:
        return tuple(each for file in files for each in (file, *self._beside.get(file, ())[1:]))

    def digests(self, section: Section) -> dict[str, str]:
        if any(file not in self._digests for file in section.files):
            stamps = {file: self._stamps[file] for file in section.files}
            self.adopt(data_digests(stamps, self._memos / f"{digest_of(section.files[0])}.json"))
        return {file: self._digests[file] for file in section.files}

    def adopt(self, digests: dict[str, str]) -> None:
        self._digests |= digests

    def file_digests(self) -> str:
        for section in self._sections:
            self.digests(section)
        return "".join(self._digests[file] for file in self._stamps)

    def identity(self) -> str:
        return self._identity

    @cached_property
    def _identity(self) -> str:
        # A file's ending has a say in how it is read; the rest of its name has none.
        return digest_of([self.file_digests(), [stem_and_ending(file)[1] for file in self.files]])

    def key(self) -> str:
        # A store finds an image by the name of the tar that holds it, or by the name that it has beside its caption.
        named = [each for file in self.files for each in self._beside.get(file, (file,) if is_tar(file) else ())]
        moved = [(number, roots) for number, each in enumerate(self._sections) if (roots := self._moved_roots(each))]
        return digest_of([super().key(), list(map(self._name_in_keys, named)), moved])

    def section_key(self, section: Section) -> str:
        return digest_of([self._content_key(section), self._moved_roots(section)])[:32]

    def _content_key(self, section: Section) -> str:
        names = [self._name_in_keys(each) for file in section.files for each in (file, *self._beside.get(file, ()))]
        return digest_of([READING_VERSION, names, list(self.digests(section).values())])

    def _name_in_keys(self, file: str) -> str:
        # Under an `image_root`, a store knows the images of a tar or a pair by their whole path.
        return file if self.image_root and (self._beside or is_tar(file)) else paths.name(file)

    def _roots_memo(self, section: Section) -> Path:
        """Where the first build found media. A warm start reads no rows, so it needs their names to look again."""
        name = digest_of([self._content_key(section), ascii(self._options), convert_key(self._options)])
        return self._memos / f"{name}.roots"

    def _moved_roots(self, section: Section) -> list[tuple[int, str]]:
        """The files whose media would now be found in another folder, say one that has been unpacked since."""
        try:
            searches = json.loads(self._roots_memo(section).read_bytes())
        except (OSError, ValueError):
            return []
        moved = []
        for number, names, before in searches:
            file = section.files[number]
            folder = self.image_root or paths.parent(file)
            if (root := find_root(file, folder, bool(self.image_root), names).removeprefix(folder)) != before:
                moved.append((number, root))
        return moved

    def _remember_roots(self, section: Section, planner: Planner) -> None:
        found = [
            each for each in planner.roots.values() if each[0] not in self._beside and format_of_name(each[0]) != "tar"
        ]
        if found and not (memo := self._roots_memo(section)).exists():
            remember(memo, json.dumps([(section.files.index(file), *rest) for file, *rest in found]).encode())

    def cut(self, section: Section, shard_bytes: int = Sizes().least) -> list[SourceShard]:
        files = [file for file in section.files if file not in self._facts]
        if len(files) > 1:
            pieces = (Shard(file, _UNOPENED, 0, self._stamps[file][0], 1, self._work(file)) for file in files)
            return [SourceShard(self.section_key(section), tuple(pieces))]
        planner, name = Planner(self._options), self._name_in_keys(files[0])
        with self._unchanged(section.files):
            cut = list(self._pieces(files, planner, Sizes.growing_from(shard_bytes)))
        self._remember_roots(section, planner)
        return [SourceShard(piece_key(each, name, self.image_root or paths.parent(each.file)), (each,)) for each in cut]

    def _pieces(self, files: Sequence[str], planner: Planner, sizes: Sizes) -> Iterator[Shard]:
        empty = []
        for file in files:
            piece = None
            for piece in planner.shards_of(file, self._beside.get(file, ()), sizes):
                yield piece
            if piece is None:
                empty.append(file)
        if len(empty) == len(self.files):
            raise ValueError(f"{', '.join(empty[:3])} has no rows.")
        if empty:
            warnings.warn(f"{len(empty):,} file(s) have no rows: {', '.join(empty[:3])}.", stacklevel=2)

    def read(self, shard: SourceShard) -> Iterator[Row | RowError]:
        section, planner = Section(self._with_facts(shard.files)), Planner(self._options)
        with self._unchanged(section.files):
            if shard.pieces[0].container != _UNOPENED:
                yield from _rows(shard.pieces)
            elif not self._beside and (rows := _read_together(shard.pieces, self._options, planner)):
                yield from rows
            else:
                yield from _rows(self._pieces(shard.files, planner, Sizes(keeps_text=True)))
                self._remember_roots(section, planner)

    def rows(self) -> Iterator[Row | RowError]:
        """All of them, read in this process. The first comes at once, as nothing is keyed."""
        return _rows(self._pieces(self.files, Planner(self._options), Sizes(keeps_text=True)))

    def records(self) -> Iterator[tuple[str, Records]]:
        for file in self.files:
            for piece in cut_file(file, self._beside.get(file, ()), self._options, Sizes(keeps_text=True), raw=True):
                yield file, records_in(piece)

    def _unchanged(self, files: Iterable[str]) -> contextlib.AbstractContextManager[None]:
        return unchanged({file: self._stamps[file] for file in files})


def _runs(sizes: dict[str, int]) -> list[list[str]]:
    """Small files together and each other one alone. The names say where a run ends, so a new file changes one."""
    goal, folder = Sizes().least, os.path.commonprefix(list(sizes)).rfind("/") + 1  # noqa: RUF071
    runs: list[list[str]] = [[]]
    total = 0
    for file, size in sizes.items():
        if size >= goal // 2:
            runs.append([])
        runs[-1].append(file)
        total += size
        is_last = xxhash.xxh3_64_intdigest(os.fsencode(file[folder:])) < max(size / goal, 1 / _FILES_A_RUN) * 2**64
        if is_last or size >= goal // 2 or total >= 4 * goal or len(runs[-1]) >= 4 * _FILES_A_RUN:
            runs.append([])
            total = 0
    return [run for run in runs if run]


def _rows(pieces: Iterable[Shard]) -> Iterator[Row | RowError]:
    return itertools.chain.from_iterable(rows_in(piece, records_in(piece)) for piece in pieces)


def _read_together(pieces: Sequence[Shard], options: ReadOptions, planner: Planner) -> list[Row] | None:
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
