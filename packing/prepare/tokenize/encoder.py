"""Rows in, flat columns out."""

import functools
from collections.abc import Iterator, Sequence
from itertools import chain, compress, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from packing.media.processor import image_token_ids
from packing.prepare.options import SourceOptions
from packing.prepare.rows import Row, RowError
from packing.prepare.tokenize.drafts import PIECE, Draft, pieces_of
from packing.prepare.tokenize.engine import FastTokenizer
from packing.prepare.tokenize.pretrained import open_tokenizer
from packing.prepare.tokenize.sequences import Drafter
from packing.prepare.tokenize.tokenizer import FileTokenizer, Tokenizer, TokenizerFacts

_LARGEST = float(np.finfo(np.float32).max)


class Kept(NamedTuple):
    per_sample: dict[str, NDArray[np.float64]]
    per_token: dict[str, NDArray[np.float32]]


def kept_columns(given: Sequence[dict[str, Any] | None], lengths: NDArray[np.int32]) -> tuple[Kept, dict[int, str]]:
    """Also says why the values of some samples do not fit. Those samples have zeros."""
    kept, faults = Kept({}, {}), {}
    ends = np.cumsum(lengths, dtype=np.int64)
    for name in dict.fromkeys(name for values in given if values for name in values):
        column = [(values or {}).get(name) for values in given]
        by_token = isinstance(next((value for value in column if value is not None), None), list)
        array: Any = np.zeros(ends[-1], np.float32) if by_token else np.zeros(len(given))
        (kept.per_token if by_token else kept.per_sample)[name] = array
        for sample, (value, length) in enumerate(zip(column, lengths.tolist(), strict=True)):
            if value is None or isinstance(value, list) != by_token:
                expected = "a list of numbers" if by_token else "one number"
                faults[sample] = f"its {name!r} is not {expected}, as that of the rows before it is"
            elif not by_token:
                array[sample] = value
            elif len(value) != length:
                faults[sample] = (
                    f"its {name!r} has {len(value):,} numbers for {length:,} tokens; give one for each token"
                )
            elif np.abs(numbers := np.array(value, np.float64)).max(initial=0) > _LARGEST:
                faults[sample] = f"its {name!r} has a number that is too large for float32"
            else:
                array[ends[sample] - length : ends[sample]] = numbers
    return kept, faults


Columns = dict[str, NDArray[Any]]

KEPT = "keep."  # Starts the name of a column that the rows brought along.


class Encoded(NamedTuple):
    positions: NDArray[np.int64]  # Each sample's row. A chat may give several samples, one after the other.
    per_token: Columns
    per_sequence: Columns
    per_sample: Columns
    images: list[Any]  # Of all samples, in order.
    errors: list[RowError]
    notes: dict[str, list[int]]  # For each note, the first sample of each row that has it.


@functools.lru_cache(maxsize=1)
def _loaded(file: Path) -> tuple[FileTokenizer, FastTokenizer]:
    """A recipe's sources share a tokenizer, and the file's name is the digest of its content."""
    reference = FileTokenizer(file)
    return reference, FastTokenizer(reference, file)


