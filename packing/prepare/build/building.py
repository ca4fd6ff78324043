"""One store's build: divide the source into parts, have those made that have no result yet, and merge."""

import contextlib
import functools
import logging
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from packing.core.digests import digest_of
from packing.core.errors import DamagedError
from packing.core.files import atomic_folder, locked, remove_partials
from packing.core.progress import printable, progress_bar
from packing.core.remote import sizes_under
from packing.prepare.build.image_check import ImageCheck
from packing.prepare.build.keys import KeyedSource
from packing.prepare.build.merge import Finished, finished, merge
from packing.prepare.build.refusals import refusal
from packing.prepare.build.results import IN_USE, PART_SUFFIX, SHARDS, Result, find_result
from packing.prepare.build.shard_pass import Job, place_of, recorded_warnings
from packing.prepare.build.workers import Task
from packing.prepare.readers import SourceShard
from packing.prepare.rows import Row
from packing.prepare.tokenize.learning import backend_file, check_tokenizer_files, tokenizer_files
from packing.store.columns import ColumnFile

logger = logging.getLogger("packplan")

# Sees to it that each task gets its result, and yields each that has.
Executor = Callable[[Job, list[Task]], Generator[Task, None, None]]

_ROUNDS = 5  # Another is needed only where an image has changed, or a result has gone.
# A long build begins with a sample of its parts, and ends as soon as a fault has shown itself to be common.
_LONG_BUILD_PARTS, _SAMPLED_PARTS = 24, 12
_COMMON_SHARE, _COMMON_ROWS = 0.01, 20
_SMALL_PART, _LARGEST_PART = 2 << 20, 256 << 20  # In bytes of the source.


@dataclass(frozen=True, kw_only=True)
class Builders:
    """Who makes the parts, and where they put them."""

    execute: Executor
    workers: int
    parts_at: str | None


def build_store(source: KeyedSource, folder: Path, builders: Builders, *, check: bool) -> None:
    """With `check`, the parts that earlier builds have made are read through before they are used."""
    results = source.cache / SHARDS / digest_of([source.treatment, bool(builders.parts_at)])[:32]
    check_tokenizer_files(source.facts, source.cache)
    for each in (results, folder.parent):
        each.mkdir(parents=True, exist_ok=True)
    _sweep(source.cache)
    with locked(results / IN_USE, shared=True):
        with recorded_warnings() as file_warnings:
            tasks = list(_parts(source.rows.shards(), results))
        for _ in range(_ROUNDS):
            if (done := _Round(source, tasks, builders, check).finish()) is None:
                continue
            with locked(folder.with_suffix(".lock")):  # One process merges, and the others find the store.
                if folder.exists():
                    return
                try:
                    with atomic_folder(folder) as partial:
                        records = merge(source, done, file_warnings, partial)
                        ImageCheck(partial, source.image_paths, source.cache).remember(records)
                    return
                except (DamagedError, FileNotFoundError) as error:
                    logger.warning("A finished part is done again: %s", error)
    raise ValueError(f"The files of the source {source.name!r} keep changing; start again once they are at rest.")


def _parts(shards: Iterable[SourceShard], results: Path) -> Iterator[Task]:
    number = 0
    for run in filter(None, _runs(shards)):
        yield Task(number, run, results / digest_of([shard.key for shard in run])[:32])
        number += len(run)


