"""Files of lengths: a .npy array, a JSON list, one number a line, or a `length,count` histogram."""

import csv
import glob
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from packing.core.checks import MAX_COUNT, check_counts, shown
from packing.core.machine import total_memory
from packing.plan import PEAK_BYTES_PER_DRAW
from packing.prepare.readers import ReadOptions, read_records
from packing.prepare.readers.file_names import format_of_name
from packing.prepare.rows import RowError

_LINES_LOOKED_AT, _MAX_TITLE_ROWS, _LONGEST_HEADER = 200, 10, 500
_DELIMITERS = "\t;|, "  # The likelier to be meant, the earlier.
_NUMBERS = re.compile(r"""[\s"',;|]*[-+]?\d[-+\d.,;|_"'’\seE]*""")
_PLAIN = re.compile(r"\+?\d+(?:\.\d*)?(?:[eE][-+]?\d{1,3})?")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,_'’\s])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]0+)?")
_LENGTH = re.compile(r"(?:(?:seq|sequence|sample|token|input)s?)?(?:len|length|size)s?|(?:n|num)?tokens|tokencounts?")
_COUNT = re.compile(r"counts?|n|freq|frequency|occurrences|(?:n|num)?(?:samples|rows|sequences)")
_LABEL = re.compile(r"(?:sample|row)?(?:id|idx|index)?|unnamed0|notes?|comments?|remarks?|name|file|source")
_COMMENT = re.compile(r"\s*(?:```|#(?!N/A|[A-Z/0]+[!?]|#{4,}\s*(?:[,;]|$)))")  # Not a spreadsheet's #REF! or #####.
_HOW = "give one whole number a line, or a histogram under the header `length,count`"


class _Header(NamedTuple):
    line: int = 0
    cells: tuple[str, ...] = ("length",)
    delimiter: str = ""
    places: tuple[int, ...] = (0,)  # The length's, and the count's if there is one.


def holds_lengths(path: Path) -> bool:
    """False for a file of data. A file that is meant as lengths but is broken counts, so that its fault is named."""
    if _is_npy(path) or _is_json_list(path):
        return True
    try:
        head = list(islice(_lines(path), _LINES_LOOKED_AT))
    except ValueError:
        return False
    header = _header(head)
    numeric = [bool(_NUMBERS.fullmatch(text)) for line, text in head if line > header.line and not _COMMENT.match(text)]
    return bool(header.delimiter or (header.line and not numeric)) or sum(numeric) > len(numeric) / 2


def length_files_in(path: Path) -> list[Path]:
    """What a folder or a pattern covers, if that is all files of lengths. As data they would pass for text."""
    found = path.iterdir() if path.is_dir() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    files = sorted(file for file in found if not file.name.startswith(".") and file.suffix.lower() != ".md")
    readable = all(file.is_file() and (format_of_name(file.name) or file.suffix.lower() == ".npy") for file in files)
    return files if readable and all(map(holds_lengths, files)) else []


def read_lengths(path: Path) -> NDArray[np.int32]:
    if _is_npy(path):
        lengths = _read_npy(path)
    elif _is_json_list(path):
        lengths = check_counts(str(path), list(_json_values(path)))
    else:
        lengths = _read_table(path)
    if not len(lengths):
        raise ValueError(f"{path} holds no samples; {_HOW}.")
    return lengths


def _is_npy(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(6) == b"\x93NUMPY" or path.suffix.lower() == ".npy"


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


def _records(path: Path, file_format: str) -> Iterator[tuple[int, Any]]:
    for record in read_records(path, ReadOptions(format=file_format)):
        if isinstance(record, RowError):
            raise record
        yield record


def _json_values(path: Path) -> Iterator[object]:
    """A list of numbers on one line is one record, as a row of token ids is. Here it must be the only one."""
    values = (value for _, value in _records(path, "json"))
    first = list(islice(values, 2))
    return iter(first[0]) if len(first) == 1 and isinstance(first[0], list) else chain(first, values)


def _is_json_list(path: Path) -> bool:
    with suppress(ValueError, StopIteration):  # Only a list can stand on a line that is too long to read.
        if not next(_lines(path))[1].startswith("["):
            return False
    with suppress(ValueError, StopIteration):
        return type(next(_json_values(path))) in (int, float)
    return False


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Without those that hold only a spreadsheet's empty cells."""
    for line, record in _records(path, "lines"):
        if text := record["text"].strip("\ufeff\x1a\xa0 ").rstrip(_DELIMITERS):
            yield line, text


def _cells(text: str, delimiter: str) -> tuple[str, ...]:
    cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True)) if delimiter else [text]
    return tuple(cell.strip().strip("\"'").strip() for cell in cells)


