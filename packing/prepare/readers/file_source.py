"""Rows from files, here or behind URLs."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path

from packing.core import paths
from packing.core.digests import digest_of
from packing.core.stamps import data_digests, stamps_of, unchanged
from packing.prepare.readers.finding import FoundFiles
from packing.prepare.readers.names import ending_in_identity, format_of_name, stem_and_ending
from packing.prepare.readers.options import ReadOptions
from packing.prepare.readers.reading import cut_file, plan_files, records_in, rows_in
from packing.prepare.readers.shard import Sizes
from packing.prepare.readers.source import RowSource, SourceShard, gathered, piece_key
from packing.prepare.readers.webdataset import is_tar
from packing.prepare.rows import Row, RowError


class FileSource(RowSource):
    def __init__(self, found: FoundFiles, options: ReadOptions, cache: Path) -> None:
        self.files, self.warnings, self.name = found.files, found.warnings, paths.name(found.files[0])
        self.image_root = options.image_root and paths.absolute(options.image_root)
        self._options, self._beside = options, found.beside
        self._memo = cache / "digests" / f"{digest_of(found.given[0])}.json"
        watched = [*self.files, *(facts for _, *more in found.beside.values() for facts in more)]
        self._stamps = dict(zip(watched, stamps_of(watched), strict=True))

    @cached_property
    def _identity(self) -> str:
        digests = data_digests(list(self._stamps), list(self._stamps.values()), self._memo)
        # A file's ending has a say in how it is read; the rest of its name has none.
        return digest_of([digests, [ending_in_identity(file) for file in self.files]])

    def identity(self) -> str:
        return self._identity

    def key(self) -> str:
        endings = [stem_and_ending(file)[1] for file in self.files]
        # A store finds an image by the name of the tar that holds it, or by the name that it has beside its caption.
        holders = [self._beside.get(file, (file,))[0] for file in self.files if file in self._beside or is_tar(file)]
        return digest_of([super().key(), endings, list(map(paths.name, holders))])

    def shards(self, shard_bytes: int = Sizes().least) -> Iterator[SourceShard]:
        pieces = plan_files(self.files, self._beside, self._options, Sizes.growing_from(shard_bytes))
        keyed = (
            (piece_key(piece, paths.name(piece.file), self.image_root or paths.parent(piece.file)), piece)
            for piece in pieces
        )
        with self._unchanged(list(self._stamps)):
            yield from gathered(keyed, shard_bytes)

    def read(self, shard: SourceShard) -> Iterator[Row | RowError]:
        with self._unchanged([*shard.files, *(facts for piece in shard.pieces for facts in piece.beside[1:])]):
            for piece in shard.pieces:
                yield from rows_in(piece, records_in(piece))

    def first_release_cuts(self) -> dict[str, list[int]]:
        if self._beside or any(paths.is_url(file) or format_of_name(file) == "tar" for file in self.files):
            return {}
        total = sum(stamp[0] for stamp in self._stamps.values())
        size = max(64 << 10, min(total // 64, 1 << 20), min(total // 8192, 16 << 20))
        cuts = {file: cut_file(file, (), self._options, Sizes(size, size)) for file in self.files}
        return {file: [piece.line for piece in pieces] for file, pieces in cuts.items()}

    def _unchanged(self, files: list[str]) -> AbstractContextManager[None]:
        return unchanged({file: self._stamps[file] for file in files})
