"""Having a Ray cluster do a build's shards. Its nodes read the source themselves, and need no shared disk."""

import dataclasses
import functools
import os
import tempfile
from collections import deque
from collections.abc import Generator
from pathlib import Path
from typing import Any

from packing.core.imports import require
from packing.prepare.build.shard_pass import Job, ShardPass
from packing.prepare.build.workers import Task
from packing.prepare.readers import SourceShard

_CALLS_A_CORE = 3  # Under way at once, so that no core waits for its next.
_BYTES_A_CALL = 2 << 20
_SHARDS_A_CALL = 8
_RETRIES = 10


def run_on_ray(job: Job, tasks: list[Task], *, address: bool | str) -> Generator[Task, None, None]:
    """Results are kept in this machine's cache as they arrive, so a build that is stopped goes on from there."""
    ray = require("ray", "Building on a cluster")
    if not ray.is_initialized():
        _join(ray, address if isinstance(address, str) else "auto")
    orders = ray.put((job, {file.name: file.read_bytes() for file in job.tokenizer_files}))
    # Ray tries again when a worker or a node is lost. A broken file would only fail again.
    remote = ray.remote(num_cpus=1, max_retries=_RETRIES, retry_exceptions=[ConnectionError])(_run_shards)
    waiting, running = deque(_calls(tasks)), dict[Any, list[Task]]()
    failures: list[tuple[int, Exception]] = []
    try:
        while waiting or running:
            while waiting and len(running) < _CALLS_A_CORE * max(ray.cluster_resources().get("CPU", 1), 1):
                call = waiting.popleft()
                running[remote.remote([orders], [(task.shard, task.number) for task in call])] = call
            (ready,), _ = ray.wait(list(running))
            for task, outcome in zip(running.pop(ready), _outcomes(ray, ready), strict=False):
                if isinstance(outcome, Exception):
                    failures.append((task.number, outcome))
                    waiting.clear()  # Those under way are seen through, so that the first fault is the one named.
                else:
                    task.keep([outcome])
                    yield task
    finally:
        for reference in running:
            ray.cancel(reference)
    if failures:
        raise min(failures, key=lambda failure: failure[0])[1]


def _join(ray: Any, address: str) -> None:
    try:
        ray.init(address=address, log_to_driver=False)
    except ConnectionError as error:
        raise ConnectionError(
            f"No Ray cluster answers at the address {address!r}. Start one with `ray start --head`, give a running "
            "one's address, or build without Ray, which uses all of this machine's cores."
        ) from error


def _outcomes(ray: Any, call: Any) -> list[bytes | Exception]:
    try:
        return ray.get(call)
    except ray.exceptions.RayError as error:
        raise OSError(
            "Ray could not finish a shard. Every node needs packplan, your own operators and a way to read the source. "
            f"The finished shards are kept for the next build. Ray says: {error}"
        ) from error


def _calls(tasks: list[Task]) -> list[list[Task]]:
    """Neighbouring shards go together, as each call costs some milliseconds."""
    calls: list[list[Task]] = [[]]
    for task in tasks:
        if len(calls[-1]) == _SHARDS_A_CALL or sum(each.shard.size for each in calls[-1]) >= _BYTES_A_CALL:
            calls.append([])
        calls[-1].append(task)
    return calls


def _run_shards(orders: list[Any], shards: list[tuple[SourceShard, int]]) -> list[bytes | Exception]:
    """`orders` is wrapped in a list, so that Ray passes the reference, and a worker fetches it only once."""
    outcomes: list[bytes | Exception] = []
    try:
        shard_pass = _shard_pass(orders[0])
        for shard, number in shards:
            outcomes.append(b"".join(shard_pass.run(shard, number).pieces()))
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
