"""Having a Ray cluster do a build's tasks. Its nodes read the source themselves, and need no shared disk."""

import dataclasses
import functools
import os
import tempfile
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from packing.core.imports import require
from packing.prepare.build.shard_pass import Job, ShardPass
from packing.prepare.build.tasks import Files, Task, keep
from packing.prepare.readers import RowSource
from packing.prepare.readers.source import Section

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

_CALLS_A_CORE = 3  # Under way at once, so that no core waits for its next.
_BYTES_A_CALL = 2 << 20
_TASKS_A_CALL = 8
_RETRIES = 10


def run_on_ray(job: Job, tasks: list[Task], *, address: bool | str) -> Generator[Task, None, None]:
    """Results are kept in this machine's cache as they arrive, so a build that is stopped goes on from there."""
    ray = _joined(address)
    orders = ray.put((job, {file.name: file.read_bytes() for file in job.tokenizer_files}))
    remote = _remote(ray, _run_tasks)
    waiting, running = deque(_calls(tasks)), dict[Any, list[Task]]()
    failures: list[tuple[int, Exception]] = []
    try:
        while waiting or running:
            while waiting and len(running) < _CALLS_A_CORE * cores_of(address):
                call = waiting.popleft()
                running[remote.remote([orders], call)] = call
            (ready,), _ = ray.wait(list(running))
            for task, outcome in zip(running.pop(ready), _outcome(ray, ready), strict=False):
                if isinstance(outcome, Exception):
                    failures.append((task.number, outcome))
                    waiting.clear()  # Those under way are seen through, so that the first fault is the one named.
                else:
                    keep(outcome)
                    yield task
    finally:
        for reference in running:
            ray.cancel(reference)
    if failures:
        raise min(failures, key=lambda failure: failure[0])[1]


def map_on_ray(work: Callable[[Item], Outcome], items: Iterable[Item], *, address: bool | str) -> Iterator[Outcome]:
    ray, running = _joined(address), deque[Any]()
    remote, most = _remote(ray, work), _CALLS_A_CORE * cores_of(address)
    for item in items:
        running.append(remote.remote(item))
        if len(running) >= most:
            yield _outcome(ray, running.popleft())
    yield from (_outcome(ray, call) for call in running)


def digests_on_ray(rows: RowSource, sections: list[Section], *, address: bool | str) -> Iterator[dict[str, str]]:
    """For files on a disk that the nodes share."""
    source = _joined(address).put(rows)
    return map_on_ray(_digests, [(source, section) for section in sections], address=address)


def _digests(task: tuple[Any, Section]) -> dict[str, str]:
    return _fetched_once(task[0]).digests(task[1])


@functools.lru_cache(maxsize=1)
def _fetched_once(source: Any) -> RowSource:
    return require("ray", "A worker").get(source)


def cores_of(address: bool | str) -> int:
    return max(int(_joined(address).cluster_resources().get("CPU", 1)), 1)


def _joined(given: bool | str) -> Any:
    ray, address = require("ray", "Building on a cluster"), given if isinstance(given, str) else "auto"
    try:
        if not ray.is_initialized():
            ray.init(address=address, log_to_driver=False)
    except ConnectionError as error:
        raise ConnectionError(
            f"No Ray cluster answers at the address {address!r}. Start one with `ray start --head`, give a running "
            "one's address, or build without Ray, which uses all of this machine's cores."
        ) from error
    return ray


def _remote(ray: Any, function: Callable[..., object]) -> Any:
    """Ray tries again when a worker or a node is lost. A broken file would only fail again."""
    return ray.remote(num_cpus=1, max_retries=_RETRIES, retry_exceptions=[ConnectionError])(function)


def _outcome(ray: Any, call: Any) -> Any:
    try:
        return ray.get(call)
    except ray.exceptions.RayError as error:
        raise OSError(
            "Ray could not finish a part. Every node needs packplan, your own operators and a way to read the source. "
            f"The finished parts are kept for the next build. Ray says: {error}"
        ) from error


def _calls(tasks: list[Task]) -> list[list[Task]]:
    """Neighbouring tasks go together, as each call costs some milliseconds."""
    calls: list[list[Task]] = [[]]
    for task in tasks:
        if len(calls[-1]) == _TASKS_A_CALL or sum(each.size for each in calls[-1]) >= _BYTES_A_CALL:
            calls.append([])
        calls[-1].append(task)
    return calls


def _run_tasks(orders: list[Any], tasks: list[Task]) -> list[Files | Exception]:
    """`orders` is wrapped in a list, so that Ray passes the reference, and a worker fetches it only once."""
    outcomes: list[Files | Exception] = []
    try:
        shard_pass = _shard_pass(orders[0])
        for task in tasks:
            outcomes.append(list(task.run(shard_pass)))
    except ValueError as error:
        outcomes.append(error)
    return outcomes


@functools.lru_cache(maxsize=1)
def _shard_pass(orders: Any) -> ShardPass:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    job, files = require("ray", "A worker").get(orders)
    folder = Path(_tokenizer_folder().name)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return ShardPass(dataclasses.replace(job, tokenizer_file=folder / job.tokenizer_file.name))


@functools.cache
def _tokenizer_folder() -> tempfile.TemporaryDirectory[str]:
    """One for all of a worker's sources, since a tokenizer is loaded once for each path."""
    return tempfile.TemporaryDirectory(prefix="packplan-")
