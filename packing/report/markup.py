"""HTML in which text is escaped unless `tag` itself made it."""

import html
from collections.abc import Iterable
from typing import Any

from packing.core.progress import printable
from packing.report.sections import Table


class Html(str):
    """Markup that is safe as it stands."""


def joined(parts: Iterable[Any]) -> Html:
    """None is left out, and lists are flattened."""
    return Html("".join(map(_safe, parts)))


def _safe(part: Any) -> str:
    if part is None or isinstance(part, Html):
        return part or ""
    return joined(part) if isinstance(part, list) else html.escape(printable(str(part)))


def tag(name: str, /, *children: Any, **attributes: Any) -> Html:
    """`name` may end in classes, as in "div.card.wide". An attribute that is None is left out."""
    name, *classes = name.split(".")
    pairs = {"class": " ".join(classes) or None} | attributes
    written = (f' {key.replace("_", "-")}="{_safe(value)}"' for key, value in pairs.items() if value is not None)
    return Html(f"<{name}{''.join(written)}>{joined(children)}</{name}>")


def table(content: Table, first_cells: list[Html] | None = None) -> Html:
    """`first_cells` take the place of the first column's text."""
    head = [tag("th.words" if column < content.labels else "th", title) for column, title in enumerate(content.header)]
    body = []
    for number, cells in enumerate(content.rows):
        labels = [first_cells[number] if first_cells else cells[0], *cells[1 : content.labels]]
        words, numbers = [tag("td.words", label) for label in labels], map(_numbers, cells[content.labels :])
        body.append(tag("tr.marked" if number == content.marked else "tr", words, *numbers))
    return tag("div.scroll", tag("table", tag("thead", tag("tr", head)), tag("tbody", body)))


def _numbers(cell: str) -> Html:
    """A share that follows an amount is set apart."""
    amount, gap, share = cell.partition(" ")
    return tag("td", amount, gap, tag("small", share) if share else None)
