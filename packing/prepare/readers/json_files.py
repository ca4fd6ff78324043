"""JSON: one value a line, one array, or values that each span lines.

Planning finds where rows end by counting brackets, with one regular expression. It builds no objects, and a row with
bad syntax breaks only itself so long as its brackets and quotes close.
"""

import contextlib
import functools
import json
import re
from collections.abc import Iterator
from dataclasses import replace

from packing.prepare.formats.chats import opens_a_chat
from packing.prepare.formats.columns import KNOWN_NAMES, plain
from packing.prepare.formats.values import MAX_DEPTH, parse_json
from packing.prepare.readers.source import MAX_ROW_BYTES, Records, Shard
from packing.prepare.readers.streams import Window, decoded, shard_bytes
from packing.prepare.readers.text_files import numbered_lines, plan_lines
from packing.prepare.rows import Record, RowError

_STRING = rb'"(?:[^"\\]++|\\.)*+"'
_SCALAR = rb'%b|[^\s,"\[\]{}]++' % _STRING
_GAP = re.compile(rb"(?:[\s,]++|\xef\xbb\xbf)*+")
# An object around the array, such as {"version": 2, "data": [...]}.
_PROPERTY = rb"\s*+%b\s*+:\s*+(?:%b)\s*+" % (_STRING, _SCALAR)
_WRAPPER = re.compile(
    rb'\s*+\{(?:%b,)*\s*+"(?:data|rows|records|items|examples|instances|train)"\s*+:\s*+(?=\[\s*+\{)' % _PROPERTY
)
_WRAPPER_END = re.compile(rb"\s*+(?:,%b)*+\}\s*+\Z" % _PROPERTY)


@functools.cache
def _value() -> re.Pattern[bytes]:
    inside = rb'[^"\[\]{}]++|%b' % _STRING
    nested = rb"[\[{](?:%b)*+[\]}]" % inside
    for _ in range(MAX_DEPTH - 1):
        nested = rb"[\[{](?:%b|%b)*+[\]}]" % (inside, nested)
    return re.compile(rb"%b|%b" % (nested, _SCALAR), re.DOTALL)


def plan_json(window: Window, *, may_unwrap: bool) -> Iterator[Shard]:
    lines = [line for line in bytes(window.data).splitlines() if line.strip()][:2]
    if not lines:
        return plan_lines(window, "jsonl")
    first, second = lines[0].strip(), b"".join(lines[1:])
    whole = None
    if first.startswith(b"[") or second[:1] not in (b"{", b""):  # Otherwise it decides nothing.
        with contextlib.suppress(ValueError):
            whole = parse_json(first.removesuffix(b",").decode(errors="replace"))
    wrapper = _WRAPPER.match(window.data) if may_unwrap and not second.startswith(b"{") else None
    if wrapper and KNOWN_NAMES.intersection(plain(key.decode()) for key in re.findall(rb'"(\w+)"\s*:', wrapper[0])):
        wrapper = None  # A row that happens to have such a list.
    if wrapper and _holds_one_chat(window, wrapper.end()):
        wrapper = None
    if wrapper:
        window.drop(wrapper.end())
    elif first.startswith(b"["):
        if _is_one_row(whole, alone=not second):
            return plan_lines(window, "jsonl")
    elif whole is not None or not first.startswith(b"{") or second[:1] in (b"{", b""):
        return plan_lines(window, "jsonl")
    # In a file without lines, a row's number says more than "line 1".
    return _plan_values(window, "json" if second else "json_on_one_line", wrapped=bool(wrapper))


def one_object(data: bytes) -> Record | None:
    """The object that is all of `data`, unless it is a wrapper around rows."""
    try:
        value = parse_json(data.decode("utf-8-sig"))
    except ValueError:
        return None
    return value if isinstance(value, dict) and not _WRAPPER.match(data) else None


def plain_objects(data: bytes) -> list[tuple[int, Record]]:
    """The line and record of each row, where a small file is one object a line, or one object. Otherwise empty."""
    if not data.startswith(b"{") or _WRAPPER.match(data):
        return []
    lines = [(number, line) for number, line in enumerate(data.splitlines(), 1) if line.strip()]
    if not all(line.startswith(b"{") for _, line in lines):
        lines = [(1, data)]
    try:
        return [(number, parse_json(line.decode())) for number, line in lines]
    except ValueError:
        return []


