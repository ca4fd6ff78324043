"""Megatron's .bin/.idx pairs as a source. A build takes their lengths, and the tokens stay where they lie."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from packing.core import paths
from packing.core.digests import digest_of
from packing.core.stamps import NO_STAMP, stamps_of, unchanged
from packing.prepare.readers.finding import FoundFiles, PathLike
from packing.prepare.readers.options import ReadOptions
from packing.prepare.readers.source import RowSource, Section, Shard, Sizes, SourceShard
from packing.prepare.rows import Record, TokenRun
from packing.store.megatron import ENTRIES_AT_ONCE, Pair, PairList, pairs_digest, with_bins


def is_megatron(files: Sequence[PathLike]) -> bool:
    """Whether the files that `find_files` gave are Megatron indexes."""
    others = [file for file in files if not os.fspath(file).endswith(".idx")]
    if 0 < len(others) < len(files):
        raise ValueError(f"{others[0]} is in one source with Megatron .idx files; give those a source of their own.")
    return not others


class MegatronSource(RowSource):
    holds_tokens = True

    def __init__(self, found: FoundFiles, options: ReadOptions, cache: Path) -> None:
        self.files, self.warnings, self.name = found.files, found.warnings, paths.name(found.files[0])
        self._whole_documents, self._cache = options.whole_documents, cache
        self._stamps = stamps_of(with_bins(self.files))
        if NO_STAMP in self._stamps:
            PairList(self.files, whole_documents=False)  # Names the file that is missing.

    @cached_property
    def _pairs(self) -> dict[str, Pair]:
        return {pair.file: pair for pair in PairList(self.files, bool(self._whole_documents)).pairs}

    @cached_property
    def _identity(self) -> str:
        return pairs_digest(self.files, self._stamps, self._cache)

    def identity(self) -> str:
        return self._identity

    def serving(self) -> Record:
        stamps: dict[str, object] = {"stamps": [list(stamp) for stamp in self._stamps]}
        return stamps | ({"whole_documents": True} if self._whole_documents else {})

    def cut(self, section: Section, shard_bytes: int = Sizes().least) -> list[SourceShard]:
        grouped = [pair for pair in self._pairs.values() if 0 < pair.documents < pair.sequences]
        if grouped and self._whole_documents is None:
            raise ValueError(
                f"{grouped[0].file} has {grouped[0].sequences:,} sequences in {grouped[0].documents:,} document(s), "
                "so each sequence, often one sentence, would be learnt without those before it. Set "
                "`whole_documents: true` to read documents, or `whole_documents: false` to read sequences."
            )
        with unchanged(dict(zip(with_bins(self.files), self._stamps, strict=True))):
            for pair in self._pairs.values():
                pair.check()
        shards = []
        for number, (file, pair) in enumerate(self._pairs.items()):
            for first in range(0, pair.samples, ENTRIES_AT_ONCE):
                stop = min(first + ENTRIES_AT_ONCE, pair.samples)
                key = digest_of([self.key(), self._whole_documents, number, first])
                piece = Shard(file, "megatron", first, stop, first + 1, 4 * (stop - first))
                shards.append(SourceShard(key[:32], (piece,)))
        return shards

    def read(self, shard: SourceShard) -> Iterator[TokenRun]:
        for piece in shard.pieces:
            yield TokenRun(
                piece.file, piece.line, self._pairs[piece.file].lengths(piece.start, piece.stop - piece.start)
            )
