"""Merges the shards' summaries: finds the duplicates among them, and reports what each step did to the source."""

import bisect
import itertools
import os
import warnings
import zlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packing.prepare.ops import insight
from packing.prepare.ops.decontaminate import Decontaminator
from packing.prepare.ops.dedup import DIGEST, DocumentDeduplicator, repeats_among
from packing.prepare.ops.operators import Filter, Mapper, Operator
from packing.prepare.ops.shard import EXAMPLES, NOT_A_ROW, Noted, Sampled, ShardSummary

Report = dict[str, Any]
VERSION = 1
_LENGTHS_SAMPLE = 10_000
_SPARE_EXAMPLES = 1000  # For each step and benchmark. Some may turn out to be duplicates of earlier rows.


def _example(origin: tuple[str | None, int | None], reason: str, text: str = "") -> Report:
    return {"file": origin[0], "line": origin[1], "reason": reason, "text": text}


def _step_entry(
    name: str, kind: str, rows_in: int, removed: int, examples: list[Report], comparisons: Report
) -> Report:
    shifts = [{"stat": stat, **found} for stat, found in comparisons.items() if found["significant"]]
    return {
        "name": name,
        "kind": kind,
        "rows_in": rows_in,
        "rows_out": rows_in - removed,
        "estimated": False,
        "examples": examples,
        "shifts": sorted(shifts, key=lambda shift: -abs(shift["effect_size"])),
        "comparisons": comparisons,
    }


class _Origins:
    """Each row's file and line. Few are ever asked for, so they are kept compressed."""

    def __init__(self) -> None:
        self.starts = [0]
        self._shards: list[tuple[list[str], bytes]] = []

    def add(self, summary: ShardSummary) -> None:
        steps = np.diff(np.stack([summary.file_numbers, summary.lines]).astype(np.int64), prepend=0)
        files = self._shards[-1][0] if self._shards and self._shards[-1][0] == summary.files else summary.files
        self._shards.append((files, zlib.compress(steps.tobytes(), 1)))
        self.starts.append(self.starts[-1] + len(summary.fates))

    def __call__(self, row: int) -> tuple[str, int]:
        number = bisect.bisect_right(self.starts, row) - 1
        files, data = self._shards[number]
        steps = np.frombuffer(zlib.decompress(data), np.int64).reshape(2, -1)
        file, line = steps[:, : row - self.starts[number] + 1].sum(axis=1).tolist()
        return files[file], line


