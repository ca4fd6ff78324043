"""Rows in, flat columns out: each row is drafted, the drafts are tokenized together, and the tokens are counted."""

import functools
from collections.abc import Mapping, Sequence
from itertools import chain, compress, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from packing.media.kinds import COSTS, Item
from packing.media.placeholders import Placeholders
from packing.prepare.options import SourceOptions
from packing.prepare.rows import Fields, Row, RowError
from packing.prepare.tokenize.drafts import Draft, DraftTokenizer, Tokenized
from packing.prepare.tokenize.engine import FastTokenizer
from packing.prepare.tokenize.sequences import Drafter
from packing.pretrained.facts import TokenizerFacts
from packing.pretrained.tokenizers import FileTokenizer, Integers, Reference, Tokenizer, open_tokenizer
from packing.store.columns import KEPT

Columns = dict[str, NDArray[Any]]
Faults = dict[int, str]  # What is wrong with some rows or samples, by their positions.

_LARGEST = float(np.finfo(np.float32).max)


class Encoded(NamedTuple):
    positions: NDArray[np.int64]  # Each sample's row. A chat may give several samples, one after the other.
    per_token: Columns
    per_sequence: Columns
    per_sample: Columns
    media: list[Item]  # Of all samples, in order.
    errors: list[RowError]
    notes: dict[str, list[int]]  # For each note, the first sample of each row that has it.


class Encoder:
    def __init__(self, options: SourceOptions, facts: TokenizerFacts, tokenizer_file: Path) -> None:
        reference, quickest = _tokenizers(options, facts, tokenizer_file)
        self._placeholders = Placeholders(options, facts, reference, tokenizer_file.parent)
        self._drafter = Drafter(options, facts, reference, self._placeholders)
        self._tokenizer = DraftTokenizer(facts, reference, quickest)

    def encode(self, rows: Sequence[Row]) -> Encoded:
        """A fault of one row is listed. One that no row could get past is raised."""
        positions, samples, faults = self._drafted(rows)
        fields = [rows[position].fields for position in positions.tolist()]
        sizes = np.fromiter(map(len, samples), np.int32, len(samples))
        drafts = list(chain.from_iterable(samples))
        tokenized = self._tokenizer.tokenize(drafts)
        if len(drafts) > len(samples):
            _start_pairs_alike(samples, tokenized)
        counts = self._counted(drafts, tokenized)

        per_token: Columns = {"tokens": tokenized.ids, "loss": tokenized.loss}
        per_sequence = {"sequence_lengths": counts["lengths"], "sequence_images": counts["media"]}
        per_sample = {name: _sums(values, sizes) for name, values in counts.items()}
        per_sample |= {"sequences": sizes, "is_document": np.fromiter(map(_is_document, fields), bool, len(fields))}
        late = _add_kept([each.get("keep") for each in fields], per_sample, per_token)
        late |= dict.fromkeys(np.flatnonzero(_sums(counts["lengths"] == 0, sizes)).tolist(), "it has no tokens")
        if late:  # These faults show only in the tokens, and take their rows' other samples with them.
            faults |= {int(positions[sample]): reason for sample, reason in late.items()}
            good = ~np.isin(positions, positions[list(late)])
            per_token = _selected(per_token, np.repeat(good, per_sample["lengths"]))
            per_sequence = _selected(per_sequence, np.repeat(good, sizes))
            per_sample, positions, samples = _selected(per_sample, good), positions[good], list(compress(samples, good))

        media = [item for sample in samples for draft in sample if draft.media for item in draft.media.items]
        errors = [RowError(rows[at].file, rows[at].line, reason) for at, reason in sorted(faults.items())]
        return Encoded(positions, per_token, per_sequence, per_sample, media, errors, _notes(rows, positions, samples))

    def _drafted(self, rows: Sequence[Row]) -> tuple[NDArray[np.int64], list[list[Draft]], Faults]:
        """Each sample's row, and its drafts."""
        positions: list[int] = []
        samples: list[list[Draft]] = []
        faults = {}
        for position, row in enumerate(rows):
            self._drafter.check_setup(row)
            try:
                made = self._drafter.drafts(row)
            except ValueError as error:
                faults[position] = str(error)
            else:
                samples += made
                positions += [position] * len(made)
        return np.array(positions, np.int64), samples, faults

    def _counted(self, drafts: list[Draft], tokenized: Tokenized) -> Columns:
        """Each sequence's counts. Takes the loss off the tokens that stand for media."""
        ids, loss, lengths = tokenized
        ends = np.cumsum(lengths, dtype=np.int64)
        spans = list(zip((ends - lengths).tolist(), ends.tolist(), strict=True))
        costs = {name: np.zeros(len(drafts), np.int32) for name in ("media", *COSTS)}
        for number, draft in enumerate(drafts):
            if draft.media:
                own = slice(*spans[number])
                loss[own] &= ~self._placeholders.untaught(ids[own])
                for name, cost in self._placeholders.costs(draft.media, ids[own]).items():
                    costs[name][number] = cost
        # Nothing comes before a sequence's first token, so it is never a target.
        supervised = [np.count_nonzero(loss[start + 1 : end]) for start, end in spans]
        return {"lengths": lengths, "supervised": np.array(supervised, np.int32)} | costs


