"""Finds a table's delimiter and header. Whatever could be read in two ways is refused, with the key that settles it."""

import re
import warnings
from collections import Counter
from typing import NamedTuple

from packing.core.checks import nearest, shown
from packing.media.kinds import AUDIO, kind_of_file
from packing.prepare.formats.column_choice import unknown_columns
from packing.prepare.formats.columns import KNOWN_NAMES, find_column, match_columns, plain
from packing.prepare.formats.winners import has_a_winner
from packing.prepare.readers.options import ReadOptions
from packing.prepare.readers.source import Table
from packing.prepare.readers.streams import Window, decoded
from packing.prepare.readers.tables import MAX_COLUMNS, split_rows
from packing.prepare.rows import RowError

_DELIMITERS = ",\t;|"
_SAMPLE_ROWS, _MAX_TITLE_ROWS = 50, 20
_SEPARATOR_LINE = re.compile(rb'(?i)"?sep=([\t!-~])"?[ \t]*(?:\r\n?|\n)')  # Excel's way to name the delimiter.
_SENTENCE = re.compile(r"[.?!。？！]$|.{60}|\n")
_NAME_LIKE = re.compile(r"[^\W\d][\w.#/()-]{0,29}(?: [\w#/()-]{1,20}){0,2}")


class _Line(NamedTuple):
    start: int
    end: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


class _Sample(NamedTuple):
    """The first rows that are not blank, under one delimiter."""

    delimiter: str
    rows: list[_Line]
    width: int  # The commonest number of cells.
    agreement: float  # The share of rows that have it, or 0 when it is 1.

    @property
    def is_captions(self) -> bool:
        files = sum(bool(kind_of_file(row.cells[0])) for row in self.rows)
        return self.width == 2 and files > 0.9 * len(self.rows)


def _sample(head: bytes, start: int, delimiter: str) -> _Sample:
    rows = []
    for begin, end, cells in split_rows(head[start:], Table(delimiter, (), padded=delimiter != " ")):
        if cells is None:
            cells = head[start + begin : start + end].split(delimiter.encode())
        texts = [cell.decode(errors="replace").strip() for cell in cells]
        if any(texts):
            rows.append(_Line(start + begin, start + end, texts))
        if len(rows) == _SAMPLE_ROWS:
            break
    width, count = Counter(len(row.cells) for row in rows).most_common(1)[0] if rows else (1, 0)
    return _Sample(delimiter, rows, width, count / len(rows) if width > 1 else 0)


def looks_like_table(window: Window) -> bool:
    """Whether a .txt file is really a table, as Flickr8k's captions and Excel's "Unicode text" are."""
    head = bytes(window.data[:65536])
    for sample in (_sample(head, 0, delimiter) for delimiter in _DELIMITERS):
        first = sample.rows[0].cells if sample.agreement > 0.5 else []
        names = sum(plain(cell) in KNOWN_NAMES for cell in first)
        if sample.is_captions or (names > 1 and _is_header(first, ReadOptions())):
            return True
    return False


def find_table(window: Window, options: ReadOptions, usual: str, *, any_names: bool) -> Table | None:
    """How the file is split, or None for a blank file. `usual` is the delimiter that the file's name suggests.

    With `any_names`, the first row is the header even if we know none of its names.
    """
    if not (samples := _samples(window, options, usual)):
        return None
    found = None if options.header is False else _known_header(samples, options)
    sample, index = found or (_evenly_split(window.file, samples), 0)
    if len(sample.rows[index].cells) > MAX_COLUMNS:
        raise ValueError(f"{window.file} has more than {MAX_COLUMNS:,} columns, which is the limit.")
    quoting = "loose" if sample.delimiter == "\t" and options.format != "tsv" else "strict"
    table = Table(sample.delimiter, (), "none" if options.format == "plain_tsv" else quoting)
    by_position = any(isinstance(column, int) for column in (options.columns or {}).values())
    if found or options.header or (any_names and options.header is None and not by_position):
        if index:
            _check_title(window, sample.rows[:index], sample.rows[index])
        return _with_header(window, table, sample.rows[index])
    return _without_header(window.file, table._replace(start=sample.rows[0].start), sample, options)


def _samples(window: Window, options: ReadOptions, usual: str) -> list[_Sample]:
    """One for each delimiter that is in question."""
    head = bytes(window.data)
    declared = _SEPARATOR_LINE.match(head)
    start = declared.end() if declared else 0
    if type(options.header) is int:
        start = sum(map(len, head.splitlines(keepends=True)[: options.header - 1]))
    delimiters = options.delimiter or (declared[1].decode() if declared else usual + _DELIMITERS)
    samples = [_sample(head, start, delimiter) for delimiter in dict.fromkeys(delimiters)]
    if all(sample.rows for sample in samples):
        return samples
    if window.has(len(head) + 1):
        raise ValueError(f"{window.file} has no row or header in its first MiB; remove what comes before them.")
    if type(options.header) is int and head.strip():
        raise ValueError(f"{window.file}: header is {options.header}, but the file has fewer lines.")
    return []