class Merge:
    """A source's duplicates and its report, in about 20 bytes a row. Rows are numbered through the shards."""

    def __init__(self, ops: Sequence[Operator], summaries: Iterable[ShardSummary]) -> None:
        self._ops, self._origin = ops, _Origins()
        self._sample: list[Sampled] = []
        self._cutoff = 2**64
        self._noted: dict[tuple[int, int | None], list[Noted]] = defaultdict(list)
        self._overlaps: dict[tuple[int, int], array[int]] = defaultdict(lambda: array("q"))
        self._estimated: set[int] = set()
        self._further_rows = 0
        self._left: list[bytes] = []  # For each shard, a bit for each row that it kept.
        self._removed = np.zeros(len(ops) + 2, np.int64)  # By fate, with NOT_A_ROW last.
        dedup_steps = [step for step, op in enumerate(ops) if isinstance(op, DocumentDeduplicator)]
        # These grow in place. Joining the shards' arrays would hold everything twice.
        fates, digests = bytearray(), [bytearray() for _ in dedup_steps]
        fate_type = np.min_scalar_type(-len(ops) - 1)
        for summary in summaries:
            self._add(summary)
            fates += summary.fates.astype(fate_type).tobytes()
            for gathered, found in zip(digests, summary.digests, strict=True):
                gathered += found.tobytes()
        self._fates: NDArray[np.integer] = np.frombuffer(fates, fate_type)
        self._originals = {step: self._deduplicate(step, digests.pop(0)) for step in dedup_steps}

    def _add(self, summary: ShardSummary) -> None:
        start = self._origin.starts[-1]
        # Every shard has given all of its rows below the lowest cutoff, so those rows are a fair sample.
        self._cutoff = min(self._cutoff, summary.cutoff)
        new: list[Sampled] = [{**entry, "row": entry["row"] + start} for entry in summary.sample]
        drawn = [entry for entry in (*self._sample, *new) if entry["draw"] < self._cutoff]
        self._sample = sorted(drawn, key=lambda entry: entry["draw"])[: insight.SAMPLE_ROWS]
        for entry in summary.examples:
            if len(noted := self._noted[entry["step"], entry.get("benchmark")]) < _SPARE_EXAMPLES:
                noted.append({**entry, "row": entry["row"] + start})
        for row, step, benchmark in summary.overlaps:
            self._overlaps[step, benchmark].append(row + start)
        self._estimated.update(summary.estimated)
        self._further_rows += summary.further_rows
        self._left.append(np.packbits(summary.fates == len(self._ops)).tobytes())
        self._count(summary.fates, 1)
        self._origin.add(summary)

    def _count(self, fates: NDArray[np.integer], sign: int) -> None:
        self._removed += sign * np.bincount(fates.astype(np.intp) % len(self._removed), minlength=len(self._removed))

    def _deduplicate(self, step: int, digests: bytearray) -> dict[int, int]:
        """Gives the first few repeats, each with the row that it repeats."""
        firsts: list[tuple[int, int]] = []
        for repeats, originals in repeats_among(np.frombuffer(digests, DIGEST), self._fates, step):
            self._count(self._fates[repeats], -1)
            self._fates[repeats] = step
            self._removed[step] += len(repeats)
            firsts += zip(repeats[:EXAMPLES].tolist(), originals[:EXAMPLES].tolist(), strict=True)
        return dict(sorted(firsts)[:EXAMPLES])

    def duplicates(self) -> list[NDArray[np.int64]]:
        """For each shard, the positions among the rows that it kept of those that go after all."""
        found = []
        for left, (start, stop) in zip(self._left, itertools.pairwise(self._origin.starts), strict=True):
            kept = np.unpackbits(np.frombuffer(left, np.uint8), count=stop - start).view(bool)
            found.append(np.flatnonzero(self._fates[start:stop][kept] < len(self._ops)))
        return found

    def report(self, source: str, convert: str | None = None) -> Report:
        removed = self._removed.tolist()
        records, left = len(self._fates) - self._further_rows, len(self._fates) - removed[NOT_A_ROW]
        steps = [self._conversion(source, convert, records, left)] if convert else []
        for index, op in enumerate(self._ops):
            step = self._step(index, op, left, removed[index])
            if left and not step["rows_out"]:
                message = f"step {index + 1}, {op.name}, removed every row of source {source!r}"
                if not step["examples"]:
                    raise ValueError(f"{message}. Loosen that step.")
                first = step["examples"][0]
                raise ValueError(
                    f"{message} that reached it ({left:,} of {len(self._fates):,}), such as {first['file']}, "
                    f"line {first['line']}: {first['reason']}. Loosen that step, or leave it out for this source."
                )
            steps.append(step)
            left -= removed[index]
        return {"version": VERSION, "rows_in": records, "rows_out": left, "steps": steps}

    def _conversion(self, source: str, function: str, records: int, rows: int) -> Report:
        without_rows = int(self._removed[NOT_A_ROW])
        if records and not rows:
            raise ValueError(f"the convert function {function} returned no row for any record of source {source!r}.")
        dropped = np.flatnonzero(self._fates == NOT_A_ROW)[:EXAMPLES].tolist()
        examples = [_example(self._origin(row), f"{function} made no row of it") for row in dropped]
        step = _step_entry("0_convert", "converter", records, records - rows, examples, {})
        return step | {"function": function, "without_rows": without_rows}

    def _step(self, index: int, op: Operator, rows_in: int, removed: int) -> Report:
        name = f"{index + 1}_{op.name}"
        if isinstance(op, Decontaminator):
            return self._decontamination(index, op, _step_entry(name, "decontaminator", rows_in, removed, [], {}))
        kind = "filter" if isinstance(op, Filter) else "mapper" if isinstance(op, Mapper) else "deduplicator"
        comparisons = insight.compare_rows(self._state(index), self._state(index + 1))
        step = _step_entry(name, kind, rows_in, removed, self._examples(index), comparisons)
        return step | {"estimated": index in self._estimated}

    def _decontamination(self, index: int, op: Decontaminator, step: Report) -> Report:
        benchmarks, matched, noted = [], [], []
        for number, facts in enumerate(op.loaded.benchmarks):
            rows = np.array(self._overlaps[index, number], np.int64)
            matched.append(rows[self._fates[rows] >= index])
            own = [entry for entry in self._noted[index, number] if self._fates[entry["row"]] >= index][:EXAMPLES]
            benchmarks.append({**facts, "rows": len(matched[-1]), "examples": list(map(self._example, own))})
            noted += own
        by_row = {entry["row"]: entry for entry in reversed(noted)}
        examples = [self._example(by_row[row]) for row in sorted(by_row)[:EXAMPLES]]
        total = len(np.unique(np.concatenate(matched)))
        return step | {"examples": examples, "action": op.action, "matched": total, "benchmarks": benchmarks}

    def _state(self, done: int) -> list[insight.Measurements]:
        """The sampled rows as they are after this many steps."""
        rewrites = sum(isinstance(op, Mapper) for op in self._ops[:done])
        return [entry["states"][rewrites] for entry in self._sample if self._fates[entry["row"]] >= done]

    def _examples(self, step: int) -> list[Report]:
        noted = {entry["row"]: entry for entry in self._noted[step, None] if self._fates[entry["row"]] == step}
        if step not in self._originals:
            return [self._example(noted[row]) for row in sorted(noted)[:EXAMPLES]]
        return [
            _example(self._origin(row), self._same_as(row, original), noted[row]["text"] if row in noted else "")
            for row, original in self._originals[step].items()
        ]

    def _example(self, noted: Noted) -> Report:
        return _example(self._origin(noted["row"]), noted["reason"], noted["text"])

    def _same_as(self, row: int, original: int) -> str:
        file, line = self._origin(original)
        return f"the same as line {line}" + ("" if file == self._origin(row)[0] else f" of {Path(file).name}")