def _tokenizers(options: SourceOptions, facts: TokenizerFacts, file: Path) -> tuple[Reference, Tokenizer]:
    """The real tokenizer, and the quickest one that gives its ids."""
    if facts.backend == "tokenizers":
        loaded, fast = _loaded(file)
        return loaded, fast if options.fast_tokenizer else loaded
    reference = open_tokenizer(facts.backend, file, options.tokenizer, options.trust_remote_code)
    return reference, reference


@functools.lru_cache(maxsize=1)
def _loaded(file: Path) -> tuple[FileTokenizer, FastTokenizer]:
    """A recipe's sources share a tokenizer, and the file's name is the digest of its content."""
    reference = FileTokenizer(file)
    return reference, FastTokenizer(reference, file)


def _start_pairs_alike(samples: list[list[Draft]], tokenized: Tokenized) -> None:
    """Scores a pair's sides from the same token.

    The end of the prompt may be a token of its own on one side, and part of the answer's first token on the other.
    """
    edges = iter(pairwise([0, *np.cumsum(tokenized.lengths).tolist()]))
    for drafts in samples:
        sides = [slice(*next(edges)) for _ in drafts]
        prompts = {draft.text[: draft.spans[0][0]] if draft.spans and draft.ids is None else None for draft in drafts}
        if len(drafts) == 1 or len(prompts) > 1 or None in prompts:
            continue
        firsts = [int(tokenized.loss[side].argmax()) for side in sides]
        heads = np.stack([tokenized.ids[side][: min(firsts)] for side in sides])
        start = min([*firsts, *np.flatnonzero((heads != heads[0]).any(axis=0))[:1]])
        for side, first in zip(sides, firsts, strict=True):
            tokenized.loss[side][start:first] = True


def _add_kept(
    given: Sequence[Mapping[str, float | list[float]] | None], per_sample: Columns, per_token: Columns
) -> Faults:
    """Adds a column for each name that the samples keep. A sample whose value does not fit has zeros, and a fault."""
    faults, lengths = {}, per_sample["lengths"]
    ends = np.cumsum(lengths, dtype=np.int64)
    for name in dict.fromkeys(name for values in given if values for name in values):
        column = [(values or {}).get(name) for values in given]
        by_token = isinstance(next((value for value in column if value is not None), None), list)
        array = np.zeros(ends[-1] if by_token else len(given), np.float32 if by_token else np.float64)
        (per_token if by_token else per_sample)[KEPT + name] = array
        for sample, (value, length) in enumerate(zip(column, lengths.tolist(), strict=True)):
            if value is None or isinstance(value, list) != by_token:
                expected = "a list of numbers" if by_token else "one number"
                faults[sample] = f"its {name!r} is not {expected}, as that of the rows before it is"
            elif not isinstance(value, list):
                array[sample] = value
            elif len(value) != length:
                faults[sample] = (
                    f"its {name!r} has {len(value):,} numbers for {length:,} tokens; give one for each token"
                )
            elif np.abs(numbers := np.array(value, np.float64)).max(initial=0) > _LARGEST:
                faults[sample] = f"its {name!r} has a number that is too large for float32"
            else:
                array[ends[sample] - length : ends[sample]] = numbers
    return faults


def _notes(rows: Sequence[Row], positions: Integers, samples: list[list[Draft]]) -> dict[str, list[int]]:
    notes: dict[str, list[int]] = {}
    firsts = positions.searchsorted(positions).tolist()  # The first sample of each one's row.
    for position, first, drafts in zip(positions.tolist(), firsts, samples, strict=True):
        if rows[position].notes or drafts[0].notes or len(drafts) > 1:
            for note in chain(rows[position].notes, *(draft.notes for draft in drafts)):
                if (noted := notes.setdefault(note, []))[-1:] != [first]:
                    noted.append(first)
    return notes


def _sums(values: NDArray[Any], sizes: NDArray[np.int32]) -> NDArray[np.int32]:
    return np.add.reduceat(values, np.cumsum(sizes) - sizes, dtype=np.int32)


def _selected(columns: Columns, wanted: NDArray[np.bool_]) -> Columns:
    return {name: values[wanted] for name, values in columns.items()}


def _is_document(fields: Fields) -> bool:
    return "text" in fields or ("input_ids" in fields and "loss_mask" not in fields)
