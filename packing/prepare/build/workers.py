"""Sharing out the tasks of a build among processes that see one cache folder.

Every process that wants a store, be it a worker, another rank or another build, does the same: it
takes the first task that is neither finished nor locked. The system frees a dead process's lock, so
its task falls to the others. Nothing else is exchanged. A bad row is in its part's result. A worker that
meets any other fault just stops, and its parent meets the same one and raises.
"""

import contextlib
import logging
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from itertools import chain

from packing.core.files import locked
from packing.core.machine import total_memory
from packing.prepare.build.shard_pass import Job, ShardPass
from packing.prepare.build.tasks import Task, keep

logger = logging.getLogger("packplan")

# A worker takes about half a second to start, so each needs this much work to be worth it.
_BYTES_A_WORKER = 4 << 20
_SECONDS_A_WORKER = 1.0
# After so many tasks. The first one says little, as it pays for imports.
_WHEN_TO_DECIDE = {0, *(2**power for power in range(1, 20))}
_WORKER_MEMORY = 1 << 30
_POLL_SECONDS = 0.01


def run_here(job: Job, tasks: list[Task], *, workers: int) -> Generator[Task, None, None]:
    shard_pass, durations = ShardPass(job), list[float]()
    most, started = min(workers, len(tasks), total_memory() // _WORKER_MEMORY) - 1, 0
    with contextlib.ExitStack() as stack:
        stack.enter_context(_one_tokenizer_thread())

        def make(task: Task) -> None:
            nonlocal started
            if started < most and len(durations) in _WHEN_TO_DECIDE:
                remaining = tasks[tasks.index(task) + 1 :]
                while started < min(most, _workers_worth_starting(remaining, durations)):
                    stack.enter_context(_worker(job, remaining))
                    started += 1
            began = time.monotonic()
            keep(task.run(shard_pass))
            durations.append(time.monotonic() - began)

        yield from _finish(tasks, make)


def _workers_worth_starting(remaining: list[Task], durations: list[float]) -> int:
    if not durations:
        return sum(task.size for task in remaining) // _BYTES_A_WORKER
    return int(durations[-1] * len(remaining) / _SECONDS_A_WORKER)  # Images make small parts slow.


def _finish(tasks: list[Task], make: Callable[[Task], None]) -> Iterator[Task]:
    untried: Iterator[Task] = iter(tasks)
    elsewhere: list[Task] = []
    failure: ValueError | None = None
    while True:
        retries, elsewhere = iter(elsewhere), []
        for task in chain(retries, untried):
            try:
                outcome = _attempt(task, make)
            except ValueError as error:
                # Earlier tasks are seen through first, so the fault that is named does not depend on timing.
                failure, untried = error, iter(())
                break
            if outcome == "locked":
                elsewhere.append(task)
                continue
            yield task
            if outcome == "made":  # Look back before going on: a task may have been given up.
                elsewhere.extend(retries)
                break
        else:
            if not elsewhere:
                break
            time.sleep(_POLL_SECONDS)
    if failure:
        raise failure


def _attempt(task: Task, make: Callable[[Task], None]) -> str:
    if task.result.exists():
        return "found"
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked(task.result.with_suffix(".lock"), wait=False))
        except BlockingIOError:
            return "locked"
        if task.result.exists():
            return "found"
        make(task)
    return "made"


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
def _worker(job: Job, tasks: list[Task]) -> Iterator[None]:
    """A fresh interpreter: a fork is unsafe once threads have run, and multiprocessing would run the user's script."""
    paths = os.pathsep.join(entry or os.curdir for entry in map(str, sys.path))
    environment = {**os.environ, "PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    folder = tasks[0].result.parent
    with tempfile.TemporaryFile(dir=folder) as orders, tempfile.TemporaryFile(dir=folder) as output:
        try:
            pickle.dump((job, tasks, os.getpid()), orders)
        except (pickle.PicklingError, AttributeError, TypeError) as error:  # Such as a lambda for `convert`.
            logger.warning("One process does all the tokenizing, as the source cannot be sent to others: %s", error)
            yield
            return
        orders.seek(0)
        command = [sys.executable, "-P", "-c", f"from {__name__} import _work; _work()"]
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
    job, tasks, parent = pickle.load(sys.stdin.buffer)
    shard_pass = ShardPass(job)
    with contextlib.suppress(ValueError, OSError, KeyboardInterrupt):
        for task in tasks:
            if os.getppid() != parent:
                break
            _attempt(task, lambda task: keep(task.run(shard_pass)))
