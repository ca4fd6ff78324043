"""Laying out text for a terminal. Whatever a user wrote goes through `printable` and is never read as markup."""

import io
from collections.abc import Iterable, Mapping

from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from packing.progress import printable
from packing.report.sections import Table
from packing.report.words import clipped

_GAP = 2
_NARROWEST_LABEL = 10
_UNLIMITED = 10_000


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def labelled(lines: Mapping[str, str]) -> RichTable:
    grid = RichTable.grid(padding=(0, _GAP))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, line in lines.items():
        grid.add_row(plain(label), plain(line))
    return grid


def tabled(table: Table, width: int | None) -> Text:
    """Labels are shortened to fit `width`. Numbers never are: a line may run over instead."""
    rows = [[printable(cell) for cell in row] for row in (table.header, *table.rows)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    widest = max(range(table.labels), key=widths.__getitem__)
    room = max(
        min(width or _UNLIMITED, 160) - sum(widths) + widths[widest] - _GAP * (len(widths) - 1), _NARROWEST_LABEL
    )
    for row in rows:
        row[widest] = clipped(row[widest], room)
    widths[widest] = max(cell_len(row[widest]) for row in rows)

    def line(row: list[str]) -> str:
        spaces = [" " * (size - cell_len(cell)) for cell, size in zip(row, widths, strict=True)]
        cells = (cell + spaces[i] if i < table.labels else spaces[i] + cell for i, cell in enumerate(row))
        return (" " * _GAP).join(cells)

    return Text.assemble(
        (line(rows[0]), "bold"), *(f"\n{line(row)}" for row in rows[1:]), no_wrap=True, overflow="ignore"
    )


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
