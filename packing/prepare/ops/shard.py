"""One shard's way through the operators.

Order and batch sizes differ from build to build, so nothing that comes out may depend on them. A removed row counts
against the first filter in the recipe that rejects it, and an error is that of the earliest stage and row.
"""

import io
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NotRequired, TypedDict, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from packing.core.checks import shown
from packing.prepare.formats.refusals import without_refusals
from packing.prepare.ops import batches, insight
from packing.prepare.ops.batches import CONTENT_COLUMNS, SEQUENCES, SIDES, STATS, Batch, select, to_rows
from packing.prepare.ops.decontaminate import UNCHECKED, Decontaminator
from packing.prepare.ops.dedup import DIGEST, DocumentDeduplicator, digests, first_equal
from packing.prepare.ops.fusion import commuting_runs
from packing.prepare.ops.intermediates import shared
from packing.prepare.ops.operators import KEPT, Filter, Mapper, Operator, first_rejections
from packing.prepare.ops.shipped import TextLengthFilter
from packing.prepare.rows import Fields, Record, Row

Result = TypeVar("Result")

VERSION = 1  # Of a stored summary.
NOT_A_ROW = -1  # The fate of a record of which `convert` made nothing.
_ARRAYS = ("fates", "lines", "file_numbers", "digests")
EXAMPLES = 3
TRACED_ROWS = insight.SAMPLE_ROWS  # So every sampled row is traced.
_LEAST_SAMPLE = 32
_EXCERPT = 200
_FIELDS = (*CONTENT_COLUMNS, "meta")
_SHAPES: tuple[dict[str, type], ...] = (
    {"text": str},
    {"prompt": str, "completion": str},
    {"messages": list},
    {"input_ids": list},
)


class Sampled(TypedDict):
    row: int
    draw: int
    states: list[insight.Measurements]  # One at the start, and one after each mapper that the row reached.


class Noted(TypedDict):
    """An example of what a step removed."""

    row: int
    step: int
    reason: str
    text: str
    benchmark: NotRequired[int]


@dataclass
class ShardSummary:
    """What one shard's run leaves behind for the report and for de-duplication across shards."""

    # For each row: the index of the step that removed it (or the number of steps), and where it came from.
    fates: NDArray[np.int32]
    lines: NDArray[np.int64]
    file_numbers: NDArray[np.int32]
    files: list[str]
    digests: NDArray[np.bytes_]  # [de-duplication steps, rows]; empty for a row that did not get that far.
    sample: list[Sampled]  # The shard's rows whose draw is below `cutoff`.
    cutoff: int
    examples: list[Noted] = field(default_factory=list)
    estimated: list[int] = field(default_factory=list)  # Steps among which some fates were shared out.
    overlaps: list[list[int]] = field(default_factory=list)  # [row, step, benchmark]
    further_rows: int = 0  # Rows that `convert` made of a record after its first.

    def kept(self, steps: int) -> NDArray[np.intp]:
        """The positions, among the rows that the operators were given, of those that they left."""
        return np.flatnonzero(self.fates == steps)

    def to_bytes(self) -> bytes:
        rest = {name: value for name, value in vars(self).items() if name not in _ARRAYS}
        text = json.dumps({"version": VERSION, **rest}).encode()
        file = io.BytesIO()
        np.savez_compressed(file, json=np.frombuffer(text, np.uint8), **{name: vars(self)[name] for name in _ARRAYS})
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> "ShardSummary":
        with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
            rest = json.loads(arrays["json"].tobytes())
            if (version := rest.pop("version")) != VERSION:
                raise ValueError(f"this shard's summary has version {version}, not {VERSION}; build the store again.")
            return cls(**{name: arrays[name] for name in _ARRAYS}, **rest)


class OperatorError(ValueError):
    """An operator raised. Unlike a broken row, this is never skipped."""


def is_compared(ops: Sequence[Operator]) -> bool:
    """Whether the report compares statistics. Decontaminating alone removes too few rows to shift any."""
    return not all(isinstance(op, Decontaminator) for op in ops)


