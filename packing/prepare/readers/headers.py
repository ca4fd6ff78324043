"""Finds a delimited file's delimiter and header from its first rows."""

import re
import warnings

from packing.core.checks import nearest, shown
from packing.prepare.formats.columns import KNOWN_NAMES, find_column, match_columns, plain
from packing.prepare.formats.images import IMAGE_NAME
from packing.prepare.formats.readings import unknown_columns
from packing.prepare.readers.delimiters import NO_DELIMITER, Line, Sample, find_header, sample_of
from packing.prepare.readers.options import ReadOptions
from packing.prepare.readers.shard import Table
from packing.prepare.readers.streams import decoded
from packing.prepare.readers.tables import MAX_COLUMNS
from packing.prepare.readers.window import Window
from packing.prepare.rows import RowError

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
