"""What reading one row needs to know of its source, and what it notices on the way."""

from collections.abc import Collection
from typing import Any

from packing.prepare.formats.columns import plain


class Context:
    def __init__(self, ignore: Collection[str] = (), *, reads_images: bool = True) -> None:
        self._ignored = {plain(name) for name in ignore if not name.startswith("<")}
        self._markers = set(ignore)
        self.reads_images = reads_images
        # Of the row in hand.
        self.notes: list[str] = []
        self.tools: list[dict[str, Any]] = []

    def ignores(self, name: str) -> bool:
        """A marker such as `<image>` is told from the column `image`."""
        return name in self._markers if name.startswith("<") else plain(name) in self._ignored

    def note_unread(self, name: str, what: str) -> None:
        if not self.ignores(name):
            self.notes.append(f"{what}; if that is as it should be, add {name!r} to `ignore`")
