"""Rows that would teach the wrong thing. They are refused only after the operators, which may remove or mend them.

Until then a row holds its `refusals`: each reason under its subject, which is a column, a marker or RENDERED_CHAT.
"""

from collections.abc import Collection, Iterable
from typing import Any

from packing.prepare.formats.hashing import spelled
from packing.prepare.rows import Row

RENDERED_CHAT = "a rendered chat"


def is_about_text(subject: str) -> bool:
    return subject == RENDERED_CHAT or subject.startswith("<")


def withdraw_refusals(rows: Iterable[Row], reads: Collection[str]) -> None:
    """An operator that names a column in its `reads` takes care of what that column says."""
    for row in rows:
        for column in list(row.fields.get("refusals", ())):
            if column in reads or f"meta.{column}" in reads:
                del row.fields["refusals"][column]


def check_refusals(row: Row, loss: str) -> None:
    """Raises for those that still hold. `loss` is the source's option."""
    fields: Any = row.fields if isinstance(row, Row) else row  # MOVED

    def holds(subject: str) -> bool:
        if subject == RENDERED_CHAT:
            return loss != "all" and "text" in fields
        return not is_about_text(subject) or subject in spelled(fields)

    if reasons := [reason for subject, reason in fields.get("refusals", {}).items() if holds(subject)]:
        raise ValueError(". Also, ".join(dict.fromkeys(reasons)))