class Encoder:
    def __init__(self, options: SourceOptions, facts: TokenizerFacts, tokenizer_file: Path) -> None:
        self._options, self._facts = options, facts
        self._tokenizer: Tokenizer
        if facts.backend == "tokenizers":
            loaded, fast = _loaded(tokenizer_file)
            reference: Any = loaded
            self._tokenizer = fast if options.fast_tokenizer else loaded
        else:
            reference = open_tokenizer(facts.backend, tokenizer_file, options.tokenizer, options.trust_remote_code)
            self._tokenizer = reference
        self._reference = reference
        self._drafter = Drafter(options, facts, reference, tokenizer_file.parent)
        self._image_ids = image_token_ids(options.image_tokens, facts)
        # The token that only announces an image, as Gemma 3's does, is no target either.
        self._untaught_ids = [*self._image_ids, *facts.processor.get("token_ids", ())]

    def encode(self, rows: Sequence[Row]) -> Encoded:
        """A fault of one row is listed. One that no row could get past is raised."""
        faults: dict[int, str] = {}
        owners, samples = self._drafted(rows, faults)
        drafts = list(chain.from_iterable(samples))
        tokens, loss, lengths = self._tokenized(drafts)
        per_sequence = self._counted(drafts, tokens, loss, lengths)
        sizes = np.fromiter(map(len, samples), np.int32, len(samples))
        per_sample: Columns = {name: _sums(values, sizes) for name, values in per_sequence.items()}
        positions = np.array(owners, np.int64)
        fields = [rows[position].fields for position in owners]

        kept, kept_faults = kept_columns([each.get("keep") for each in fields], per_sample["lengths"])
        late = kept_faults | dict.fromkeys(np.flatnonzero(_sums(lengths == 0, sizes)).tolist(), "it has no tokens")
        faults |= {int(positions[sample]): reason for sample, reason in late.items()}
        per_token = {"tokens": tokens, "loss": loss} | {KEPT + name: each for name, each in kept.per_token.items()}
        per_sequence = {"sequence_lengths": per_sequence["lengths"], "sequence_images": per_sequence["images"]}
        per_sample |= {KEPT + name: values for name, values in kept.per_sample.items()}
        per_sample |= {"sequences": sizes, "is_document": np.fromiter(map(_is_document, fields), bool, len(fields))}
        if late:
            good = ~np.isin(positions, positions[list(late)])
            samples = list(compress(samples, good))
            per_token = _selected(per_token, np.repeat(good, per_sample["lengths"]))
            per_sequence = _selected(per_sequence, np.repeat(good, sizes))
            per_sample, positions = _selected(per_sample, good), positions[good]

        images: list[Any] = []
        notes: dict[str, list[int]] = {}
        previous = first = -1
        for sample, (position, its_drafts) in enumerate(zip(positions.tolist(), samples, strict=True)):
            own = rows[position].fields
            previous, first = position, first if position == previous else sample
            if len(its_drafts) > 1 or its_drafts[0].notes or its_drafts[0].images or "notes" in own:
                for shape, draft in zip(own.get("sequences", [own]), its_drafts, strict=True):
                    images += shape.get("images", ())[: draft.images]
                for note in chain(own.get("notes", ()), *(draft.notes for draft in its_drafts)):
                    if (noted := notes.setdefault(note, []))[-1:] != [first]:
                        noted.append(first)
        errors = [RowError(rows[at].file, rows[at].line, reason) for at, reason in sorted(faults.items())]
        return Encoded(positions, per_token, per_sequence, per_sample, images, errors, notes)

    def _drafted(self, rows: Sequence[Row], faults: dict[int, str]) -> tuple[list[int], list[list[Draft]]]:
        """Each sample's row, and its drafts."""
        drafter = self._drafter
        owners: list[int] = []
        samples: list[list[Draft]] = []
        for position, row in enumerate(rows):
            for shape in row.fields.get("sequences") or (row.fields,):
                if "messages" in shape:
                    drafter.check_setup(row, shape)
            try:
                made = drafter.drafts(row.fields)
            except ValueError as error:
                faults[position] = str(error)
            else:
                samples += made
                owners += [position] * len(made)
        return owners, samples

    def _tokenized(self, drafts: list[Draft]) -> tuple[NDArray[Any], NDArray[np.bool_], NDArray[np.int32]]:
        """All the drafts' ids and loss, and each one's length."""
        is_given = any(draft.ids is not None for draft in drafts)
        kind = np.dtype(np.int32 if is_given or self._facts.vocab_size > 1 << 16 else np.uint16)
        tokens, loss = bytearray(), bytearray()  # They grow in place, where joining arrays would double the peak.
        lengths = np.zeros(len(drafts), np.int32)
        for owners, batch in self._batches(drafts):
            for (are_ids, tokenizer), run in groupby(batch, lambda draft: (draft.ids is not None, draft.tokenizer)):
                alike = list(run)
                made = _given(alike) if are_ids else _encoded(alike, tokenizer or self._tokenizer)
                ids, flags, counts = self._framed(alike, *made)
                tokens += ids.astype(kind, copy=False).data
                loss += flags.data
                np.add.at(lengths, owners[: len(alike)], counts.astype(np.int32))
                del owners[: len(alike)]
        return np.frombuffer(tokens, kind), np.frombuffer(loss, bool), lengths

    def _batches(self, drafts: list[Draft]) -> Iterator[tuple[list[int], list[Draft]]]:
        """Drafts, or pieces of long ones, few enough to stay in the CPU's cache; and the draft that each is of."""
        owners: list[int] = []
        batch: list[Draft] = []
        size = 0
        for number, draft in enumerate(drafts):
            is_long = len(draft.text) > 2 * PIECE and draft.ids is None and draft.tokenizer is None
            for piece in pieces_of(draft, self._reference) if is_long else (draft,):
                owners.append(number)
                batch.append(piece)
                size += len(piece.text)
                if size >= PIECE:
                    yield owners, batch
                    owners, batch, size = [], [], 0
        yield owners, batch

    def _framed(
        self, drafts: list[Draft], ids: NDArray[Any], loss: NDArray[np.bool_], counts: NDArray[Any]
    ) -> tuple[NDArray[Any], NDArray[np.bool_], NDArray[Any]]:
        """Gives each draft the end and start tokens that it needs, unless it already has them."""
        for frame, is_end in ((self._facts.document_end, True), (self._facts.document_start, False)):
            if not frame:
                continue
            lacking = np.array([draft.needs_end if is_end else draft.needs_start for draft in drafts])
            edges = np.cumsum(counts) - (0 if is_end else counts)
            might_have = np.flatnonzero(lacking & (counts >= len(frame)))
            present = ids[edges[might_have, None] + np.arange(len(frame)) - (len(frame) if is_end else 0)]
            lacking[might_have[(present == frame).all(axis=1)]] = False
            if lacking.any():
                framed = [drafts[n] for n in np.flatnonzero(lacking).tolist()]
                has_loss = [draft.spans is None or (is_end and bool(draft.spans)) for draft in framed]
                places = np.repeat(edges[lacking], len(frame))
                ids = np.insert(ids, places, np.tile(frame, len(framed)))
                loss = np.insert(loss, places, np.repeat(has_loss, len(frame)))
                counts = counts + lacking * len(frame)
        return ids, loss, counts

    def _counted(
        self, drafts: list[Draft], tokens: NDArray[Any], loss: NDArray[np.bool_], lengths: NDArray[np.int32]
    ) -> Columns:
        """Each sequence's counts. Takes the loss off the image tokens."""
        starts = np.cumsum(lengths, dtype=np.int64) - lengths
        images = np.array([draft.images for draft in drafts], np.int32)
        image_tokens = np.zeros_like(images)
        for n in np.flatnonzero(images).tolist():
            own = slice(starts[n], starts[n] + lengths[n])
            image_tokens[n] = np.isin(tokens[own], self._image_ids).sum()
            loss[own] &= ~np.isin(tokens[own], self._untaught_ids)
        # Nothing comes before a sequence's first token, so it is never a target.
        supervised = [
            np.count_nonzero(loss[a + 1 : a + n]) for a, n in zip(starts.tolist(), lengths.tolist(), strict=True)
        ]
        counts = {"lengths": lengths, "supervised": np.array(supervised, np.int32)}
        return counts | {"images": images, "image_tokens": image_tokens}


