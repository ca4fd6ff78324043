"""Finds the rows that share a run of words with a benchmark."""

import dataclasses
import itertools
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from packing.core import paths
from packing.core.cache import cache_folder
from packing.core.checks import check_choice, check_whole, nearest, shown
from packing.prepare.formats.columns import find_column
from packing.prepare.formats.user_code import Folder
from packing.prepare.ops.batches import TEXT_COLUMNS, Batch, has_pairs, row_count, sides_of, where
from packing.prepare.ops.intermediates import between_words, shared, words_of
from packing.prepare.ops.operators import Operator
from packing.prepare.readers import Hub, ReadOptions, RowSource, open_source
from packing.prepare.rows import Record, RowError

if TYPE_CHECKING:
    from packing.prepare.ops.word_scan import RunIndex

UNCHECKED = "decontaminate cannot check a row that is already tokenized, and lets it pass"
_ESCAPE = re.compile(r"\\(?<!\\\\)\\*+(?:u([0-9a-fA-F]{4})|[nrt])")
_HUB_KEYS = ("subset", "split", "revision")
_READING_KEYS = ("format", "encoding", "delimiter", "header")


class Overlap(NamedTuple):
    """The first run of words that a row shares with one benchmark."""

    row: int
    benchmark: int
    text: str
    start: int
    parted: bool
    item: int


class Benchmark(TypedDict):
    """One file, each of whose records is an item."""

    name: str
    items: int
    too_short: int


class Loaded(NamedTuple):
    benchmarks: list[Benchmark]
    runs: "RunIndex"
    lines: NDArray[np.int64]  # Of the items, which are numbered through all the benchmarks.


