"""Files of lengths: a .npy array, a JSON list, one number a line, or a `length,count` histogram."""

import glob
import json
import re
import warnings
from collections.abc import Iterator
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from packing.core.checks import MAX_COUNT, check_counts, shown
from packing.core.machine import total_memory
from packing.plan import PEAK_BYTES_PER_DRAW
from packing.prepare.readers import ReadOptions
from packing.prepare.readers.file_formats import cut_file
from packing.prepare.readers.file_names import format_of_name
from packing.prepare.readers.source import Sizes
from packing.prepare.readers.streams import CHUNK_BYTES, shard_bytes, whole_text, with_newlines
from packing.prepare.readers.tables import NO_DELIMITER, Line, Sample, find_header, sample_of
from packing.report.text import counted

_NPY = b"\x93NUMPY"
_HEAD_BYTES, _MAX_TITLE_ROWS, _LONGEST_LINE = 1 << 16, 10, 1 << 16
_JSON_LIST = re.compile(rb"\s*\[\s*-?\d[\d.]*\s*[,\]]")
_DELIMITERS = "\t;|, "  # The likelier to be meant, the earlier.
_SPACES = re.compile("  +")
_NUMBER = re.compile(r"[-+]?\d[\d.,_'’\s]*(?:[eE][-+]?\d{1,3})?")
_PLAIN = re.compile(r"\+?\d+(?:\.\d*)?(?:[eE][-+]?\d+)?")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,_'’\s])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]0+)?")
_LENGTH = re.compile(r"(?:(?:seq|sequence|sample|token|input)s?)?(?:len|length|size)s?|(?:n|num)?tokens|tokencounts?")
_COUNT = re.compile(r"counts?|n|freq|frequency|occurrences|(?:n|num)?(?:samples|rows|sequences)")
_LABEL = re.compile(r"(?:sample|row)?(?:id|idx|index)?|unnamed0|notes?|comments?|remarks?|name|file|source")
_COMMENT = re.compile(r"\s*(?:```|#(?!N/A|[A-Z/0]+[!?]|#{4,}\s*(?:[,;]|$)))")  # Not a spreadsheet's #REF! or #####.
_MISSING = re.compile(r"(?i)[-+]?(?:nan|inf|infinity|n/?a|null|none)|#.*|")
_EMPTY_CELL = '""'  # How pandas writes a missing value in a single column.
_HOW = "give one whole number a line, or a histogram under the header `length,count`"


class _Columns(NamedTuple):
    delimiter: str
    first_line: int
    header: list[str]
    places: list[int]  # The length's, and the count's if there is one.


def holds_lengths(path: Path) -> bool:
    """False for a file of data. A file that is meant as lengths but is broken counts, so that its fault is named."""
    if _is_npy(path):
        return True
    head = _head(path)
    samples = _samples(head)
    if _JSON_LIST.match(head) or _header(samples[:-1]) or _roles(_single_cells(samples)) == ["length"]:
        return True
    numeric_at = {row.start for sample in samples for row in sample.rows if _is_numeric(row.cells)}
    numeric = [row.start in numeric_at for row in samples[-1].rows]
    body = numeric[numeric.index(True) :] if True in numeric[:_MAX_TITLE_ROWS] else []
    return bool(body) and sum(body) > len(body) / 2 and sum(body) >= len(numeric) / 4


def length_files_in(path: Path) -> list[Path]:
    """What a folder or a pattern covers, if that is all files of lengths. As data they would pass for text."""
    found = path.iterdir() if path.is_dir() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    files = sorted(file for file in found if not file.name.startswith(".") and file.suffix.lower() != ".md")
    readable = all(file.is_file() and (format_of_name(file.name) or file.suffix.lower() == ".npy") for file in files)
    return files if readable and all(map(holds_lengths, files)) else []


def read_lengths(path: Path) -> NDArray[np.int32]:
    if _is_npy(path):
        lengths = _read_npy(path)
    elif _JSON_LIST.match(head := _head(path)):
        lengths = _read_json(path)
    else:
        lengths = _read_table(path, _columns(path, head))
    if not len(lengths):
        raise ValueError(f"{path} holds no samples; {_HOW}.")
    return lengths


def _is_npy(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_NPY)) == _NPY or path.suffix.lower() == ".npy"


def _read_npy(path: Path) -> NDArray[np.int32]:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except OSError:
        raise
    except Exception as error:  # numpy has several kinds of error for a bad header.
        raise ValueError(
            f"{path} is not a whole .npy array of numbers ({error}); save it again with np.save."
        ) from None
    if sum(size > 1 for size in array.shape) > 1 or array.dtype.kind not in "iuf":
        raise ValueError(f"{path} holds {array.dtype} in the shape {array.shape}; save one flat array of lengths.")
    _check_size(path, array.size)
    return check_counts(str(path), np.asarray(array).reshape(-1))


