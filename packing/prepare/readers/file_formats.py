"""Cuts files into shards, settles the format of their rows, and reads them."""

import itertools
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from packing.core import paths
from packing.core import paths as places
from packing.core.checks import check_whole
from packing.media.image_files import checked_root, find_root
from packing.prepare.formats.columns import plain
from packing.prepare.formats.recognise import as_record
from packing.prepare.formats.records import NO_ROWS, images_of, rows_of, survey_records
from packing.prepare.formats.shapes import RowFormat
from packing.prepare.readers import arrow_files, json_files, tables, text_files, webdataset
from packing.prepare.readers.file_names import format_of_name
from packing.prepare.readers.finding import FoundFiles, PathLike
from packing.prepare.readers.options import ReadOptions
from packing.prepare.readers.source import MAX_ROW_BYTES, Records, Shard, Sizes
from packing.prepare.readers.streams import Window, as_utf8, blocks, decompressed, encoding_of
from packing.prepare.readers.tables import find_table, looks_like_table
from packing.prepare.rows import Row, RowError

_SURVEYED_ROWS = 100
_SMALLER_WITH_IMAGES = 8  # A row that names an image is short, and slow.
_READERS: dict[str, Callable[[Shard], Records]] = {
    "jsonl": json_files.read_lines,
    "json": json_files.read_values,
    "json_on_one_line": json_files.read_values,
    "table": tables.read_table,
    "lines": text_files.read_text,
    "paragraphs": text_files.read_text,
    "document": text_files.read_text,
    "oversize": text_files.read_oversize,
    "parquet": arrow_files.read_columnar,
    "arrow": arrow_files.read_columnar,
    "tar": webdataset.read_tar,
    "pair": webdataset.read_pair,
}
_BINARY = re.compile(
    rb"(?s)(?P<parquet>PAR1\x15)|(?P<arrow>ARROW1\0|\xff\xff\xff\xff)|(?P<tar>(?=.{0,256}\0).{257}ustar[\0 ])"
)
_NOT_DATA = {
    b"PK\x03\x04": "a zip archive or an Excel workbook; unpack it, or save the sheet as CSV. "
    "A zip of images can be the `image_root`",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV",
    b"%PDF-": "a PDF; extract its text first",
    b"\x89PNG": "an image; give the file that lists the images and their text",
    b"\xff\xd8\xff": "an image; give the file that lists the images and their text",
    b"version https://git-lfs": "a Git LFS pointer, not the data; run `git lfs pull`",
    b"MMIDIDX": "a Megatron index, which holds tokens and has no rows to read",
}
_STARTS_AS_JSON = re.compile(rb'\s*+(?:\[\s*+)?\{\s*+"[^"\n]*+"\s*+:')


def plan_shards(
    files: Sequence[PathLike], options: ReadOptions | None = None, *, shard_bytes: int = 4 << 20
) -> Iterator[Shard]:
    """Shards of about `shard_bytes`, in the order of their rows. They depend on the content and the options alone."""
    size = check_whole("shard_bytes", shard_bytes, high=MAX_ROW_BYTES)
    planner = Planner(options or ReadOptions())
    for file in files:
        yield from planner.shards_of(places.absolute(file), (), Sizes(size, size))
    planner.finish()


def read_shard(shard: Shard) -> Iterator[Row | RowError]:
    """Each row in order. A broken one is yielded as its error, so that the caller may stop or go on."""
    return (row for row in rows_in(shard, records_in(shard)) if isinstance(row, RowError) or NO_ROWS not in row.fields)


def read_rows(paths: PathLike | Sequence[PathLike], options: ReadOptions | None = None) -> Iterator[Row | RowError]:
    """Finds, plans and reads in this process."""
    found = FoundFiles(paths)
    for message in found.warnings:
        warnings.warn(message, stacklevel=2)
    planner = Planner(options or ReadOptions())
    for file in found.files:
        for shard in planner.shards_of(file, found.beside.get(file, ()), Sizes(keeps_text=True)):
            yield from read_shard(shard)
    planner.finish()


