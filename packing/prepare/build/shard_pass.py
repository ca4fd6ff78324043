"""Making a part: for each of its shards, read the rows, run the operators, and tokenize."""

import gc
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from packing.core.paths import join
from packing.core.remote import upload
from packing.core.stamps import refreshed
from packing.media.files import MediaPaths
from packing.media.kinds import Item, items_of
from packing.media.stored import short_digest
from packing.prepare.build.keys import Chosen
from packing.prepare.build.results import (
    UNTOKENIZED,
    Place,
    Result,
    check_kept_alike,
    joined,
    surroundings,
    watched_records,
)
from packing.prepare.formats.hashing import group_hashes, row_hashes
from packing.prepare.formats.survey import unread_columns
from packing.prepare.options import SourceOptions
from packing.prepare.readers import RowSource, SourceShard
from packing.prepare.rows import Row, RowError, TokenRun
from packing.prepare.tokenize.encoder import Encoder
from packing.pretrained.facts import TokenizerFacts
from packing.store.columns import Columns, running_sum
from packing.store.tokens import hashes_of, references_hash, tickets
from packing.store.writing import write_part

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
    shares_cache: bool  # Whether those who do the tasks see the cache of the process that wants the store.
    chosen: Chosen | None
    parts_at: str | None  # The URL of the folder that takes the parts, if not the cache.


def place_of(source: RowSource, shards: Sequence[SourceShard]) -> Place:
    first_lines: dict[str, int] = {}
    for shard in shards:
        for piece in shard.pieces:
            first_lines.setdefault(piece.file, piece.line)
    return Place(MediaPaths(list(first_lines), source.image_root), list(first_lines.values()))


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
        self.job = job

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.job.options, self.job.facts, self.job.tokenizer_file)

    def make_part(self, shards: Sequence[SourceShard], first_number: int) -> tuple[bytes, bytes | None]:
        """Gives the result, and the part unless that has gone into an object store or there is no sample."""
        job, place, content = self.job, place_of(self.job.source, shards), None
        results = [self.run(shard, number, place.paths) for number, shard in enumerate(shards, first_number)]
        batches = {number: each.columns for number, each in enumerate(results) if each.samples}
        check_kept_alike(
            (shards[number].files[0], per, name)
            for number, batch in batches.items()
            for per in batch
            for name in batch[per]
        )
        result = joined(results)
        for per in result.columns.keys() & {"sample", UNTOKENIZED}:
            result.columns[per]["lines"] -= np.array(place.first_lines)[result.columns[per]["files"]]
        result.surroundings = surroundings(place if result.names_files else None, result.image_records)
        if batches and not job.source.holds_tokens:
            result.part, content = write_part(list(batches.values()))
            if job.parts_at:
                upload(join(job.parts_at, result.part.name), content)
                result.part_at, content = job.parts_at, None
        return result.to_bytes(), content

    @_without_collecting()
    def run(self, shard: SourceShard, number: int, paths: MediaPaths) -> Result:
        files = {file: position for position, file in enumerate(paths.files)}
        with recorded_warnings() as messages:
            items: list[Any] = list(self.job.source.read(shard))
        result = (
            _counted(items, files) if self.job.source.holds_tokens else self._tokenized(items, number, files, paths)
        )
        result.file_warnings = messages
        return result

    def _tokenized(self, items: list[Row | RowError], number: int, files: dict[str, int], paths: MediaPaths) -> Result:
        job, ops = self.job, []
        rows = [item for item in items if isinstance(item, Row)]
        errors = [item for item in items if isinstance(item, RowError)] if len(rows) < len(items) else []
        unread = unread_columns(rows, job.options)
        watched = [
            (files[row.file], os.fsdecode(paths.reference(files[row.file], item)))
            for row in rows
            for content in row.contents
            for item in items_of(content)
            if isinstance(item.file, str)
        ]
        records = watched_records(watched, paths)
        of_rows: dict[str, np.ndarray] = {"row_hash": row_hashes(rows)}
        of_rows["group_hash"] = group_hashes(rows, of_rows["row_hash"])
        if job.pipeline:
            rows, outcome = job.pipeline.run(rows, number)
            kept, ops = outcome.kept(len(job.pipeline)), [outcome.to_bytes()]
            of_rows = {name: column[kept] for name, column in (of_rows | job.pipeline.marks(outcome)).items()}
        of_rows["files"] = np.array([files[row.file] for row in rows], np.int32)
        of_rows["lines"] = np.array([row.line for row in rows], np.int64)
        of_rows["positions"], left, columns = np.arange(len(rows)), len(rows), Columns()
        if job.chosen:
            is_chosen = tickets(of_rows["row_hash"], job.chosen.seed, "rows") < job.chosen.share
            columns[UNTOKENIZED] = {name: column[~is_chosen] for name, column in of_rows.items()}
            rows, of_rows = list(compress(rows, is_chosen)), {name: each[is_chosen] for name, each in of_rows.items()}
        encoded = self._encoder.encode(rows)
        errors = sorted([*errors, *encoded.errors], key=lambda error: (files[error.file], error.line))
        positions, tokens = encoded.positions, encoded.per_token["tokens"]  # A row gives no sample, one, or several.
        samples = encoded.per_sample | {name: column[positions] for name, column in of_rows.items()}
        samples["token_hash"] = hashes_of(tokens, encoded.per_token["loss"], samples["lengths"])
        columns |= {"token": encoded.per_token, "sequence": encoded.per_sequence, "sample": samples}
        digests = dict(
            zip(((file, os.fsencode(name)) for file, name in watched), records["digest"].tolist(), strict=True)
        )
        _add_media(columns, encoded.media, paths, digests)
        return Result(
            rows_read=len(items),
            columns=columns,
            skipped=[(files[error.file], error.line, error.reason) for error in errors],
            notes=encoded.notes,
            unread_columns=unread,
            max_token_id=int(tokens.max()) if len(tokens) else -1,
            tokenized_here=any("input_ids" not in rows[position].contents[0] for position in positions.tolist()),
            embeds_images=any(isinstance(item.file, bytes) for item in encoded.media),
            watched=watched,
            image_records=records,
            ops=ops,
            rows_left=[left],
        )


