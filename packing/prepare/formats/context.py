"""What reading one row needs to know of its source, and what it notices on the way."""

from collections.abc import Collection
from typing import Any

from packing.prepare.formats.columns import plain


class Context:
    def __init__(self, ignore: Collection[str] = (), *, reads_images: bool = True, is_suspect: bool = True) -> None:
        self._ignored = {plain(name) for name in ignore if not name.startswith("<")}
        self._markers = set(ignore)
        self.reads_images = reads_images
        self._is_suspect = is_suspect
        # Of the row in hand.
        self.refusals: dict[str, str] = {}
        self.notes: list[str] = []
        self.tools: list[dict[str, Any]] = []

    def ignores(self, name: str) -> bool:
        """A marker such as `<image>` is told from the column `image`."""
        return name in self._markers if name.startswith("<") else plain(name) in self._ignored

    def note_unread(self, name: str, what: str) -> None:
        if not self.ignores(name):
            self.notes.append(what)

    def refuse(self, subject: str, reason: str, *, is_certain: bool = True) -> None:
        """A sign that innocent text may also show counts only in a file where it is common."""
        if is_certain or self._is_suspect:
            self.refusals[subject] = reason
        else:
            self.notes.append(f"read as ordinary text, as few rows are like it, though {reason.partition(', so')[0]}")
