"""Joining the parts' results into a store. No token is read for it."""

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
from packing.core.paths import join
from packing.core.remote import RemoteFile
from packing.core.stamps import RECORD
from packing.media.kinds import COSTS
from packing.prepare.build.keys import KeyedSource
from packing.prepare.build.results import PART_SUFFIX, UNTOKENIZED, Place, Result, check_kept_alike
from packing.prepare.tokenize.learning import tokenizer_files
from packing.pretrained.tokenizers import TOKENIZER_FILE
from packing.store.columns import Types, running_sum
from packing.store.folder import SKIPPED, WATCHED
from packing.store.manifest import Manifest, Note
from packing.store.token_store import with_files_renamed
from packing.store.writing import StoreWriter

ColumnTypes = tuple[tuple[str, str, str], ...]  # For each column: per what, its name and its type.


class Finished(NamedTuple):
    """What is remembered of a part until the merge."""

    path: Path
    files: Sequence[str]
    first_lines: list[int]
    rows_read: int
    refused: int
    rows_left: list[int]
    image_records: bytes  # Not an array: a small one kept from each part fragments the heap.
    types: ColumnTypes  # Of those that it needs stored.

    def errors(self) -> Iterator[RowError]:
        return (RowError(self.files[file], line, reason) for file, line, reason in Result.read(self.path).skipped)


def finished(path: Path, place: Place, result: Result) -> Finished:
    samples, unneeded = result.columns["sample"], {"files", "positions", "media", UNTOKENIZED}
    if not np.any(samples.get("sequences", 1) > 1):
        unneeded |= {"sequence", "sequences"}
    if not np.any(samples.get("media", 0)):
        unneeded |= {"image", "image_byte", *COSTS}
    named = [(per, name, array.dtype.str) for per, arrays in result.columns.items() for name, array in arrays.items()]
    # Even where no row was chosen, the index lists the others.
    types = tuple(
        each for each in named if (result.samples or UNTOKENIZED in result.columns) and unneeded.isdisjoint(each[:2])
    )
    counts = result.rows_read, len(result.skipped), result.rows_left
    return Finished(path, place.paths.files, place.first_lines, *counts, result.image_records.tobytes(), _shared(types))


@cache
def _shared(value: ColumnTypes) -> ColumnTypes:
    """One copy for all the parts that have the same."""
    return value


def merge(source: KeyedSource, parts: list[Finished], file_warnings: list[str], folder: Path) -> NDArray[np.void]:
    """Writes the store into an empty folder. Gives the records of the image files that its key covers."""
    duplicates, ops_report = _merge_operators(source, parts)
    check_kept_alike((part.files[0], per, name) for part in parts for per, name, _ in part.types)
    types: Types = {"sample": {}}
    for per, name, kind in (each for kinds in dict.fromkeys(part.types for part in parts) for each in kinds):
        types.setdefault(per, {})[name] = kind
    with StoreWriter(folder, types, has_gaps=any(map(len, duplicates))) as writer:
        merger = _Merger(source, writer, file_warnings)
        for part, its_duplicates in zip(parts, duplicates, strict=True):
            merger.add(part, its_duplicates)
        merger.finish(ops_report).write(folder)
    return np.frombuffer(merger.image_records, RECORD)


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

    def add(self, part: Finished, duplicates: np.ndarray) -> None:
        result = Result.read(part.path)
        note_use(part.path)
        numbers = [self._numbers[file] for file in part.files]
        samples, noted = self._with_untokenized(result)
        samples["lines"] = samples["lines"] + np.array(part.first_lines)[samples["files"]]
        keep = ~np.isin(samples["positions"], duplicates) if len(duplicates) else np.ones(len(samples["lines"]), bool)
        self._add_notes(noted, numbers, samples, keep)
        if keep.any():
            self._add_samples(part.path, result, samples, keep)
            self._file_samples[numbers] += np.bincount(samples["files"][keep], minlength=len(numbers))
        self._write_lines(SKIPPED, [(numbers[file], line, reason) for file, line, reason in result.skipped])
        if part.refused and not self._first_skipped:
            self._first_skipped = next(part.errors())
        self._add_watched([(numbers[file], name) for file, name in result.watched], part.image_records)
        self._rows_read += part.rows_read
        self._skipped += part.refused
        self._tokenized_here |= result.tokenized_here
        self._embeds_images |= result.embeds_images
        self._file_warnings.update(dict.fromkeys(result.file_warnings))
        self._unread_columns.update(dict.fromkeys(result.unread_columns))

    def finish(self, ops_report: Json | None) -> Manifest:
        self._check_usable()
        source, images = self._source, np.frombuffer(self.image_records, RECORD)["digest"]
        side_files = tokenizer_files(source.facts, source.cache)
        for name, path in side_files.items():
            self._writer.link(name, path)
        if TOKENIZER_FILE not in side_files:
            self._writer.write(TOKENIZER_FILE, b"")
        index, files = self._writer.finish()
        return Manifest(
            key=source.identity | {"images": hashlib.sha256(images.tobytes()).hexdigest()},
            made_from=source.made_from(),
            content_digest=self._writer.content_digest(),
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
            index=index,
            parts=self._writer.parts,
            files=files,
            tokenizer_files=list(side_files),
        )

    def _with_untokenized(self, result: Result) -> tuple[dict[str, np.ndarray], dict[str, list[int]]]:
        """The samples' columns and notes. A row that was not chosen gets its place among them, with zeros."""
        samples, others = result.columns["sample"], result.columns.get(UNTOKENIZED)
        if others is None:
            return samples, result.notes
        places = samples["positions"].searchsorted(others["positions"])
        lacking = {name: np.zeros(0, kind) for name, kind in self._writer.types["sample"].items()}
        samples = {name: np.insert(column, places, others.get(name, 0)) for name, column in (lacking | samples).items()}
        return samples, {
            note: list(noted + places.searchsorted(noted, "right")) for note, noted in result.notes.items()
        }

    def _add_samples(self, path: Path, result: Result, samples: dict[str, np.ndarray], keep: np.ndarray) -> None:
        self._writer.add(result.columns | {"sample": samples}, None if keep.all() else keep)
        if part := result.part:
            here = path.with_suffix(PART_SUFFIX)
            there = result.part_at and RemoteFile(join(result.part_at, part.name), part.bytes, here)
            self._writer.add_part(part, there or here)
        self._without_loss += int((keep & (samples["supervised"] == 0) & (samples["lengths"] > 0)).sum())
        self._max_token_id = max(self._max_token_id, result.max_token_id)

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


def _merge_operators(source: KeyedSource, parts: list[Finished]) -> tuple[list[np.ndarray], Json | None]:
    """For each part the positions of the rows that are duplicates, and the operators' report."""
    if not source.pipeline:
        return [np.zeros(0, np.int64)] * len(parts), None
    from packing.prepare.ops import ShardSummary

    summaries = (ShardSummary.from_bytes(each) for part in parts for each in Result.read(part.path).ops)
    by_shard, report = source.pipeline.merge(summaries, source=source.name)
    duplicates, remaining = [], iter(by_shard)
    for part in parts:
        firsts = running_sum(part.rows_left)[:-1]
        duplicates.append(np.concatenate([first + next(remaining) for first in firsts]))
    numbers = {file: number for number, file in enumerate(source.rows.files)}  # The data may move.
    return duplicates, with_files_renamed(report, numbers)
