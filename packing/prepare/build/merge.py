"""Joining the shards' results into a store."""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from packing.core.cache import note_use
from packing.core.checks import MAX_COUNT
from packing.core.folders import Manifest
from packing.core.stamps import RECORD
from packing.prepare.build.keys import KeyedSource
from packing.prepare.build.results import Place, Result, read_result
from packing.prepare.tokenize.pretrained import tokenizer_files
from packing.prepare.tokenize.tokenizer import TOKENIZER_FILE
from packing.store.folder import FORMAT, KEPT, SKIPPED, WATCHED, StoreWriter, Types, selected
from packing.store.token_store import with_files_renamed


class StartAgain(Exception):
    """The merge cannot go on as it has begun."""


class Finished(NamedTuple):
    """What is remembered of a shard until the merge."""

    path: Path
    files: Sequence[str]
    first_lines: list[int]
    rows_read: int
    refused: int
    image_records: bytes  # Not an array: a small one kept from each shard fragments the heap.
    types: tuple[tuple[str, str, str], ...]  # Each column that it needs stored: per what, its name and its type.


def finished(path: Path, place: Place, result: Result) -> Finished:
    summary = result.summary
    unneeded = {"files", "positions"} | (set() if summary.get("has_groups") else {"sequence", "sequences"})
    unneeded |= set() if summary.get("has_images") else {"image", "image_byte"}
    named = [(per, name, array.dtype.str) for per, arrays in result.columns.items() for name, array in arrays.items()]
    types = tuple(each for each in named if summary["samples"] and unneeded.isdisjoint(each[:2]))
    counts = summary["rows_read"], len(summary["skipped"])
    return Finished(path, place.paths.files, place.first_lines, *counts, result.image_records.tobytes(), _shared(types))


@cache
def _shared(value: Any) -> Any:
    """One copy for all the shards that have the same."""
    return value


