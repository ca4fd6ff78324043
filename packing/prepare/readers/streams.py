"""A text file as UTF-8 bytes, whatever its compression and encoding."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from packing.core.extras import require
from packing.prepare.readers.cursor import changed, stretch
from packing.prepare.readers.shard import Shard

CHUNK_BYTES = 1 << 20
BOM = codecs.BOM_UTF8

_COMPRESSION = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)|(?P<bzip2>BZh[1-9]1AY&SY)|(?P<xz>\xfd7zXZ)"
)
_OPENERS: dict[str | None, Callable[..., Any]] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
# UTF-32's mark begins with UTF-16's, so it comes first.
_MARKS = ("utf-32-le", "utf-32-be", "utf-8", "utf-16-le", "utf-16-be")

# Bytes that do not decode become bytes that are not UTF-8, so they break their own row and no other.
_MARK_BAD_BYTES = "packplan.mark"
codecs.register_error(_MARK_BAD_BYTES, lambda error: ("\udcff", error.end))


def compression_of(file: str) -> str | None:
    with Path(file).open("rb") as stream:
        found = _COMPRESSION.match(stream.read(10))
    return found.lastgroup if found else None


def raw_chunks(file: str) -> Iterator[bytes]:
    """The decompressed bytes."""
    compression = compression_of(file)
    # Named up here, since an open stream is closed at exit, when the modules have gone.
    damaged = (EOFError, OSError, zlib.error, lzma.LZMAError)
    try:
        if compression == "zstd":
            yield from _zstd_chunks(file)
        else:
            with _OPENERS.get(compression, open)(file, "rb") as stream:
                yield from iter(lambda: stream.read(CHUNK_BYTES), b"")
    except damaged as error:
        if getattr(error, "errno", None):  # The disk's fault, not the content's.
            raise
        raise ValueError(f"{file} is cut short or damaged ({compression}: {error}); copy it again.") from None


def _zstd_chunks(file: str) -> Iterator[bytes]:
    """zstandard's own reader takes a cut file for a whole one, so we follow the frames ourselves."""
    zstandard = require("zstandard", f"Reading {file}")
    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
    frame, gathered = decompressor.decompressobj(), io.BytesIO()
    with Path(file).open("rb") as stream:
        # Small steps, since 2 KB can stand for 64 MB.
        while data := (frame.eof and frame.unused_data) or stream.read(2048):
            if frame.eof:
                frame = decompressor.decompressobj()
            try:
                gathered.write(frame.decompress(data))
            except zstandard.ZstdError as error:
                raise EOFError(error) from None
            if gathered.tell() >= CHUNK_BYTES:
                yield gathered.getvalue()
                gathered = io.BytesIO()
    if not frame.eof:
        raise EOFError("the last frame has no end")
    yield gathered.getvalue()


def encoding_of(head: bytes, given: str | None) -> str:
    """A byte-order mark decides. Without one, only UTF-16 can be told from UTF-8; nothing else is guessed."""
    for encoding in _MARKS:
        if head.startswith("\ufeff".encode(encoding)):
            return encoding
    if given not in (None, "utf-16"):
        return {"utf-8-sig": "utf-8", "utf-32": "utf-32-le"}.get(str(given), str(given))
    sample = head[:65536]
    big, little = sample[0::2].count(0), sample[1::2].count(0)
    encoding = "utf-16-be" if big > little else "utf-16-le"
    mostly_latin = max(big, little) > len(sample) / 8 and min(big, little) < max(big, little) / 4
    # Chinese has few zero bytes, but its line ends have them.
    other_script = sample.count("\n".encode(encoding)) > 0 and "\ufffd" in sample.decode(errors="replace")[:-1]
    return encoding if given or mostly_latin or other_script else "utf-8"


def chunks(file: str, encoding: str) -> Iterator[bytes]:
    if encoding == "utf-8":
        yield from raw_chunks(file)
        return
    decoder = codecs.getincrementaldecoder(encoding)(_MARK_BAD_BYTES)
    for chunk in raw_chunks(file):
        yield decoder.decode(chunk).encode(errors="surrogatepass")
    yield decoder.decode(b"", final=True).encode(errors="surrogatepass")


def shard_bytes(shard: Shard) -> bytes:
    """A shard's text, with every kind of line end as a newline."""
    file, encoding = shard.file, shard.encoding
    if encoding == "utf-8" and compression_of(file) is None:
        with Path(file).open("rb") as stream:
            stream.seek(shard.start)
            data = stream.read(shard.stop - shard.start)
        if len(data) < shard.stop - shard.start:
            raise changed(file)
    else:
        data = b"".join(stretch(file, encoding, shard.start, shard.stop, lambda: chunks(file, encoding)))
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    # Files that were joined with `cat` have byte-order marks inside.
    return data.removeprefix(BOM).replace(b"\n" + BOM, b"\n")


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
