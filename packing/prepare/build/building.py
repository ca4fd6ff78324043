"""One store's build: have the source cut, have the parts made that have no result yet, and merge."""

import contextlib
import functools
import logging
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TypeVar

from packing.core import paths
from packing.core.digests import digest_of
from packing.core.errors import DamagedError
from packing.core.files import atomic_folder, locked, remove, remove_partials
from packing.core.machine import usable_cores
from packing.core.progress import printable, progress_bar
from packing.core.remote import sizes_under
from packing.prepare.build.image_check import ImageCheck
from packing.prepare.build.keys import KeyedSource
from packing.prepare.build.merge import Finished, finished, merge
from packing.prepare.build.refusals import refusal
from packing.prepare.build.results import IN_USE, PART_SUFFIX, SHARDS, Result, find_result
from packing.prepare.build.shard_pass import Job, place_of, recorded_warnings
from packing.prepare.build.tasks import FETCHED, Cut, CutTask, PartTask, Task, copies, cut_tasks
from packing.prepare.rows import Row
from packing.prepare.tokenize.learning import backend_file, check_tokenizer_files, tokenizer_files
from packing.store.columns import ColumnFile

logger = logging.getLogger("packplan")

Kind = TypeVar("Kind", CutTask, PartTask)

_ROUNDS = 5  # Another is needed only where an image has changed, or a result has gone.
# A long build begins with a sample of its tasks, and ends as soon as a fault has shown itself to be common.
_LONG_BUILD_TASKS, _SAMPLED_TASKS = 24, 12
_COMMON_SHARE, _COMMON_ROWS = 0.01, 20


@dataclass(frozen=True, kw_only=True)
class Builders:
    """Who does the tasks, and where they put the parts."""

    execute: Callable[[Job, list[Task]], Generator[Task, None, None]]  # Yields each task once it has its result.
    workers: int
    share_cache: bool
    parts_at: str | None


class _Changed(Exception):
    """A result is out of date as soon as it is made."""


def build_store(source: KeyedSource, folder: Path, builders: Builders, *, check: bool) -> None:
    """With `check`, the parts that earlier builds have made are read through before they are used."""
    results = source.cache / SHARDS / digest_of([source.treatment, bool(builders.parts_at)])[:32]
    check_tokenizer_files(source.facts, source.cache)
    for each in (results, folder.parent):
        each.mkdir(parents=True, exist_ok=True)
    _sweep(source.cache)
    with locked(results / IN_USE, shared=True):
        for _ in range(_ROUNDS):
            try:
                parts, file_warnings = _Round(source, builders, check).finish(results)
                with locked(folder.with_suffix(".lock")):  # One process merges, and the others find the store.
                    if not folder.exists():
                        with atomic_folder(folder) as partial:
                            records = merge(source, parts, file_warnings, partial)
                            ImageCheck(partial, source.image_paths, source.cache).remember(records)
                return _remove_copies(source, results / FETCHED)
            except _Changed:
                continue
    raise ValueError(f"The files of the source {source.name!r} keep changing; start again once they are at rest.")


@functools.cache
def _sweep(cache: Path) -> None:
    """A writer sweeps its own folder, but a build that was killed may never be repeated with the same options."""
    for folder in (*cache.glob("*/"), *cache.glob(f"{SHARDS}/*/")):
        remove_partials(folder)


def _remove_copies(source: KeyedSource, fetched: Path) -> None:
    """Other sources may be having theirs read."""
    names = {
        paths.copy_name(file) for section in source.rows.sections() for file in section.files if paths.is_url(file)
    }
    for copy in fetched.glob("*"):
        if copy.name.partition("-")[0] in names:
            remove(copy)


def _identity(task: PartTask) -> tuple[Path, str, int]:
    """Parts with the same content share a result, but each has its own place."""
    return task.result, task.shards[0].pieces[0].file, task.shards[0].pieces[0].line


