"""A recipe's operators as the tokenizing pass uses them: set up once, run on each shard, and merged."""

import copy
import itertools
import json
import logging
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packing.core.checks import check_whole, shown
from packing.core.imports import require
from packing.prepare.formats.user_code import Folder
from packing.prepare.ops.adapter import Adapter
from packing.prepare.ops.decontaminate import Decontaminator
from packing.prepare.ops.fusion import best_order
from packing.prepare.ops.loading import load_described
from packing.prepare.ops.operators import DEFAULT_BATCH_SIZE
from packing.prepare.ops.report import Merge, Report
from packing.prepare.ops.shard import ShardRun, ShardSummary, is_compared
from packing.prepare.rows import Row

VERSION = 2  # Raise it when a shipped operator or the report changes, so that token stores are built anew.
_PROBE_ROWS = 1000
_log = logging.getLogger("packplan")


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
        dataset = [row.fields for row in itertools.islice(rows, _PROBE_ROWS) if row.fields]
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
        merge = Merge(self.ops, summaries)
        return merge.duplicates(), merge.report(source, self.convert)


def _as_json(value: object) -> str:
    if hasattr(value, "isoformat") or isinstance(value, Path):  # YAML reads 2024-01-31 as a date.
        return str(value)
    raise ValueError(f"an operator's argument is {shown(value)}; give numbers, text, lists and mappings of them.")
