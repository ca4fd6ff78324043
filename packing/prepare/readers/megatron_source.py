"""Megatron's pairs as a source. Its store keeps the lengths, and serves the tokens from the pairs."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from packing.core import paths
from packing.core.cache import cache_folder
from packing.core.digests import digest_of
from packing.core.stamps import NO_STAMP, Stamp, data_digests, stamps_of, unchanged
from packing.prepare.readers.finding import FoundFiles
from packing.prepare.readers.megatron import ENTRIES_AT_ONCE, Pair, PairList, bin_of
from packing.prepare.readers.options import ReadOptions
from packing.prepare.readers.shard import Shard, Sizes
from packing.prepare.readers.source import RowSource, SourceShard
from packing.prepare.rows import TokenRun


class MegatronSource(RowSource):
    holds_tokens = True

    def __init__(self, found: FoundFiles, options: ReadOptions, cache: Path) -> None:
        self.files, self.warnings, self.name = found.files, found.warnings, paths.name(found.files[0])
        self._whole_documents, self._cache = options.whole_documents, cache
        self._stamps = stamps_of(_with_bins(self.files))
        if NO_STAMP in self._stamps:
            PairList(self.files, whole_documents=False)  # Names the file that is missing.

    @cached_property
    def _pairs(self) -> dict[str, Pair]:
        return {pair.file: pair for pair in PairList(self.files, bool(self._whole_documents)).pairs}

    @cached_property
    def _identity(self) -> str:
        return _digest(self.files, self._stamps, self._cache)

    def identity(self) -> str:
        return self._identity

    def serving(self) -> dict[str, Any]:
        stamps: dict[str, Any] = {"stamps": [list(stamp) for stamp in self._stamps]}
        return stamps | ({"whole_documents": True} if self._whole_documents else {})

    def shards(self, shard_bytes: int = Sizes().least) -> Iterator[SourceShard]:
        grouped = [pair for pair in self._pairs.values() if 0 < pair.documents < pair.sequences]
        if grouped and self._whole_documents is None:
            raise ValueError(
                f"{grouped[0].file} has {grouped[0].sequences:,} sequences in {grouped[0].documents:,} document(s), "
                "so each sequence, often one sentence, would be learnt without those before it. Set "
                "`whole_documents: true` to read documents, or `whole_documents: false` to read sequences."
            )
        with unchanged(dict(zip(_with_bins(self.files), self._stamps, strict=True))):
            for pair in self._pairs.values():
                pair.check()
        for number, (file, pair) in enumerate(self._pairs.items()):
            for first in range(0, pair.samples, ENTRIES_AT_ONCE):
                stop = min(first + ENTRIES_AT_ONCE, pair.samples)
                key = digest_of([self.key(), self._whole_documents, number, first])
                yield SourceShard(key[:32], (Shard(file, "megatron", first, stop, first + 1, 4 * (stop - first)),))

    def read(self, shard: SourceShard) -> Iterator[TokenRun]:
        for piece in shard.pieces:
            yield TokenRun(
                piece.file, piece.line, self._pairs[piece.file].lengths(piece.start, piece.stop - piece.start)
            )


def open_tokens(serving: Mapping[str, Any], identity: str) -> PairList:
    """The tokens of a store built from pairs with this identity. `serving` is the store's, with its `files`."""
    files = serving["files"]
    tokens = PairList(files, serving.get("whole_documents", False))
    stamps = stamps_of(_with_bins(files))
    if list(map(list, stamps)) != serving["stamps"] and _digest(files, stamps, cache_folder()) != identity:
        raise ValueError(
            f"{files[0]} or a file beside it has changed since the plan was built; restore it or build again."
        )
    return tokens


def _digest(indexes: list[str], stamps: list[Stamp], cache: Path) -> str:
    stamped = dict(zip(_with_bins(indexes), stamps, strict=True))
    return digest_of("".join(data_digests(stamped, cache / "digests" / f"{digest_of(indexes[0])}.json").values()))


def _with_bins(indexes: list[str]) -> list[str]:
    return [file for index in indexes for file in (index, bin_of(index))]
