"""Joining the parts of a build into the arrays of a store."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from packing.core.checks import MAX_COUNT
from packing.core.stamps import RECORD
from packing.prepare.build.shard_pass import Arrays, Job, read_parts
from packing.prepare.readers import MegatronDataset
from packing.prepare.store.image_paths import with_example_files
from packing.prepare.store.manifest import Manifest, StoreWriter
from packing.prepare.tokenize.tokenizer import TOKENIZER_FILE

_PER_SAMPLE = ("lengths", "supervised", "images", "image_tokens")
_TYPES: dict[str, DTypeLike] = {
    **dict.fromkeys(_PER_SAMPLE, np.int32),
    "lines": np.int64,
    "token_offsets": np.int64,  # Sample i is tokens[token_offsets[i] : token_offsets[i + 1]].
    "loss_bits": np.uint8,  # One bit a token, highest bit first.
    "first_images": np.int64,  # Each sample's first entry in image_offsets.
    "image_offsets": np.int64,
    "image_data": np.uint8,
}
_SIDE_FILES = ("skipped.jsonl", "watched.jsonl", TOKENIZER_FILE)


def merge_parts(job: Job, folder: Path, name: str) -> tuple[Manifest, NDArray[np.void]]:
    """Writes the arrays. Gives what the manifest says of them, and the records of the watched image files."""
    duplicates, ops_report = _merge_operators(job, name)
    highest = max((summary["max_token_id"] for summary, _ in read_parts(job)), default=0)
    columns = (*_PER_SAMPLE, "tokens", "loss", "lines", "positions", "image_sizes", "image_data", "watched")
    with StoreWriter(folder, {"tokens": np.min_scalar_type(highest), **_TYPES}, _SIDE_FILES) as writer:
        merger = _Merger(writer, len(job.place.files))
        for number, (summary, arrays) in enumerate(read_parts(job, *columns)):
            merger.add(summary, arrays, np.isin(arrays["positions"], duplicates[number] if duplicates else []))
        if job.facts.backend == "tokenizers":
            writer.write(TOKENIZER_FILE, job.tokenizer_file.read_bytes())
        manifest = merger.finish()
    if not 0 < merger.samples <= MAX_COUNT:
        raise ValueError(_why_unusable(job, name, merger))
    return manifest | {"ops_report": ops_report}, np.frombuffer(merger.watched, RECORD)


def index_megatron(files: list[str], folder: Path) -> Manifest:
    """Megatron's tokens stay where they are; the store holds only what planning asks of each sample."""
    with StoreWriter(folder, {"tokens": np.uint8, **_TYPES}, _SIDE_FILES) as writer:
        merger = _Merger(writer, len(files))
        for number, file in enumerate(files):
            lengths = MegatronDataset([file]).lengths
            for first in range(0, len(lengths), 1 << 20):
                chunk = lengths[first : first + (1 << 20)]
                none = np.zeros_like(chunk)
                columns = {
                    "lengths": chunk,
                    "supervised": np.maximum(chunk - 1, 0),
                    "images": none,
                    "image_tokens": none,
                }
                merger.add_samples(number, columns | {"lines": first + 1 + np.arange(len(chunk))})
        return merger.finish() | {"ops_report": None, "rows_read": merger.samples, "max_token_id": -1}


