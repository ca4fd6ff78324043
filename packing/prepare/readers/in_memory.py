"""Rows that a program holds: a list, or a `datasets.Dataset`."""

import hashlib
import json
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from packing.core import paths
from packing.core.digests import digest_of
from packing.prepare.formats.values import as_plain
from packing.prepare.readers.arrow_files import label_names, records_of, serialised
from packing.prepare.readers.file_formats import Planner, rows_in
from packing.prepare.readers.options import ReadOptions
from packing.prepare.readers.source import Labels, Records, RowSource, Section, Shard, Sizes, SourceShard, piece_key
from packing.prepare.rows import Row, RowError

_ROWS_A_BLOCK = 64


class _NumberedRows(RowSource):
    """Rows that are found by their number, which is also their line. Image paths start in the working folder."""

    def __init__(self, name: str, options: ReadOptions) -> None:
        self.name, self.files, self._options = name, [name], options
        self.image_root: str = paths.absolute(options.image_root or Path.cwd())

    @abstractmethod
    def _blocks(self) -> Iterator[tuple[int, bytes | memoryview]]:
        """For each few rows, how many they are and their content."""

    @abstractmethod
    def _records(self, piece: Shard) -> Records: ...

    def _labels(self) -> Labels:
        return ()

    @cached_property
    def _digests(self) -> list[tuple[int, int, bytes]]:
        return [(rows, len(content), hashlib.sha256(content).digest()) for rows, content in self._blocks()]

    def identity(self) -> str:
        return digest_of(["rows", hashlib.sha256(b"".join(digest for *_, digest in self._digests)).hexdigest()])

    def cut(self, section: Section, shard_bytes: int = Sizes().least) -> list[SourceShard]:
        return self._keyed(self._pieces(Sizes.growing_from(shard_bytes)))

    def _keyed(self, pieces: Iterator[Shard]) -> list[SourceShard]:
        formatted = list(Planner(self._options, self._records).formatted(pieces, self.image_root))
        if not formatted:
            raise ValueError(f"{self.name} has no rows.")
        return [SourceShard(piece_key(piece, "", self.image_root), (piece,)) for piece in formatted]

    def _pieces(self, sizes: Sizes) -> Iterator[Shard]:
        start = stop = offset = size = 0
        digest, labels = hashlib.sha256(), self._labels()
        for number, (rows, block_size, block_digest) in enumerate(self._digests, 1):
            digest.update(block_digest)
            stop, size = stop + rows, size + block_size
            if size >= sizes.at(offset) or number == len(self._digests):
                yield Shard(
                    self.files[0], "rows", start, stop, start + 1, size, digest=digest.hexdigest(), labels=labels
                )
                start, offset, size, digest = stop, offset + size, 0, hashlib.sha256()

    def records(self) -> Iterator[tuple[str, Records]]:
        return ((piece.file, self._records(piece)) for piece in self._pieces(Sizes()))

    def read(self, shard: SourceShard) -> Iterator[Row | RowError]:
        for piece in shard.pieces:
            yield from rows_in(piece, self._records(piece))


class ListSource(_NumberedRows):
    def __init__(self, rows: Sequence[object], options: ReadOptions) -> None:
        super().__init__("<list of rows>", options)
        self._rows = list(rows)

    def _blocks(self) -> Iterator[tuple[int, bytes]]:
        for first in range(0, len(self._rows), _ROWS_A_BLOCK):
            records = self._plain_rows(first, first + _ROWS_A_BLOCK)
            values = [each.reason if isinstance(each, RowError) else each for each in records]
            yield len(values), json.dumps(values, default=_spelled_out).encode()

    def _records(self, piece: Shard) -> Records:
        return self._plain_rows(piece.start, piece.stop)

    def _plain_rows(self, start: int, stop: int) -> Records:
        for line, row in enumerate(self._rows[start:stop], start + 1):
            try:
                yield line, as_plain(row)
            except ValueError as error:
                yield RowError(self.name, line, str(error))


def _spelled_out(value: object) -> list[str]:
    return [type(value).__name__, value.hex() if isinstance(value, bytes) else str(value)]


class DatasetSource(_NumberedRows):
    def __init__(self, dataset: Any, options: ReadOptions, name: str = "<dataset>") -> None:
        super().__init__(name, options)
        self._given = dataset

    def _load(self) -> Any:
        if self._given.format["type"] == "custom":
            raise ValueError("The dataset has a transform, which would not be run; use `map`, or the key `convert`.")
        return self._given

    @cached_property
    def _dataset(self) -> Any:
        return self._load().with_format("arrow")

    def _labels(self) -> Labels:
        return label_names(self._dataset.features.arrow_schema)

    def _blocks(self) -> Iterator[tuple[int, bytes | memoryview]]:
        import numpy as np

        labels = ascii(self._labels()).encode()
        for table in self._dataset.iter(_ROWS_A_BLOCK):
            # A copy, so that the bytes depend on the rows alone and not on the chunks or the slices that held them.
            own = table.combine_chunks().take(np.arange(len(table))).replace_schema_metadata()
            yield len(table), labels + serialised(own) if labels != b"()" else serialised(own)

    def _records(self, piece: Shard) -> Records:
        return records_of(piece.file, piece.line, [self._dataset[piece.start : piece.stop]])