def _runs(shards: Iterable[SourceShard]) -> Iterator[list[SourceShard]]:
    """They grow along the source, so a small one has few, and a change redoes a small share of any.

    The shards' keys say where a run ends, so a new shard changes only its own.
    """
    run: list[SourceShard] = []
    file, size, offset, in_file = "", 0, 0, 0
    for shard in shards:
        in_file, file = in_file if shard.files[0] == file else 0, shard.files[0]
        target = max(min(in_file // 4, _SMALL_PART), min(4 ** ((offset // 256).bit_length() // 2), _LARGEST_PART))
        if is_large := 2 * shard.size >= target:
            yield run
            run = []
        run.append(shard)
        size, offset, in_file = size + shard.size, offset + shard.size, in_file + shard.size
        if is_large or size >= 2 * target or int(shard.key[:8], 16) < shard.size / target * 16**8:
            yield run
            run, size = [], 0
    yield run


@functools.cache
def _sweep(cache: Path) -> None:
    """A writer sweeps its own folder, but a build that was killed may never be repeated with the same options."""
    for folder in (*cache.glob("*/"), *cache.glob(f"{SHARDS}/*/")):
        remove_partials(folder)


class _Round:
    def __init__(self, source: KeyedSource, tasks: list[Task], builders: Builders, check: bool) -> None:
        self._source, self._tasks, self._builders, self._check = source, tasks, builders, check
        self._done: dict[int, Finished] = {}
        self._listing = functools.cache(sizes_under)

    def finish(self) -> list[Finished] | None:
        """Has the parts made that lack a result. None if an image has changed meanwhile.

        Raises for the rows that cannot be used: at the end, or once they are many among those read so far.
        """
        count, stops = len(self._tasks), self._source.options.on_error == "stop"
        spread = [(count - 1) * each // (_SAMPLED_PARTS - 1) for each in range(_SAMPLED_PARTS)]
        sample = spread if stops and count > _LONG_BUILD_PARTS else []
        order = list(dict.fromkeys([*sample, *range(count)]))
        lacking: dict[Path, Task] = {}
        for task in filter(None, map(self._left_to_do, order)):
            lacking.setdefault(task.result, task)
        seen: dict[int, Finished] = {}
        rows = refused = 0
        with contextlib.closing(self._work(list(lacking.values()))) as work:
            for number in order:
                while self._left_to_do(number, is_new=True):
                    if next(work, None) is None:
                        return None
                seen[number] = part = self._done[number]
                rows, refused = rows + part.rows_read, refused + part.refused
                if 0 < len(sample) <= len(seen) and refused >= max(rows * _COMMON_SHARE, _COMMON_ROWS):
                    break
        parts = [seen[number] for number in sorted(seen)]
        if refused and stops:
            errors = chain.from_iterable(part.errors() for part in parts if part.refused)
            raise refusal(self._source.name, errors, rows, is_whole=len(parts) == count)
        return parts

    def _work(self, tasks: list[Task]) -> Generator[Task, None, None]:
        """Goes on for as long as it is iterated."""
        name = self._source.name
        logger.info("Tokenizing %d of the %d parts of %s", len(tasks), len(self._tasks), printable(name))
        with (
            progress_bar(f"Tokenizing {name}", len(tasks)) as advance,
            contextlib.closing(self._builders.execute(self._job(), tasks)) as finishing,
        ):
            for task in finishing:
                advance(1)
                yield task

    def _left_to_do(self, number: int, *, is_new: bool = False) -> Task | None:
        """A part that has a result is added to those that are done instead."""
        if number not in self._done:
            task = self._tasks[number]
            place = place_of(self._source.rows, task.shards)
            path, result = find_result(task.result, place)
            if result and not self._has_its_part(path, result, is_new):
                path.unlink(missing_ok=True)
                result = None
            if result is None:
                return task._replace(result=path)
            self._done[number] = finished(path, place, result)
        return None

    def _has_its_part(self, path: Path, result: Result, is_new: bool) -> bool:
        part, file = result.part, path.with_suffix(PART_SUFFIX)
        if part is None:
            return True
        if result.part_at:
            return is_new or self._listing(result.part_at).get(part.name) == part.bytes
        is_there = file.is_file() and file.stat().st_size == part.bytes
        return is_there and (is_new or not self._check or ColumnFile(part, file, DamagedError).is_sound())

    def _job(self) -> Job:
        source, pipeline = self._source, self._source.pipeline
        if pipeline:
            shards = (shard for task in self._tasks[:8] for shard in task.shards)
            rows = (row for row in chain.from_iterable(map(source.rows.read, shards)) if isinstance(row, Row))
            with recorded_warnings():  # The shard's own pass gives them again.
                pipeline = pipeline.tuned(rows, workers=self._builders.workers)
        return Job(
            source=source.rows,
            options=source.options,
            pipeline=pipeline,
            facts=source.facts,
            tokenizer_file=backend_file(source.facts, source.cache),
            tokenizer_files=list(tokenizer_files(source.facts, source.cache).values()),
            parts_at=self._builders.parts_at,
        )
