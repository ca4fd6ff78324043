"""One shard's pass: read, run the operators, tokenize, and keep the outcome as a part of the store."""

import json
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from packing.core.files import atomic_file
from packing.core.stamps import RECORD, Stamp, digest_or_zeros, settled, stamp_of
from packing.prepare.options import SourceOptions
from packing.prepare.readers import AbsolutePath, Shard, read_shard
from packing.prepare.rows import Row, RowError
from packing.prepare.store.image_paths import ImagePaths
from packing.prepare.tokenize.encoder import Encoder
from packing.prepare.tokenize.tokenizer import TokenizerFacts

if TYPE_CHECKING:
    from packing.prepare.ops import Pipeline

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True, kw_only=True)
class Job:
    """All that a process needs to make any part of one store."""

    options: SourceOptions
    pipeline: "Pipeline | None"
    facts: TokenizerFacts
    tokenizer_file: Path
    place: ImagePaths
    stamps: list[Stamp]  # Of the files, from when the key was made.
    shards: list[Shard]
    work: Path
    store: Path

    def part(self, number: int) -> Path:
        return self.work / f"{number}.npz"


class PartMaker:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._encoder = Encoder(job.options, job.facts, job.tokenizer_file)
        self._file_numbers = {file: number for number, file in enumerate(job.place.files)}

    def make(self, number: int) -> None:
        job, shard = self._job, self._job.shards[number]
        file = self._file_numbers[shard.file]
        rows: list[Row] = []
        errors: list[RowError] = []
        with recorded_warnings() as messages:
            for item in read_shard(shard):
                (errors if isinstance(item, RowError) else rows).append(item)  # type: ignore[arg-type]
        summary: dict[str, Any] = {"file": file, "rows_read": len(rows) + len(errors), "file_warnings": messages}
        summary["watched"], records = self._watch_images(file, rows)
        arrays: Arrays = {"watched": records}
        if job.pipeline:
            rows, outcome = job.pipeline.run(rows, number)
            arrays["ops"] = np.frombuffer(outcome.to_bytes(), np.uint8)
        arrays |= self._tokenize(file, rows, errors, summary)
        if stamp_of(shard.file) != job.stamps[file]:
            raise ValueError(f"{shard.file} changed while it was being read; start again once it is at rest.")
        errors.sort(key=lambda error: error.line)
        if errors and job.options.on_error == "stop":
            reason = f"{errors[0].reason.rstrip('.')}. To leave such rows out and list them, set on_error: skip."
            raise RowError(errors[0].file, errors[0].line, reason)
        summary["skipped"] = [(error.line, error.reason) for error in errors]
        summary["max_token_id"] = int(arrays["tokens"].max(initial=0))
        arrays["tokens"] = arrays["tokens"].astype(np.min_scalar_type(summary["max_token_id"]))
        arrays["summary"] = np.frombuffer(json.dumps(summary).encode(), np.uint8)
        with atomic_file(job.part(number)) as output:
            np.savez(output, **arrays)  # type: ignore[arg-type]

    def _reference(self, file: int, image: str | bytes) -> bytes:
        return self._job.place.reference(file, image, absolute=isinstance(image, AbsolutePath))

    def _watch_images(self, file: int, rows: Sequence[Row]) -> tuple[list[str], NDArray[np.void]]:
        """Every image file counts for the key, also that of a row which is left out: mended, it might be kept."""
        images = (image for row in rows for image in row.fields.get("images", ()) if isinstance(image, str))
        paths = {self._reference(file, image): image for image in images}
        records = [(settled(stamp_of(path)), digest_or_zeros(path)) for path in paths.values()]
        return [os.fsdecode(reference) for reference in paths], np.array(records, RECORD)

    def _tokenize(self, file: int, rows: Sequence[Row], errors: list[RowError], summary: dict[str, Any]) -> Arrays:
        encoded = self._encoder.encode(rows)
        errors += encoded.errors
        kept = [rows[position] for position in encoded.positions.tolist()]
        references = [self._reference(file, image) for image in encoded.images]
        summary["notes"] = encoded.notes
        summary["tokenized_here"] = any("input_ids" not in row.fields for row in kept)
        summary["embeds_images"] = any(isinstance(image, bytes) for image in encoded.images)
        return {
            **encoded.per_token,
            **encoded.per_sample,
            "positions": encoded.positions,
            "lines": np.array([row.line for row in kept], np.int64),
            "image_sizes": np.array([len(reference) for reference in references], np.int64),
            "image_data": np.frombuffer(b"".join(references), np.uint8),
        }


@contextmanager
def recorded_warnings() -> Iterator[list[str]]:
    """The readers' warnings, which the store keeps so that every start repeats them."""
    messages: list[str] = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield messages
    messages += [str(each.message) for each in caught if issubclass(each.category, UserWarning)]


def read_parts(job: Job, *names: str) -> Iterator[tuple[dict[str, Any], Arrays]]:
    """Each part's summary and these of its arrays, in order."""
    for number in range(len(job.shards)):
        with np.load(job.part(number)) as part:
            yield json.loads(part["summary"].tobytes()), {name: part[name] for name in names}
