"""What the command says beside its results, and what the terminal can show."""

import io
import logging
import os
import shutil
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from packing.core.progress import printable


def tell(message: str) -> None:
    print("\n".join(map(printable, message.split("\n"))), file=sys.stderr)


def warn(message: str) -> None:
    tell(f"warning: {' '.join(message.splitlines())}")


class _WarningHandler(logging.Handler):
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


@contextmanager
def reporting() -> Iterator[None]:
    """Any text can be printed meanwhile, and the library's warnings come out as the command's."""
    sys.stdout, sys.stderr = (stream or io.StringIO() for stream in (sys.stdout, sys.stderr))  # None once closed.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.setdefault("NUMBA_DISABLE_ERROR_MESSAGE_HIGHLIGHTING", "1")  # It would write a colour code at exit.
    logger, handler = logging.getLogger("packplan"), _WarningHandler()
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = handler.show
            yield
    finally:
        logger.removeHandler(handler)


def can_print(text: str) -> bool:
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "replace").decode(encoding) == text


def has_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def terminal_width() -> int | None:
    """None in a pipe or a file, where lines are not wrapped."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None
