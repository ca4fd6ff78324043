"""Finds the rows that share a run of words with a benchmark."""

import itertools
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from packing.core.checks import check_choice, check_whole, shown
from packing.prepare.formats.user_code import Folder
from packing.prepare.ops.base import Operator
from packing.prepare.ops.batch import TEXT_COLUMNS, Batch, column_of, row_count, where
from packing.prepare.ops.content import shared, words_of
from packing.prepare.ops.pairs import has_pairs, sides_of

if TYPE_CHECKING:
    from packing.prepare.ops.benchmarks import Benchmarks
    from packing.prepare.ops.summary import ShardSummary

UNCHECKED = "decontaminate cannot check a row that is already tokenized, and lets it pass"


class Overlap(NamedTuple):
    """The first run of words that a row shares with one benchmark."""

    row: int
    benchmark: int
    text: str
    start: int
    item: int


class Decontaminator(Operator):
    """Removes, marks or only counts the rows that share `ngram` words in a row with any text in the files `against`."""

    name = "decontaminate"
    reads, writes = TEXT_COLUMNS, ()
    folder: Folder = None  # Where relative paths start.

    def __init__(
        self, *, against: Any, ngram: int = 13, action: str = "remove", columns: str | Sequence[str] | None = None
    ) -> None:
        self.against = list(against) if isinstance(against, list | tuple) else [against]
        if not self.against or not all(isinstance(each, str | os.PathLike | Mapping) and each for each in self.against):
            raise ValueError(f"against is {shown(against)}; give the benchmarks' files, such as [benchmarks/*.jsonl].")
        self.ngram = check_whole("ngram", ngram, high=1000)
        self.action = check_choice("action", action, ("remove", "mark", "report"))
        self.columns = [columns] if isinstance(columns, str) else columns
        if columns is not None and not (
            isinstance(self.columns, list | tuple) and columns and all(isinstance(name, str) for name in self.columns)
        ):
            raise ValueError(f"columns is {shown(columns)}; give the benchmarks' columns to use, such as [question].")

    @cached_property
    def benchmarks(self) -> "Benchmarks":
        from packing.prepare.ops.benchmarks import Benchmarks  # Imports numba.

        return Benchmarks(self.against, self.folder, self.ngram, self.columns)

    def overlaps(self, batch: Batch) -> list[Overlap]:
        """In order of row, and then of benchmark."""
        sides, owners = sides_of(batch) if has_pairs(batch) else (batch, list(range(row_count(batch))))
        texts = [text or "" for text in shared("text", sides)]
        for owner, turns in zip(list(owners), sides.get("messages", ()), strict=False):
            for turn in turns or ():
                if len(turn) > 2 and isinstance(reasoning := turn.get("reasoning_content"), str):
                    texts.append(reasoning)
                    owners.append(owner)
        loaded = self.benchmarks.loaded
        found, starts, items = loaded.index.search(texts, self.ngram)
        rows: NDArray[np.int64] = np.array(owners, np.int64)[found]
        benchmarks = loaded.benchmarks_of(items)
        firsts = np.unique(rows * len(loaded.facts) + benchmarks, return_index=True)[1]
        chosen = zip(*(column[firsts].tolist() for column in (rows, benchmarks, found, starts, items)), strict=True)
        return [Overlap(row, benchmark, texts[text], start, item) for row, benchmark, text, start, item in chosen]

    def reason(self, overlap: Overlap) -> str:
        words = " ".join(itertools.islice(words_of(overlap.text), overlap.start, overlap.start + self.ngram))
        loaded = self.benchmarks.loaded
        name, line = loaded.facts[overlap.benchmark]["name"], loaded.lines[overlap.item]
        return f'it shares "{words}" with {name}, line {line}'

    def _apply(self, batch: Batch, rank: int | None = None) -> Batch:
        gone = {overlap.row for overlap in self.overlaps(batch)} if self.action == "remove" else ()
        return where(batch, [position not in gone for position in range(row_count(batch))])


def marks(ops: Sequence[Operator], summary: "ShardSummary") -> dict[str, NDArray[np.bool_]]:
    """The store's column that `action: mark` fills, if a step has that. One entry for each row that was read."""
    steps = [step for step, op in enumerate(ops) if isinstance(op, Decontaminator) and op.action == "mark"]
    marked = np.zeros(len(summary.fates), np.bool_)
    marked[[row for row, step, _ in summary.overlaps if step in steps]] = True
    return {"contaminated": marked} if steps else {}


def with_unchecked_noted(batch: Batch) -> Batch:
    if "input_ids" not in batch:
        return batch
    pairs = zip(batch["input_ids"], column_of(batch, "notes"), strict=True)
    return {**batch, "notes": [notes if ids is None else [*(notes or ()), UNCHECKED] for ids, notes in pairs]}
