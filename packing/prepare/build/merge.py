"""Joining the shards' results into a store."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from packing.core.cache import note_use
from packing.core.checks import MAX_COUNT
from packing.core.errors import RowError
from packing.core.folders import Json
from packing.core.stamps import RECORD
from packing.media.kinds import COSTS
from packing.prepare.build.keys import KeyedSource
from packing.prepare.build.results import Place, Result, read_result
from packing.prepare.tokenize.learning import tokenizer_files
from packing.pretrained.tokenizers import TOKENIZER_FILE
from packing.store.columns import KEPT, Columns, StoreWriter, Types, selected
from packing.store.folder import SKIPPED, WATCHED
from packing.store.manifest import Manifest, Note
from packing.store.token_store import with_files_renamed

ColumnTypes = tuple[tuple[str, str, str], ...]  # For each column: per what, its name and its type.


class Finished(NamedTuple):
    """What is remembered of a shard until the merge."""

    path: Path
    files: Sequence[str]
    first_lines: list[int]
    rows_read: int
    refused: int
    image_records: bytes  # Not an array: a small one kept from each shard fragments the heap.
    types: ColumnTypes  # Of those that it needs stored.

    def errors(self) -> Iterator[RowError]:
        for file, line, reason in read_result(self.path, with_columns=False).summary["skipped"]:
            yield RowError(self.files[file], line, reason)


def finished(path: Path, place: Place, result: Result) -> Finished:
    summary = result.summary
    unneeded = {"files", "positions", "media"} | (set() if summary.get("has_groups") else {"sequence", "sequences"})
    unneeded |= set() if summary.get("has_images") else {"image", "image_byte", *COSTS}
    named = [(per, name, array.dtype.str) for per, arrays in result.columns.items() for name, array in arrays.items()]
    types = tuple(each for each in named if summary["samples"] and unneeded.isdisjoint(each[:2]))
    counts = summary["rows_read"], len(summary["skipped"])
    return Finished(path, place.paths.files, place.first_lines, *counts, result.image_records.tobytes(), _shared(types))


@cache
def _shared(value: ColumnTypes) -> ColumnTypes:
    """One copy for all the shards that have the same."""
    return value


def merge(source: KeyedSource, shards: list[Finished], file_warnings: list[str], folder: Path) -> NDArray[np.void]:
    """Writes the store into an empty folder. Gives the records of the image files that its key covers."""
    duplicates, ops_report = _merge_operators(source, shards)
    with contextlib.ExitStack() as stack:
        merger = _Merger(source, StoreWriter(folder, _types(source.name, shards), stack), file_warnings)
        for shard, its_duplicates in zip(shards, duplicates, strict=True):
            merger.add(shard, its_duplicates)
        merger.finish(ops_report).write(folder)
    return np.frombuffer(merger.image_records, RECORD)


def _types(name: str, shards: list[Finished]) -> Types:
    """Each column in the narrowest type that holds it for all shards."""
    types: Types = {}
    seen: dict[str, tuple[str, str]] = {}
    for shard in shards:
        for per, column, kind in shard.types:
            first_per, first_file = seen.setdefault(column, (per, shard.files[0]))
            if per != first_per:
                raise ValueError(
                    f"In the source {name!r}, the kept column {column.removeprefix(KEPT)!r} has a number for each "
                    f"{first_per} in {first_file}, and later one for each {per}, in {shard.files[0]}; "
                    "give every row the same kind."
                )
            kinds = types.setdefault(per, {})
            kinds[column] = np.promote_types(kind, kinds.get(column, kind))
    return types


class _Merger:
    def __init__(self, source: KeyedSource, writer: StoreWriter, file_warnings: list[str]) -> None:
        self._source, self._writer = source, writer
        self._numbers = {file: number for number, file in enumerate(source.rows.files)}
        self._file_samples = np.zeros(len(source.rows.files), np.int64)
        self._rows_read = self._skipped = self._without_loss = 0
        self._tokenized_here = self._embeds_images = False
        self._max_token_id = -1
        self._first_skipped: RowError | None = None
        self._notes: dict[str, Note] = {}
        self._file_warnings, self._unread_columns = dict.fromkeys(file_warnings), dict[str, None]()
        self._listed_file: int | None = None
        self._listed: set[str] = set()
        self.image_records = bytearray()

    def add(self, shard: Finished, duplicates: np.ndarray) -> None:
        summary, columns, watched, _, _ = read_result(shard.path)
        note_use(shard.path)
        numbers = [self._numbers[file] for file in shard.files]
        samples = columns["sample"]
        samples["lines"] = samples["lines"] + np.array(shard.first_lines)[samples["files"]]
        keep = ~np.isin(samples["positions"], duplicates) if len(duplicates) else np.ones(summary["samples"], bool)
        self._add_notes(summary["notes"], numbers, samples, keep)
        if keep.any():
            self._add_samples(columns if keep.all() else selected(columns, keep), numbers)
        self._write_lines(SKIPPED, [(numbers[file], line, reason) for file, line, reason in summary["skipped"]])
        if shard.refused and not self._first_skipped:
            self._first_skipped = next(shard.errors())
        self._add_watched([(numbers[file], name) for file, name in watched], shard.image_records)
        self._rows_read += shard.rows_read
        self._skipped += shard.refused
        self._tokenized_here |= summary.get("tokenized_here", False)
        self._embeds_images |= summary.get("embeds_images", False)
        self._file_warnings.update(dict.fromkeys(summary["file_warnings"]))
        self._unread_columns.update(dict.fromkeys(summary["unread_columns"]))

    def finish(self, ops_report: Json | None) -> Manifest:
        self._check_usable()
        source, images = self._source, np.frombuffer(self.image_records, RECORD)["digest"]
        side_files = tokenizer_files(source.facts, source.cache)
        for name, path in side_files.items():
            self._writer.link(name, path)
        if TOKENIZER_FILE not in side_files:
            self._writer.write(TOKENIZER_FILE, b"")
        written = self._writer.finish()
        return Manifest(
            key=source.identity | {"images": hashlib.sha256(images.tobytes()).hexdigest()},
            made_from=source.made_from(),
            content_digest=written.content_digest,
            serving=source.serving(),
            tokenizer=source.tokenizer_entry(),
            rows_read=self._rows_read,
            skipped=self._skipped,
            without_loss=self._without_loss,
            file_samples=self._file_samples.tolist(),
            max_token_id=self._max_token_id,
            tokenized_here=self._tokenized_here,
            embeds_images=self._embeds_images,
            warnings=list(self._notes.values()),
            file_warnings=list(self._file_warnings),
            unread_columns=list(self._unread_columns),
            ops_report=ops_report,
            arrays=written.arrays,
            files=written.files,
            tokenizer_files=list(side_files),
        )

    def _add_samples(self, columns: Columns, numbers: list[int]) -> None:
        self._writer.add(columns)
        samples = columns["sample"]
        self._file_samples[numbers] += np.bincount(samples["files"], minlength=len(numbers))
        self._without_loss += int((samples["supervised"] == 0).sum())
        if "token" in columns:
            self._max_token_id = max(self._max_token_id, int(columns["token"]["tokens"].max()))

    def _add_notes(
        self, notes: dict[str, list[int]], numbers: list[int], samples: dict[str, np.ndarray], keep: np.ndarray
    ) -> None:
        for message, noted in notes.items():
            if len(left := np.array(noted, np.intp)[keep[noted]]):
                file, line = numbers[samples["files"][left[0]]], int(samples["lines"][left[0]])
                rows = len(np.unique(samples["positions"][left]))  # A row may give several samples.
                self._notes.setdefault(message, Note(message=message, rows=0, file=file, line=line))["rows"] += rows

    def _add_watched(self, watched: list[tuple[int, str]], records: bytes) -> None:
        """An image is listed once for each file that names it."""
        entries = []
        for position, (file, reference) in enumerate(watched):
            if file != self._listed_file:
                self._listed_file, self._listed = file, set()
            if reference not in self._listed:
                self._listed.add(reference)
                entries.append([file, reference])
                self.image_records += records[position * RECORD.itemsize : (position + 1) * RECORD.itemsize]
        self._write_lines(WATCHED, entries)

    def _write_lines(self, name: str, entries: Sequence[object]) -> None:
        self._writer.write(name, "".join(json.dumps(entry) + "\n" for entry in entries).encode())

    def _check_usable(self) -> None:
        name, samples = self._source.name, int(self._file_samples.sum())
        if samples > MAX_COUNT:
            raise ValueError(
                f"The source {name!r} has {samples:,} rows; the limit is {MAX_COUNT:,}. Split it into several."
            )
        if not samples and self._first_skipped:
            raise ValueError(f"Every row of the source {name!r} was skipped. The first: {self._first_skipped}")
        if not samples:
            raise ValueError(f"The source {name!r} has no rows.")


def _merge_operators(source: KeyedSource, shards: list[Finished]) -> tuple[Sequence[np.ndarray], Json | None]:
    if not source.pipeline:
        return [np.zeros(0, np.int64)] * len(shards), None
    from packing.prepare.ops import ShardSummary

    summaries = (ShardSummary.from_bytes(read_result(shard.path, with_columns=False).ops) for shard in shards)
    duplicates, report = source.pipeline.merge(summaries, source=source.name)
    numbers = {file: number for number, file in enumerate(source.rows.files)}  # The data may move.
    return duplicates, with_files_renamed(report, numbers)
