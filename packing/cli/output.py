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
    def emit(self, record: logging.LogRecord) -> None:
        warn(record.getMessage())


def has_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def terminal_width() -> int | None:
    """None in a pipe or a file, where lines are not wrapped."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None
