"""Marks for the rows that the first release got wrong in a way that their lengths may not show.

A checkpoint of that release knows its samples' number and lengths, but not their ids or masks. A source with a marked
row therefore gets another fingerprint, and every other source keeps the one it had.
"""

CORRECTED = "corrected"  # The part of a store's key that only a source with marked rows has.
OLD_FOLDER_RESUMES = (
    "this packplan corrects how some of its rows are read or masked. The folder that `packplan build` wrote "
    "for that run, with its stores, still serves the old samples and resumes."
)
_MARK = "corrected: "


def corrected(what: str) -> str:
    """A note for a row, which the store counts without warning of it. `what` says what is now done."""
    return _MARK + what


def correction_in(note: str) -> str | None:
    return note.removeprefix(_MARK) if note.startswith(_MARK) else None