def with_oversize_step(
    report: Report | None,
    lengths: NDArray[np.integer],
    oversize: NDArray[np.bool_],
    locate: Callable[[int], tuple[str, int]] | None = None,
) -> Report:
    """A source's report (None if it has no operators), with the samples that a plan drops as its last step."""
    report = report or {"version": VERSION, "rows_in": len(lengths), "steps": []}
    dropped = np.flatnonzero(oversize)
    examples = []
    for index in dropped[:EXAMPLES].tolist():
        file, line = locate(index) if locate else (None, None)
        examples.append(_example((file, line and int(line)), f"it has {lengths[index]:,} tokens"))
    comparisons = {}
    if len(dropped):
        # Drawn with replacement past the limit, so that the cost does not grow with the source.
        many = len(lengths) > _LENGTHS_SAMPLE
        sample = insight.draw_order(_LENGTHS_SAMPLE) % np.uint64(len(lengths)) if many else np.arange(len(lengths))
        before, after = lengths[sample].tolist(), lengths[sample[~oversize[sample]]].tolist()
        try:
            comparisons = {"tokens": insight.compare(before, after)} if after else {}
        except ModuleNotFoundError as error:
            warnings.warn(f"Whether max_length skews a source went unchecked. {error}", stacklevel=2)
    number = 1 + sum(step["kind"] != "converter" for step in report["steps"])
    step = _step_entry(f"{number}_oversize", "oversize", len(lengths), len(dropped), examples, comparisons)
    return {**report, "rows_out": step["rows_out"], "steps": [*report["steps"], step]}


def write_insights(folder: str | os.PathLike[str], reports: Mapping[str, Report]) -> None:
    """Writes every comparison, by source, step and statistic."""
    sources = {name: {step["name"]: step["comparisons"] for step in each["steps"]} for name, each in reports.items()}
    insight.write_json(folder, {"version": VERSION, "sources": sources})
