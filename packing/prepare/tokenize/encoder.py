"""Rows in, flat columns out."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from packing.prepare.options import SourceOptions
from packing.prepare.rows import Row, RowError
from packing.prepare.tokenize import encode
from packing.prepare.tokenize.tokenizer import TokenizerFacts
from packing.prepare.tokenize.vision import image_token_ids

Columns = dict[str, NDArray[Any]]

KEPT = "keep."  # Starts the name of a column that the rows brought along.


class Encoded(NamedTuple):
    positions: NDArray[np.int64]  # Of the rows that became samples.
    per_token: Columns
    per_sequence: Columns
    per_sample: Columns
    images: list[Any]  # Of all samples, in order.
    errors: list[RowError]
    notes: dict[str, list[int]]  # Each warning's samples.


class Encoder:
    def __init__(self, options: SourceOptions, facts: TokenizerFacts, tokenizer_file: Path) -> None:
        self._encoder = encode.Encoder(options, facts, tokenizer_file)
        self._image_ids = image_token_ids(options.image_tokens, facts)

    def encode(self, rows: Sequence[Row]) -> Encoded:
        """A fault of one row is listed. One that no row could get past is raised."""
        positions, errors, images = [], [], []
        notes: dict[str, list[int]] = {}
        tokens, loss, sequences, samples = [np.zeros(0, np.int32)], [np.zeros(0, bool)], [], []
        kept_tokens: dict[str, list[Any]] = {}
        kept: dict[str, list[Any]] = {}
        for position, row in enumerate(rows):
            shapes = row.fields.get("sequences") or [row.fields]
            made = self._encoder.encode([row._replace(fields=shape) for shape in shapes])
            if failed := [each for each in made if isinstance(each, RowError)]:
                errors.append(failed[0])
                continue
            counts = []
            for shape, sample in zip(shapes, made, strict=True):
                ids = np.array(sample.ids, np.int32)
                mask = np.array(sample.mask or [sample.spans is None] * len(ids), bool)
                for start, end in (sample.mask is None and sample.spans) or ():
                    mask[start:end] = True
                is_image = np.isin(ids, self._image_ids if sample.shapes else [])
                tokens.append(ids)
                loss.append(mask & ~is_image)
                images += shape.get("images", ())
                counts.append((len(ids), loss[-1][1:].sum(), len(sample.shapes), is_image.sum()))
            for note in dict.fromkeys([*row.fields.get("notes", ()), *(n for each in made for n in each.notes)]):
                notes.setdefault(note, []).append(len(positions))
            for name, value in row.fields.get("keep", {}).items():
                (kept_tokens if isinstance(value, list) else kept).setdefault(KEPT + name, []).append(value)
            positions.append(position)
            sequences += counts
            samples.append((*np.sum(counts, axis=0), len(counts), "text" in row.fields))
        names = ("lengths", "supervised", "images", "image_tokens", "sequences", "is_document")
        per_sample = dict(zip(names, np.array(samples, np.int32).reshape(-1, 6).T, strict=True))
        per_sample["is_document"] = per_sample["is_document"].astype(bool)
        by_sequence = np.array(sequences, np.int32).reshape(-1, 4).T
        return Encoded(
            np.array(positions, np.int64),
            {"tokens": np.concatenate(tokens), "loss": np.concatenate(loss)}
            | {name: np.concatenate(values).astype(np.float32) for name, values in kept_tokens.items()},
            {"sequence_lengths": by_sequence[0], "sequence_images": by_sequence[2]},
            per_sample | {name: np.array(values, np.float64) for name, values in kept.items()},
            images,
            errors,
            notes,
        )
