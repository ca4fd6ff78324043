"""A recipe's operators as the tokenizing pass uses them: set up once, run on each shard, and merged."""

import bisect
import copy
import itertools
import json
import logging
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packing.core.checks import check_whole, shown
from packing.core.imports import require
from packing.prepare.formats.convert import Folder
from packing.prepare.formats.records import NO_ROWS
from packing.prepare.ops import insight
from packing.prepare.ops.adapter import Adapter
from packing.prepare.ops.decontaminate import Decontaminator
from packing.prepare.ops.dedup import DIGEST, DocumentDeduplicator, repeats_among
from packing.prepare.ops.fusion import best_order
from packing.prepare.ops.loading import load_described
from packing.prepare.ops.operators import DEFAULT_BATCH_SIZE, Filter, Mapper, Operator
from packing.prepare.ops.report import VERSION as REPORT_VERSION
from packing.prepare.ops.report import Report, example, step_entry
from packing.prepare.ops.shard import EXAMPLES, NOT_A_ROW, Noted, Sampled, ShardRun, ShardSummary, is_compared
from packing.prepare.rows import Row

VERSION = 1  # Raise it when a shipped operator or the report changes, so that token stores are built anew.
_PROBE_ROWS = 1000
_log = logging.getLogger("packplan")
_SPARE_EXAMPLES = 1000  # For each step and benchmark. Some may turn out to be duplicates of earlier rows.


