"""Files of lengths: a .npy array, a JSON list, one number a line, or a `length,count` histogram."""

import csv
import glob
import json
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from packing.core.checks import MAX_COUNT, check_counts, shown
from packing.core.machine import total_memory
from packing.plan import PEAK_BYTES_PER_DRAW
from packing.prepare.readers.names import format_of_name
from packing.prepare.readers.streams import BOM, whole_text
from packing.report.words import counted

_NPY = b"\x93NUMPY"
_HEAD_BYTES, _HEAD_LINES, _LONGEST_LINE = 1 << 16, 60, 1 << 16
_JSON_LIST = re.compile(r"\s*\[\s*-?\d[\d.]*\s*[,\]]")
_SEPARATORS = "\t;|, "  # The likelier to be meant, the earlier.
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


@dataclass(frozen=True)
class _Layout:
    separator: str | None  # None for a single column.
    first_line: int
    header: list[str]
    columns: list[int]  # The length's, and the count's if there is one.


def holds_lengths(path: Path) -> bool:
    """False for a file of data. A file that is meant as lengths but is broken counts, so that its fault is named."""
    if _is_npy(path):
        return True
    head = _head(path)
    lines = [line for _, line in _head_lines(head)]
    if _JSON_LIST.match(head) or _roles(lines) == ["length"] or any(_names_the_columns(line) for line in lines[:10]):
        return True
    numeric = [any(_is_numeric(_cells(line, separator)) for separator in (None, *_SEPARATORS)) for line in lines]
    body = numeric[numeric.index(True) :] if True in numeric[:10] else []
    return bool(body) and sum(body) > len(body) / 2 and sum(body) >= len(lines) / 4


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
        lengths = _read_table(path, _layout(path, _head_lines(head)))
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
        values = json.loads(b"".join(_text_chunks(path)))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not one JSON list of numbers ({error}); {_HOW}.") from None
    return check_counts(str(path), values)


def _text_chunks(path: Path) -> Iterator[bytes]:
    return whole_text(str(path))