class ShardRun:
    def __init__(self, ops: Sequence[Operator], rows: Sequence[Row], shard: int) -> None:
        reads = {name for op in ops for name in op.reads or ()} - set(CONTENT_COLUMNS)
        self.ops, self.rows = ops, [without_refusals(row, reads) if row.refusals else row for row in rows]
        self.filters = {step: op for step, op in enumerate(ops) if isinstance(op, Filter)}
        # The number, within the shard, of each row of `batch`.
        self.alive = np.flatnonzero([bool(row.fields) for row in rows])
        self.batch = batches.with_own_stats(batches.from_rows([rows[row].fields for row in self.alive.tolist()]))
        self.draws = insight.draw_order(len(rows), shard)
        # Later shards give fewer rows, since the report takes a fixed number from all of them together.
        size = max(insight.SAMPLE_ROWS // (shard + 1), _LEAST_SAMPLE)
        cutoff = int(np.partition(self.draws, size)[size]) if len(rows) > size else 2**64 - 1
        sampled = self.alive[self.draws[self.alive] < np.uint64(cutoff)].tolist() if is_compared(ops) else []
        files = {file: number for number, file in enumerate(dict.fromkeys(row.file for row in rows))}
        self.dedup_steps = [step for step, op in enumerate(ops) if isinstance(op, DocumentDeduplicator)]
        self.summary = ShardSummary(
            fates=np.full(len(rows), NOT_A_ROW, dtype=np.int32),
            lines=np.array([row.line for row in rows], dtype=np.int64),
            file_numbers=np.array([files[row.file] for row in rows], dtype=np.int32),
            files=list(files),
            digests=np.zeros((len(self.dedup_steps), len(rows)), dtype=DIGEST),
            sample=[{"row": row, "draw": int(self.draws[row]), "states": []} for row in sampled],
            cutoff=cutoff,
            further_rows=sum(row.is_further for row in rows),
        )
        self.summary.fates[self.alive] = len(ops)

    def run(self, order: Sequence[int], batch_sizes: Sequence[int]) -> tuple[list[Row], ShardSummary]:
        self._measure_sample()
        for stage in self._stages():
            if not len(self.alive):
                break
            op, size = self.ops[stage[0]], min(batch_sizes[step] for step in stage)
            if isinstance(op, Filter):
                self._filter(stage, [step for step in order if step in stage], size)
            elif isinstance(op, Mapper):
                self._map(stage[0], size)
            elif isinstance(op, Decontaminator):
                self._decontaminate(stage[0], op)
            else:
                self._deduplicate(stage[0])
        left = [self.rows[row] for row in self.alive.tolist()]
        if any(isinstance(op, Mapper) for op in self.ops):
            changed = to_rows({name: column for name, column in self.batch.items() if name in _FIELDS})
            left = [row._replace(fields=cast(Fields, each)) for row, each in zip(left, changed, strict=True)]
        return left, self.summary

    def _stages(self) -> Iterator[range]:
        """Neighbouring filters are one stage, and share their intermediates. Any other operator is its own."""
        start = 0
        for stop in range(1, len(self.ops) + 1):
            if stop - 1 not in self.filters or stop not in self.filters:
                yield range(start, stop)
                start = stop

    def _map(self, step: int, size: int) -> None:
        self.batch = batches.join(self._in_batches(self.ops[step]._apply, [step], size))
        if not type(self.ops[step]).__module__.startswith(__package__ or ""):
            for position, row in enumerate(to_rows(self.batch)):
                for fields in itertools.filterfalse(_has_one_shape, row.get(SEQUENCES) or [row]):
                    raise self._error(
                        step,
                        position,
                        f"it left {shown({name: fields[name] for name in CONTENT_COLUMNS if name in fields})}. A row "
                        "needs one of: text; prompt and completion; messages; input_ids. Set the others to None.",
                    )
        self._measure_sample()

    def _filter(self, stage: range, order: list[int], size: int) -> None:
        filters = [self.filters[step] for step in order]
        parts = self._in_batches(lambda part: first_rejections(filters, part), stage, size)
        outcomes = np.concatenate(parts)
        fates = np.where(outcomes == KEPT, len(self.ops), np.array(order)[outcomes])
        for run in commuting_runs(self.ops):
            if run[0] in stage:
                self._trace(run, order, fates, size)
        self._remove(fates)

    def _trace(self, run: range, order: list[int], fates: NDArray[np.integer], size: int) -> None:
        """Lets the filters that a rejected row overtook see it too, so that its fate is as in the recipe's order.

        To do so for every row would cost all that the better order saves, so past a limit a sample stands for all.
        """
        rejected = np.flatnonzero(np.isin(fates, run))
        rejected = rejected[np.argsort(self.draws[self.alive[rejected]])]
        traced = rejected[:TRACED_ROWS] if len(run) > 1 else rejected
        ran_until = np.array([order.index(step) for step in fates[traced].tolist()], dtype=int)
        for step in run:
            op = self.filters[step]
            unseen = traced[(fates[traced] > step) & (ran_until < order.index(step))]
            verdicts = [keep for part in self._in_batches(op._verdicts, [step], size, unseen.tolist()) for keep in part]
            fates[unseen[~np.array(verdicts, dtype=bool)]] = step
            for position in np.sort(traced[fates[traced] == step])[:EXAMPLES].tolist():
                self._note_example(step, position, self._reason(op, self.batch[STATS][position]))
        if len(traced) < len(rejected):
            fates[rejected] = np.resize(fates[traced], len(rejected))
            self.summary.estimated += run

    def _reason(self, op: Filter, stats: Record) -> str:
        if all(isinstance(stats.get(side), dict) for side in SIDES):
            return "; ".join(f"{side}: {self._reason(op, stats[side])}" for side in SIDES)
        declared = {stat for other in self.ops for stat in other.writes or ()}
        own = sorted(stats.keys() & op.writes if op.writes is not None else stats.keys() - declared, key=str)
        return ", ".join(f"{stat} is {_short(stats[stat])}" for stat in own) or f"{op.name} rejects it"

    def _deduplicate(self, step: int) -> None:
        found = digests(self.batch)
        self.summary.digests[self.dedup_steps.index(step), self.alive] = found
        # At a later one the first of two equal rows may yet prove a duplicate of another shard's: the merge decides.
        if step == self.dedup_steps[0]:
            repeats = first_equal(found) != np.arange(len(found))
            for position in np.flatnonzero(repeats)[:EXAMPLES].tolist():
                self._note_example(step, position, "")
            self._remove(np.where(repeats, step, len(self.ops)))

    def _decontaminate(self, step: int, op: Decontaminator) -> None:
        for row, ids in zip(self.alive.tolist(), self.batch.get("input_ids", ()), strict=False):
            if ids is not None:
                self.rows[row] = self.rows[row]._replace(notes=(*self.rows[row].notes, UNCHECKED))
        fates, shown_of = np.full(len(self.alive), len(self.ops)), Counter[int]()
        for overlap in op.overlaps(self.batch):
            self.summary.overlaps.append([int(self.alive[overlap.row]), step, overlap.benchmark])
            fates[overlap.row] = step
            shown_of[overlap.benchmark] += 1
            if shown_of[overlap.benchmark] <= EXAMPLES:
                self._note_example(step, overlap.row, op.reason(overlap))["benchmark"] = overlap.benchmark
        if op.action == "remove" and shown_of:
            self._remove(fates)

    def _remove(self, fates: NDArray[np.integer]) -> None:
        self.summary.fates[self.alive] = fates
        left = np.flatnonzero(fates == len(self.ops))
        self.batch, self.alive = select(self.batch, left.tolist()), self.alive[left]

    def _note_example(self, step: int, position: int, reason: str) -> Noted:
        text = shared("text", batches.sides_of(select(self.batch, [position]))[0])[0] or ""
        noted = Noted(row=int(self.alive[position]), step=step, reason=reason, text=text[:_EXCERPT])
        self.summary.examples.append(noted)
        return noted

    def _measure_sample(self) -> None:
        entries = {entry["row"]: entry for entry in self.summary.sample}
        if not entries:
            return
        positions = np.flatnonzero(np.isin(self.alive, list(entries))).tolist()
        filters = [TextLengthFilter(min_len=0), *self.filters.values()]
        for position, state in zip(positions, insight.measure(select(self.batch, positions), filters), strict=True):
            entries[int(self.alive[position])]["states"].append(state)

    def _in_batches(
        self, work: Callable[[Batch], Result], steps: Sequence[int], size: int, positions: Sequence[int] | None = None
    ) -> list[Result]:
        positions = range(len(self.alive)) if positions is None else positions
        results = []
        for start in range(0, len(positions), size):
            part = select(self.batch, positions[start : start + size])
            try:
                results.append(work(part))
            except Exception as error:
                self._blame(positions[start : start + size], steps)
                names = " or ".join(self.ops[step].name for step in steps)
                file, line, *_ = self.rows[self.alive[positions[start]]]
                raise OperatorError(
                    f"{names} failed on the {batches.row_count(part)} rows from {file}, line {line}, "
                    f"though on none of them alone: {type(error).__name__}: {error}"
                ) from error
        return results

    def _blame(self, positions: Sequence[int], steps: Sequence[int]) -> None:
        """Goes through a failed batch row by row, to raise the error of the first row that has one."""
        for position in positions:
            row = select(self.batch, [position])
            for step in steps:
                try:
                    row = self.ops[step]._apply(row) if batches.row_count(row) else row
                except Exception as error:
                    raise self._error(step, position, f"{type(error).__name__}: {error}") from error

    def _error(self, step: int, position: int, reason: str) -> OperatorError:
        file, line, *_ = self.rows[self.alive[position]]
        return OperatorError(f"{file}, line {line}: operator {self.ops[step].name} (step {step + 1}) failed: {reason}")


def _has_one_shape(fields: Record) -> bool:
    shapes = [shape for shape in _SHAPES if not fields.keys().isdisjoint(shape)]
    return len(shapes) == 1 and all(isinstance(fields.get(name), kind) for name, kind in shapes[0].items())


def _short(value: object) -> str:
    if isinstance(value, list):
        return shown([round(each, 4) if isinstance(each, float) else each for each in value])
    return shown(round(value, 4) if isinstance(value, float) else value)
