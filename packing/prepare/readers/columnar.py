"""Parquet and Arrow files."""

import bisect
import functools
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import xxhash

from packing.core import paths
from packing.core.extras import require
from packing.core.stamps import NO_STAMP, Stamp, settled, stamp_of
from packing.prepare.readers.arrow_values import BATCH_ROWS, batch_digest, label_names, records_of
from packing.prepare.readers.cursor import stretch
from packing.prepare.readers.shard import Records, Shard, Sizes
from packing.prepare.readers.streams import CHUNK_BYTES

# Parquet's sizes are those after dictionary encoding, which can be far below the real ones.
_MAX_SHARD_ROWS = 20_000


class _Group(NamedTuple):
    """A row group or a batch."""

    rows: int
    size: int
    digest: str
    schema: Any


@contextmanager
def _reading(file: str, container: str) -> Iterator[None]:
    arrow = require("pyarrow", f"Reading {file}")
    try:
        yield
    except (arrow.ArrowException, OSError) as error:
        is_systems = isinstance(error, MemoryError | ConnectionError | PermissionError | FileNotFoundError)
        if is_systems or getattr(error, "errno", None):
            raise
        raise ValueError(f"{file} is cut short, damaged or not {container.title()} ({str(error).strip()}).") from None


def _parquet(file: str, metadata: Any = None) -> Any:
    source = paths.RangeFile(file) if paths.is_url(file) else file
    # With a buffer, a row group is read page by page and not at once.
    parquet = require("pyarrow.parquet", f"Reading {file}")
    return parquet.ParquetFile(source, metadata=metadata, buffer_size=1 << 20, pre_buffer=False)


@functools.lru_cache(maxsize=4)
def _footer(file: str, _stamp: Stamp) -> tuple[Any, list[int]]:
    """The metadata and each row group's first row, which every shard of the file needs."""
    metadata = _parquet(file).metadata
    return metadata, [0, *itertools.accumulate(metadata.row_group(n).num_rows for n in range(metadata.num_row_groups))]


def _arrow_batches(file: str) -> Iterator[Any]:
    arrow = require("pyarrow", f"Reading {file}")
    has_footer = paths.read_range(file, 0, min(paths.info(file).size, 6)) == b"ARROW1"
    # Not mapped into memory, where a file that is cut meanwhile would end the process.
    source = paths.open_file(file) if paths.is_url(file) else arrow.OSFile(file)
    if not has_footer:
        return iter(arrow.ipc.open_stream(source))
    reader = arrow.ipc.open_file(source, options=arrow.ipc.IpcReadOptions(use_threads=False))
    return map(reader.get_batch, range(reader.num_record_batches))


def _groups(file: str, container: str) -> Iterator[_Group]:
    if container == "arrow":
        yield from (
            _Group(len(batch), batch.nbytes, batch_digest(batch), batch.schema) for batch in _arrow_batches(file)
        )
        return
    parquet = _parquet(file)
    schema, metadata = parquet.schema_arrow, parquet.metadata
    # A remote file goes by its version, which saves fetching it twice.
    version = settled(stamp_of(file)) if paths.is_url(file) else NO_STAMP
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        digest = xxhash.xxh3_128(schema.remove_metadata().serialize().to_pybytes() + repr(version).encode())
        for column in map(group.column, range(group.num_columns if version == NO_STAMP else 0)):
            start = column.dictionary_page_offset or column.data_page_offset
            stop = start + column.total_compressed_size
            for at in range(start, stop, CHUNK_BYTES):
                digest.update(paths.read_range(file, at, min(at + CHUNK_BYTES, stop)))
        yield _Group(group.num_rows, group.total_byte_size, digest.hexdigest(), schema)


def plan_columnar(file: str, container: str, sizes: Sizes) -> Iterator[Shard]:
    """Small row groups are joined and large ones are split."""
    start = stop = gathered = offset = 0
    covered: list[tuple[str, int, int]] = []

    def cut(schema: Any) -> Shard:
        digest = xxhash.xxh3_128_hexdigest(repr(covered).encode())
        labels = label_names(schema)
        return Shard(file, container, start, stop, start + 1, max(gathered, 1), digest=digest, labels=labels)

    with _reading(file, container):
        for group in _groups(file, container):
            first = 0
            while first < group.rows:
                size = sizes.at(offset)
                step = max(min(group.rows * size // max(group.size, 1), _MAX_SHARD_ROWS), 1)
                taken = min(step, group.rows - first)
                covered.append((group.digest, first, taken))
                first, stop, gathered = first + taken, stop + taken, gathered + group.size * taken // group.rows
                if (taken == step < group.rows) or gathered >= size or stop - start >= _MAX_SHARD_ROWS:
                    yield cut(group.schema)
                    start, offset, gathered, covered = stop, offset + gathered, 0, []
    if stop > start:
        yield cut(group.schema)


def _batches(shard: Shard) -> list[Any]:
    file = shard.file
    if shard.container == "arrow":
        return stretch(file, "arrow", shard.start, shard.stop, lambda: _arrow_batches(file))
    metadata, starts = _footer(file, stamp_of(file))
    first = bisect.bisect_right(starts, shard.start) - 1

    def stream() -> Iterator[Any]:
        parquet, rows = _parquet(file, metadata), min(shard.stop - shard.start, BATCH_ROWS)
        for group in range(first, len(starts) - 1):
            yield from parquet.iter_batches(rows, row_groups=[group], use_threads=False)

    return stretch(file, "parquet", shard.start, shard.stop, stream, origin=starts[first])


def read_columnar(shard: Shard) -> Records:
    with _reading(shard.file, shard.container):
        batches = _batches(shard)
    return records_of(shard.file, shard.line, batches)