def merge(
    source: KeyedSource, known: list[Finished], later: Iterable[Finished], file_warnings: list[str], folder: Path
) -> NDArray[np.void]:
    """Writes the store into an empty folder. Gives the records of the image files that its key covers.

    The columns' types are chosen from the `known` shards, so the `later` ones must need no others.
    """
    duplicates, ops_report = _merge_operators(source, known)
    types = _types(source.name, known)
    side_files = tokenizer_files(source.facts, source.cache)
    with contextlib.ExitStack() as stack:
        writer = StoreWriter(folder, types, stack)
        for name in (SKIPPED, WATCHED, TOKENIZER_FILE):
            if name not in side_files:
                writer.write(name, b"")
        for name, path in side_files.items():
            writer.link(name, path)
        merger = _Merger(source, writer, file_warnings)
        for number, shard in enumerate(chain(known, later)):
            if number >= len(known) and _types(source.name, [*known, shard]) != types:
                raise StartAgain
            merger.add(shard, duplicates[number] if duplicates else [])
        manifest = merger.finish()
    records = np.frombuffer(merger.image_records, RECORD)
    key = source.identity | {"images": hashlib.sha256(records["digest"].tobytes()).hexdigest()}
    about = {"key": key, "made_from": source.made_from(), "serving": source.serving(), "ops_report": ops_report}
    tokenizer = {"tokenizer": source.tokenizer_entry(), "tokenizer_files": list(side_files)}
    FORMAT.write(folder, about | tokenizer | manifest)
    return records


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
        self._first_skipped: list[Any] | None = None
        self._notes: dict[str, dict[str, Any]] = {}
        self._counts = dict.fromkeys(("rows_read", "skipped", "without_loss"), 0)
        self._flags = dict.fromkeys(("tokenized_here", "embeds_images"), False)
        self._lists: dict[str, dict[str, None]] = {"file_warnings": dict.fromkeys(file_warnings), "unread_columns": {}}
        self._max_token_id = -1
        self._listed_file: int | None = None
        self._listed: set[str] = set()
        self.image_records = bytearray()

    def add(self, shard: Finished, duplicates: Any) -> None:
        summary, columns, watched, _, _ = read_result(shard.path)
        note_use(shard.path)
        numbers = [self._numbers[file] for file in shard.files]
        samples = columns["sample"]
        samples["lines"] = samples["lines"] + np.array(shard.first_lines)[samples["files"]]
        keep = ~np.isin(samples["positions"], duplicates) if len(duplicates) else np.ones(summary["samples"], bool)
        self._add_notes(summary["notes"], numbers, samples, keep)
        if keep.any():
            self._add_samples(columns if keep.all() else selected(columns, keep), numbers)
        if skipped := [[numbers[file], line, reason] for file, line, reason in summary["skipped"]]:
            self._write_lines(SKIPPED, skipped)
            self._first_skipped = self._first_skipped or skipped[0]
        self._add_watched([(numbers[file], name) for file, name in watched], shard.image_records)
        self._counts["rows_read"] += summary["rows_read"]
        self._counts["skipped"] += len(skipped)
        for name in self._flags:
            self._flags[name] |= summary.get(name, False)
        for name, entries in self._lists.items():
            entries.update(dict.fromkeys(summary[name]))

    def finish(self) -> Manifest:
        self._check_usable()
        return {
            **self._counts,
            **self._flags,
            **{name: list(entries) for name, entries in self._lists.items()},
            "max_token_id": self._max_token_id,
            "file_samples": self._file_samples.tolist(),
            "warnings": list(self._notes.values()),
            **self._writer.finish(),
        }

    def _add_samples(self, columns: Any, numbers: list[int]) -> None:
        self._writer.add(columns)
        samples = columns["sample"]
        self._file_samples[numbers] += np.bincount(samples["files"], minlength=len(numbers))
        self._counts["without_loss"] += int((samples["supervised"] == 0).sum())
        if "token" in columns:
            self._max_token_id = max(self._max_token_id, int(columns["token"]["tokens"].max()))

    def _add_notes(self, notes: dict[str, list[int]], numbers: list[int], samples: Any, keep: NDArray[Any]) -> None:
        for message, noted in notes.items():
            if len(left := np.array(noted, np.intp)[keep[noted]]):
                where = {"file": numbers[samples["files"][left[0]]], "line": int(samples["lines"][left[0]])}
                rows = len(np.unique(samples["positions"][left]))  # A row may give several samples.
                self._notes.setdefault(message, {"message": message, "rows": 0, **where})["rows"] += rows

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

    def _write_lines(self, name: str, entries: list[Any]) -> None:
        self._writer.write(name, "".join(json.dumps(entry) + "\n" for entry in entries).encode())

    def _check_usable(self) -> None:
        name, samples = self._source.name, int(self._file_samples.sum())
        if samples > MAX_COUNT:
            raise ValueError(
                f"The source {name!r} has {samples:,} rows; the limit is {MAX_COUNT:,}. Split it into several."
            )
        if not samples and self._first_skipped:
            file, line, reason = self._first_skipped
            where = f"{self._source.rows.files[file]}, line {line}"
            raise ValueError(f"Every row of the source {name!r} was skipped. The first: {where}: {reason}")
        if not samples:
            raise ValueError(f"The source {name!r} has no rows.")


def _merge_operators(source: KeyedSource, shards: list[Finished]) -> tuple[Sequence[NDArray[np.int64]], Any]:
    if not source.pipeline:
        return [], None
    from packing.prepare.ops import ShardSummary

    summaries = (ShardSummary.from_bytes(read_result(shard.path, with_columns=False).ops) for shard in shards)
    duplicates, report = source.pipeline.merge(summaries, source=source.name)
    numbers = {file: number for number, file in enumerate(source.rows.files)}  # The data may move.
    return duplicates, with_files_renamed(report, numbers)