class Pipeline:
    """`entries` is a recipe's `ops:` list, and `folder` is where the recipe lies.

    `convert` names the source's function, which has run already and is reported as a first step.
    """

    def __init__(self, entries: object, *, folder: Folder = None, convert: object = None) -> None:
        self.convert = str(convert) if convert else None
        self._entries, self._folder = copy.deepcopy(entries), Path(folder or ".").absolute()
        described = list(load_described(copy.deepcopy(entries), self._folder))
        self.ops = [op for op, _ in described]
        self._described = json.loads(json.dumps([each for _, each in described], default=_as_json))
        self.order = list(range(len(self.ops)))
        self.batch_sizes = [check_whole(f"{op.name}.batch_size", op.batch_size) for op in self.ops]
        if is_compared(self.ops):
            require("scipy", "Reporting what operators change")  # Now, and not after hours of tokenizing.

    @cached_property
    def key(self) -> dict[str, object]:
        """All that decides what the operators do. A benchmark counts by its content, wherever it lies."""
        ops = copy.deepcopy(self._described)
        for op, entry in zip(self.ops, ops, strict=True):
            if isinstance(op, Decontaminator):
                entry["arguments"]["against"] = op.benchmarks_key()
        return {"version": VERSION, "ops": ops}

    def __len__(self) -> int:
        return len(self.ops)

    def __bool__(self) -> bool:
        return bool(self.ops or self.convert)

    def __getstate__(self) -> dict[str, object]:
        # Each process builds its own operators: users' classes and models need not pickle.
        # A benchmark's index travels, as other machines may not have its files.
        return vars(self) | {"ops": [op if isinstance(op, Decontaminator) else None for op in self.ops]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        rebuilt = Pipeline(state["_entries"], folder=state["_folder"])
        if rebuilt._described != state["_described"]:
            raise ValueError("an operator's file changed during the build; run the build again.")
        vars(self).update(state, ops=[sent or op for sent, op in zip(state["ops"], rebuilt.ops, strict=True)])

    def tuned(self, rows: Iterable[Row], *, workers: int = 1) -> "Pipeline":
        """A pipeline that gives the same results, with order and batch sizes chosen from a probe of these rows."""
        for op in self.ops:
            if isinstance(op, Decontaminator):
                op.loaded  # noqa: B018 (once, and not in each worker)
        if not is_compared(self.ops):
            return self
        dataset = [row.fields for row in itertools.islice(rows, _PROBE_ROWS) if NO_ROWS not in row.fields]
        adapter = Adapter({"batch_size": _PROBE_ROWS, "np": workers})
        try:
            probes, _ = adapter.probe_small_batch(dataset, self.ops)
        except Exception as error:  # The run meets it again, and knows the file and line.
            _log.info("Operators run as listed, since probing them failed: %r", error)
            return self
        tuned = object.__new__(Pipeline)
        vars(tuned).update(vars(self), order=best_order(self.ops, probes))
        # An operator's own size is a limit: its author may know of one that a probe cannot see, such as a GPU's.
        limits = [Adapter.MAX_BATCH_SIZE if size == DEFAULT_BATCH_SIZE else size for size in self.batch_sizes]
        tuned.batch_sizes = list(map(min, limits, adapter._batch_sizes(probes)))
        _log.info("Operators and batch sizes: %s", [(self.ops[i].name, tuned.batch_sizes[i]) for i in tuned.order])
        return tuned

    def run(self, rows: Sequence[Row], shard: int) -> tuple[list[Row], ShardSummary]:
        """The rows of a source's shard number `shard` that are left, duplicates of other shards' still among them."""
        return ShardRun(self.ops, rows, shard).run(self.order, self.batch_sizes)

    def marks(self, summary: ShardSummary) -> dict[str, NDArray[np.bool_]]:
        """The store's column that `action: mark` fills, if a step has that. One entry for each row that was read."""
        steps = [step for step, op in enumerate(self.ops) if isinstance(op, Decontaminator) and op.action == "mark"]
        marked = np.zeros(len(summary.fates), np.bool_)
        marked[[row for row, step, _ in summary.overlaps if step in steps]] = True
        return {"contaminated": marked} if steps else {}

    def merge(self, summaries: Iterable[ShardSummary], *, source: str) -> tuple[list[NDArray[np.int64]], Report]:
        """For each shard in order, which of the rows that `run` left are duplicates; and the source's report."""
        merge = _Merge(self.ops, summaries)
        return merge.duplicates(), merge.report(source, self.convert)


def _as_json(value: object) -> str:
    if hasattr(value, "isoformat") or isinstance(value, Path):  # YAML reads 2024-01-31 as a date.
        return str(value)
    raise ValueError(f"an operator's argument is {shown(value)}; give numbers, text, lists and mappings of them.")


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


class _Merge:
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
        return {"version": REPORT_VERSION, "rows_in": records, "rows_out": left, "steps": steps}

    def _conversion(self, source: str, function: str, records: int, rows: int) -> Report:
        without_rows = int(self._removed[NOT_A_ROW])
        if records and not rows:
            raise ValueError(f"the convert function {function} returned no row for any record of source {source!r}.")
        dropped = np.flatnonzero(self._fates == NOT_A_ROW)[:EXAMPLES].tolist()
        examples = [example(self._origin(row), f"{function} made no row of it") for row in dropped]
        step = step_entry("0_convert", "converter", records, records - rows, examples, {})
        return step | {"function": function, "without_rows": without_rows}

    def _step(self, index: int, op: Operator, rows_in: int, removed: int) -> Report:
        name = f"{index + 1}_{op.name}"
        if isinstance(op, Decontaminator):
            return self._decontamination(index, op, step_entry(name, "decontaminator", rows_in, removed, [], {}))
        kind = "filter" if isinstance(op, Filter) else "mapper" if isinstance(op, Mapper) else "deduplicator"
        comparisons = insight.compare_rows(self._state(index), self._state(index + 1))
        step = step_entry(name, kind, rows_in, removed, self._examples(index), comparisons)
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
            example(self._origin(row), self._same_as(row, original), noted[row]["text"] if row in noted else "")
            for row, original in self._originals[step].items()
        ]

    def _example(self, noted: Noted) -> Report:
        return example(self._origin(noted["row"]), noted["reason"], noted["text"])

    def _same_as(self, row: int, original: int) -> str:
        file, line = self._origin(original)
        return f"the same as line {line}" + ("" if file == self._origin(row)[0] else f" of {Path(file).name}")
