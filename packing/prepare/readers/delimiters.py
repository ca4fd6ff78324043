"""The first rows of a text as each possible delimiter would split them. Tables of data and of lengths start here."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from packing.prepare.readers.shard import Table
from packing.prepare.readers.tables import split_rows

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