def _role(cell: str) -> str:
    name = re.sub(r"\(.*\)|[^\w,;|]|_", "", cell.lower())
    patterns = {"length": _LENGTH, "count": _COUNT, "label": _LABEL}
    return next((role for role, known in patterns.items() if known.fullmatch(name)), "other")


def _header(head: list[tuple[int, str]]) -> _Header:
    """A line that names the lengths, alone or beside a count or labels."""
    header = _Header()
    for line, text in head[:_MAX_TITLE_ROWS]:
        if _NUMBERS.fullmatch(text) or len(text) > _LONGEST_HEADER or "{" in text:
            break
        for delimiter in _DELIMITERS:
            cells = _cells(text.lstrip("# "), delimiter)  # `np.savetxt` writes it as a comment.
            roles = list(map(_role, cells))
            # Between spaces, any other word makes it prose.
            is_known = "other" not in roles or (roles.count("count") == 1 and delimiter != " ")
            if roles == ["length"]:
                header = _Header(line, cells)  # Unless this is a title, and the header follows.
            elif roles.count("length") == 1 and is_known:
                places = tuple(roles.index(role) for role in ("length", "count") if role in roles)
                return _Header(line, cells, delimiter, places)
    return header


def _read_table(path: Path) -> NDArray[np.int32]:
    header = _header(list(islice(_lines(path), _MAX_TITLE_ROWS)))
    if not header.line and all(_GROUPED.fullmatch(text) for _, text in islice(_lines(path), _LINES_LOOKED_AT)):
        raise ValueError(f"{path}: its lines may each be one number or two; put `length` or `length,count` above them.")
    values = np.fromiter(chain.from_iterable(_rows(path, header)), np.int32).reshape(-1, len(header.places))
    if len(header.places) == 1:
        return values[:, 0]
    _check_size(path, int(values[:, 1].sum(dtype=np.int64)))
    return np.repeat(values[:, 0], values[:, 1])


def _rows(path: Path, header: _Header) -> Iterator[list[int]]:
    for line, text in _lines(path):
        if line <= header.line or _COMMENT.match(text):
            continue
        try:
            cells = _cells(text, header.delimiter)
            if cells == header.cells or (header.delimiter and cells[0].lower().rstrip(":") in ("total", "sum")):
                continue
            if not max(header.places) < len(cells) <= len(header.cells):
                raise ValueError(f"{shown(text)} does not have {len(header.cells)} values")
            yield [_whole_number(cells[place], header) for place in header.places]
        except (ValueError, csv.Error) as error:
            raise ValueError(f"{path}:{line}: {error}; {_HOW}.") from None


def _whole_number(cell: str, header: _Header) -> int:
    digits = cell
    if grouped := _GROUPED.fullmatch(cell):
        if cell.count(".") == 1 and grouped[1] == "." and header.delimiter != ";":
            raise ValueError(f"{cell} may be thousands or a fraction, so write it without the point")
        digits = cell.replace(grouped[1], "")
    if header.line:  # Without a header, the comma may stand between a length and its count.
        digits = digits.replace(",", ".")
    if not _PLAIN.fullmatch(digits) or not (value := Decimal(digits)) <= MAX_COUNT or value % 1:
        raise ValueError(f"{shown(cell)} is not a whole number from 0 to {MAX_COUNT:,}")
    return int(value)


def _check_size(path: Path, samples: int) -> None:
    most = min(MAX_COUNT, total_memory() // PEAK_BYTES_PER_DRAW)
    if samples > most:
        raise ValueError(f"{path} holds over {samples - 1:,} samples, and this machine can plan {most:,}; give a part.")