class _Round:
    def __init__(self, source: KeyedSource, builders: Builders, check: bool) -> None:
        self._source, self._builders, self._check = source, builders, check
        self._cuts: dict[int, Cut] = {}
        self._done: dict[tuple[Path, str, int], Finished] = {}
        self._listing = functools.cache(sizes_under)

    def finish(self, results: Path) -> tuple[list[Finished], list[str]]:
        """The parts, and what was noticed in cutting the files."""
        cutting = cut_tasks(self._source.rows, results, self._builders.workers)
        self._see_through("Reading", cutting, self._cut_to_do, self._parts_made_with)
        tasks = [part for task in cutting for part in task.parts(self._cuts[task.number])]
        if not tasks:
            raise ValueError(f"{self._source.rows.name} has no rows.")
        parts = self._see_through("Tokenizing", tasks, self._part_to_do, lambda task: [self._done[_identity(task)]])
        return parts, [warning for task in cutting for warning in self._cuts[task.number].warnings]

    def _see_through(
        self,
        verb: str,
        tasks: list[Kind],
        to_do: Callable[[Kind, bool], Kind | None],
        parts_of: Callable[[Kind], list[Finished]],
    ) -> list[Finished]:
        """Raises for the rows that cannot be used: at the end, or once they are many among those read so far."""
        count: int = len(tasks)
        stops = self._source.options.on_error == "stop"
        spread = [(count - 1) * each // (_SAMPLED_TASKS - 1) for each in range(_SAMPLED_TASKS)]
        sample: list[int] = spread if stops and count > _LONG_BUILD_TASKS else []
        order = list(dict.fromkeys([*sample, *range(count)]))
        lacking: dict[Path, Task] = {}
        for task in filter(None, (to_do(tasks[number], False) for number in order)):
            lacking.setdefault(task.result, task)
        seen: dict[int, list[Finished]] = {}
        rows = refused = 0
        with contextlib.closing(self._work(verb, list(lacking.values()), count)) as work:
            for number in order:
                while to_do(tasks[number], True):
                    if next(work, None) is None:
                        raise _Changed
                seen[number] = made = parts_of(tasks[number])
                rows, refused = (
                    rows + sum(part.rows_read for part in made),
                    refused + sum(part.refused for part in made),
                )
                if 0 < len(sample) <= len(seen) < count and refused >= max(rows * _COMMON_SHARE, _COMMON_ROWS):
                    break
        parts = [part for number in sorted(seen) for part in seen[number]]
        if refused and stops and (len(seen) < count or isinstance(tasks[0], PartTask)):
            errors = chain.from_iterable(part.errors() for part in parts if part.refused)
            raise refusal(self._source.name, errors, rows, is_whole=len(seen) == count)
        return parts

    def _work(self, verb: str, tasks: list[Task], among: int) -> Generator[Task, None, None]:
        """Goes on for as long as it is iterated."""
        if not tasks:
            return
        name, first = self._source.name, tasks[0]
        if isinstance(first, PartTask):
            logger.info("Tokenizing %d of the %d parts of %s", len(tasks), among, printable(name))
        with (
            progress_bar(f"{verb} {name}", len(tasks)) as advance,
            contextlib.closing(self._builders.execute(self._job(tasks), tasks)) as finishing,
        ):
            for task in finishing:
                advance(1)
                yield task

    def _cut_to_do(self, task: CutTask, _is_new: bool) -> CutTask | None:
        if task.number not in self._cuts:
            source = self._source
            # Rows that come from no file are in this process already.
            cut = task.found(source.options.convert) if task.files else task.cut(source.rows)
            if cut is None:
                return task
            self._cuts[task.number] = cut
        return None

    def _parts_made_with(self, task: CutTask) -> list[Finished]:
        parts = task.parts(self._cuts[task.number]) if task.makes_parts else []
        return [self._done[_identity(part)] for part in parts if not self._part_to_do(part, False)]

    def _part_to_do(self, task: PartTask, is_new: bool) -> PartTask | None:
        """A part that has a result is added to those that are done instead."""
        if _identity(task) not in self._done:
            place = place_of(self._source.rows, task.shards)
            path, result = find_result(task.result, place)
            if result and not (is_new or self._has_its_part(path, result)):
                path.unlink(missing_ok=True)
                result = None
            if result is None:
                return task._replace(result=path)
            self._done[_identity(task)] = finished(path, place, result)
        return None

    def _has_its_part(self, path: Path, result: Result) -> bool:
        part, file = result.part, path.with_suffix(PART_SUFFIX)
        if part is None:
            return True
        if result.part_at:  # It may have been made since the listing.
            is_listed = self._listing(result.part_at).get(part.name) == part.bytes
            return is_listed or paths.is_file(paths.join(result.part_at, part.name))
        is_there = file.is_file() and file.stat().st_size == part.bytes
        return is_there and (not self._check or ColumnFile(part, file, DamagedError).is_sound())

    def _job(self, tasks: Sequence[Task]) -> Job:
        source, pipeline, shares_cache = self._source, self._source.pipeline, self._builders.share_cache
        first = next((task for task in tasks if isinstance(task, PartTask) or task.makes_parts), None)
        if pipeline and first:
            # The shard's own pass gives the warnings again.
            with recorded_warnings(), copies(first.files, first.result, shares_cache=shares_cache):
                shards = first.shards if isinstance(first, PartTask) else first.cut(source.rows).shards
                rows = (row for shard in shards for row in source.rows.read(shard) if isinstance(row, Row))
                pipeline = pipeline.tuned(rows, workers=min(self._builders.workers, usable_cores()))
        return Job(
            source=source.rows,
            options=source.options,
            pipeline=pipeline,
            facts=source.facts,
            tokenizer_file=backend_file(source.facts, source.cache),
            tokenizer_files=list(tokenizer_files(source.facts, source.cache).values()),
            shares_cache=shares_cache,
            parts_at=self._builders.parts_at,
            chosen=source.chosen,
        )
