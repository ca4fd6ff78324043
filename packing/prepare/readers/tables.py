"""The rows of CSV and TSV files.

The standard library's reader cannot say where a row starts in the file, nor go back after a stray quote has swallowed
the rows below it. Both take little with regular expressions, which also know the table's width.
"""

import functools
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from packing.core.checks import nearest, shown
from packing.media.in_rows import IMAGE_NAME
from packing.prepare.formats.column_choice import unknown_columns
from packing.prepare.formats.columns import KNOWN_NAMES, find_column, match_columns, plain
from packing.prepare.readers.options import ReadOptions
from packing.prepare.readers.source import MAX_ROW_BYTES, TOO_LARGE, Records, Shard, Table
from packing.prepare.readers.streams import BOM, LINE_END, Window, decoded, shard_bytes
from packing.prepare.rows import RowError

MAX_COLUMNS = 1024
_START = rb"(?>%b|)" % BOM  # Planning sees the marks inside a file, which reading removes.
_END = rb"(?:%b|\Z)" % LINE_END
_LINE = re.compile(rb"[^\r\n]*+" + _END)


class _Grammar(NamedTuple):
    cell: re.Pattern[bytes]  # With the delimiter before it.
    fitting: re.Pattern[bytes]  # A row of the table's width, or a blank one.
    any_width: re.Pattern[bytes]


@functools.lru_cache(maxsize=64)
def _grammar(delimiter: str, width: int, *, quotes: bool, padded: bool) -> _Grammar:
    mark = re.escape(delimiter.encode())
    pad = b" *+" if padded else b""
    bare = rb"[^%b\r\n]*+" % mark
    quoted = rb'"(?:[^"]++|"")*+"' + (b"" if delimiter == " " else b" *+")
    cell = rb'%b(?>%b|(?!")%b)' % (pad, quoted, bare) if quotes else pad + bare
    spare = rb'(?:%b *+(?:"")?)*+' % mark
    return _Grammar(
        re.compile(rb"%b(%b)" % (mark, cell)),
        re.compile(_START + rb"(?:%b(?:%b%b){%d}%b|[ \t%b]*+)%b" % (cell, mark, cell, width - 1, spare, mark, _END)),
        re.compile(_START + rb"%b(?:%b%b){0,%d}%b" % (cell, mark, cell, MAX_COLUMNS, _END)),
    )


def _grammar_of(table: Table, *, quotes: bool = True) -> _Grammar:
    quotes = quotes and table.quoting != "none"
    return _grammar(table.delimiter, max(len(table.names), 1), quotes=quotes, padded=table.padded)


def _next_row(data: bytes | bytearray, at: int, table: Table) -> tuple[int, bool | None]:
    """Where the row ends, and whether its quotes are quotes. None: they do not close, so one line is taken."""
    grammar = _grammar_of(table)
    if found := grammar.fitting.match(data, at):
        return found.end(), table.quoting != "none"
    if table.quoting == "loose" and (found := _grammar_of(table, quotes=False).fitting.match(data, at)):
        return found.end(), False
    if found := grammar.any_width.match(data, at):
        return found.end(), table.quoting != "none"
    found = _LINE.match(data, at)
    return found.end() if found else len(data), None


def _cells(row: bytes, table: Table, quotes: bool) -> list[bytes]:
    row, delimiter = row.rstrip(b"\r\n"), table.delimiter.encode()
    quotes = quotes and b'"' in row
    cells = _grammar_of(table).cell.findall(delimiter + row) if quotes else row.split(delimiter)
    if table.padded:
        cells = [cell.lstrip(b" ") for cell in cells]
    if quotes:
        return [cell.rstrip(b" ")[1:-1].replace(b'""', b'"') if cell[:1] == b'"' else cell for cell in cells]
    return cells


def split_rows(data: bytes, table: Table) -> Iterator[tuple[int, int, list[bytes] | None]]:
    """The start, end and cells of each row. A row with broken quotes has no cells."""
    at = 0
    while at < len(data):
        end, quotes = _next_row(data, at, table)
        yield at, end, None if quotes is None else _cells(data[at:end], table, quotes)
        at = end


def plan_table(window: Window, table: Table) -> Iterator[Shard]:
    window.drop(table.start)
    at, fitting = 0, _grammar_of(table).fitting
    while window.has(at + 1):
        end = window.end_of(fitting, at) or _next_row(window.data, at, table)[0]
        if end - at > MAX_ROW_BYTES:
            raise RowError(window.file, window.line_at(at), f"{TOO_LARGE}; is a closing quote missing?")
        at = end
        if at >= window.goal or not window.has(at + 1):
            yield window.cut(at, "table", table)
            at = 0