def _is_one_row(items: object, *, alone: bool) -> bool:
    """Whether a line that is a list is a chat, token ids or cells, rather than a list of rows."""
    if not isinstance(items, list) or not items:
        return False
    return opens_a_chat(items[0]) or type(items[0]) is int or (not alone and not isinstance(items[0], dict))


def _holds_one_chat(window: Window, at: int) -> bool:
    """Whether the list that opens here has turns for its entries, as agents save their runs, and not rows."""
    start = _must_end(window, _GAP, at + 1)
    end = window.end_of(_value(), start)
    try:
        return end is not None and opens_a_chat(parse_json(window.data[start:end].decode()))
    except ValueError:
        return False


def _plan_values(window: Window, container: str, *, wrapped: bool) -> Iterator[Shard]:
    at, rows, rows_cut, in_array, value = 0, 0, 0, False, _value()
    while True:
        at = _must_end(window, _GAP, at)
        mark = window.data[at : at + 1]
        at_edge = not mark or (mark == b"]" if in_array else mark == b"[" and not _holds_one_chat(window, at))
        if not at_edge and at < window.goal:
            at, rows = _must_end(window, value, at), rows + 1
            continue
        shard = window.cut(at, container)
        if rows > rows_cut:
            yield shard if container == "json" else replace(shard, line=rows_cut + 1)
        at, rows_cut = 0, rows
        if not mark:
            if in_array:
                raise RowError(window.file, window.line, "the JSON array has no closing ']'; the file is cut short")
            return
        if at_edge:
            window.drop(1)
            in_array = not in_array
            if wrapped and not in_array:
                if window.end_of(_WRAPPER_END, 0) is None:
                    raise RowError(window.file, window.line, "more data follows the list of rows; save it as JSONL")
                return


def _must_end(window: Window, pattern: re.Pattern[bytes], at: int) -> int:
    end = window.end_of(pattern, at)
    if end is None or end - at > MAX_ROW_BYTES:
        raise RowError(
            window.file,
            window.line_at(at),
            f"the JSON value that starts here does not close within {MAX_ROW_BYTES >> 20} MiB and {MAX_DEPTH} levels "
            "of nesting, so the rows after it cannot be found; is a quote or a bracket missing, or the file cut short?",
        )
    return end


def _values(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Each value and its offset. What is left over when no value follows counts as one."""
    at, value = 0, _value()
    while (gap := _GAP.match(data, at)) and (start := gap.end()) < len(data):
        found = value.match(data, start)
        at = found.end() if found else len(data)
        yield start, data[start:at]


def _parsed(shard: Shard, line: int, data: bytes) -> tuple[int, object] | RowError:
    try:
        return line, parse_json(decoded(data, shard.encoding))
    except json.JSONDecodeError as error:
        near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
        reason = f"the row is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}, near {near!r}"
        return RowError(shard.file, line + error.lineno - 1, reason)
    except ValueError as error:
        return RowError(shard.file, line, str(error))


def read_lines(shard: Shard) -> Records:
    for line, data in numbered_lines(shard):
        record = _parsed(shard, line, data)
        if isinstance(record, RowError) and (objects := _objects_in_line(shard, line, data)):
            yield from objects
        else:
            yield record


def _objects_in_line(shard: Shard, line: int, data: bytes) -> list[tuple[int, object]]:
    """Those of a line that has a comma after its object, or in which `cat` put two. Empty if it is broken otherwise."""
    records = []
    for _, piece in _values(data):
        if not piece.startswith(b"{") or isinstance(record := _parsed(shard, line, piece), RowError):
            return []
        records.append(record)
    return records


def read_values(shard: Shard) -> Records:
    data, line, at = shard_bytes(shard), shard.line, 0
    for index, (start, piece) in enumerate(_values(data)):
        line = line + data.count(b"\n", at, start) if shard.container == "json" else shard.line + index
        at = start
        yield _parsed(shard, line, piece)
