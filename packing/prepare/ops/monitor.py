"""The load that this process puts on the cores and memory that it may use."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psutil

from packing.core.machine import total_memory, usable_cores

Snapshot = dict[str, Any]
CPU, MEMORY = "CPU util.", "Mem. util."
_CHANGING = (CPU, "Used mem.", "Free mem.", "Available mem.", MEMORY)
_GPU = ("GPU total mem.", "GPU free mem.", "GPU used mem.", "GPU util.")
_MB = 2**20


class Meter:
    """Starts from the machine's memory as it is now, and from then on counts this process alone."""

    def __init__(self) -> None:
        self.process, self.cores, self.total = psutil.Process(), usable_cores(), total_memory()
        self.resident = self.process.memory_info().rss
        machine = psutil.virtual_memory()
        self.available = min(machine.available, self.total - self.resident)
        self.free = min(machine.free, self.available)
        self.started, self.worked = time.perf_counter(), time.process_time()

    def snapshot(self) -> Snapshot:
        """Memory is in MB and shares run from 0 to 1. The CPU's share is the mean since the meter started."""
        busy = (time.process_time() - self.worked) / max(time.perf_counter() - self.started, 1e-3)
        grown = self.process.memory_info().rss - self.resident
        available = max(self.available - grown, 0)
        return {
            "timestamp": time.time(),
            "CPU count": self.cores,
            CPU: min(busy / self.cores, 1.0),
            "Total mem.": self.total / _MB,
            "Used mem.": (self.total - available) / _MB,
            "Free mem.": max(self.free - grown, 0) / _MB,
            "Available mem.": available / _MB,
            MEMORY: 1 - available / self.total,
            **dict.fromkeys(_GPU),
        }


@contextmanager
def watching(interval: float) -> Iterator[list[Snapshot]]:
    """Yields a list that gets a snapshot at the start of the block, at each interval, and at its end."""
    meter, done = Meter(), threading.Event()
    snapshots = [meter.snapshot()]

    def watch() -> None:
        while not done.wait(interval):
            snapshots.append(meter.snapshot())

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield snapshots
    finally:
        done.set()
        thread.join()
    snapshots.append(meter.snapshot())


def analyze(snapshots: Sequence[Snapshot]) -> dict[str, dict[str, float]]:
    series = {metric: [snapshot[metric] for snapshot in snapshots] for metric in _CHANGING}
    return {metric: {"max": max(v), "min": min(v), "avg": sum(v) / len(v)} for metric, v in series.items()}
