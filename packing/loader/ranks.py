"""Set-up work that all ranks do together, however long it takes.

Ranks wait for each other in the process group's key-value store, where no time-out runs, and enter a collective
only once all have arrived. Meanwhile a thread on each rank shows that it is alive and looks out for failures.
"""

import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar, cast

import torch.distributed as dist

Value = TypeVar("Value")

_LONGEST_PAUSE = 1.0  # Seconds between two looks at the store.
_FAREWELL = 5.0  # How long a failing rank, which may host the store, stays for the others to learn the reason.
_current: "Ranks | None" = None


def is_started() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank_and_count() -> tuple[int, int]:
    """From torch.distributed, or before it has started from the launcher's variables."""
    if is_started():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


def from_all_ranks(value: Value) -> list[Value]:
    """Every rank's value, in rank order, or this process's alone."""
    values = [value]
    if is_started():
        values *= dist.get_world_size()
        dist.all_gather_object(values, value)
    return values


class Ranks:
    """The ranks that work together. This base is a process on its own."""

    rank, count = 0, 1

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, in rank order."""
        return [value]

    def from_first(self, make: Callable[[], Value]) -> Value:
        """What `make` returns on rank 0, which alone calls it."""
        return cast(Value, self.gather(make() if self.rank == 0 else None)[0])

    def share(self, size: int) -> range:
        """This rank's part of `range(size)`."""
        return range(size * self.rank // self.count, size * (self.rank + 1) // self.count)


@contextmanager
def together(distributed: bool = True) -> Iterator[Ranks]:
    """A block that every rank enters. An error in it on one rank is raised on all. With False nobody waits."""
    global _current
    if not distributed or rank_and_count()[1] == 1:
        yield Ranks()
    elif not is_started():
        raise ValueError(
            f"WORLD_SIZE is {rank_and_count()[1]} but torch.distributed has not started, so the ranks cannot work "
            "together; call torch.distributed.init_process_group first."
        )
    elif _current is not None:
        yield _current
    else:
        _current = ranks = _ManyRanks()
        try:
            yield ranks
            ranks.gather(None)
        except BaseException as error:
            ranks.fail(f"rank {ranks.rank} failed: {type(error).__name__}: {error}")
            raise
        finally:
            _current = None
            ranks.close()


class _ManyRanks(Ranks):
    def __init__(self) -> None:
        self.rank, self.count = rank_and_count()
        name = [uuid.uuid4().hex]  # The store outlives this block, and under torchrun even a restart.
        dist.broadcast_object_list(name)
        store: Any = dist.distributed_c10d._get_default_store()
        self._store = dist.PrefixStore(f"packplan/{name[0]}", store)
        self._patience = store.timeout.total_seconds()
        self._meetings = 0
        self._failure: str | None = None
        self._closing = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="packplan-ranks", daemon=True)
        self._watcher.start()

    def gather(self, value: Value) -> list[Value]:
        self._meetings += 1
        for _ in self._until_all_reach(f"meeting/{self._meetings}"):
            if not self._watcher.is_alive():
                raise RuntimeError(self._failure)
        return from_all_ranks(value)

    def fail(self, reason: str) -> None:
        self._publish(reason)
        deadline = time.monotonic() + _FAREWELL
        with suppress(RuntimeError):
            for _ in self._until_all_reach("informed", arrive=False):
                if time.monotonic() > deadline:
                    break

    def close(self) -> None:
        self._closing.set()
        self._watcher.join(_FAREWELL)

    def _until_all_reach(self, key: str, arrive: bool = True) -> Iterator[None]:
        started, arrived = time.monotonic(), self._store.add(key, int(arrive))
        while arrived < self.count:
            time.sleep(min((time.monotonic() - started) / 10 + 0.001, _LONGEST_PAUSE))
            yield
            arrived = self._store.add(key, 0)

    def _publish(self, reason: str) -> None:
        """The first reason stands."""
        with suppress(RuntimeError):
            self._store.compare_set("failure", "", reason[:10_000].encode(errors="backslashreplace").decode())

    def _watch(self) -> None:
        """Each rank watches only the next, so the store's load grows no faster than the job."""
        neighbour, beats, heard = (self.rank + 1) % self.count, 0, time.monotonic()
        try:
            while not self._store.check(["failure"]):
                self._store.add(f"alive/{self.rank}", 1)
                if (latest := self._store.add(f"alive/{neighbour}", 0)) > beats:
                    beats, heard = latest, time.monotonic()
                elif time.monotonic() - heard > self._patience:
                    self._publish(
                        f"rank {neighbour} has given no sign of life for {self._patience:.0f} s; "
                        "it may have been killed, for instance for lack of memory."
                    )
                if self._closing.wait(min(self._patience / 10, _LONGEST_PAUSE)):
                    return
            self._failure = self._store.get("failure").decode()
            self._store.add("informed", 1)
        except RuntimeError as error:
            self._failure = self._failure or f"the process that hosts the ranks' store has gone: {error}"
