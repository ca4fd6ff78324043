"""Numbers as words, and words laid out for a terminal. What a user wrote is never read as markup."""

import io
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table as RichTable
from rich.text import Text

from packing.core.progress import printable
from packing.media.kinds import KINDS

_GAP = 2
_NARROWEST_LABEL = 10
_WIDEST_TABLE, _UNLIMITED = 160, 10_000


@dataclass(frozen=True)
class Table:
    """The first `labels` columns hold words, and the others numbers."""

    header: list[str]
    rows: list[list[str]]
    labels: int = 1
    marked: int | None = None  # A row that stands out.


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def media_in_words(costs: Mapping[str, int]) -> list[str]:
    """Such as "2 videos (48 frames)"."""
    words = []
    for kind in KINDS.values():
        count, size = (costs.get(name) for name in kind.costs)
        noun, unit = kind.noun.partition(" ")[2], kind.costs[1].partition("_")[2].removesuffix("s")
        words += [counted(count, noun) + (f" ({counted(size, unit)})" if size else "")] if count else []
    return words


def percent(share: float, digits: int = 1) -> str:
    """Never 0% for something, nor 100% for less than everything."""
    least = 10 ** -(digits + 2)
    if 0 < share < least / 2:
        return f"<{least:.{digits}%}"
    if 1 - least / 2 <= share < 1:
        return f">{1 - least:.{digits}%}"
    return f"{share:.{digits}%}"


def brief(number: float) -> str:
    """Three digits and a suffix, for an axis or a narrow column."""
    for size, suffix in (1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"):
        if number >= size * 0.9995:
            return f"{number / size:.3g}{suffix}"
    return f"{number:.3g}"


def decimal(number: float) -> str:
    """At most two decimals, but never 0 for something."""
    return f"{number:.2g}" if abs(number) < 0.1 else f"{number:,.2f}".rstrip("0").rstrip(".")


def clipped(text: str, most: int) -> str:
    """Cut in the middle, since names that are alike often differ at the end."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-((most - 1) // 2) :]}"


def quoted(name: object) -> str:
    return f"'{clipped(str(name), 60)}'"


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def labelled(lines: Mapping[str, str]) -> RichTable:
    grid = RichTable.grid(padding=(0, _GAP))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, line in lines.items():
        grid.add_row(plain(label), plain(line))
    return grid


def indented(text: str, depth: int, style: str = "") -> Padding:
    """Also where it wraps."""
    return Padding.indent(plain(text, style), depth)


def tabled(table: Table, width: int | None) -> Text:
    """Labels are shortened to fit `width`. Numbers never are: the columns that do not fit go into a table below."""
    rows = [[printable(cell) for cell in row] for row in (table.header, *table.rows)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    most, labels = min(width or _WIDEST_TABLE, _WIDEST_TABLE), list(range(table.labels))

    def span(columns: Iterable[int]) -> int:
        return sum(widths[column] + _GAP for column in columns) - _GAP

    widest = max(labels, key=widths.__getitem__)
    room = most - span(range(len(widths))) + widths[widest]
    if room < min(_NARROWEST_LABEL, widths[widest]):
        room = max(most * 2 // 5, _NARROWEST_LABEL)
    for row in rows:
        row[widest] = _clipped_to_cells(row[widest], room)
    widths[widest] = max(cell_len(row[widest]) for row in rows)

    blocks = [[*labels, table.labels]]
    for column in range(table.labels + 1, len(widths)):
        if span([*blocks[-1], column]) > most:
            blocks.append(list(labels))
        blocks[-1].append(column)

    def padded(cell: str, column: int) -> str:
        spaces = " " * (widths[column] - cell_len(cell))
        return cell + spaces if column in labels else spaces + cell

    def block(columns: list[int]) -> Text:
        head, *body = ((" " * _GAP).join(padded(row[column], column) for column in columns) for row in rows)
        return Text.assemble((head, "bold"), *(f"\n{line}" for line in body))

    return Text("\n\n").join(map(block, blocks))


def _clipped_to_cells(text: str, cells: int) -> str:
    """A Chinese or Japanese character takes two."""
    return next((short for most in range(cells, 2, -1) if cell_len(short := clipped(text, most)) <= cells), text)


def rendered(parts: Iterable[RenderableType], width: int | None, colour: bool) -> str:
    """Without a `width`, no line is wrapped."""
    buffer = io.StringIO()
    console = Console(
        file=buffer,
        width=width or _UNLIMITED,
        force_terminal=colour,
        color_system="standard" if colour else None,
        force_jupyter=False,
    )
    for part in parts:
        console.print(part, crop=False)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())