class Decontaminator(Operator):
    """Removes, marks or only counts the rows that share `ngram` words in a row with any text in the files `against`."""

    name = "decontaminate"
    reads, writes = TEXT_COLUMNS, ()
    folder: Folder = None  # Where relative paths start.

    def __init__(
        self, *, against: object, ngram: int = 13, action: str = "remove", columns: str | Sequence[str] | None = None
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
    def _sources(self) -> list[tuple[RowSource, Record]]:
        return [_open(entry, self.folder) for entry in self.against]

    def benchmarks_key(self) -> list[object]:
        """It enters fingerprints, so it holds no version of the readers."""
        return [[source.identity(), reading] for source, reading in self._sources]

    @cached_property
    def loaded(self) -> Loaded:
        """Files are read when first needed, so that a store which is already built costs only their key."""
        from packing.prepare.ops.word_scan import RunIndex, runs_in

        name_of = _short_names([file for source, _ in self._sources for file in source.files])
        benchmarks, runs, lines = list[Benchmark](), [], list[int]()
        for source, _ in self._sources:
            if source.holds_tokens:
                raise ValueError(
                    f"decontaminate compares words, and {source.name} holds tokens; give the benchmark's text."
                )
            for file, stretches in itertools.groupby(source.records(), lambda stretch: stretch[0]):
                if any(each["name"] == name_of[file] for each in benchmarks):
                    continue  # Two patterns name it.
                first, texts, owners = len(lines), list[str](), list[int]()
                for item in itertools.chain.from_iterable(records for _, records in stretches):
                    if isinstance(item, RowError):
                        raise ValueError(f"decontaminate cannot read the benchmark {item}")
                    own = self._texts_of(item[1])
                    texts += own
                    owners += [len(lines)] * len(own)
                    lines.append(item[0])
                found = runs_in(texts, self.ngram)
                items_of_runs = np.array(owners, np.int32)[found.texts]
                hashes, firsts = np.unique(found.hashes, return_index=True)
                runs.append((hashes, items_of_runs[firsts]))
                count = len(lines) - first
                too_short = count - len(np.unique(items_of_runs))
                if not texts and self.columns:
                    raise ValueError(f"decontaminate: {file} has no text in {shown(self.columns)}; check `columns`.")
                benchmarks.append({"name": name_of[file], "items": count, "too_short": too_short})
        if all(each["items"] == each["too_short"] for each in benchmarks):
            raise ValueError(
                f"decontaminate: no text in the benchmarks has {self.ngram} words, so nothing could match; "
                "give a smaller `ngram`."
            )
        return Loaded(benchmarks, RunIndex(runs), np.array(lines, np.int64))

    def _texts_of(self, record: object) -> list[str]:
        if self.columns and isinstance(record, dict):
            record = [record[column] for name in self.columns if (column := find_column(name, list(record)))]
        return list(_spellings(_texts(record)))

    def overlaps(self, batch: Batch) -> list[Overlap]:
        """In order of row, and then of benchmark."""
        sides, owners = sides_of(batch) if has_pairs(batch) else (batch, list(range(row_count(batch))))
        texts = [_composed(text or "") for text in shared("text", sides)]
        more = [(owner, _unescaped(text)) for owner, text in zip(owners, texts, strict=True) if _has_escapes(text)]
        for owner, turns in zip(owners, sides.get("messages", ()), strict=False):
            for turn in turns or ():
                if len(turn) > 2:  # Reasoning, or the arguments of calls.
                    besides = [value for key, value in turn.items() if key not in ("role", "content")]
                    more += [(owner, text) for text in _spellings(_texts(besides))]
        texts, owners = texts + [text for _, text in more], owners + [owner for owner, _ in more]
        runs, items = self.loaded.runs.search(texts, self.ngram)
        rows = np.array(owners, np.int64)[runs.texts]
        ends = np.cumsum([each["items"] for each in self.loaded.benchmarks])
        benchmarks = np.searchsorted(ends, items, side="right")
        firsts = np.unique(rows * len(ends) + benchmarks, return_index=True)[1]
        columns = (
            column[firsts].tolist() for column in (rows, benchmarks, runs.texts, runs.starts, runs.parted, items)
        )
        return [
            Overlap(row, benchmark, texts[text], *rest) for row, benchmark, text, *rest in zip(*columns, strict=True)
        ]

    def reason(self, overlap: Overlap) -> str:
        text = "".join(between_words(each) or "" for each in overlap.text) if overlap.parted else overlap.text
        words = " ".join(itertools.islice(words_of(text), overlap.start, overlap.start + self.ngram))
        name, line = self.loaded.benchmarks[overlap.benchmark]["name"], self.loaded.lines[overlap.item]
        return f'it shares "{words}" with {name}, line {line}'

    def _apply(self, batch: Batch, rank: int | None = None) -> Batch:
        gone = {overlap.row for overlap in self.overlaps(batch)} if self.action == "remove" else ()
        return where(batch, [position not in gone for position in range(row_count(batch))])


def _open(entry: object, folder: Folder) -> tuple[RowSource, Record]:
    """An entry of `against`, and its options for reading."""
    given: Record = dict(entry) if isinstance(entry, Mapping) else {"path": entry}
    known = (*(("hub", *_HUB_KEYS) if "hub" in given else ("path",)), *_READING_KEYS)
    for key in given:
        if key not in known:
            raise ValueError(f"a benchmark has no key {shown(key)}; it takes {', '.join(known)}.{nearest(key, known)}")
    place: Hub | str
    if "hub" in given:
        place = Hub(given["hub"], **{key: given[key] for key in _HUB_KEYS if key in given})
        if paths.is_dir(local := paths.absolute(place.name, folder and os.fspath(folder))):
            place = dataclasses.replace(place, name=local)
    elif isinstance(given.get("path"), str | os.PathLike):
        place = paths.absolute(os.fspath(given["path"]), folder and os.fspath(folder))
    else:
        raise ValueError(f"the benchmark {shown(entry)} needs a `path` or a `hub`.")
    reading = {key: given[key] for key in _READING_KEYS if key in given}
    return open_source(place, ReadOptions(**reading), cache_folder(None)), reading


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)


def _spellings(texts: Iterable[str]) -> Iterator[str]:
    for text in texts:
        yield _composed(text)
        if _has_escapes(text):
            yield _unescaped(text)


def _composed(text: str) -> str:
    """An accent is one with its letter, and a ligature or a wide letter is the ordinary one."""
    return text if text.isascii() else unicodedata.normalize("NFKC", text)


def _has_escapes(text: str) -> bool:
    return "\\" in text and _ESCAPE.search(text) is not None


def _unescaped(text: str) -> str:
    """The words of JSON that stands in a text, as a tool's result does, however often it was encoded."""
    return _composed(_ESCAPE.sub(lambda found: chr(int(found[1], 16)) if found[1] else " ", text))


def _short_names(files: list[str]) -> dict[str, str]:
    names = list(map(paths.name, files))
    if len(set(names)) < len(names):  # Such as gsm8k/test.jsonl and mmlu/test.jsonl.
        start = len(os.path.commonprefix(files).rpartition("/")[0]) + 1  # noqa: RUF071
        names = [file[start:] for file in files]
    return dict(zip(files, names, strict=True))