def _read_json(path: Path) -> NDArray[np.int32]:
    try:
        values = json.loads(b"".join(whole_text(str(path))))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not one JSON list of numbers ({error}); {_HOW}.") from None
    return check_counts(str(path), values)


def _head(path: Path) -> bytes:
    """The first lines, tidied for telling their columns. Each keeps its number."""
    data = with_newlines(next(whole_text(str(path)), b""))
    whole_lines = data if len(data) <= _HEAD_BYTES else data[: data.rfind(b"\n", 0, _HEAD_BYTES) + 1 or _HEAD_BYTES]
    lines = whole_lines.decode(errors="replace").split("\n")
    return "\n".join("nan" if line == _EMPTY_CELL else _tidied(line) for line in lines).encode()


def _tidied(line: str) -> str:
    """Nothing is left of a blank line, nor of a comment unless it is the header as `np.savetxt` writes it."""
    if not line.strip(f'{_DELIMITERS}"\x1a\xa0'):
        return ""
    line = _SPACES.sub(" ", line.rstrip(_DELIMITERS).lstrip(" "))
    if _COMMENT.match(line):
        return line.lstrip("# ") if _header(_samples(line.lstrip("# ").encode())[:-1]) else ""
    return line


def _samples(head: bytes, start: int = 0) -> list[Sample]:
    """The last has each line as one cell."""
    return [sample_of(head, start, delimiter) for delimiter in _DELIMITERS + NO_DELIMITER]


def _single_cells(samples: list[Sample]) -> list[str]:
    return [row.cells[0] for row in samples[-1].rows]


def _is_numeric(cells: list[str]) -> bool:
    return all(_NUMBER.fullmatch(cell.strip("'")) for cell in cells if cell)


def _roles(header: list[str]) -> list[str]:
    names = [re.sub(r"\(.*\)|[\W_]", "", cell[:100].lower()) for cell in header]
    patterns = {"length": _LENGTH, "count": _COUNT, "label": _LABEL}
    return [next((role for role, known in patterns.items() if known.fullmatch(name)), "other") for name in names]


def _header(samples: list[Sample]) -> tuple[Sample, int] | None:
    """A row that names a column of lengths beside a count or a label. Between spaces, any other word makes it prose."""

    def is_header(cells: list[str], may_have_others: bool) -> bool:
        line = "".join(cells)
        roles = _roles(cells) if len(line) < 500 and line.isascii() and "{" not in line else []
        beside = roles.count("count") == 1 or set(roles) == {"length", "label"}
        return roles.count("length") == 1 and beside and (may_have_others or "other" not in roles)

    return find_header(samples[:-1], lambda cells: is_header(cells, True), _MAX_TITLE_ROWS) or find_header(
        samples[-1:], lambda cells: is_header(cells, False), _MAX_TITLE_ROWS
    )


def _starts_with_a_value(line: str) -> bool:
    line = line.strip(f"{_DELIMITERS}\"'")
    return bool(_NUMBER.match(line) or _MISSING.fullmatch(re.split(f"[{_DELIMITERS}]", line)[0]))


def _columns(path: Path, head: bytes) -> _Columns:
    def number(row: Line) -> int:
        return head.count(b"\n", 0, row.start) + 1

    samples = _samples(head)
    if found := _header(samples[:-1]):
        row = found[0].rows[found[1]]
        roles = _roles(row.cells)
        places = [roles.index(role) for role in ("length", "count") if role in roles]
        return _Columns(found[0].delimiter, number(row) + 1, row.cells, places)
    lines = samples[-1].rows
    for row in reversed(lines[:_MAX_TITLE_ROWS]):  # The last, since a title above it may read the same.
        if _roles(row.cells) == ["length"]:
            return _Columns(NO_DELIMITER, number(row) + 1, row.cells, [0])
    start = next(place for place, row in enumerate(lines) if _starts_with_a_value(row.cells[0]))
    above, first = lines[start - 1].cells if start else [], lines[start]
    *split, unsplit = _samples(head, first.start)
    table = next((sample for sample in split if sample.agreement > 0.5), None)
    if table is None:
        if start:
            title = f"{shown(above[0])} on line {number(lines[start - 1])}"
            warnings.warn(f"{path}: {title} is taken for a title.", stacklevel=2)
        return _Columns(NO_DELIMITER, number(first), above, [0])

    firsts = [int(row.cells[0]) for row in table.rows if row.cells[0].isdecimal() and len(row.cells[0]) < 11]
    ascending = len(firsts) > 1 and all(a < b for a, b in pairwise(firsts))
    numbered = ascending and firsts[0] <= 1 and firsts[-1] - firsts[0] == len(firsts) - 1
    has_header = bool(above) and len(_cells(above[0], table.delimiter)) == 2
    is_grouped = all(map(_GROUPED.fullmatch, _single_cells([unsplit])))
    if len(table.rows[0].cells) != 2 or not ascending or numbered or has_header or is_grouped:
        raise ValueError(
            f"{path}:{number(first)}: it is not clear what the numbers in {shown(first.cells[0])} mean; "
            "put a header above them: `length,count` for a histogram, `index,length` for numbered samples, "
            "or `length` for one number a line."
        )
    warnings.warn(f"{path} has no header; its two columns are read as length and count.", stacklevel=2)
    return _Columns(table.delimiter, number(first), [], [0, 1])


