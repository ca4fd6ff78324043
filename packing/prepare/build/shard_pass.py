"""One shard's pass: read its rows, run the operators, and tokenize."""

import gc
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from packing.core.stamps import RECORD, refreshed
from packing.media.files import MediaPaths
from packing.media.kinds import COSTS, Item, items_of
from packing.media.stored import short_digest
from packing.prepare.build.results import Place, Result, surroundings, watched_records
from packing.prepare.formats.hashing import row_hashes
from packing.prepare.formats.survey import unread_columns
from packing.prepare.options import SourceOptions
from packing.prepare.readers import RowSource, SourceShard
from packing.prepare.rows import Row, RowError, TokenRun
from packing.prepare.tokenize.encoder import Encoder
from packing.pretrained.facts import TokenizerFacts
from packing.store.columns import Columns

if TYPE_CHECKING:
    from packing.prepare.ops import Pipeline


@dataclass(frozen=True, kw_only=True)
class Job:
    """All that a process needs for any shard of one source."""

    source: RowSource
    options: SourceOptions
    pipeline: "Pipeline | None"
    facts: TokenizerFacts
    tokenizer_file: Path
    tokenizer_files: list[Path]  # All that the encoder reads, which lie in one folder.


def place_of(source: RowSource, shard: SourceShard) -> Place:
    first_lines = {piece.file: piece.line for piece in reversed(shard.pieces)}
    return Place(MediaPaths(list(shard.files), source.image_root), [first_lines[file] for file in shard.files])


@contextmanager
def _without_collecting() -> Iterator[None]:
    """A shard's rows all live to its end, so looking among them for garbage meanwhile only costs time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class ShardPass:
    def __init__(self, job: Job) -> None:
        self._job = job

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self._job.options, self._job.facts, self._job.tokenizer_file)

    @_without_collecting()
    def run(self, shard: SourceShard, number: int) -> Result:
        job, place = self._job, place_of(self._job.source, shard)
        files = {file: position for position, file in enumerate(shard.files)}
        with recorded_warnings() as messages:
            items: list[Any] = list(job.source.read(shard))
        holds_tokens = job.source.holds_tokens
        result = _counted(items, files) if holds_tokens else self._tokenized(items, number, files, place.paths)
        summary, samples = result.summary, result.columns["sample"]
        samples["lines"] -= np.array(place.first_lines)[samples["files"]]
        # Messages hold paths and lines, and operators see them.
        names_files = bool(messages or summary["skipped"] or job.pipeline)
        summary |= {"file_warnings": messages, "names_files": names_files}
        summary["surroundings"] = surroundings(place if names_files else None, result.image_records)
        return result

    def _tokenized(self, items: list[Row | RowError], number: int, files: dict[str, int], paths: MediaPaths) -> Result:
        job, ops = self._job, b""
        rows = [item for item in items if isinstance(item, Row)]
        errors = [item for item in items if isinstance(item, RowError)] if len(rows) < len(items) else []
        summary: dict[str, Any] = {"rows_read": len(items), "unread_columns": unread_columns(rows, job.options)}
        watched = [
            [files[row.file], os.fsdecode(paths.reference(files[row.file], item))]
            for row in rows
            for content in row.contents
            for item in items_of(content)
            if isinstance(item.file, str)
        ]
        records = watched_records(watched, paths)
        of_rows: dict[str, NDArray[Any]] = {"row_hash": row_hashes(rows)}
        if job.pipeline:
            rows, outcome = job.pipeline.run(rows, number)
            kept, ops = outcome.kept(len(job.pipeline)), outcome.to_bytes()
            of_rows = {name: column[kept] for name, column in (of_rows | job.pipeline.marks(outcome)).items()}
        encoded = self._encoder.encode(rows)
        errors = sorted([*errors, *encoded.errors], key=lambda error: (files[error.file], error.line))
        # A row gives no sample, one, or several.
        rows = [rows[position] for position in encoded.positions.tolist()]
        of_rows = {name: column[encoded.positions] for name, column in of_rows.items()}
        tokens = encoded.per_token["tokens"]
        origins: dict[str, NDArray[Any]] = {
            "files": np.array([files[row.file] for row in rows], np.int32),
            "lines": np.array([row.line for row in rows], np.int64),
        }
        columns: Columns = {
            "token": encoded.per_token
            | {"tokens": tokens.astype(np.min_scalar_type(tokens.max(initial=0)), copy=False)},
            "sequence": encoded.per_sequence,
            "sample": encoded.per_sample | origins | of_rows | {"positions": encoded.positions},
        }
        item_files = np.repeat(origins["files"], encoded.per_sample["media"]).tolist()
        columns |= _media_columns(encoded.media, item_files, paths, watched, records)
        summary |= {
            "samples": len(rows),
            "skipped": [(files[error.file], error.line, error.reason) for error in errors],
            "notes": encoded.notes,
            "has_groups": bool((encoded.per_sample["sequences"] > 1).any()),
            "has_images": bool(encoded.media),
            "tokenized_here": any("input_ids" not in row.contents[0] for row in rows),
            "embeds_images": any(isinstance(item.file, bytes) for item in encoded.media),
        }
        return Result(summary, columns, watched, records, ops)


def _media_columns(
    items: Sequence[Item], files: list[int], paths: MediaPaths, watched: list[Any], records: NDArray[np.void]
) -> Columns:
    references = [paths.reference(file, item) for file, item in zip(files, items, strict=True)]
    known = dict(zip(((file, os.fsencode(name)) for file, name in watched), records["digest"].tolist(), strict=True))
    digests = [
        # An operator may have named a file that no row did.
        0 if isinstance(path, bytes) else short_digest(known.get(key) or refreshed([path])["digest"].tobytes())
        for path, key in zip((item.file for item in items), zip(files, references, strict=True), strict=True)
    ]
    sizes = np.array([len(reference) for reference in references], np.int64)
    return {
        "image": {"image_sizes": sizes, "image_digests": np.array(digests, np.uint64)},
        "image_byte": {"image_data": np.frombuffer(b"".join(references), np.uint8)},
    }


def _counted(runs: list[TokenRun], files: dict[str, int]) -> Result:
    """Megatron's tokens stay where they are; the store holds only what planning asks of each sample."""
    lengths = np.concatenate([run.lengths for run in runs], dtype=np.int32)
    none = np.zeros_like(lengths)
    sample = {"lengths": lengths, "supervised": np.maximum(lengths - 1, 0)} | dict.fromkeys(("media", *COSTS), none)
    sample["files"] = np.concatenate([np.full(len(run.lengths), files[run.file], np.int32) for run in runs])
    sample["lines"] = np.concatenate([run.line + np.arange(len(run.lengths)) for run in runs])
    summary = {"rows_read": len(lengths), "samples": len(lengths), "skipped": [], "notes": {}, "unread_columns": []}
    return Result(summary, {"sample": sample}, [], np.zeros(0, RECORD))


@contextmanager
def recorded_warnings() -> Iterator[list[str]]:
    """The readers' warnings, which the store keeps for `inspect` to show."""
    messages: list[str] = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield messages
    messages += [str(each.message) for each in caught if issubclass(each.category, UserWarning)]
