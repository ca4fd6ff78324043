"""One store's build: find the shards that have no result yet, have them done, and merge."""

import logging
from collections.abc import Callable
from itertools import chain
from pathlib import Path

from packing.core.digests import digest_of
from packing.core.files import atomic_folder, remove_partials
from packing.core.locks import locked
from packing.core.manifests import DamagedError
from packing.core.progress import printable, progress_bar
from packing.prepare.build.image_check import ImageCheck
from packing.prepare.build.keys import KeyedSource
from packing.prepare.build.merge import Finished, finished, merge
from packing.prepare.build.results import IN_USE, SHARDS, find_result
from packing.prepare.build.shard_pass import Job, paths_of, recorded_warnings
from packing.prepare.build.workers import Task
from packing.prepare.readers import SourceShard
from packing.prepare.rows import Row
from packing.prepare.tokenize.pretrained import backend_file, check_tokenizer_files, tokenizer_files

logger = logging.getLogger("packplan")

# Sees to it that each task has its result, and calls the function as they come.
Executor = Callable[[Job, list[Task], Callable[[int], None]], None]

_ROUNDS = 4  # Another is needed only where an image changed meanwhile, or a finished shard was damaged.


def build_store(source: KeyedSource, folder: Path, execute: Executor, workers: int) -> None:
    results, lock = source.cache / SHARDS / source.treatment[:32], folder.with_suffix(".lock")
    check_tokenizer_files(source.facts, source.cache)
    for each in (results, folder.parent):
        each.mkdir(parents=True, exist_ok=True)
    with locked(results / IN_USE, shared=True):
        with recorded_warnings() as file_warnings:
            shards = list(source.rows.shards())
        done: dict[int, Finished] = {}
        for _ in range(_ROUNDS):
            if tasks := _tasks(source, shards, results, done):
                logger.info("Tokenizing %d of the %d shards of %s", len(tasks), len(shards), printable(source.name))
                with progress_bar(f"Tokenizing {source.name}", len(tasks)) as advance:
                    execute(_job(source, shards, workers), tasks, advance)
            was_held = lock.exists()
            with locked(lock):  # One process merges, and the others find the store.
                if folder.exists():
                    return
                if was_held:  # By a merge that was killed.
                    remove_partials(folder.parent, folder.name)
                if not _tasks(source, shards, results, done):
                    try:
                        _merge(source, [done[n] for n in range(len(shards))], file_warnings, folder)
                        return
                    except (DamagedError, FileNotFoundError) as error:
                        logger.warning("A finished shard is done again: %s", error)
                        done.clear()
    raise ValueError(f"The files of the source {source.name!r} keep changing; start again once they are at rest.")


def _tasks(source: KeyedSource, shards: list[SourceShard], results: Path, done: dict[int, Finished]) -> list[Task]:
    """Adds to `done` the shards that have a result, and gives the others."""
    tasks: dict[Path, Task] = {}
    for number, shard in enumerate(shards):
        if number not in done:
            path, result = find_result(results / digest_of(shard.key)[:32], paths_of(source.rows, shard))
            if result is None:
                tasks.setdefault(path, Task(number, shard, path))
            else:
                done[number] = finished(path, shard.files, result)
    return list(tasks.values())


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


def _merge(source: KeyedSource, shards: list[Finished], file_warnings: list[str], folder: Path) -> None:
    with atomic_folder(folder) as partial:
        records = merge(source, shards, file_warnings, partial)
        ImageCheck(partial, source.image_paths, source.cache).remember(records)