def records_in(shard: Shard) -> Records:
    return _READERS[shard.container](shard)


def rows_in(shard: Shard, records: Records) -> Iterator[Row | RowError]:
    if shard.labels:
        return arrow_files.with_label_names(shard, records)
    return rows_of(shard.file, shard.row_format, records)


class Planner:
    """Cuts a source's files into shards, and gives each file the row format that its first records show."""

    def __init__(self, options: ReadOptions, read: Callable[[Shard], Records] = records_in) -> None:
        self._options, self._read = options, read
        self._root = options.image_root and checked_root(options.image_root)
        self._has_short_rows = False  # Whether the last file's first shard held all the records that are looked at.
        self._empty: list[str] = []
        self.has_rows = False
        self.roots: dict[str, tuple[str, list[str], str]] = {}  # By folder: its first file, images, and their root.

    def shards_of(self, file: str, beside: tuple[str, ...], sizes: Sizes) -> Iterator[Shard]:
        shards = self.formatted(cut_file(file, beside, self._options, sizes), places.parent(file))
        if (first := next(shards, None)) is None:
            self._empty.append(file)
            return
        self.has_rows, row_format = True, first.row_format
        if row_format.has_images and self._has_short_rows and sizes.least < sizes.most:
            smaller = Sizes(sizes.least // _SMALLER_WITH_IMAGES or 1, sizes.most // _SMALLER_WITH_IMAGES or 1)
            again = cut_file(file, beside, self._options, smaller)
            shards = (replace(shard, row_format=row_format) for shard in again)
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # They have been given.
                first = next(shards)
        yield first
        yield from shards

    def finish(self) -> None:
        names = ", ".join(self._empty[:3])
        if not self.has_rows:
            raise ValueError(f"{names or 'The source'} has no rows.")
        if self._empty:
            warnings.warn(f"{len(self._empty):,} file(s) have no rows: {names}.", stacklevel=2)

    def formatted(self, shards: Iterator[Shard], folder: str) -> Iterator[Shard]:
        """The shards of one file, or none if it has no rows. Its images are looked for in `folder`."""
        taken, records, broken = self._first_records(shards)
        if not records and not broken:
            return
        if not records and len(broken) >= _SURVEYED_ROWS:
            raise broken[0]  # The file's fault, which skipping its rows one by one would hide.
        self._has_short_rows = len(taken) == 1 and len(records) + len(broken) == _SURVEYED_ROWS
        row_format = self.row_format(taken[0].file, records, folder)
        for shard in itertools.chain(taken, shards):
            yield replace(shard, row_format=row_format)

    def row_format(self, file: str, records: list[tuple[int, Any]], folder: str) -> RowFormat:
        def root_of(names: list[str]) -> str:
            root = find_root(file, self._root or folder, bool(self._root), names)
            if names:
                self.roots.setdefault(folder, (file, names, root.removeprefix(self._root or folder)))
            return root

        return survey_records(file, records, self._options, root_of)

    def _first_records(self, shards: Iterable[Shard]) -> tuple[list[Shard], list[tuple[int, Any]], list[RowError]]:
        taken: list[Shard] = []
        records: list[tuple[int, Any]] = []
        broken: list[RowError] = []
        for shard in shards:
            taken.append(shard)
            for record in self._read(shard):
                if isinstance(record, RowError):
                    broken.append(record)
                else:
                    try:
                        records.append(record if self._options.convert else (record[0], as_record(record[1])))
                    except ValueError as error:
                        broken.append(RowError(shard.file, record[0], str(error)))
                if len(records) + len(broken) == _SURVEYED_ROWS:
                    return taken, records, broken
        return taken, records, broken


def cut_file(file: str, beside: tuple[str, ...], options: ReadOptions, sizes: Sizes) -> Iterator[Shard]:
    with decompressed(file) as (stream, compression):
        chunks = blocks(stream)
        head = next(chunks, b"")
        if beside and webdataset.is_half_of_a_pair(file, head):
            yield webdataset.plan_pair(file, beside, options.encoding)
            return
        if not head:
            return
        for start, what in _NOT_DATA.items():
            if head.startswith(start):
                raise ValueError(f"{file} is {what}.")
        binary = _BINARY.match(head)
        found = binary.lastgroup if binary else format_of_name(file)
        kind = found if found == "tar" and (binary or not options.format) else options.format or found
        if kind == "tar":
            stream.seek(0)
            yield from webdataset.plan_tar(file, stream, sizes, options.encoding, seekable=compression is None)
        elif kind in ("parquet", "arrow"):
            if compression:
                raise ValueError(f"{file} is {kind.title()} inside {compression}, where it cannot be read; unpack it.")
            yield from arrow_files.plan_columnar(file, kind, sizes)
        else:
            encoding = encoding_of(file, head, options.encoding)
            text = as_utf8(itertools.chain([head], chunks), encoding)
            window = Window(file, encoding, text, sizes, seekable=compression is None and encoding == "utf-8")
            kind = options.format or _by_content(window, kind, options)
            yield from _cut_text(window, kind, options)


def _cut_text(window: Window, kind: str, options: ReadOptions) -> Iterator[Shard]:
    if kind in ("json", "jsonl"):
        return json_files.plan_json(window, may_unwrap="messages" not in (options.columns or {}))
    if kind == "lines":
        return text_files.plan_lines(window, kind)
    if kind == "paragraphs":
        return text_files.plan_paragraphs(window)
    if kind == "document":
        return text_files.plan_document(window)
    table = find_table(window, options, "," if kind == "csv" else "\t")
    return tables.plan_table(window, table) if table else iter(())


def _by_content(window: Window, named: str | None, options: ReadOptions) -> str:
    """The format of a text file, whose name may be wrong or say nothing."""
    if _STARTS_AS_JSON.match(window.data):
        return "json"
    if named in ("json", "csv", "tsv"):
        return named
    if options.columns or options.delimiter or options.header is not None or looks_like_table(window):
        return "tsv"
    if named == "lines":
        return named
    raise ValueError(
        f"{window.file}: neither its name nor its content shows its format. Set `format` to json, csv or tsv, "
        "or for plain text to lines, paragraphs or document. A Megatron .bin file needs its .idx beside it."
    )


def read_together(pieces: Sequence[Shard], options: ReadOptions, planner: Planner) -> list[Row] | None:
    """The rows that the files give one by one, or None where that is not certain or a row is broken."""
    if options.convert or options.encoding or options.format not in (None, "json", "jsonl"):
        return None
    places: list[tuple[str, int]] = []
    texts: list[bytes] = []
    for piece in pieces:
        data = paths.read_range(piece.file, 0, piece.stop) if format_of_name(piece.file) == "json" else b""
        if not (objects := json_files.plain_objects(data)):
            return None
        places += [(piece.file, line) for line, _ in objects]
        texts += [text for _, text in objects]
    try:
        records = json_files.parsed_together(texts)
    except ValueError:
        return None
    if len(set(map(tuple, records))) > 1 or any(plain(key).startswith("image") for key in records[0]):
        return None
    file, numbered = pieces[0].file, list(enumerate(records))  # Only `convert` changes a record, so these serve twice.
    row_format = planner.row_format(file, numbered[:1], paths.parent(file))
    rows = [row for row in rows_of(file, row_format, numbered) if isinstance(row, Row) and not images_of(row.fields)]
    if len(rows) < len(records):  # Images start in each file's own folder.
        return None
    if row_format.classes or any("refusals" in row.fields or "notes" in row.fields for row in rows):
        return None  # These depend on each file's own first records.
    return [Row(*places[row.line], row.fields) for row in rows]
