"""Progress bars on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar. Nothing is drawn unless standard error is a terminal."""
    if not ((sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules):
        yield lambda _: None  # Importing rich would double the time of a small build.
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    hidden = not (console.is_terminal or console.is_jupyter)
    # No refresh thread, since callers fork workers while the bar is shown.
    with Progress(*columns, console=console, transient=True, auto_refresh=False, disable=hidden) as bar:
        task = bar.add_task(printable(description), total=total)
        yield lambda steps: bar.update(task, advance=steps, refresh=True)


def printable(text: str) -> str:
    """Spells out control characters, so that a user's text cannot steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
