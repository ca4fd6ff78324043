"""Whether a step changed the distribution of a statistic, and by how much."""

import json
import math
import os
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packing.core.files import atomic_file
from packing.core.imports import require
from packing.prepare.ops import batches
from packing.prepare.ops.batches import STATS, Batch
from packing.prepare.ops.operators import Filter
from samplers.splitmix import splitmix

FOLDER = "insight_mining"
SAMPLE_ROWS = 1000
Comparison = dict[str, Any]  # As in the report's JSON.
Measurements = dict[str, list[float | str]]

_MAX_STATS = _MAX_VALUES = _MAX_CATEGORY_LENGTH = 64  # For each row. Longer text is content, not a category.
_LARGEST = 1e100  # Squares of larger numbers overflow.
_LEAST_EXPECTED = 5  # Below this many rows in a cell, chi-square's p-value cannot be trusted.


def draw_order(count: int, stream: int = 0) -> NDArray[np.uint64]:
    """A seeded, distinct number for each row (SplitMix64). The rows with the lowest are a fair sample."""
    return splitmix(np.arange(1, count + 1, dtype=np.uint64) + np.uint64(stream << 32))


def measure(batch: Batch, filters: Sequence[Filter]) -> list[Measurements]:
    """Each row's statistics under these filters, and the values in its `meta`."""
    batch = batches.with_own_stats(batches.without(batch, STATS))
    for part in map(batches.with_scratch, batches.split(batch, min(op.batch_size for op in filters))):
        for op in filters:
            if not _try_to_measure(op, part):
                for single in batches.split(part, 1):
                    _try_to_measure(op, single)
    rows = []
    for stats, meta in zip(batch[STATS], batches.column_of(batch, "meta"), strict=True):
        row: Measurements = {}
        for name, value in (*_leaves("", stats), *_leaves("meta", meta)):
            if (name in row or len(row) < _MAX_STATS) and len(row.setdefault(name, [])) < _MAX_VALUES:
                row[name].append(value)
        rows.append(row)
    return rows


def _try_to_measure(op: Filter, batch: Batch) -> bool:
    """A filter may fail on a row that its guard would have removed. That row then lacks the statistic."""
    try:
        op._measure(batches.sides_of(batch)[0] if batches.has_pairs(batch) else batch)
    except Exception:
        return False
    return True


def _leaves(name: str, value: object) -> Iterator[tuple[str, float | str]]:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        for key, each in value.items():
            yield from _leaves(f"{name}.{key}" if name else str(key), each)
    elif isinstance(value, list | tuple):
        for each in value[:_MAX_VALUES]:
            yield from _leaves(name, each)
    elif isinstance(value, str | bool):
        if len(str(value)) <= _MAX_CATEGORY_LENGTH:
            yield name, str(value)
    elif isinstance(value, int | float) and abs(value) < _LARGEST:
        yield name, float(value)


def compare_rows(
    before: Sequence[Measurements], after: Sequence[Measurements], pval_th: float = 0.05
) -> dict[str, Comparison]:
    """A comparison for each statistic that both sides have."""
    found = {}
    for stat in sorted({stat for row in after for stat in row}):
        old, new = ([value for row in rows for value in row.get(stat, ())] for rows in (before, after))
        if old:
            found[stat] = compare(old, new, pval_th)
    return found


def compare(before: Sequence[float | str], after: Sequence[float | str], pval_th: float = 0.05) -> Comparison:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # scipy's remarks on values that barely differ
        if any(isinstance(value, str) for value in (*before, *after)):
            found = _compare_categories(Counter(map(str, before)), Counter(map(str, after)))
        else:
            found = _compare_numbers(np.asarray(before, dtype=float), np.asarray(after, dtype=float))
    return {**found, "values": [len(before), len(after)], "significant": found["p_value"] < pval_th}


def _compare_numbers(before: NDArray[np.float64], after: NDArray[np.float64]) -> Comparison:
    stats = require("scipy.stats", "Insight mining")
    ks, welch = stats.ks_2samp(after, before), stats.ttest_ind(after, before, equal_var=False)
    # Welch's test is undefined for one value, and for sides without spread.
    has_spread = np.ptp(before) > 0 or np.ptp(after) > 0
    has_t = has_spread and math.isfinite(welch.statistic) and math.isfinite(welch.pvalue)
    welch_p = float(welch.pvalue) if has_t else 1.0
    spread = math.sqrt((before.var() + after.var()) / 2) if has_spread else 0
    change = float(after.mean() - before.mean())
    return {
        "type": "number",
        "before": float(before.mean()),
        "after": float(after.mean()),
        "category": None,
        # Cohen's d. Between two constants it has no bound, and the Kolmogorov-Smirnov distance stands in.
        "effect_size": change / spread if spread else math.copysign(ks.statistic, change),
        "p_value": min(2 * min(welch_p, float(ks.pvalue)), 1.0),  # Doubled, as either of two tests may speak.
        "welch": {"t": float(welch.statistic) if has_t else None, "p_value": welch_p},
        "kolmogorov_smirnov": {"distance": float(ks.statistic), "p_value": float(ks.pvalue)},
    }


def _compare_categories(before: Counter[str], after: Counter[str]) -> Comparison:
    stats = require("scipy.stats", "Insight mining")
    names = sorted(before | after)
    counts = np.array([[side[name] for name in names] for side in (before, after)])
    shares = counts / counts.sum(axis=1, keepdims=True)
    moved = int(np.abs(shares[1] - shares[0]).round(12).argmax())
    rare = counts.sum(axis=0) * counts.sum(axis=1).min() / counts.sum() < _LEAST_EXPECTED
    table = np.column_stack([counts[:, ~rare], counts[:, rare].sum(axis=1)])
    test = stats.chi2_contingency(table[:, table.any(axis=0)], correction=False)
    return {
        "type": "category",
        "before": float(shares[0, moved]),
        "after": float(shares[1, moved]),
        "category": names[moved],
        "effect_size": math.sqrt(test.statistic / counts.sum()),  # Cramér's V
        "p_value": float(test.pvalue),
        "chi_square": {"statistic": float(test.statistic), "degrees_of_freedom": int(test.dof)},
    }


def write_json(folder: str | os.PathLike[str], found: Mapping[str, object]) -> None:
    path = Path(folder, FOLDER, f"{FOLDER}.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path) as file:
        file.write(json.dumps(found, indent=2, allow_nan=False).encode() + b"\n")