def _given(drafts: list[Draft]) -> tuple[NDArray[Any], NDArray[np.bool_], NDArray[Any]]:
    counts = np.array([len(draft.ids or ()) for draft in drafts])
    masks = ([1] * count if draft.mask is None else draft.mask for draft, count in zip(drafts, counts, strict=True))
    ids = np.fromiter(chain.from_iterable(draft.ids or () for draft in drafts), np.int32, counts.sum())
    return ids, np.fromiter(chain.from_iterable(masks), bool, len(ids)), counts


def _encoded(drafts: list[Draft], tokenizer: Tokenizer) -> tuple[NDArray[Any], NDArray[np.bool_], NDArray[Any]]:
    ids, counts, spans = tokenizer.encode([draft.text for draft in drafts], [draft.spans or () for draft in drafts])
    loss = np.repeat([draft.spans is None for draft in drafts], counts)
    for start, end in spans.tolist():
        loss[start:end] = True
    return ids, loss, counts


def _sums(values: NDArray[Any], sizes: NDArray[np.int32]) -> NDArray[np.int32]:
    return np.add.reduceat(values, np.cumsum(sizes) - sizes, dtype=np.int32)


def _selected(columns: Columns, wanted: NDArray[np.bool_]) -> Columns:
    return {name: values[wanted] for name, values in columns.items()}


def _is_document(fields: dict[str, Any]) -> bool:
    return "text" in fields or ("input_ids" in fields and "loss_mask" not in fields)
