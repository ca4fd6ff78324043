"""A text file as UTF-8 bytes, whatever its place, compression and encoding."""

import bz2
import codecs
import gzip
import lzma
import os
import re
import sys
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from packing.core import paths
from packing.core.imports import require
from packing.core.stamps import stamp_of
from packing.prepare.readers.source import MAX_ROW_BYTES, Shard, Sizes, Table

CHUNK_BYTES = 1 << 20
BOM = codecs.BOM_UTF8
LINE_END = rb"(?:\r\n?|\n)"

_COMPRESSION = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)|(?P<bzip2>BZh[1-9]1AY&SY)|(?P<xz>\xfd7zXZ)"
)
_OPENERS: dict[str, Callable[[BinaryIO], Any]] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
# UTF-32's mark begins with UTF-16's, so it comes first.
_MARKS = {"\ufeff".encode(name): name for name in ("utf-32-le", "utf-32-be", "utf-8", "utf-16-le", "utf-16-be")}

# Bytes that do not decode become bytes that are not UTF-8, so they break their own row and no other.
_MARK_BAD_BYTES = "packplan.mark"
codecs.register_error(_MARK_BAD_BYTES, lambda error: ("\udcff", error.end))


@contextmanager
def decompressed(file: str) -> Iterator[tuple[BinaryIO, str | None]]:
    """The file's content, and the compression that its first bytes showed."""
    with paths.open_file(file) as stream, decompressing(file, stream) as found:
        yield found


@contextmanager
def decompressing(file: str, stream: BinaryIO) -> Iterator[tuple[BinaryIO, str | None]]:
    damaged: tuple[type[Exception], ...] = (EOFError, OSError, zlib.error, lzma.LZMAError)
    found = _COMPRESSION.match(stream.peek(10))  # type: ignore[attr-defined]
    if not (compression := found and found.lastgroup):
        yield stream, None
        return
    if compression == "zstd":
        zstd = require("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd", f"Reading {file}")
        damaged += (zstd.ZstdError,)
        content = zstd.open(stream, options={zstd.DecompressionParameter.window_log_max: 31})  # For `--long`.
    else:
        content = _OPENERS[compression](stream)
    try:
        with content:
            yield content, compression
    except (ConnectionError, PermissionError, FileNotFoundError):
        raise
    except damaged as error:
        if getattr(error, "errno", None):  # The disk's fault, not the content's.
            raise
        raise ValueError(f"{file} is cut short or damaged ({compression}: {error}); copy it again.") from None


def blocks(stream: BinaryIO) -> Iterator[bytes]:
    return iter(lambda: stream.read(CHUNK_BYTES), b"")


def raw_chunks(file: str) -> Iterator[bytes]:
    """The decompressed bytes."""
    with decompressed(file) as (stream, _):
        yield from blocks(stream)


