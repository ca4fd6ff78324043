"""Plans the shards of files, and reads them."""

import itertools
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from packing.core.checks import check_whole
from packing.prepare.formats.fields import Record
from packing.prepare.formats.recognise import Recogniser, as_record, unused_warning
from packing.prepare.formats.survey import survey
from packing.prepare.readers import columnar, json_files, tables, text_files
from packing.prepare.readers.headers import find_table, looks_like_table
from packing.prepare.readers.options import ReadOptions
from packing.prepare.readers.paths import PathLike, find_files, format_of_name
from packing.prepare.readers.shard import MAX_ROW_BYTES, Records, Shard
from packing.prepare.readers.streams import compression_of, encoding_of, raw_chunks
from packing.prepare.readers.window import Window
from packing.prepare.rows import Row, RowError

# Raise it whenever the same file and options come to give other rows or shards: stored tokens depend on it.
READER_VERSION = 1

_SURVEYED_ROWS = 100
_READERS: dict[str, Callable[[Shard], Records]] = {
    "jsonl": json_files.read_lines,
    "json": json_files.read_values,
    "json_on_one_line": json_files.read_values,
    "table": tables.read_table,
    "lines": text_files.read_text,
    "paragraphs": text_files.read_text,
    "document": text_files.read_text,
    "oversize": text_files.read_oversize,
    "parquet": columnar.read_columnar,
    "arrow": columnar.read_columnar,
}
_COLUMNAR = re.compile(rb"(?P<parquet>PAR1\x15)|(?P<arrow>ARROW1\0|\xff\xff\xff\xff)")
_NOT_DATA = {
    b"PK\x03\x04": "a zip archive or an Excel workbook; unpack it, or save the sheet as CSV",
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
    options = options or ReadOptions()
    size = check_whole("shard_bytes", shard_bytes, high=MAX_ROW_BYTES)
    empty: list[str] = []
    reported: set[str] = set()
    for file in (str(Path(each).absolute()) for each in files):
        shards = _cut(file, options, size)
        first, records, broken = _first_records(shards)
        if not records and not broken:
            empty.append(file)
            continue
        if not records and len(broken) >= _SURVEYED_ROWS:
            raise broken[0]  # The file's fault, which skipping its rows one by one would hide.
        row_format, unused = survey(
            file, records, columns=options.columns or {}, image_root=options.image_root, prompt=options.prompt
        )
        if not reported.issuperset(unused):
            warnings.warn(unused_warning(file, unused), stacklevel=2)
            reported.update(unused)
        for shard in itertools.chain(first, shards):
            yield replace(shard, row_format=row_format)
    if len(empty) == len(files):
        raise ValueError(f"{', '.join(empty[:3]) or 'The source'} has no rows.")
    if empty:
        warnings.warn(f"{len(empty):,} file(s) have no rows: {', '.join(empty[:3])}.", stacklevel=2)


def read_shard(shard: Shard) -> Iterator[Row | RowError]:
    """Each row in order. A broken one is yielded as its error, so that the caller may stop or go on."""
    file, recognise = shard.file, Recogniser(shard.file, shard.row_format)
    for record in _READERS[shard.container](shard):
        if isinstance(record, RowError):
            yield record
            continue
        line, value = record
        try:
            yield Row(file, line, recognise(as_record(value)))
        except ValueError as error:
            yield RowError(file, line, str(error))


def read_rows(paths: PathLike | Sequence[PathLike], options: ReadOptions | None = None) -> Iterator[Row | RowError]:
    """Finds, plans and reads in this process."""
    for shard in plan_shards(find_files(paths), options):
        yield from read_shard(shard)


def _first_records(shards: Iterator[Shard]) -> tuple[list[Shard], list[Record], list[RowError]]:
    taken: list[Shard] = []
    records: list[Record] = []
    broken: list[RowError] = []
    for shard in shards:
        taken.append(shard)
        for record in _READERS[shard.container](shard):
            if isinstance(record, RowError):
                broken.append(record)
            else:
                try:
                    records.append(as_record(record[1]))
                except ValueError as error:
                    broken.append(RowError(shard.file, record[0], str(error)))
            if len(records) + len(broken) == _SURVEYED_ROWS:
                return taken, records, broken
    return taken, records, broken


def _cut(file: str, options: ReadOptions, size: int) -> Iterator[Shard]:
    head = next(raw_chunks(file), b"")
    if not head:
        return iter(())
    for start, what in _NOT_DATA.items():
        if head.startswith(start):
            raise ValueError(f"{file} is {what}.")
    if head[257:263] in (b"ustar\0", b"ustar ") and b"\0" in head[:257]:
        raise ValueError(f"{file} is a tar archive; unpack it.")
    binary = _COLUMNAR.match(head)
    kind = options.format or (binary.lastgroup if binary else format_of_name(Path(file)))
    if kind in ("parquet", "arrow"):
        if compression := compression_of(file):
            raise ValueError(f"{file} is {kind.title()} inside {compression}, where it cannot be read; decompress it.")
        return columnar.plan_columnar(file, kind, size)

    window = Window(file, encoding_of(head, options.encoding))
    if options.format is None:
        kind = _by_content(window, kind, options)
    if kind in ("json", "jsonl"):
        return json_files.plan_json(window, size, may_unwrap="messages" not in (options.columns or {}))
    if kind == "lines":
        return text_files.plan_lines(window, kind, size)
    if kind == "paragraphs":
        return text_files.plan_paragraphs(window, size)
    if kind == "document":
        return text_files.plan_document(window)
    table = find_table(window, options, "," if kind == "csv" else "\t")
    return tables.plan_table(window, table, size) if table else iter(())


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
