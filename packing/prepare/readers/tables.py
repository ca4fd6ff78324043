"""The rows of CSV and TSV files.

The standard library's reader cannot say where a row starts in the file, nor go back after a stray quote has swallowed
the rows below it. Both take little with regular expressions, which also know the table's width.
"""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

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
        advice += (
            ", or if each line is one cell, set `delimiter: tab`" if width == 1 and table.delimiter != "\t" else ""
        )
        raise ValueError(f"the row has {len(cells)} cell(s) but the table has {width} column(s){advice}")
    values = tuple(decoded(cell, encoding) for cell in cells[:width])
    if table.has_header and width > 1 and tuple(map(str.strip, values)) == table.names:
        return None
    return dict(zip(table.names, values, strict=True))
