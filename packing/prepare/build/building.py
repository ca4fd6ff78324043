"""One store's build: find the shards that have no result yet, have them done, and merge."""

import contextlib
import functools
import logging
from collections.abc import Callable, Generator
from itertools import chain
from pathlib import Path

from packing.core.digests import digest_of
from packing.core.errors import DamagedError
from packing.core.files import atomic_folder, locked, remove_partials
from packing.core.progress import printable, progress_bar
from packing.prepare.build.image_check import ImageCheck
from packing.prepare.build.keys import KeyedSource
from packing.prepare.build.merge import Finished, finished, merge
from packing.prepare.build.refusals import refusal
from packing.prepare.build.results import IN_USE, SHARDS, find_result
from packing.prepare.build.shard_pass import Job, place_of, recorded_warnings
from packing.prepare.build.workers import Task
from packing.prepare.readers import SourceShard
from packing.prepare.rows import Row
from packing.prepare.tokenize.learning import backend_file, check_tokenizer_files, tokenizer_files

logger = logging.getLogger("packplan")

# Sees to it that each task gets its result, and yields each that has.
Executor = Callable[[Job, list[Task]], Generator[Task, None, None]]

_ROUNDS = 5  # Another is needed only where an image has changed, or a finished shard was damaged.
# A long build begins with a sample of its shards, and ends as soon as a fault has shown itself to be common.
_LONG_BUILD_SHARDS, _SAMPLED_SHARDS = 64, 16
_COMMON_SHARE, _COMMON_ROWS = 0.01, 20


def build_store(source: KeyedSource, folder: Path, execute: Executor, workers: int) -> None:
    results, lock = source.cache / SHARDS / source.treatment[:32], folder.with_suffix(".lock")
    check_tokenizer_files(source.facts, source.cache)
    for each in (results, folder.parent):
        each.mkdir(parents=True, exist_ok=True)
    _sweep(source.cache)
    with locked(results / IN_USE, shared=True):
        with recorded_warnings() as file_warnings:
            shards = list(source.rows.shards())
        for _ in range(_ROUNDS):
            if (done := _Shards(source, shards, results).finish(execute, workers)) is None:
                continue
            with locked(lock):  # One process merges, and the others find the store.
                if folder.exists():
                    return
                try:
                    with atomic_folder(folder) as partial:
                        records = merge(source, done, file_warnings, partial)
                        ImageCheck(partial, source.image_paths, source.cache).remember(records)
                    return
                except (DamagedError, FileNotFoundError) as error:
                    logger.warning("A finished shard is done again: %s", error)
    raise ValueError(f"The files of the source {source.name!r} keep changing; start again once they are at rest.")


@functools.cache
def _sweep(cache: Path) -> None:
    """A writer sweeps its own folder, but a build that was killed may never be repeated with the same options."""
    for folder in (*cache.glob("*/"), *cache.glob(f"{SHARDS}/*/")):
        remove_partials(folder)


class _Shards:
    def __init__(self, source: KeyedSource, shards: list[SourceShard], results: Path) -> None:
        self._source, self._all, self._results = source, shards, results
        self._done: dict[int, Finished] = {}

    def finish(self, execute: Executor, workers: int) -> list[Finished] | None:
        """Has the shards done that lack a result. None if an image has changed meanwhile.

        Raises for the rows that cannot be used: at the end, or once they are many among those read so far.
        """
        count, stops = len(self._all), self._source.options.on_error == "stop"
        spread = [(count - 1) * each // (_SAMPLED_SHARDS - 1) for each in range(_SAMPLED_SHARDS)]
        sample = spread if stops and count > _LONG_BUILD_SHARDS else []
        order = list(dict.fromkeys([*sample, *range(count)]))
        seen: dict[int, Finished] = {}
        rows = refused = 0
        with contextlib.closing(self._work(order, execute, workers)) as work:
            for number in order:
                while self._left_to_do(number):
                    if next(work, None) is None:
                        return None
                seen[number] = shard = self._done[number]
                rows, refused = rows + shard.rows_read, refused + shard.refused
                if 0 < len(sample) <= len(seen) and refused >= max(rows * _COMMON_SHARE, _COMMON_ROWS):
                    break
        shards = [seen[number] for number in sorted(seen)]
        if refused and stops:
            errors = chain.from_iterable(shard.errors() for shard in shards if shard.refused)
            raise refusal(self._source.name, errors, rows, is_whole=len(shards) == count)
        return shards

    def _work(self, order: list[int], execute: Executor, workers: int) -> Generator[Task, None, None]:
        """Goes on for as long as it is iterated."""
        name, tasks = self._source.name, dict[Path, Task]()
        for task in filter(None, map(self._left_to_do, order)):
            tasks.setdefault(task.result, task)
        logger.info("Tokenizing %d of the %d shards of %s", len(tasks), len(self._all), printable(name))
        with (
            progress_bar(f"Tokenizing {name}", len(tasks)) as advance,
            contextlib.closing(execute(_job(self._source, self._all, workers), list(tasks.values()))) as finishing,
        ):
            for task in finishing:
                advance(1)
                yield task

    def _left_to_do(self, number: int) -> Task | None:
        """A shard that has a result is added to those that are done instead."""
        if number not in self._done:
            shard = self._all[number]
            place = place_of(self._source.rows, shard)
            path, result = find_result(self._results / digest_of(shard.key)[:32], place)
            if result is None:
                return Task(number, shard, path)
            self._done[number] = finished(path, place, result)
        return None


def _job(source: KeyedSource, shards: list[SourceShard], workers: int) -> Job:
    pipeline = source.pipeline
    if pipeline:
        rows = (row for row in chain.from_iterable(map(source.rows.read, shards[:8])) if isinstance(row, Row))
        with recorded_warnings():  # The shard's own pass gives them again.
            pipeline = pipeline.tuned(rows, workers=workers)
    return Job(
        source=source.rows,
        options=source.options,
        pipeline=pipeline,
        facts=source.facts,
        tokenizer_file=backend_file(source.facts, source.cache),
        tokenizer_files=list(tokenizer_files(source.facts, source.cache).values()),
    )