def _is_header(cells: list[str], options: ReadOptions) -> bool:
    """Whether the cells are the names that the user gave, or those of a known format."""
    named = [column for column in (options.columns or {}).values() if isinstance(column, str)]
    try:
        if named:
            return any(find_column(column, cells) is not None for column in named)
        if has_a_winner(short := [cell for cell in cells if len(cell) < 40]):
            return True
        matches = match_columns(short, {}, options.task)
        # One known word among sentences is a row's answer.
        return any(len(match.columns) > 1 or not any(map(_SENTENCE.search, cells)) for match in matches)
    except ValueError:
        return True  # A known name twice, which matching the columns will report.


def _known_header(samples: list[_Sample], options: ReadOptions) -> tuple[_Sample, int] | None:
    """The sample that shows a header, and which of its rows that is."""

    def doubt(found: tuple[_Sample, int]) -> tuple[bool, int, int]:
        # A title may be the word "Text". The real header names more columns, and the rows below it have them.
        sample, index = found
        filled = sample.rows[index].filled
        return filled == 1 or (index > 0 and sample.agreement <= 0.5), index, -filled

    reach = 1 if type(options.header) is int else _MAX_TITLE_ROWS
    rows = [(sample, index) for sample in samples for index in range(min(reach, len(sample.rows)))]
    return min(((s, index) for s, index in rows if _is_header(s.rows[index].cells, options)), key=doubt, default=None)


def _evenly_split(file: str, samples: list[_Sample]) -> _Sample:
    usual = samples[0]
    even = [each for each in samples if each.agreement > 0.5 and (each is usual or each.agreement >= 0.9)]
    even = [each for each in even if each.delimiter == "\t"] or even  # Prose has no tabs.
    if len(even) > 1:
        raise ValueError(
            f"{file}: both {even[0].delimiter!r} and {even[1].delimiter!r} split its rows evenly, and no known header "
            "decides; set `delimiter`."
        )
    return even[0] if even else usual


def _check_title(window: Window, above: list[_Line], header: _Line) -> None:
    """Only lines that are too short to be rows are left out unasked."""
    line = window.line_at(header.start)
    if any(row.filled >= header.filled for row in above):
        raise ValueError(
            f"{window.file}: line {line} looks like the header, but what is above it may be a title or rows. Set "
            f"`header: {line}` to leave that out, or `header: false` and `columns` by position to read it all."
        )
    title = shown(above[0].cells[0])
    warnings.warn(f"{window.file}: the header is on line {line}, so the title {title} is left out.", stacklevel=2)


def _with_header(window: Window, table: Table, header: _Line) -> Table:
    try:
        text = decoded(bytes(window.data[header.start : header.end]), window.encoding)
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


def _without_header(file: str, table: Table, sample: _Sample, options: ReadOptions) -> Table:
    first, width = sample.rows[0].cells, sample.width
    while width > 1 and not any(any(row.cells[width - 1 :]) for row in sample.rows):
        width -= 1
    table = table._replace(names=tuple(map(str, range(width))))
    chosen = [column for column in (options.columns or {}).values() if column is not None]
    positions = (
        f"give positions from 0, such as `columns: {{{'prompt: 0, completion: 1' if width > 1 else 'text: 0'}}}`"
    )
    if named := [column for column in chosen if isinstance(column, str)]:
        raise ValueError(
            f"{file}: no header has {shown(named[0])}; the first row is {shown(first)}.{nearest(named[0], first)} "
            f"Without a header, {positions}."
        )
    if sample.is_captions:
        if table.quoting == "loose" and "#" in first[0]:  # Flickr8k's captions may start with a quote.
            table = table._replace(quoting="none")
        if not chosen and (kind := kind_of_file(first[0])):
            return table._replace(names=(kind.name, "text" if kind is AUDIO else "caption"))
    if options.header is False:
        return table
    if sample.rows[0].filled == 1 < width:
        raise ValueError(
            f"{file}: the first row, {shown(first)}, may be a title, and no known header follows it. "
            "Give the header's line, such as `header: 3`, or set `header: false` if every line is a row."
        )
    if all(_NAME_LIKE.fullmatch(cell) for cell in first if cell):
        if not chosen:
            raise ValueError(f"{file}: {unknown_columns(first, options.task)}. If that is a row, set `header: false`.")
        raise ValueError(f"{file}: {shown(first)} may be a header or a row; set `header: true` or `header: false`.")
    if not chosen:
        raise ValueError(
            f"{file} has no header that names its {width} column(s). Its first row is {shown(first)}; {positions}."
        )
    return table
