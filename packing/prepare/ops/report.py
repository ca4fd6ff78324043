"""From the shards' summaries to what each step did to a source."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packing.prepare.ops import insight
from packing.prepare.ops.base import Filter, Mapper, Operator
from packing.prepare.ops.dedup import DocumentDeduplicator, first_equal
from packing.prepare.ops.shard import EXAMPLES
from packing.prepare.ops.summary import ShardSummary

Report = dict[str, Any]
VERSION = 1
_LENGTHS_SAMPLE = 10_000


class Merge:
    """All of a source's rows, numbered through its shards."""

    def __init__(self, ops: Sequence[Operator], summaries: Iterable[ShardSummary]) -> None:
        self.ops = ops
        self.shards: list[ShardSummary] = []
        self.starts = [0]
        self.sample: list[dict[str, Any]] = []
        self.examples: list[dict[str, Any]] = []
        cutoff = 2**64
        for summary in summaries:
            # Every shard has given all of its rows below the lowest cutoff, so those rows are a fair sample.
            cutoff = min(cutoff, summary.cutoff)
            drawn = [entry for entry in (*self.sample, *self._numbered(summary.sample)) if entry["draw"] < cutoff]
            self.sample = sorted(drawn, key=lambda entry: entry["draw"])[: insight.SAMPLE_ROWS]
            self.examples += self._numbered(summary.examples)
            self.shards.append(ShardSummary(**{**vars(summary), "sample": [], "examples": []}))
            self.starts.append(self.starts[-1] + len(summary.fates))
        self.fates = np.concatenate([np.empty(0, np.int32), *(shard.fates for shard in self.shards)])
        self.originals: dict[int, dict[int, int]] = {}  # For each de-duplication step, its first repeats.
        for number, step in enumerate(i for i, op in enumerate(ops) if isinstance(op, DocumentDeduplicator)):
            self._deduplicate(number, step)

    def _numbered(self, entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [{**entry, "row": entry["row"] + self.starts[-1]} for entry in entries]

    def _deduplicate(self, number: int, step: int) -> None:
        rows = np.flatnonzero(self.fates >= step)
        if len(rows):
            firsts = rows[first_equal(np.concatenate([shard.digests[number] for shard in self.shards])[rows])]
            repeats = np.flatnonzero(firsts != rows)
            self.fates[rows[repeats]] = step
            self.originals[step] = {int(rows[i]): int(firsts[i]) for i in repeats[:EXAMPLES]}

    def duplicates(self) -> list[NDArray[np.int64]]:
        """For each shard, the positions among the rows that it kept of those that go after all."""
        return [
            np.flatnonzero(self.fates[start : start + len(shard.fates)][shard.fates == len(self.ops)] < len(self.ops))
            for shard, start in zip(self.shards, self.starts, strict=False)
        ]

    def report(self, source: str) -> Report:
        removed = np.bincount(self.fates, minlength=len(self.ops) + 1).tolist()
        estimated = {step for shard in self.shards for step in shard.estimated}
        left, steps = len(self.fates), []
        for index, op in enumerate(self.ops):
            kind = "filter" if isinstance(op, Filter) else "mapper" if isinstance(op, Mapper) else "deduplicator"
            examples = self._examples(index)
            if left and removed[index] == left:
                raise ValueError(
                    f"step {index + 1}, {op.name}, removed every row of source {source!r} that reached it "
                    f"({left:,} of {len(self.fates):,}), such as {examples[0]['file']}, line {examples[0]['line']}: "
                    f"{examples[0]['reason']}. Loosen that step, or leave it out for this source."
                    if examples
                    else f"step {index + 1}, {op.name}, removed every row of source {source!r}. Loosen that step."
                )
            comparisons = insight.compare_rows(self._state(index), self._state(index + 1))
            step = _step(f"{index + 1}_{op.name}", kind, left, removed[index], examples, comparisons)
            steps.append({**step, "estimated": index in estimated})
            left -= removed[index]
        return {"version": VERSION, "rows_in": len(self.fates), "rows_out": left, "steps": steps}

    def _state(self, done: int) -> list[insight.Measurements]:
        """The sampled rows as they are after this many steps."""
        rewrites = sum(isinstance(op, Mapper) for op in self.ops[:done])
        return [entry["states"][rewrites] for entry in self.sample if self.fates[entry["row"]] >= done]

    def _examples(self, step: int) -> list[dict[str, Any]]:
        noted = {e["row"]: e for e in self.examples if e["step"] == step == self.fates[e["row"]]}
        reasons = {row: noted[row]["reason"] for row in sorted(noted)[:EXAMPLES]}
        if step in self.originals:
            reasons = {row: self._same_as(row, original) for row, original in self.originals[step].items()}
        return [_example(self._origin(r), why, noted[r]["text"] if r in noted else "") for r, why in reasons.items()]

    def _same_as(self, row: int, original: int) -> str:
        file, line = self._origin(original)
        return f"the same as line {line}" + ("" if file == self._origin(row)[0] else f" of {Path(file).name}")

    def _origin(self, row: int) -> tuple[str, int]:
        number = int(np.searchsorted(self.starts, row, side="right")) - 1
        shard, position = self.shards[number], row - self.starts[number]
        return shard.files[shard.file_numbers[position]], int(shard.lines[position])


def _example(origin: tuple[Any, Any], reason: str, text: str = "") -> dict[str, Any]:
    return {"file": origin[0], "line": origin[1], "reason": reason, "text": text}


def _step(name: str, kind: str, rows_in: int, removed: int, examples: list[Any], comparisons: Report) -> Report:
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


def with_oversize_step(
    report: Report | None,
    lengths: NDArray[Any],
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
    step = _step(f"{len(report['steps']) + 1}_oversize", "oversize", len(lengths), len(dropped), examples, comparisons)
    return {**report, "rows_out": step["rows_out"], "steps": [*report["steps"], step]}


def write_insights(folder: str | os.PathLike[str], reports: Mapping[str, Report]) -> None:
    """Writes every comparison, by source, step and statistic."""
    sources = {name: {step["name"]: step["comparisons"] for step in each["steps"]} for name, each in reports.items()}
    insight.write_json(folder, {"version": VERSION, "sources": sources})
