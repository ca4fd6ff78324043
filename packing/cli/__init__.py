"""The `packplan` command. Results go to standard output, and all else to standard error."""

import os
import sys
from collections.abc import Sequence

from packing.cli.arguments import parse
from packing.cli.output import reporting, tell

MISTAKE, INTERRUPTED, PIPE_CLOSED = 2, 130, 141  # The last two are what a shell reports for those signals.


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and gives its exit status."""
    try:
        with reporting():
            return _explaining_mistakes(argv)
    except BrokenPipeError:
        for stream in sys.stdout, sys.stderr:  # Python flushes once more as it exits, and would complain then.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return PIPE_CLOSED
    except KeyboardInterrupt:
        return INTERRUPTED


def _explaining_mistakes(argv: Sequence[str] | None) -> int:
    try:
        status = _run(argv)
        sys.stdout.flush()
        return status
    except (ValueError, OSError, ModuleNotFoundError, MemoryError) as error:
        if isinstance(error, BrokenPipeError) or os.environ.get("PACKPLAN_TRACEBACK", "0") not in ("", "0"):
            raise
        tell(f"packplan: error: {_cause(error)}")
        return MISTAKE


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
