"""Sharing out the shards of a build.

Every process that wants a store, be it a worker, another rank or another build, does the same: it
takes the first shard that is neither finished nor locked. The system frees a dead process's lock, so
its shard falls to the others. Nothing else is exchanged. A worker that meets a bad row just stops, and
its parent meets the same row and raises.
"""

import contextlib
import logging
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import chain

from filelock import FileLock, Timeout

from packing.core.machine import total_memory
from packing.prepare.build.shard_pass import Job, PartMaker

logger = logging.getLogger("packplan")

# A worker takes about half a second to start, so each needs this much work to be worth it.
_BYTES_A_WORKER = 512 << 10
_SECONDS_A_WORKER = 1.5
_MANY_WORKERS = 16  # With work for fewer, two shards are timed first.
_WORKER_MEMORY = 1 << 30
_POLL_SECONDS = 0.02


def make_parts(job: Job, workers: int, advance: Callable[[int], None]) -> None:
    """Returns when every part exists, or the store does."""
    missing = [number for number in range(len(job.shards)) if not job.part(number).exists()]
    advance(len(job.shards) - len(missing))
    durations: list[float] = []
    maker = None
    with contextlib.ExitStack() as stack:
        stack.enter_context(_one_tokenizer_thread())
        unstarted = min(workers, len(missing), total_memory() // _WORKER_MEMORY) - 1

        def make(number: int) -> None:
            nonlocal maker, unstarted
            if unstarted > 0 and (worth := _workers_worth_starting(job, [n for n in missing if n > number], durations)):
                for _ in range(min(unstarted, worth)):
                    stack.enter_context(_worker(job))
                unstarted = 0
            maker = maker or PartMaker(job)
            began = time.monotonic()
            maker.make(number)
            durations.append(time.monotonic() - began)

        _finish(job, missing, make, advance)


def _workers_worth_starting(job: Job, remaining: list[int], durations: list[float]) -> int:
    by_size = sum(job.shards[number].size for number in remaining) // _BYTES_A_WORKER
    if by_size >= _MANY_WORKERS:
        return by_size
    if len(durations) < 2:  # The first shard says little, as it pays for imports.
        return 0
    return int(durations[-1] * len(remaining) / _SECONDS_A_WORKER)  # Images make small shards slow.


def _finish(job: Job, missing: list[int], make: Callable[[int], None], advance: Callable[[int], None]) -> None:
    untried: Iterator[int] = iter(missing)
    elsewhere: list[int] = []
    failure: ValueError | None = None
    while True:
        retries, elsewhere = iter(elsewhere), []
        for number in chain(retries, untried):
            try:
                outcome = _attempt(job, number, make)
            except ValueError as error:
                # Earlier shards are seen through first, so the fault that is named does not depend on timing.
                failure, untried = error, iter(())
                break
            if outcome == "locked":
                elsewhere.append(number)
                continue
            advance(1)
            if outcome == "made":  # Look back before going on: a shard may have been given up.
                elsewhere.extend(retries)
                break
        else:
            if not elsewhere:
                break
            time.sleep(_POLL_SECONDS)
    if failure:
        raise failure


def _attempt(job: Job, number: int, make: Callable[[int], None]) -> str:
    def is_done() -> bool:
        return job.part(number).exists() or job.store.exists()  # In this order: parts go once the store is there.

    if is_done():
        return "found"
    lock = FileLock(job.part(number).with_suffix(".lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return "locked"
    except OSError:
        if is_done():
            return "found"
        raise
    try:
        if is_done():
            return "found"
        make(number)
        return "made"
    finally:
        lock.release()


@contextlib.contextmanager
def _one_tokenizer_thread() -> Iterator[None]:
    """Each worker is one core's worth, and a thread pool would make `tokenizers` complain at the next fork."""
    name = "TOKENIZERS_PARALLELISM"
    before = os.environ.get(name)
    os.environ[name] = "false"
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before


@contextlib.contextmanager
def _worker(job: Job) -> Iterator[None]:
    """A fresh interpreter: a fork is unsafe once threads have run, and multiprocessing would run the user's script."""
    paths = os.pathsep.join(entry or os.curdir for entry in map(str, sys.path))
    environment = {**os.environ, "PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with tempfile.TemporaryFile() as orders, tempfile.TemporaryFile() as output:
        pickle.dump((job, os.getpid()), orders)
        orders.seek(0)
        command = [sys.executable, "-P", "-m", __name__]
        process = subprocess.Popen(command, stdin=orders, stdout=output, stderr=output, env=environment)
        try:
            yield
        finally:
            if code := process.poll():
                output.seek(0)
                last_words = output.read().decode(errors="replace").strip().rpartition("\n")[2]
                logger.warning("A tokenizing worker ended with status %d and left its share. %s", code, last_words)
            process.kill()
            process.wait()


def _work() -> None:
    job, parent = pickle.load(sys.stdin.buffer)
    maker = PartMaker(job)
    with contextlib.suppress(ValueError, OSError, KeyboardInterrupt):
        for number in range(len(job.shards)):
            if os.getppid() != parent:
                break
            _attempt(job, number, maker.make)


if __name__ == "__main__":
    _work()
