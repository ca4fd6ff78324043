"""Reading stretches of a stream that cannot seek, without starting again for each."""

import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from packing.core import paths
from packing.core.stamps import stamp_of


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
