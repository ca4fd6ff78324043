"""The benchmarks that `decontaminate` checks rows against. Each file is one, and each of its records an item."""

import dataclasses
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packing.core import paths
from packing.core.cache import cache_folder
from packing.core.checks import nearest, shown
from packing.prepare.formats.columns import find_column
from packing.prepare.formats.user_code import Folder
from packing.prepare.ops.ngrams import RunIndex, runs_in
from packing.prepare.readers import Hub, ReadOptions, RowSource, open_source
from packing.prepare.rows import Row, RowError, TokenRun

_HUB_KEYS = ("subset", "split", "revision")
_READING_KEYS = ("format", "encoding", "delimiter", "header")


def as_item(record: Any) -> dict[str, Any]:
    """A `convert` function that lets a record of any shape through."""
    return {"text": "", "item": [record]}


def _open(entry: Any, folder: Folder) -> RowSource:
    given = dict(entry) if isinstance(entry, Mapping) else {"path": entry}
    known = (*(("hub", *_HUB_KEYS) if "hub" in given else ("path",)), *_READING_KEYS)
    for key in given:
        if key not in known:
            raise ValueError(f"a benchmark has no key {shown(key)}; it takes {', '.join(known)}.{nearest(key, known)}")
    where: Any
    if "hub" in given:
        where = Hub(given["hub"], **{key: given[key] for key in _HUB_KEYS if key in given})
        if paths.is_dir(local := paths.absolute(where.name, folder and os.fspath(folder))):
            where = dataclasses.replace(where, name=local)
    elif isinstance(given.get("path"), str | os.PathLike):
        where = paths.absolute(os.fspath(given["path"]), folder and os.fspath(folder))
    else:
        raise ValueError(f"the benchmark {shown(entry)} needs a `path` or a `hub`.")
    reading = {key: given[key] for key in _READING_KEYS if key in given}
    return open_source(where, ReadOptions(convert=as_item, ignore=["item"], **reading), cache_folder(None))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)


class Benchmarks:
    """Files are read when first needed, so that a store which is already built costs only their key."""

    def __init__(self, entries: Sequence[Any], folder: Folder, ngram: int, columns: Sequence[str] | None) -> None:
        self._sources = [_open(entry, folder) for entry in entries]
        self._readings = [
            {k: each[k] for k in _READING_KEYS if k in each} if isinstance(each, Mapping) else {} for each in entries
        ]
        self._ngram, self._columns = ngram, columns
        files = [file for source in self._sources for file in source.files]
        names = list(map(paths.name, files))
        if len(set(names)) < len(names):  # Such as gsm8k/test.jsonl and mmlu/test.jsonl.
            start = len(os.path.commonprefix(files).rpartition("/")[0]) + 1  # noqa: RUF071
            names = [file[start:] for file in files]
        self._name_of = dict(zip(files, names, strict=True))

    def key(self) -> list[Any]:
        """It enters fingerprints, so it holds no version of the readers."""
        return [[source.identity(), reading] for source, reading in zip(self._sources, self._readings, strict=True)]

    @cached_property
    def loaded(self) -> "Loaded":
        facts, runs, lines = list[dict[str, Any]](), [], list[int]()
        for source in self._sources:
            rows = itertools.chain.from_iterable(map(source.read, source.shards()))
            for file, items in itertools.groupby(rows, lambda row: row.file):
                if any(each["name"] == self._name_of[file] for each in facts):
                    continue  # Two patterns name it.
                first, texts, owners = len(lines), list[str](), list[int]()
                for item in items:
                    own = self._texts_of(item)
                    texts += own
                    owners += [len(lines)] * len(own)
                    lines.append(item.line)
                found = runs_in(texts, self._ngram)
                items_of_runs = np.array(owners, np.int32)[found.texts]
                hashes, firsts = np.unique(found.hashes, return_index=True)
                runs.append((hashes, items_of_runs[firsts]))
                count = len(lines) - first
                too_short = count - len(np.unique(items_of_runs))
                if not texts and self._columns:
                    raise ValueError(f"decontaminate: {file} has no text in {shown(self._columns)}; check `columns`.")
                facts.append({"name": self._name_of[file], "items": count, "too_short": too_short})
        if all(each["items"] == each["too_short"] for each in facts):
            raise ValueError(
                f"decontaminate: no text in the benchmarks has {self._ngram} words, so nothing could match; "
                "give a smaller `ngram`."
            )
        return Loaded(facts, RunIndex(runs), np.array(lines, np.int64))

    def _texts_of(self, row: Row | RowError | TokenRun) -> list[str]:
        if isinstance(row, TokenRun):
            raise ValueError(f"decontaminate compares words, and {row.file} holds tokens; give the benchmark's text.")
        if isinstance(row, RowError):
            raise ValueError(f"decontaminate cannot read the benchmark {row}")
        (record,) = row.fields["meta"]["item"]
        if self._columns and isinstance(record, dict):
            record = [record[column] for name in self._columns if (column := find_column(name, list(record)))]
        return list(_texts(record))


class Loaded:
    """Items are numbered through all the benchmarks."""

    def __init__(self, facts: list[dict[str, Any]], index: RunIndex, lines: NDArray[np.int64]) -> None:
        self.facts, self.index, self.lines = facts, index, lines
        self._ends = np.cumsum([each["items"] for each in facts])

    def benchmarks_of(self, items: NDArray[np.int32]) -> NDArray[np.intp]:
        return np.searchsorted(self._ends, items, side="right")