def encoding_of(file: str, head: bytes, given: str | None) -> str:
    """A byte-order mark decides, then the option. Otherwise it is UTF-8: nothing is guessed."""
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if given in ("utf-16", "utf-32") or (not given and head.count(0) > len(head) // 200):
        raise ValueError(
            f"{file} seems to be UTF-16 or UTF-32, and has no byte-order mark that says which. Set `encoding` to "
            "utf-16-le (as Windows writes it), utf-16-be or utf-32-le, or to utf-8 if its zero bytes are meant."
        )
    return "utf-8" if given in (None, "utf-8-sig") else str(given)


def as_utf8(raw: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    if encoding == "utf-8":
        return iter(raw)
    return (text.encode(errors="surrogatepass") for text in codecs.iterdecode(raw, encoding, _MARK_BAD_BYTES))


class _Cursor(NamedTuple):
    key: tuple[Any, ...]
    position: int
    piece: Any  # The items from `position` on that have left the stream.
    stream: Iterator[Any]


# One cursor a thread, on the file that it read last.
_held = threading.local()


def stretch(
    file: str, variant: str, start: int, stop: int, open_stream: Callable[[], Iterator[Any]], origin: int = 0
) -> list[Any]:
    """Slices that cover items `start` to `stop` of a stream of bytes or record batches that begins at `origin`.

    A process that reads its shards in order thus decodes the file once, however many shards it has.
    """
    # A forked child shares its parent's file offsets, so it must not go on with the parent's stream.
    key = (os.getpid(), file, variant, stamp_of(file))
    cursor: _Cursor | None = vars(_held).pop("cursor", None)
    if cursor is None or cursor.key != key or not origin <= cursor.position <= start:
        cursor = _Cursor(key, origin, b"", open_stream())
    _, position, piece, stream = cursor
    slices = []
    while True:
        if position + len(piece) > start:
            slices.append(piece[max(start - position, 0) : stop - position])
        if position + len(piece) >= stop:
            _held.cursor = _Cursor(key, stop, piece[stop - position :], stream)
            return slices
        position += len(piece)
        piece = next(stream, None)
        if piece is None:
            raise paths.shortened(file)


def stored_bytes(shard: Shard) -> bytes:
    file, encoding = shard.file, shard.encoding
    if shard.text is not None:
        return shard.text
    if shard.seekable:
        return paths.read_range(file, shard.start, shard.stop)
    return b"".join(stretch(file, encoding, shard.start, shard.stop, lambda: as_utf8(raw_chunks(file), encoding)))


def with_newlines(data: bytes) -> bytes:
    """With every kind of line end as a newline, and without the byte-order marks that `cat` leaves inside a file."""
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data.removeprefix(BOM).replace(b"\n" + BOM, b"\n") if BOM[0] in data else data


def shard_bytes(shard: Shard) -> bytes:
    return with_newlines(stored_bytes(shard))


def decoded(data: bytes, encoding: str) -> str:
    """`data` is UTF-8 by now; `encoding` is what the file was read as."""
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        near = data[max(error.start - 20, 0) : error.start + 20].decode(errors="replace")
        raise ValueError(
            f"the text is not valid {encoding.upper()} near {near!r}; if the file has another encoding, "
            "name it, such as `encoding: cp1252` for Western Windows or `encoding: gb18030` for Chinese"
        ) from None


def small_text(data: bytes, file: str, given: str | None) -> str:
    """The text of a caption's file."""
    encoding = encoding_of(file, data, given)
    return decoded(with_newlines(b"".join(as_utf8([data], encoding))), encoding)


class Window:
    """`data` is the text that has been read and not yet cut off. It begins on line `line`."""

    def __init__(self, file: str, encoding: str, chunks: Iterator[bytes], sizes: Sizes, *, seekable: bool) -> None:
        self.file, self.encoding, self._sizes, self._seekable = file, encoding, sizes, seekable
        self.data = bytearray()
        self.line = 1
        self._offset = 0
        self._chunks = chunks
        self._ended = False
        self.has(CHUNK_BYTES)
        if self.data.startswith(BOM):
            self.drop(len(BOM))

    @property
    def goal(self) -> int:
        """The size that the next shard should have."""
        return self._sizes.at(self._offset)

    def has(self, size: int) -> bool:
        """Reads on until `data` is that long, and says whether it is."""
        while len(self.data) < size and not self._ended:
            chunk = next(self._chunks, None)
            self._ended = chunk is None
            self.data += chunk or b""
        return len(self.data) >= size

    def end_of(self, pattern: re.Pattern[bytes], at: int) -> int | None:
        """Where a match from `at` ends. It sees as much of the file as the largest row could need."""
        for ahead in (CHUNK_BYTES, MAX_ROW_BYTES + 2):
            self.has(at + ahead)
            found = pattern.match(self.data, at)
            if self._ended or (found and found.end() < len(self.data)):
                return found.end() if found else None
        return None

    def line_at(self, at: int) -> int:
        ends = int(np.count_nonzero(np.frombuffer(self.data, np.uint8)[:at] == ord("\n")))  # Quicker than `count`.
        if self.data.find(b"\r", 0, at) >= 0:
            ends += self.data.count(b"\r", 0, at) - self.data.count(b"\r\n", 0, at)
        return self.line + ends

    def drop(self, size: int) -> None:
        self.line = self.line_at(size)
        self._offset += size
        del self.data[:size]

    def cut(self, size: int, container: str, table: Table | None = None) -> Shard:
        with memoryview(self.data) as view:
            digest = xxhash.xxh3_128_hexdigest(view[:size])
            text = bytes(view[:size]) if self._sizes.keeps_text else None
        place = self._offset, self._offset + size, self.line, size
        self.drop(size)
        return Shard(
            self.file, container, *place, self.encoding, table, digest=digest, seekable=self._seekable, text=text
        )