def read_table(shard: Shard) -> Records:
    table = shard.table
    if table is None:
        return
    data, line = shard_bytes(shard), shard.line
    for start, end, cells in split_rows(data, table):
        try:
            if table.quoting == "loose":
                _check_one_row(data[start:end], table)
            if record := _record(cells, table, shard.encoding):
                yield line, record
        except ValueError as error:
            yield RowError(shard.file, line, str(error))
        line += data.count(b"\n", start, end)


def _check_one_row(row: bytes, table: Table) -> None:
    lines = row.splitlines()
    if len(lines) > 1 and len(table.names) > 1 and all(line.count(b"\t") == len(table.names) - 1 for line in lines):
        raise ValueError(
            f"this may be one row with a quoted cell, or {len(lines)} rows with stray quotes; "
            "set `format: tsv` if quotes enclose cells, or `format: plain_tsv` if they are ordinary characters"
        )


def _record(cells: list[bytes] | None, table: Table, encoding: str) -> dict[str, str] | None:
    """Nothing for a blank row, or for the header again where files were joined."""
    if cells is None:
        raise ValueError('a quoted cell does not end at its closing quote; inside quotes, write a quote as ""')
    if not any(map(bytes.strip, cells)):
        return None
    width = len(table.names)
    if len(cells) < width or any(map(bytes.strip, cells[width:])):
        advice = f"; quote any cell that holds {table.delimiter!r}" if len(cells) > width else ""
        raise ValueError(f"the row has {len(cells)} cell(s) but the table has {width} column(s){advice}")
    values = tuple(decoded(cell, encoding) for cell in cells[:width])
    if table.has_header and width > 1 and tuple(map(str.strip, values)) == table.names:
        return None
    return dict(zip(table.names, values, strict=True))


NO_DELIMITER = "\x1f"
_SAMPLE_ROWS = 50


class Line(NamedTuple):
    start: int
    end: int
    cells: list[str]


class Sample(NamedTuple):
    """The first rows that are not blank, under one delimiter."""

    delimiter: str
    rows: list[Line]
    width: int  # The commonest number of cells.
    agreement: float  # The share of rows that have it, or 0 when it is 1.


def sample_of(head: bytes, start: int, delimiter: str) -> Sample:
    table = Table(delimiter, (), padded=delimiter != " ")
    rows = []
    for begin, end, cells in split_rows(head[start:], table):
        if cells is None:
            cells = head[start + begin : start + end].split(delimiter.encode())
        texts = [cell.decode(errors="replace").strip() for cell in cells]
        if any(texts):
            rows.append(Line(start + begin, start + end, texts))
        if len(rows) == _SAMPLE_ROWS:
            break
    width, count = Counter(len(row.cells) for row in rows).most_common(1)[0] if rows else (1, 0)
    return Sample(delimiter, rows, width, count / len(rows) if width > 1 else 0)


def find_header(
    samples: Sequence[Sample], is_header: Callable[[list[str]], bool], reach: int
) -> tuple[Sample, int] | None:
    """The sample that shows a header among its first `reach` rows, and which row that is."""
    found = [
        (sample, index) for sample in samples for index, row in enumerate(sample.rows[:reach]) if is_header(row.cells)
    ]

    def doubt(candidate: tuple[Sample, int]) -> tuple[int, int]:
        # A title may be the word "Text"; the real header names more columns.
        sample, index = candidate
        return -sum(map(bool, sample.rows[index].cells)), index

    if not found:
        return None
    # Once one is found, a later row that happens to hold a known word is data.
    first = min(index for _, index in found)
    narrow = all(sum(map(bool, sample.rows[index].cells)) == 1 for sample, index in found if index == first)
    return min((each for each in found if each[1] == first or (narrow and each[0].agreement > 0.5)), key=doubt)


_DELIMITERS = ",\t;|"
_MAX_TITLE_ROWS = 20
_SEPARATOR_LINE = re.compile(rb'(?i)"?sep=([\t!-~])"?[ \t]*(?:\r\n?|\n)')  # Excel's way to name the delimiter.
_SENTENCE = re.compile(r"[.?!。？！]$|.{60}|\n")
_NAME_LIKE = re.compile(r"[^\W\d][\w.#/()-]{0,29}(?: [\w#/()-]{1,20}){0,2}")


