"""Probing operators on a small batch, to choose their order and batch sizes and to see what they change."""

import copy
import itertools
import json
import math
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from packing.core.checks import as_number, check_choice, check_whole, shown
from packing.core.files import atomic_file
from packing.prepare.ops import insight, monitor
from packing.prepare.ops.base import Filter, Operator
from packing.prepare.ops.batch import (
    CONTEXT,
    STATS,
    Batch,
    dataset_size,
    join,
    row_count,
    select,
    split,
    subset,
    to_batch,
    with_own_stats,
    with_scratch,
    without,
)
from packing.prepare.ops.filter_order import commuting_runs
from packing.prepare.ops.filters import measuring_filters
from packing.prepare.ops.loading import load_ops

_WARM_UP_ROWS = 8
_LEAST_LOAD = 1e-5


def _setting(config: Any, name: str, default: Any) -> Any:
    value = config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)
    return default if value is None else value


class Adapter:
    """`cfg` is a mapping or a namespace, with any of `batch_size`, `np`, `work_dir`, `process`, `op_list_to_mine`."""

    MAX_BATCH_SIZE = 10_000

    def __init__(self, cfg: Any) -> None:
        self.cfg = cfg
        self.idle_resources = monitor.Meter().snapshot()
        self._states: list[str] = []

    @staticmethod
    def take_batch(dataset: Any, config: Any) -> Any:
        """The first `batch_size` rows, or the dataset itself if it has no more."""
        size = _probe_size(config)
        return dataset if dataset_size(dataset) <= size else subset(dataset, range(size))

    @staticmethod
    def execute_and_probe(
        dataset: Any, operators: Sequence[Operator], sample_interval: float = 0.5
    ) -> list[dict[str, Any]]:
        """Times each operator on a copy of the rows that would reach it. Filters that may swap see the same rows."""
        if not as_number(sample_interval) > 0:
            raise ValueError(f"sample_interval is {shown(sample_interval)}; give a number of seconds above 0.")
        batch = with_own_stats(copy.deepcopy(to_batch(dataset)))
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
                batch = select(batch, [i for i, stats in enumerate(batch[STATS]) if id(stats) in passed])
        return results

    def probe_small_batch(self, dataset: Any, operators: Sequence[Operator]) -> tuple[list[dict[str, Any]], int]:
        """Probes `batch_size` rows from all over the dataset. Returns the results and the number of rows."""
        total = dataset_size(dataset)
        size = min(total, _probe_size(self.cfg))
        results = self.execute_and_probe(subset(dataset, [i * total // size for i in range(size)]), operators)
        return [{**result, "resource_analysis": monitor.analyze(result["resource"])} for result in results], size

    def batch_size_strategy(
        self, load_analysis_res: Sequence[Mapping[str, Any]], base_bs: int = 1, util_th: float = 0.9
    ) -> list[int]:
        """Scales `base_bs` until the scarcest resource reaches `util_th`. With no load to go by, it stays."""
        sizes = []
        for result in load_analysis_res:
            peaks, idle = result["resource_analysis"], self.idle_resources
            used = {key: peaks[key]["max"] - idle[key] for key in (monitor.CPU, monitor.MEMORY) if key in peaks}
            scales = [max(util_th - idle[key], 0) / load for key, load in used.items() if load > _LEAST_LOAD]
            size = math.floor(round(base_bs * min(scales, default=1), 6))
            sizes.append(min(max(size, 1), self.MAX_BATCH_SIZE))
        return sizes

    def adapt_workloads(self, dataset: Any, operators: Sequence[Operator]) -> list[int]:
        """One batch size for each operator, for `np` processes at once. Changes nothing."""
        return self._batch_sizes(self.probe_small_batch(dataset, operators)[0])

    def _batch_sizes(self, results: Sequence[Mapping[str, Any]]) -> list[int]:
        workers = check_whole("np", _setting(self.cfg, "np", 1))
        sizes = []
        for result in results:
            # The CPU is left out: a process keeps its core busy at any batch size.
            grown = result["resource_analysis"][monitor.MEMORY]["max"] - result["resource"][0][monitor.MEMORY]
            load = {monitor.MEMORY: {"max": self.idle_resources[monitor.MEMORY] + workers * grown}}
            base = result["batch size"] or _probe_size(self.cfg)
            sizes += self.batch_size_strategy([{"resource_analysis": load}], base)
        return sizes

    def analyze_small_batch(self, dataset: Any, current_state: str) -> None:
        """Writes the statistics of the first 1,000 rows into the state's folder. No row is removed."""
        if not re.fullmatch(r"[^/\\.][^/\\]*", current_state):
            raise ValueError(f"current_state is {shown(current_state)}; give a folder name, such as '0_original'.")
        batch = to_batch(self.take_batch(dataset, {"batch_size": insight.SAMPLE_ROWS}))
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


def _probe_size(config: Any) -> int:
    size = check_whole("batch_size", _setting(config, "batch_size", 1000), low=-(2**63), high=2**63)
    return min(max(size, 1), Adapter.MAX_BATCH_SIZE)


def _probe(op: Operator, batch: Batch, interval: float) -> tuple[Batch, dict[str, Any]]:
    # Time spent waiting for a core says nothing about an operator, but time spent waiting for a GPU does.
    clock = time.perf_counter if op.accelerator == "cuda" else time.process_time
    rows = row_count(batch)
    if rows:
        op._apply(copy.deepcopy(select(batch, range(min(rows, op.batch_size, _WARM_UP_ROWS)))))
    outputs, sharing = [], 0.0
    with monitor.watching(interval) as snapshots:
        started = clock()
        for part in map(with_scratch, split(batch, op.batch_size)):
            before = clock()
            op._work_out_shared(part)
            sharing += clock() - before
            outputs.append(without(op._apply(part), CONTEXT))
        seconds = max(clock() - started, 1e-9)
    output = join(outputs) if rows else batch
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
