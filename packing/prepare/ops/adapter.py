"""Probing operators on a small batch, to choose their order and batch sizes and to see what they change."""

import copy
import itertools
import json
import math
import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from packing.core.checks import as_number, check_choice, check_whole, shown
from packing.core.files import atomic_file
from packing.core.machine import total_memory, usable_cores
from packing.prepare.ops import batches, insight
from packing.prepare.ops.batches import CONTEXT, STATS, Batch, Dataset, row_count, with_scratch
from packing.prepare.ops.fusion import commuting_runs
from packing.prepare.ops.loading import load_ops
from packing.prepare.ops.operators import Filter, Operator
from packing.prepare.ops.shipped import measuring_filters

Reading = dict[str, Any]  # A probe's result or a snapshot of resources, with Data-Juicer's keys.

_WARM_UP_ROWS = 8
_LEAST_LOAD = 1e-5
CPU, MEMORY = "CPU util.", "Mem. util."
_CHANGING = (CPU, "Used mem.", "Free mem.", "Available mem.", MEMORY)
_GPU = ("GPU total mem.", "GPU free mem.", "GPU used mem.", "GPU util.")
_MB = 2**20


def _setting(config: object, name: str, default: object) -> Any:
    value = config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)
    return default if value is None else value


class Adapter:
    """`cfg` is a mapping or a namespace, with any of `batch_size`, `np`, `work_dir`, `process`, `op_list_to_mine`."""

    MAX_BATCH_SIZE = 10_000

    def __init__(self, cfg: object) -> None:
        self.cfg = cfg
        self.idle_resources = _Meter().snapshot()
        self._states: list[str] = []

    @staticmethod
    def take_batch(dataset: Dataset, config: object) -> Dataset:
        """The first `batch_size` rows, or the dataset itself if it has no more."""
        size = _probe_size(config)
        return dataset if batches.dataset_size(dataset) <= size else batches.subset(dataset, range(size))

    @staticmethod
    def execute_and_probe(
        dataset: Dataset, operators: Sequence[Operator], sample_interval: float = 0.5
    ) -> list[Reading]:
        """Times each operator on a copy of the rows that would reach it. Filters that may swap see the same rows."""
        if not as_number(sample_interval) > 0:
            raise ValueError(f"sample_interval is {shown(sample_interval)}; give a number of seconds above 0.")
        batch = batches.with_own_stats(copy.deepcopy(batches.to_batch(dataset)))
        results = []
        for run in commuting_runs(operators):
            outputs = []
            for index in run:
                output, result = _probe(operators[index], batch, sample_interval)
                outputs.append(output)
                results.append(result)
            if len(run) == 1:
                batch = outputs[0]
            else:  # A row's statistics are one object in all of these outputs, and so identify it.
                passed = set.intersection(*(set(map(id, output[STATS])) for output in outputs))
                batch = batches.select(batch, [i for i, stats in enumerate(batch[STATS]) if id(stats) in passed])
        return results

    def probe_small_batch(self, dataset: Dataset, operators: Sequence[Operator]) -> tuple[list[Reading], int]:
        """Probes `batch_size` rows from all over the dataset. Returns the results and the number of rows."""
        total = batches.dataset_size(dataset)
        size = min(total, _probe_size(self.cfg))
        results = self.execute_and_probe(batches.subset(dataset, [i * total // size for i in range(size)]), operators)
        return [{**result, "resource_analysis": _extremes(result["resource"])} for result in results], size

    def batch_size_strategy(
        self, load_analysis_res: Sequence[Reading], base_bs: int = 1, util_th: float = 0.9
    ) -> list[int]:
        """Scales `base_bs` until the scarcest resource reaches `util_th`. With no load to go by, it stays."""
        sizes = []
        for result in load_analysis_res:
            peaks, idle = result["resource_analysis"], self.idle_resources
            used = {key: peaks[key]["max"] - idle[key] for key in (CPU, MEMORY) if key in peaks}
            scales = [max(util_th - idle[key], 0) / load for key, load in used.items() if load > _LEAST_LOAD]
            size = math.floor(round(base_bs * min(scales, default=1), 6))
            sizes.append(min(max(size, 1), self.MAX_BATCH_SIZE))
        return sizes

    def adapt_workloads(self, dataset: Dataset, operators: Sequence[Operator]) -> list[int]:
        """One batch size for each operator, for `np` processes at once. Changes nothing."""
        return self._batch_sizes(self.probe_small_batch(dataset, operators)[0])

    def _batch_sizes(self, results: Sequence[Reading]) -> list[int]:
        workers = check_whole("np", _setting(self.cfg, "np", 1))
        sizes = []
        for result in results:
            # The CPU is left out: a process keeps its core busy at any batch size.
            grown = result["resource_analysis"][MEMORY]["max"] - result["resource"][0][MEMORY]
            load = {MEMORY: {"max": self.idle_resources[MEMORY] + workers * grown}}
            base = result["batch size"] or _probe_size(self.cfg)
            sizes += self.batch_size_strategy([{"resource_analysis": load}], base)
        return sizes

    def analyze_small_batch(self, dataset: Dataset, current_state: str) -> None:
        """Writes the statistics of the first 1,000 rows into the state's folder. No row is removed."""
        if not re.fullmatch(r"[^/\\.][^/\\]*", current_state):
            raise ValueError(f"current_state is {shown(current_state)}; give a folder name, such as '0_original'.")
        batch = batches.to_batch(self.take_batch(dataset, {"batch_size": insight.SAMPLE_ROWS}))
        rows = insight.measure(batch, self._filters_to_mine())
        path = self._stats_file(current_state)
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path) as file:
            file.writelines(f"{json.dumps(row)}\n".encode() for row in rows)
        self._states = [*(state for state in self._states if state != current_state), current_state]

    def insight_mining(self, pval_th: float = 0.05) -> None:
        """Compares each state with the one before: those that this Adapter analysed, or else those on disk."""
        states = self._states or sorted(
            (path.parent.name for path in self._stats_file("any").parents[1].glob("*/*_stats.jsonl")),
            key=lambda state: (int(re.split(r"\D", state)[0] or 0), state),
        )
        rows = {state: list(map(json.loads, self._stats_file(state).read_text().splitlines())) for state in states}
        found = {new: insight.compare_rows(rows[old], rows[new], pval_th) for old, new in itertools.pairwise(states)}
        insight.write_json(_setting(self.cfg, "work_dir", "."), found)

    def _stats_file(self, state: str) -> Path:
        return Path(_setting(self.cfg, "work_dir", "."), insight.FOLDER, state, f"{state}_stats.jsonl")

    def _filters_to_mine(self) -> list[Filter]:
        own = [op for op in load_ops(_setting(self.cfg, "process", [])) if isinstance(op, Filter)]
        filters = {op.name: op for op in (*measuring_filters(), *own)}
        names = _setting(self.cfg, "op_list_to_mine", None) or filters
        return [filters[check_choice("an entry of op_list_to_mine", name, filters)] for name in names]


def _probe_size(config: object) -> int:
    size = check_whole("batch_size", _setting(config, "batch_size", 1000), low=-(2**63), high=2**63)
    return min(max(size, 1), Adapter.MAX_BATCH_SIZE)


def _probe(op: Operator, batch: Batch, interval: float) -> tuple[Batch, Reading]:
    # Time spent waiting for a core says nothing about an operator, but time spent waiting for a GPU does.
    clock = time.perf_counter if op.accelerator == "cuda" else time.process_time
    rows = row_count(batch)
    if rows:
        op._apply(copy.deepcopy(batches.select(batch, range(min(rows, op.batch_size, _WARM_UP_ROWS)))))
    outputs, sharing = [], 0.0
    with _watching(interval) as snapshots:
        started = clock()
        for part in map(with_scratch, batches.split(batch, op.batch_size)):
            before = clock()
            op._work_out_shared(part)
            sharing += clock() - before
            outputs.append(batches.without(op._apply(part), CONTEXT))
        seconds = max(clock() - started, 1e-9)
    output = batches.join(outputs) if rows else batch
    result = {
        "time": seconds,
        "sampling interval": interval,
        "resource": snapshots,
        "speed": rows / seconds,
        "batch size": min(rows, op.batch_size),
        "rejection rate": 1 - row_count(output) / rows if rows else 0.0,
        "shared time per row": sharing / max(rows, 1),
    }
    return output, result


class _Meter:
    """The load on the cores and memory that this process may use. After its start it counts this process alone."""

    def __init__(self) -> None:
        self.process, self.cores, self.total = psutil.Process(), usable_cores(), total_memory()
        self.resident = self.process.memory_info().rss
        machine = psutil.virtual_memory()
        self.available = min(machine.available, self.total - self.resident)
        self.free = min(machine.free, self.available)
        self.started, self.worked = time.perf_counter(), time.process_time()

    def snapshot(self) -> Reading:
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
def _watching(interval: float) -> Iterator[list[Reading]]:
    """Yields a list that gets a snapshot at the start of the block, at each interval, and at its end."""
    meter, done = _Meter(), threading.Event()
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


def _extremes(snapshots: Sequence[Reading]) -> dict[str, dict[str, float]]:
    series = {metric: [snapshot[metric] for snapshot in snapshots] for metric in _CHANGING}
    return {metric: {"max": max(v), "min": min(v), "avg": sum(v) / len(v)} for metric, v in series.items()}
