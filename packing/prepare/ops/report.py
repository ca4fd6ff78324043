"""The report of what each step did to a source."""

import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packing.prepare.ops import insight
from packing.prepare.ops.shard import EXAMPLES

Report = dict[str, Any]
VERSION = 1
_LENGTHS_SAMPLE = 10_000


def example(origin: tuple[Any, Any], reason: str, text: str = "") -> dict[str, Any]:
    return {"file": origin[0], "line": origin[1], "reason": reason, "text": text}


def step_entry(name: str, kind: str, rows_in: int, removed: int, examples: list[Any], comparisons: Report) -> Report:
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
        examples.append(example((file, line and int(line)), f"it has {lengths[index]:,} tokens"))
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
    step = step_entry(f"{number}_oversize", "oversize", len(lengths), len(dropped), examples, comparisons)
    return {**report, "rows_out": step["rows_out"], "steps": [*report["steps"], step]}


def write_insights(folder: str | os.PathLike[str], reports: Mapping[str, Report]) -> None:
    """Writes every comparison, by source, step and statistic."""
    sources = {name: {step["name"]: step["comparisons"] for step in each["steps"]} for name, each in reports.items()}
    insight.write_json(folder, {"version": VERSION, "sources": sources})