def _is_header(cells: list[str], options: ReadOptions) -> bool:
    """Whether the cells are the names that the user gave, or those of a known format."""
    named = [column for column in (options.columns or {}).values() if isinstance(column, str)]
    try:
        if named:
            return any(find_column(column, cells) is not None for column in named)
        matches = match_columns([cell for cell in cells if len(cell) < 40], {}, options.task)
        # One known word among sentences is a row's answer.
        return any(len(match.columns) > 1 or not any(map(_SENTENCE.search, cells)) for match in matches)
    except ValueError:
        return True  # A known name twice, which matching the columns will report.


def _is_captions(sample: Sample) -> bool:
    return sample.width == 2 and sum(bool(IMAGE_NAME.fullmatch(row.cells[0])) for row in sample.rows) > (
        len(sample.rows) * 0.9
    )


def looks_like_table(window: Window) -> bool:
    """Whether a .txt file is really a table, as Flickr8k's captions and Excel's "Unicode text" are."""
    head = bytes(window.data[:65536])
    for sample in (sample_of(head, 0, delimiter) for delimiter in _DELIMITERS):
        first = sample.rows[0].cells if sample.agreement > 0.5 else []
        names = sum(plain(cell) in KNOWN_NAMES for cell in first)
        if _is_captions(sample) or (names > 1 and _is_header(first, ReadOptions())):
            return True
    return False


def find_table(window: Window, options: ReadOptions, usual: str) -> Table | None:
    """How the file is split, or None for a blank file. `usual` is the delimiter that the file's name suggests."""
    head = bytes(window.data)
    declared = _SEPARATOR_LINE.match(head)
    start = declared.end() if declared else 0
    if type(options.header) is int:
        start = sum(map(len, head.splitlines(keepends=True)[: options.header - 1]))
    delimiters = options.delimiter or (declared[1].decode() if declared else usual + _DELIMITERS)
    blank = len(head) - len(head[start:].lstrip())
    start = max(start, head.rfind(b"\n", 0, blank) + 1)
    samples = [sample_of(head, start, delimiter) for delimiter in dict.fromkeys(delimiters)]
    if not all(sample.rows for sample in samples):
        if window.has(len(head) + 1):
            raise ValueError(f"{window.file} has no row or header in its first MiB; remove what comes before them.")
        if type(options.header) is not int or not head.strip():
            return None
        raise ValueError(f"{window.file}: header is {options.header}, but the file has fewer lines.")

    reach = 1 if type(options.header) is int else _MAX_TITLE_ROWS
    found = None if options.header is False else find_header(samples, lambda cells: _is_header(cells, options), reach)
    sample, index = found or (_likeliest(window.file, samples), 0)
    if len(sample.rows[index].cells) > MAX_COLUMNS:
        raise ValueError(f"{window.file} has more than {MAX_COLUMNS:,} columns, which is the limit.")
    quoting = "loose" if sample.delimiter == "\t" and options.format != "tsv" else "strict"
    table = Table(sample.delimiter, (), "none" if options.format == "plain_tsv" else quoting, start=start)
    by_position = any(isinstance(column, int) for column in (options.columns or {}).values())
    if found or options.header or (options.convert and options.header is None and not by_position):
        _check_title(window, sample, index)
        if options.delimiter is None and _is_one_bare_column(sample, index):
            message = f"{window.file}: the header names one column, so each {sample.delimiter!r} below it is text."
            warnings.warn(message, stacklevel=2)
            table = table._replace(delimiter=NO_DELIMITER)
        return _with_header(window, table, sample.rows[index])
    return _without_header(window.file, table, sample, options)


def _likeliest(file: str, samples: list[Sample]) -> Sample:
    usual, best = samples[0], max(samples, key=lambda sample: sample.agreement)
    if best is usual or best.agreement < 0.9 or (usual.delimiter == "\t" and usual.agreement > 0.5):
        rivals = [each for each in samples[1:] if each.agreement >= max(usual.agreement, 0.9)]
        best = usual
        if usual.delimiter == "\t":
            return best
    else:
        rivals = [each for each in samples if each is not best and each.agreement == best.agreement]
    if rivals and best.delimiter != "\t":
        raise ValueError(
            f"{file}: both {best.delimiter!r} and {rivals[0].delimiter!r} split its rows evenly, and no known header "
            "decides; set `delimiter`."
        )
    return best