def _add_media(
    columns: Columns, items: Sequence[Item], paths: MediaPaths, known: dict[tuple[int, bytes], bytes]
) -> None:
    """`known` has the digests of the files that the rows name."""
    samples = columns["sample"]
    files = np.repeat(samples["files"], samples["media"]).tolist()
    references = [paths.reference(file, item) for file, item in zip(files, items, strict=True)]
    digests = [
        # An operator may have named a file that no row did.
        0 if isinstance(path, bytes) else short_digest(known.get(key) or refreshed([path])["digest"].tobytes())
        for path, key in zip((item.file for item in items), zip(files, references, strict=True), strict=True)
    ]
    sizes = np.array([len(reference) for reference in references], np.int64)
    columns["image"] = {"image_sizes": sizes, "image_digests": np.array(digests, np.uint64)}
    columns["image_byte"] = {"image_data": np.frombuffer(b"".join(references), np.uint8)}
    firsts = running_sum(samples["media"])
    for sample in np.flatnonzero(samples["media"]).tolist():
        samples["token_hash"][sample] ^= references_hash(references[firsts[sample] : firsts[sample + 1]])


def _counted(runs: list[TokenRun], files: dict[str, int]) -> Result:
    """Megatron's tokens stay where they are; the store holds only what planning asks of each sample."""
    lengths = np.concatenate([run.lengths for run in runs], dtype=np.int32)
    sample = {"lengths": lengths, "supervised": np.maximum(lengths - 1, 0), "positions": np.arange(len(lengths))}
    sample["files"] = np.concatenate([np.full(len(run.lengths), files[run.file], np.int32) for run in runs])
    sample["lines"] = np.concatenate([run.line + np.arange(len(run.lengths)) for run in runs])
    return Result(rows_read=len(lengths), columns={"sample": sample})


@contextmanager
def recorded_warnings() -> Iterator[list[str]]:
    """The readers' warnings, which the store keeps for `inspect` to show."""
    messages: list[str] = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield messages
    messages += [str(each.message) for each in caught if issubclass(each.category, UserWarning)]