def _with_newlines(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _head(path: Path) -> str:
    data = next(_text_chunks(path), b"").replace(BOM, b"")
    whole_lines = data if len(data) <= _HEAD_BYTES else data[: data.rfind(b"\n", 0, _HEAD_BYTES) + 1 or _HEAD_BYTES]
    return _with_newlines(whole_lines).decode(errors="replace")


def _head_lines(head: str) -> list[tuple[int, str]]:
    return [(number, line) for number, line in enumerate(head.split("\n"), 1) if not _is_blank(line)][:_HEAD_LINES]


def _is_blank(line: str) -> bool:
    """Also a comment, unless it is the header as `np.savetxt` writes it."""
    if line == _EMPTY_CELL:
        return False
    return not line.strip(f'{_SEPARATORS}"\x1a\xa0') or bool(_COMMENT.match(line) and not _names_the_columns(line))


def _cells(line: str, separator: str | None) -> list[str]:
    if separator in (None, " "):
        cells = line.split() if separator else [line]
    else:
        try:
            cells = next(csv.reader([line], delimiter=str(separator), skipinitialspace=True))
        except csv.Error:
            cells = [line]
    cells = [cell.strip().strip("\"'").strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _is_numeric(cells: list[str]) -> bool:
    return any(cells) and all(_NUMBER.fullmatch(cell) for cell in cells if cell)


def _roles(header: list[str]) -> list[str]:
    names = [re.sub(r"\(.*\)|[\W_]", "", cell[:100].lower()) for cell in header]
    patterns = {"length": _LENGTH, "count": _COUNT, "label": _LABEL}
    return [next((role for role, known in patterns.items() if known.fullmatch(name)), "other") for name in names]


def _header_in(line: str) -> tuple[str, list[str]] | None:
    """The separator and the cells, if the line names a column of lengths beside a count or a label."""
    for separator in _SEPARATORS if len(line) < 500 and line.isascii() and "{" not in line else ():
        cells = _cells(line.lstrip("# "), separator)
        roles = _roles(cells)
        beside = roles.count("count") == 1 or set(roles) == {"length", "label"}
        if roles.count("length") == 1 and beside and not (separator == " " and "other" in roles):
            return separator, cells
    return None


def _names_the_columns(line: str) -> bool:
    return _header_in(line) is not None


def _starts_with_a_value(line: str) -> bool:
    line = line.strip(f"{_SEPARATORS}\"'")
    return bool(_NUMBER.match(line) or _MISSING.fullmatch(re.split(f"[{_SEPARATORS}]", line)[0]))


def _layout(path: Path, lines: list[tuple[int, str]]) -> _Layout:
    for number, line in lines[:10]:
        if found := _header_in(line):
            roles = _roles(found[1])
            return _Layout(found[0], number + 1, found[1], [roles.index(r) for r in ("length", "count") if r in roles])
    for number, line in reversed(lines[:10]):  # The last, since a title above it may read the same.
        if _roles(cells := _cells(line.rstrip(_SEPARATORS), None)) == ["length"]:
            return _Layout(None, number + 1, cells, [0])
    start = next(place for place, (_, line) in enumerate(lines) if _starts_with_a_value(line))
    above, body = lines[start - 1][1] if start else "", [line for _, line in lines[start:]]
    counts = {separator: sum(len(_cells(line, separator)) > 1 for line in body) for separator in _SEPARATORS}
    separator = next((separator for separator in _SEPARATORS if counts[separator] > len(body) / 2), None)
    header = _cells(above, separator)
    if separator is None:
        if start:
            warnings.warn(f"{path}: {shown(above)} on line {lines[start - 1][0]} is taken for a title.", stacklevel=2)
        return _Layout(None, lines[start][0], _cells(above, None), [0])

    rows = [_cells(line, separator) for line in body]
    firsts = [int(row[0]) for row in rows if row and row[0].isdecimal() and len(row[0]) < 11]
    ascending = len(firsts) > 1 and all(a < b for a, b in pairwise(firsts))
    numbered = ascending and firsts[0] <= 1 and firsts[-1] - firsts[0] == len(firsts) - 1
    if len(rows[0]) != 2 or not ascending or numbered or len(header) == 2 or all(map(_GROUPED.fullmatch, body)):
        raise ValueError(
            f"{path}:{lines[start][0]}: it is not clear what the numbers in {shown(body[0])} mean; "
            "put a header above them: `length,count` for a histogram, `index,length` for numbered samples, "
            "or `length` for one number a line."
        )
    warnings.warn(f"{path} has no header; its two columns are read as length and count.", stacklevel=2)
    return _Layout(separator, lines[start][0], [], [0, 1])


def _blocks(path: Path) -> Iterator[tuple[int, bytes]]:
    """Whole lines, with the number of the first."""
    line, rest = 1, b""
    for chunk in _text_chunks(path):
        data = rest + chunk
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        block, rest = _with_newlines(data[:end]), data[end:]
        yield line, block
        line += block.count(b"\n")
        if len(rest) > _LONGEST_LINE:
            raise ValueError(f"{path}:{line}: the line is far too long; {_HOW}.")
    yield line, _with_newlines(rest)


def _read_table(path: Path, layout: _Layout) -> NDArray[np.int32]:
    parts, total = [], 0
    for line, block in _blocks(path):
        skipped = max(layout.first_line - line, 0)
        block = b"".join(block.replace(BOM, b"").split(b"\n", skipped)[skipped:])
        values = _plain_numbers(block) if layout.separator is None else None
        if values is None:
            rows = list(_rows(path, layout, block.decode(errors="replace"), line + skipped))
            values = np.array(rows, np.int32).reshape(-1, len(layout.columns))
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


def _rows(path: Path, layout: _Layout, text: str, first_line: int) -> Iterator[list[int]]:
    width = max(len(layout.header), len(layout.columns)) if layout.separator else 1
    for number, line in enumerate(text.split("\n"), first_line):
        if _is_blank(line):
            continue
        cells = _cells(line if layout.separator else line.strip().rstrip(_SEPARATORS), layout.separator)
        if (cells and cells == layout.header) or (
            layout.separator and "".join(cells[:1]).lower().rstrip(":") in ("total", "sum")
        ):
            continue
        try:
            if line == _EMPTY_CELL:
                raise ValueError("the value is missing")
            if not max(layout.columns) < len(cells) <= width:
                raise ValueError(f"{shown(line)} does not have {counted(width, 'value')}")
            yield [_whole_number(cells[column], layout.separator) for column in layout.columns]
        except ValueError as error:
            raise ValueError(f"{path}:{number}: {error}; {_HOW}.") from None


def _whole_number(cell: str, separator: str | None) -> int:
    digits = cell
    if not cell.isdecimal():
        if grouped := _GROUPED.fullmatch(cell):
            if cell.count(".") == 1 and grouped[1] == "." and separator != ";":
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