def _is_one_bare_column(sample: Sample, index: int) -> bool:
    """Whether commas are just text, as they are when a program that separates by semicolons saves one column."""
    header, *rows = (row.cells for row in sample.rows[index:])
    quoted = any(sample.delimiter in cell for cells in rows for cell in cells)
    return len(header) == 1 and len({len(cells) for cells in rows}) > 1 and not quoted


def _check_title(window: Window, sample: Sample, index: int) -> None:
    if not index:
        return
    header, above = sample.rows[index], sample.rows[index - 1]
    line = window.line_at(header.start)
    if above.end == header.start and sum(map(bool, above.cells)) >= max(sum(map(bool, header.cells)), 2):
        raise ValueError(
            f"{window.file}: line {line} looks like the header, but the line above it looks like a row. Set "
            f"`header: {line}` to leave out what is above, or `header: false` and `columns` by position to read it all."
        )
    warnings.warn(
        f"{window.file}: the header is on line {line}, so the {index} line(s) above it, from "
        f"{shown(sample.rows[0].cells[0])}, are left out.",
        stacklevel=2,
    )


def _with_header(window: Window, table: Table, header: Line) -> Table:
    raw = bytes(window.data[header.start : header.end])
    try:
        text = decoded(raw, window.encoding)
    except ValueError as error:
        raise RowError(window.file, window.line_at(header.start), str(error)) from None
    cells = list(header.cells)
    while not cells[-1]:
        cells.pop()
    names: list[str] = []
    for position, cell in enumerate(cells):
        name = cell or str(position)
        while name in names:
            name += " "  # Still the same name to the matching, which objects only if it needs the column.
        names.append(name)
    padded = table.delimiter != " " and text.count(table.delimiter + " ") >= max(len(names) - 1, 1)
    return table._replace(names=tuple(names), padded=padded, has_header=True, start=header.end)


def _without_header(file: str, table: Table, sample: Sample, options: ReadOptions) -> Table:
    rows = [row.cells for row in sample.rows]
    width = sample.width
    while width > 1 and not any(any(cells[width - 1 :]) for cells in rows):
        width -= 1
    numbered = table._replace(names=tuple(map(str, range(width))))
    chosen = [column for column in (options.columns or {}).values() if column is not None]
    if named := [column for column in chosen if isinstance(column, str)]:
        raise ValueError(
            f"{file}: no header has {shown(named[0])}; the first row is {shown(rows[0])}.{nearest(named[0], rows[0])} "
            "Without a header, give positions from 0, such as `columns: {prompt: 0, completion: 1}`."
        )
    if _is_captions(sample):
        if table.quoting == "loose" and "#" in rows[0][0]:  # Flickr8k's captions may start with a quote.
            numbered = numbered._replace(quoting="none")
        if not chosen and IMAGE_NAME.fullmatch(rows[0][0]):
            return numbered._replace(names=("image", "caption"))
    if options.header is None and sum(map(bool, rows[0])) == 1 < width:
        raise ValueError(
            f"{file}: the first row, {shown(rows[0])}, may be a title, and no known header follows it. "
            "Give the header's line, such as `header: 3`, or set `header: false` if every line is a row."
        )
    if options.header is None and _is_names(rows[0]):
        if not chosen:
            raise ValueError(
                f"{file}: {unknown_columns(rows[0], options.task)}. If that is a row, set `header: false`."
            )
        raise ValueError(f"{file}: {shown(rows[0])} may be a header or a row; set `header: true` or `header: false`.")
    if chosen:
        return numbered
    # Ids, labels and scores are short or unspaced, and must not pass for prompts.
    prose = sum(len(cells[0]) > 8 and (" " in cells[0] or not cells[0].isascii()) for cells in rows)
    if width > 2 or prose < len(rows) * 0.8 or len({cells[0] for cells in rows}) < len(rows) / 2:
        raise ValueError(
            f"{file} has no header that names its {width} column(s); the first row is {shown(rows[0])}. "
            "Give positions from 0, such as `columns: {prompt: 0, completion: 1}`."
        )
    names = ("text",) if width == 1 else ("prompt", "completion")
    setting = ", ".join(f"{name}: {position}" for position, name in enumerate(names))
    warnings.warn(
        f"{file} has no header, so it is read as `columns: {{{setting}}}`, from the row {shown(rows[0])} on.",
        stacklevel=2,
    )
    return table._replace(names=names)


def _is_names(cells: list[str]) -> bool:
    return all(_NAME_LIKE.fullmatch(cell) for cell in cells if cell)
