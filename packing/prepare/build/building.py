"""One store's build: find the shards that have no result yet, have them done, and merge."""

import contextlib
import logging
from collections import deque
from collections.abc import Callable, Generator, Iterator
from itertools import chain, islice
from pathlib import Path

from packing.core.digests import digest_of
from packing.core.files import atomic_folder, locked, remove_partials
from packing.core.folders import DamagedError
from packing.core.progress import printable, progress_bar
from packing.prepare.build.image_check import ImageCheck
from packing.prepare.build.keys import KeyedSource
from packing.prepare.build.merge import Finished, StartAgain, finished, merge
from packing.prepare.build.refusals import refusal
from packing.prepare.build.results import IN_USE, SHARDS, find_result, read_result
from packing.prepare.build.shard_pass import Job, place_of, recorded_warnings
from packing.prepare.build.workers import Task
from packing.prepare.readers import SourceShard
from packing.prepare.rows import Row, RowError
from packing.prepare.tokenize.pretrained import backend_file, check_tokenizer_files, tokenizer_files

logger = logging.getLogger("packplan")

# Sees to it that each task gets its result, and yields each that has.
Executor = Callable[[Job, list[Task]], Generator[Task, None, None]]

_ROUNDS = 5  # Another is needed only where the merge must start again, or a finished shard was damaged.
# A long build begins with a sample of its shards, and ends as soon as a fault has shown itself to be common.
_LONG_BUILD_SHARDS, _SAMPLED_SHARDS = 64, 16
_COMMON_SHARE, _COMMON_ROWS = 0.01, 20


def build_store(source: KeyedSource, folder: Path, execute: Executor, workers: int) -> None:
    results, lock = source.cache / SHARDS / source.treatment[:32], folder.with_suffix(".lock")
    check_tokenizer_files(source.facts, source.cache)
    for each in (results, folder.parent):
        each.mkdir(parents=True, exist_ok=True)
    with locked(results / IN_USE, shared=True):
        shards = _Shards(source, results)
        for attempt in range(_ROUNDS):
            with contextlib.ExitStack() as stack:
                work = stack.enter_context(contextlib.closing(shards.work(execute, workers)))
                was_held = lock.exists()
                # One process merges, and the others find the store. It begins while shards are still being made,
                # unless operators must see them all first.
                is_early = not attempt and not source.pipeline and _taken(lock, stack)
                if not is_early:
                    shards.finish(work)
                    was_held = lock.exists()
                    stack.enter_context(locked(lock))
                if folder.exists():
                    return
                if was_held:  # By a merge that was killed.
                    remove_partials(folder.parent, folder.name)
                try:
                    later = shards.in_order(work)
                    known = list(islice(later, 1 if is_early else None))
                    with atomic_folder(folder) as partial:
                        records = merge(source, known, later, shards.file_warnings, partial)
                        ImageCheck(partial, source.image_paths, source.cache).remember(records)
                    return
                except StartAgain:
                    shards.finish(work)
                except (DamagedError, FileNotFoundError) as error:
                    logger.warning("A finished shard is done again: %s", error)
                    shards.done.clear()
    raise ValueError(f"The files of the source {source.name!r} keep changing; start again once they are at rest.")


def _taken(lock: Path, stack: contextlib.ExitStack) -> bool:
    with contextlib.suppress(BlockingIOError):
        stack.enter_context(locked(lock, wait=False))
        return True
    return False


class _Shards:
    def __init__(self, source: KeyedSource, results: Path) -> None:
        self._source, self._results = source, results
        with recorded_warnings() as self.file_warnings:
            self._all = list(source.rows.shards())
        self.done: dict[int, Finished] = {}
        self._sample: list[int] = []
        if (count := len(self._all)) > _LONG_BUILD_SHARDS and source.options.on_error == "stop":
            self._sample = [(count - 1) * each // (_SAMPLED_SHARDS - 1) for each in range(_SAMPLED_SHARDS)]

    def work(self, execute: Executor, workers: int) -> Generator[Task, None, None]:
        """Has the shards done that lack a result, for as long as it is iterated."""
        name, tasks = self._source.name, dict[Path, Task]()
        for task in filter(None, map(self._left_to_do, [*self._sample, *range(len(self._all))])):
            tasks.setdefault(task.result, task)
        if tasks:
            logger.info("Tokenizing %d of the %d shards of %s", len(tasks), len(self._all), printable(name))
            with (
                progress_bar(f"Tokenizing {name}", len(tasks)) as advance,
                contextlib.closing(execute(_job(self._source, self._all, workers), list(tasks.values()))) as finishing,
            ):
                for task in finishing:
                    advance(1)
                    yield task

    def in_order(self, work: Iterator[Task]) -> Iterator[Finished]:
        """Raises for the rows that cannot be used: at the end, or once they are many among those read so far."""
        may_skip = self._source.options.on_error == "skip"
        seen = {number: self._awaited(number, work) for number in self._sample}
        rows, refused = sum(each.rows_read for each in seen.values()), sum(each.refused for each in seen.values())
        for number in range(len(self._all)):
            if self._sample and refused >= max(rows * _COMMON_SHARE, _COMMON_ROWS):
                break
            if number not in seen:
                seen[number] = shard = self._awaited(number, work)
                rows, refused = rows + shard.rows_read, refused + shard.refused
            if may_skip or not refused:
                yield seen[number]
        else:
            deque(work, 0)  # It ends its workers and its progress bar.
        if refused and not may_skip:
            errors = chain.from_iterable(_errors(shard) for _, shard in sorted(seen.items()) if shard.refused)
            raise refusal(self._source.name, errors, rows, is_whole=len(seen) == len(self._all))

    def finish(self, work: Iterator[Task]) -> None:
        with contextlib.suppress(StartAgain):
            deque(self.in_order(work), 0)

    def _awaited(self, number: int, work: Iterator[Task]) -> Finished:
        while self._left_to_do(number):
            if next(work, None) is None:  # One of its images has changed since.
                raise StartAgain
        return self.done[number]

    def _left_to_do(self, number: int) -> Task | None:
        """A shard that has a result is added to `done` instead."""
        if number not in self.done:
            shard = self._all[number]
            place = place_of(self._source.rows, shard)
            path, result = find_result(self._results / digest_of(shard.key)[:32], place)
            if result is None:
                return Task(number, shard, path)
            self.done[number] = finished(path, place, result)
        return None


def _errors(shard: Finished) -> Iterator[RowError]:
    for file, line, reason in read_result(shard.path, with_columns=False).summary["skipped"]:
        yield RowError(shard.files[file], line, reason)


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
