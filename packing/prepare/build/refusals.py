"""One message for all the rows of a source that cannot be used."""

import re
from collections import Counter
from collections.abc import Iterable

from packing.prepare.rows import RowError

_KINDS_LISTED = 10
# What differs between rows with the same fault.
_PARTICULARS = re.compile(
    r"""(?P<remedy>`[^`]*`)  # This stays.
    | (?<!\w) (?: '(?:[^'\\]|\\.)*' | "(?:[^"\\]|\\.)*" )
    | (?<!\S) \S*/ (?: [^;:`]*?\.[a-zA-Z]\w{1,4}(?![\w/]) | \S+ )  # A path. One with an ending may hold spaces.
    | -?\d (?:[\d,.]*\d)? (?:\ [a-z]+)?  # A number, with the noun whose plural it decides.
    """,
    re.VERBOSE,
)


def refusal(name: str, errors: Iterable[RowError], rows_read: int, *, is_whole: bool) -> ValueError:
    """Names the first row of each kind of fault. `is_whole` says that `rows_read` are all the source's rows."""
    counts, firsts = Counter[str](), dict[str, RowError]()
    for error in errors:
        kind = _PARTICULARS.sub(r"\g<remedy>", error.reason)
        counts[kind] += 1
        firsts.setdefault(kind, error)
    refused = counts.total()
    skip = " To leave such rows out, set on_error: skip; no row is tokenized again." * (refused < rows_read)
    if refused == 1 and is_whole:
        return ValueError(_sentence(*firsts.values()) + skip)
    listed = counts.most_common(_KINDS_LISTED)
    lines = [f"  {_rows(count)}, {'first ' * (count > 1)}at {_sentence(firsts[kind])}" for kind, count in listed]
    if others := refused - sum(count for _, count in listed):
        lines.append(f"  {_rows(others)} with other faults.")
    among = f"its {_rows(rows_read)}" if is_whole else f"the {_rows(rows_read)} read so far"
    head = f"In the source {name!r}, {refused:,} of {among} cannot be used:"
    return ValueError("\n".join([head, *lines, skip.lstrip()]).rstrip())


def _sentence(error: RowError) -> str:
    return str(error) + "." * (not error.reason.endswith((".", "?")))


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"
