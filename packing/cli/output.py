"""What the command says beside its results, and what the terminal can show."""

import logging
import os
import shutil
import sys

from packing.progress import printable


def tell(message: str) -> None:
    print("\n".join(map(printable, message.split("\n"))), file=sys.stderr)


def warn(message: str) -> None:
    tell(f"warning: {' '.join(message.splitlines())}")


class WarningHandler(logging.Handler):
    """Shows log records and Python's warnings as plain lines, each once."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        self.show(record.getMessage())

    def show(self, message: object, *_: object, **__: object) -> None:
        if str(message) not in self._shown:
            self._shown.add(str(message))
            warn(str(message))


def has_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def terminal_width() -> int | None:
    """None in a pipe or a file, where lines are not wrapped."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None
