"""The `packplan` command. Results go to standard output, and all else to standard error."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Sequence

from packing.cli.arguments import parse
from packing.cli.output import WarningHandler, tell

MISTAKE, INTERRUPTED, PIPE_CLOSED = 2, 130, 141  # The last two are what a shell reports for those signals.


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and gives its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logger, handler = logging.getLogger("packplan"), WarningHandler()
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = handler.show
            status = _run(argv)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # Python flushes once more as it exits, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except KeyboardInterrupt:
        return INTERRUPTED
    except (ValueError, OSError, ModuleNotFoundError, MemoryError) as error:
        if os.environ.get("PACKPLAN_TRACEBACK", "0") not in ("", "0"):
            raise
        tell(f"packplan: error: {_cause(error)}")
        return MISTAKE
    finally:
        logger.removeHandler(handler)


def _run(argv: Sequence[str] | None) -> int:
    try:
        arguments = parse(argv)
    except SystemExit as done:  # After --help, or a mistake that argparse has explained.
        return int(done.code or 0)
    from packing.cli import commands  # Only now, so that --help answers at once.

    return int(getattr(commands, arguments.command)(arguments))


def _cause(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "this machine ran out of memory; plan fewer samples, or use a larger machine."
    if isinstance(error, OSError) and error.strerror and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)