def _cells(line: str, delimiter: str) -> list[str]:
    cells = line.split(delimiter)
    if '"' in line and (rows := sample_of(line.encode(), 0, delimiter).rows):
        cells = rows[0].cells
    cells = [cell.strip().strip("\"'").strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _read_table(path: Path, columns: _Columns) -> NDArray[np.int32]:
    parts, total = [np.zeros(0, np.int32)], 0
    for shard in cut_file(str(path), (), ReadOptions(format="lines"), Sizes(CHUNK_BYTES, CHUNK_BYTES, keeps_text=True)):
        if shard.container == "oversize" or shard.size > CHUNK_BYTES + _LONGEST_LINE:
            raise ValueError(f"{path}: a line from line {shard.line} on is far too long; {_HOW}.")
        skipped = max(columns.first_line - shard.line, 0)
        block = b"".join(shard_bytes(shard).split(b"\n", skipped)[skipped:])
        values = _plain_numbers(block) if columns.delimiter == NO_DELIMITER else None
        if values is None:
            rows = list(_rows(path, columns, block.decode(errors="replace"), shard.line + skipped))
            values = np.array(rows, np.int32).reshape(-1, len(columns.places))
        total += len(values) if values.shape[1] == 1 else int(values[:, 1].sum(dtype=np.int64))
        _check_size(path, total)
        parts.append(values[:, 0] if values.shape[1] == 1 else np.repeat(values[:, 0], values[:, 1]))
    return np.concatenate(parts)


def _plain_numbers(block: bytes) -> NDArray[np.int32] | None:
    """The quick way, for lines of nothing but digits."""
    if block.translate(None, b"0123456789\n") or not block.strip():
        return None
    values = np.fromstring(block, np.float64, sep="\n")
    return values.astype(np.int32).reshape(-1, 1) if values.max() <= MAX_COUNT else None


def _rows(path: Path, columns: _Columns, text: str, first_line: int) -> Iterator[list[int]]:
    delimiter, width = columns.delimiter, max(len(columns.header), len(columns.places))
    for number, line in enumerate(text.split("\n"), first_line):
        cells = _cells(_tidied(line), delimiter)
        is_total = delimiter != NO_DELIMITER and "".join(cells[:1]).lower().rstrip(":") in ("total", "sum")
        if (not cells and line != _EMPTY_CELL) or (cells and cells == columns.header) or is_total:
            continue
        try:
            if not cells:
                raise ValueError("the value is missing")
            if not max(columns.places) < len(cells) <= width:
                raise ValueError(f"{shown(line)} does not have {counted(width, 'value')}")
            yield [_whole_number(cells[place], delimiter) for place in columns.places]
        except ValueError as error:
            raise ValueError(f"{path}:{number}: {error}; {_HOW}.") from None


def _whole_number(cell: str, delimiter: str) -> int:
    digits = cell
    if not cell.isdecimal():
        if grouped := _GROUPED.fullmatch(cell):
            if cell.count(".") == 1 and grouped[1] == "." and delimiter != ";":
                raise ValueError(f"{cell} may be thousands or a fraction, so write it without the point")
            digits = cell.replace(grouped[1], "")
        digits = digits.replace(",", ".")
    if not _PLAIN.fullmatch(digits) or not (value := Decimal(digits)) <= MAX_COUNT or value % 1:
        raise ValueError(f"{shown(cell)} is not a whole number from 0 to {MAX_COUNT:,}")
    return int(value)


def _check_size(path: Path, samples: int) -> None:
    most = min(MAX_COUNT, total_memory() // PEAK_BYTES_PER_DRAW)
    if samples > most:
        raise ValueError(f"{path} holds over {samples - 1:,} samples, and this machine can plan {most:,}; give a part.")
