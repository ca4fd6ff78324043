"""Tells which format a file has, cuts it into shards, and settles the format of their rows."""

import itertools
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from packing.core import paths
from packing.media.files import checked_root, find_root
from packing.media.kinds import kind_of_file
from packing.prepare.formats.columns import RowFormat
from packing.prepare.formats.recognise import as_record, rows_of
from packing.prepare.formats.survey import survey_records
from packing.prepare.readers import arrow_files, json_files, tables, text_files, webdataset
from packing.prepare.readers.file_names import format_of_name
from packing.prepare.readers.headers import find_table, looks_like_table
from packing.prepare.readers.options import ReadOptions
from packing.prepare.readers.source import Records, Shard, Sizes
from packing.prepare.readers.streams import Window, as_utf8, blocks, decompressed, encoding_of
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
    b"version https://git-lfs": "a Git LFS pointer, not the data; run `git lfs pull`",
    b"MMIDIDX": "a Megatron index, which holds tokens and has no rows to read",
}
_STARTS_AS_JSON = re.compile(rb'\s*+(?:\[\s*+)?\{\s*+"[^"\n]*+"\s*+:')


def cut_file(
    file: str, beside: tuple[str, ...], options: ReadOptions, sizes: Sizes, *, raw: bool = False
) -> Iterator[Shard]:
    """`raw`: the records are wanted as they are, so a table's header need have no name that we know."""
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
        if (medium := kind_of_file(file)) and not options.format:
            raise ValueError(f"{file} is {medium.noun}; give the file that lists such files with their text.")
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
            yield from _cut_text(window, kind, options, raw=raw or bool(options.convert))


def _cut_text(window: Window, kind: str, options: ReadOptions, *, raw: bool) -> Iterator[Shard]:
    if kind in ("json", "jsonl"):
        return json_files.plan_json(window, may_unwrap="messages" not in (options.columns or {}))
    if kind == "lines":
        return text_files.plan_lines(window, kind)
    if kind == "paragraphs":
        return text_files.plan_paragraphs(window)
    if kind == "document":
        return text_files.plan_document(window)
    table = find_table(window, options, "," if kind == "csv" else "\t", any_names=raw)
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
        self.roots: dict[str, tuple[str, list[str], str]] = {}  # By folder: its first file, images, and their root.

    def shards_of(self, file: str, beside: tuple[str, ...], sizes: Sizes) -> Iterator[Shard]:
        shards = self.formatted(cut_file(file, beside, self._options, sizes), paths.parent(file))
        if (first := next(shards, None)) is None:
            return
        row_format = first.row_format
        if row_format.has_media and self._has_short_rows and sizes.least < sizes.most:
            smaller = Sizes(sizes.least // _SMALLER_WITH_IMAGES or 1, sizes.most // _SMALLER_WITH_IMAGES or 1)
            again = cut_file(file, beside, self._options, smaller)
            shards = (replace(shard, row_format=row_format) for shard in again)
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # They have been given.
                first = next(shards)
        yield first
        yield from shards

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

    def row_format(self, file: str, records: Sequence[tuple[int, object]], folder: str) -> RowFormat:
        def root_of(names: list[str]) -> str:
            root = find_root(file, self._root or folder, bool(self._root), names)
            if names:
                self.roots.setdefault(folder, (file, names, root.removeprefix(self._root or folder)))
            return root

        return survey_records(file, records, self._options, root_of)

    def _first_records(self, shards: Iterable[Shard]) -> tuple[list[Shard], list[tuple[int, object]], list[RowError]]:
        taken: list[Shard] = []
        records: list[tuple[int, object]] = []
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
