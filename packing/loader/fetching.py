"""Serving a plan at a URL: the packs that this process will be asked for next are fetched in the background."""

import contextlib
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from itertools import accumulate, cycle, islice, pairwise
from typing import Any

from packing.core.published import complete
from packing.core.remote import REQUESTS_AT_ONCE
from packing.plan import PackPlan, Samples
from packing.store.packs import LAYOUT, LaidOutPacks
from packing.store.tokens import PlainSample
from packing.store.views import Dataset, StoreView, store_of

_AHEAD = 64  # Packs.
_REMEMBERED = 256
_IDLE_SECONDS = 2.0
_BEFORE_COMPLETING = 2  # The first pack does not have to share the line with the download of the rest.


class Pace:
    """Foresees the indices that come next.

    A rank, and each of its loader's workers, gets its turn at fixed distances, whichever sampler deals the packs.
    """

    def __init__(self) -> None:
        self._seen: deque[int] = deque(maxlen=_REMEMBERED)

    def after(self, index: int) -> list[int]:
        """The longer a pattern has held, the further it is trusted."""
        if self._seen and index <= self._seen[-1]:
            self._seen.clear()
        self._seen.append(index)
        steps = [later - earlier for earlier, later in pairwise(self._seen)][::-1]
        for known in steps, steps[: len(steps) // 2]:  # After a jump, only the later steps repeat.
            for period in range(1, len(known) // 2 + 1):
                if known[period:] == known[:-period]:
                    coming = islice(cycle(known[:period][::-1]), min(2 * len(known), _AHEAD))
                    return list(accumulate(coming, initial=index))[1:]
        return []


class RemotePacks:
    """A copy in another process starts afresh, as threads do not travel."""

    def __init__(self, datasets: Sequence[Dataset], plan: PackPlan) -> None:
        self._datasets, self._plan, self._process = datasets, plan, 0
        stored = [store_of(each).stored for each in datasets]
        self._lacking = [file.home for each in stored for file in each.elsewhere.values()]
        self._copy = next(each.path.parents[1] for each in stored if each.elsewhere)
        split = plan.provenance.split or "train"
        folder = self._copy if split == "train" else self._copy / split
        self._laid_out = LaidOutPacks(folder, datasets) if (folder / LAYOUT).exists() else None

    @classmethod
    def of(cls, datasets: Sequence[Any], plan: PackPlan) -> "RemotePacks | None":
        """None unless some of the tokens lie in an object store."""
        are_stored = all(isinstance(each, Dataset) for each in datasets)
        return cls(datasets, plan) if are_stored and any(store_of(each).stored.elsewhere for each in datasets) else None

    def __reduce__(self) -> tuple[object, ...]:
        return RemotePacks.of, (self._datasets, self._plan)

    def laid_out(self, pack: int, samples: Samples) -> dict[int, PlainSample]:
        """Those of a pack's samples that one request gives, by their place in it. The next packs are ordered."""
        self.asked_for(pack)
        return self._ordered.pop(pack, None) or self._record(pack, samples)

    def asked_for(self, index: int, pack_at: Callable[[int], int] | None = None) -> None:
        """`pack_at` gives an index's pack, where an order of the caller's comes between them."""
        if self._process != os.getpid():
            self._process, self._asked, self._paces = os.getpid(), 0, (Pace(), Pace())
            self._ordered: dict[int, dict[int, PlainSample]] = {}  # Empty until the pack has come.
            self._wanted, self._free = queue.SimpleQueue[int](), threading.Semaphore(REQUESTS_AT_ONCE)
        self._asked += 1
        if self._asked == _BEFORE_COMPLETING:
            threading.Thread(target=self._complete, daemon=True).start()
        while self._lacking and self._lacking[-1].exists():
            self._lacking.pop()
        for coming in self._paces[pack_at is None].after(index) if self._lacking else ():
            with contextlib.suppress(IndexError):
                if (pack := pack_at(coming) if pack_at else coming) not in self._ordered and 0 <= pack < len(
                    self._plan
                ):
                    self._order(pack)

    def _order(self, pack: int) -> None:
        self._ordered[pack] = {}
        if len(self._ordered) > 2 * _AHEAD:  # Some were never asked for.
            del self._ordered[next(iter(self._ordered))]
        self._wanted.put(pack)
        if self._free.acquire(blocking=False):
            threading.Thread(target=self._work, daemon=True).start()

    def _work(self) -> None:
        """A fault is left for the reader to meet and name, who asks for the same bytes."""
        with contextlib.suppress(queue.Empty, OSError, ValueError, RuntimeError):
            while True:
                self._fetch(self._wanted.get(timeout=_IDLE_SECONDS))
        self._free.release()

    def _fetch(self, pack: int) -> None:
        samples = self._plan.samples(pack, pack + 1)
        found, _ = self._record(pack, samples), samples.lengths
        for place, (source, index) in enumerate(zip(samples.sources.tolist(), samples.indices.tolist(), strict=True)):
            if place not in found and (store := store_of(dataset := self._datasets[source])).stored.elsewhere:
                dataset.tokens(index)  # These go into the cache, where the reader finds them.
                store.references(int(dataset.rows[index]) if isinstance(dataset, StoreView) else index)
        self._ordered.get(pack, {}).update(found)

    def _record(self, pack: int, samples: Samples) -> dict[int, PlainSample]:
        return (
            self._laid_out.samples(pack, samples.sources, samples.indices) if self._laid_out and self._lacking else {}
        )

    def _complete(self) -> None:
        with contextlib.suppress(OSError, ValueError, RuntimeError):  # Then the ranges go on serving.
            complete(self._copy)
