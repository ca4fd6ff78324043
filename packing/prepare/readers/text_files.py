"""Plain text, as lines, paragraphs or whole documents."""

import io
import re
import zlib
from collections.abc import Iterator
from dataclasses import replace

from packing.prepare.readers.source import MAX_ROW_BYTES, TOO_LARGE, Records, Shard
from packing.prepare.readers.streams import LINE_END, Window, decoded, shard_bytes
from packing.prepare.rows import RowError

_REST_OF_LINE = re.compile(rb"[^\r\n]*+(?:%b|\Z)" % LINE_END)
_PARAGRAPH_END = re.compile(rb"(?s).*?(?:(?>%b)[ \t]*+%b|\Z)" % (LINE_END, LINE_END))
_PARAGRAPH = re.compile(rb"(?m)(?:^[ \t]*+[^\n].*+\n?)++")


def plan_lines(window: Window, container: str) -> Iterator[Shard]:
    """Cuts at a line end soon after the goal. A line over the limit gets a shard that only says so."""
    while window.has(1):
        at = _landmark(window) if window.has(window.goal) else len(window.data) - 1
        start = max(window.data.rfind(b"\n", 0, at), window.data.rfind(b"\r", 0, at)) + 1
        end = window.end_of(_REST_OF_LINE, at)
        if end is not None and end - start <= MAX_ROW_BYTES:
            yield window.cut(end, container)
            continue
        if start:
            yield window.cut(start, container)
        yield replace(window.cut(0, "oversize"), size=1)
        while window.has(1) and b"\n" not in window.data and b"\r" not in window.data:
            window.drop(len(window.data))
        window.drop(window.end_of(_REST_OF_LINE, _first_line_end(window.data)) or 0)


def _landmark(window: Window) -> int:
    """A place near the goal that the lines themselves choose, so that mending a row moves no later cut."""
    at, reach = window.goal - 1, window.goal // 16
    lines = bytes(window.data[at : at + reach]).split(b"\n")[1:-1] if window.has(at + reach) else []
    return window.data.index(b"\n%b\n" % min(lines, key=zlib.crc32), at) + 1 if lines else at


def _first_line_end(data: bytearray) -> int:
    return min((at for at in map(data.find, (b"\n", b"\r")) if at >= 0), default=0)


def plan_paragraphs(window: Window) -> Iterator[Shard]:
    while window.has(1):
        at = window.goal if window.has(window.goal) else len(window.data)
        end = window.end_of(_PARAGRAPH_END, at)
        if end is None:
            raise RowError(window.file, window.line_at(at), f"{TOO_LARGE}; is there a blank line between paragraphs?")
        yield window.cut(end, "paragraphs")


def plan_document(window: Window) -> Iterator[Shard]:
    too_large = window.has(MAX_ROW_BYTES + 1)
    yield replace(window.cut(0, "oversize"), size=1) if too_large else window.cut(len(window.data), "document")


def numbered_lines(shard: Shard) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank."""
    for number, line in enumerate(io.BytesIO(shard_bytes(shard)), shard.line):
        if not line.isspace():
            yield number, (line := line.removesuffix(b"\n"))  # Under the same name, so that a long line is held once.


def _paragraphs(shard: Shard) -> Iterator[tuple[int, bytes]]:
    data, line, at = shard_bytes(shard), shard.line, 0
    for found in _PARAGRAPH.finditer(data):
        line += data.count(b"\n", at, found.start())
        at = found.start()
        yield line, found[0].removesuffix(b"\n")


def read_text(shard: Shard) -> Records:
    if shard.container == "document":
        pieces = iter([(1, shard_bytes(shard))])
    else:
        pieces = numbered_lines(shard) if shard.container == "lines" else _paragraphs(shard)
    for line, data in pieces:
        try:
            if len(data) > MAX_ROW_BYTES:
                raise ValueError(TOO_LARGE)
            if (text := decoded(data, shard.encoding)).strip():
                yield line, {"text": text}
        except ValueError as error:
            yield RowError(shard.file, line, str(error))


def read_oversize(shard: Shard) -> Records:
    yield RowError(shard.file, shard.line, f"{TOO_LARGE}; split it")