class _Merger:
    def __init__(self, writer: StoreWriter, files: int) -> None:
        self._writer = writer
        self.samples = 0
        self.watched = bytearray()  # Not a list of arrays: a small one kept from each part fragments the heap.
        self.first_skipped: tuple[int, int, str] | None = None
        self._ends = {"token_offsets": 0, "first_images": 0, "image_offsets": 0}
        self._spare_bits = np.zeros(0, bool)
        self._notes: dict[str, dict[str, Any]] = {}
        self._totals: Manifest = {
            **dict.fromkeys(("rows_read", "skipped", "without_loss", "max_token_id"), 0),
            **dict.fromkeys(("tokenized_here", "embeds_images"), False),
            "file_warnings": [],
            "file_samples": [0] * files,
        }
        for name in self._ends:
            writer.append(name, [0])

    def add(self, summary: dict[str, Any], arrays: Arrays, duplicate: NDArray[np.bool_]) -> None:
        file, totals, keep = summary["file"], self._totals, ~duplicate
        self._add_notes(file, summary["notes"], arrays["lines"], keep)
        if duplicate.any():
            arrays = _selected(arrays, keep)
        self.add_samples(file, arrays)
        self._writer.append("tokens", arrays["tokens"])
        bits = np.concatenate([self._spare_bits, arrays["loss"]])
        whole = len(bits) - len(bits) % 8
        self._writer.append("loss_bits", np.packbits(bits[:whole]))
        self._spare_bits = bits[whole:].copy()
        self._writer.append("image_data", arrays["image_data"])
        self._add_offsets("image_offsets", arrays["image_sizes"])
        self._add_lines("skipped.jsonl", [[file, *skipped] for skipped in summary["skipped"]])
        self._add_lines("watched.jsonl", [[file, reference] for reference in summary["watched"]])
        self.watched += arrays["watched"].tobytes()
        if summary["skipped"] and not self.first_skipped:
            self.first_skipped = (file, *summary["skipped"][0])
        totals["file_warnings"] += summary["file_warnings"]
        totals["rows_read"] += summary["rows_read"]
        totals["skipped"] += len(summary["skipped"])
        totals["max_token_id"] = max(totals["max_token_id"], int(arrays["tokens"].max(initial=0)))
        for flag in ("tokenized_here", "embeds_images"):
            totals[flag] |= summary[flag]

    def add_samples(self, file: int, arrays: Arrays) -> None:
        for name in (*_PER_SAMPLE, "lines"):
            self._writer.append(name, arrays[name])
        self._add_offsets("token_offsets", arrays["lengths"])
        self._add_offsets("first_images", arrays["images"])
        self.samples += len(arrays["lengths"])
        self._totals["file_samples"][file] += len(arrays["lengths"])
        self._totals["without_loss"] += int((arrays["supervised"] == 0).sum())

    def finish(self) -> Manifest:
        self._writer.append("loss_bits", np.packbits(self._spare_bits))
        images = hashlib.sha256(np.frombuffer(self.watched, RECORD)["digest"].tobytes()).hexdigest()
        notes = list(self._notes.values())
        return self._totals | {"images_digest": images, "warnings": notes} | self._writer.finish()

    def _add_offsets(self, name: str, sizes: NDArray[Any]) -> None:
        self._writer.append(name, self._ends[name] + np.cumsum(sizes, dtype=np.int64))
        self._ends[name] += int(sizes.sum(dtype=np.int64))

    def _add_lines(self, name: str, entries: list[Any]) -> None:
        self._writer.write(name, "".join(json.dumps(entry) + "\n" for entry in entries).encode())

    def _add_notes(self, file: int, notes: dict[str, list[int]], lines: NDArray[Any], keep: NDArray[np.bool_]) -> None:
        for message, samples in notes.items():
            if len(noted := lines[samples][keep[samples]]):
                first = {"message": message, "rows": 0, "file": file, "line": int(noted[0])}
                self._notes.setdefault(message, first)["rows"] += len(noted)


def _selected(arrays: Arrays, keep: NDArray[np.bool_]) -> Arrays:
    keep_tokens, keep_images = np.repeat(keep, arrays["lengths"]), np.repeat(keep, arrays["images"])
    masks = {
        **dict.fromkeys((*_PER_SAMPLE, "lines"), keep),
        **dict.fromkeys(("tokens", "loss"), keep_tokens),
        "image_sizes": keep_images,
        "image_data": np.repeat(keep_images, arrays["image_sizes"]),
    }
    return arrays | {name: arrays[name][mask] for name, mask in masks.items()}


def _merge_operators(job: Job, name: str) -> tuple[list[NDArray[np.int64]], Any]:
    if not job.pipeline:
        return [], None
    from packing.prepare.ops import ShardSummary

    summaries = (ShardSummary.from_bytes(arrays["ops"].tobytes()) for _, arrays in read_parts(job, "ops"))
    duplicates, report = job.pipeline.merge(summaries, source=name)
    numbers = {file: number for number, file in enumerate(job.place.files)}  # The data may move.
    return duplicates, with_example_files(report, numbers)


def _why_unusable(job: Job, name: str, merger: _Merger) -> str:
    if merger.samples:
        return f"The source {name!r} has {merger.samples:,} rows; the limit is {MAX_COUNT:,}. Split it into several."
    if merger.first_skipped:
        file, line, reason = merger.first_skipped
        return (
            f"Every row of the source {name!r} was skipped. The first: {job.place.files[file]}, line {line}: {reason}"
        )
    return f"The source {name!r} has no rows."
