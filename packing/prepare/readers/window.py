"""One pass over a text file that cuts it into shards, holding little more than one of them."""

import re
from collections.abc import Iterator

import numpy as np
import xxhash

from packing.prepare.readers.shard import MAX_ROW_BYTES, Shard, Sizes, Table
from packing.prepare.readers.streams import BOM, CHUNK_BYTES

LINE_END = rb"(?:\r\n?|\n)"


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
