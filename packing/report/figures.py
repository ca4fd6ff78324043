"""All of a plan's figures in one JSON object. The text and the page are worded from it."""

from typing import Any

import numpy as np

from packing.plan import OPTIONS, PackPlan
from packing.report.advice import advise
from packing.report.counts import SUPERVISED, Counts, longest_allowed
from packing.report.steps import step_figures, step_shape

VERSION = 1
Report = dict[str, Any]
SETTINGS = "max_length", *OPTIONS
_STEP_FIELDS = "name", "kind", "rows_in", "rows_out", "estimated"
_FIELDS_OF_SOME_STEPS = "without_rows", "action", "matched", "benchmarks"
_SOURCE_FACTS = "unread_columns", "file_warnings", "left_out", "origin"
_SHIFT_FIELDS = "stat", "type", "category", "before", "after", "effect_size", "p_value"


def describe(
    plan: PackPlan,
    *,
    global_batch_size: int | None = None,
    data_parallel_size: int | None = None,
    micro_batch_size: int | None = None,
) -> Report:
    """What `packplan inspect --json` prints. The plan is read in chunks, so it may be of any size."""
    shape = step_shape(plan, global_batch_size, data_parallel_size, micro_batch_size)
    counts, known = Counts(plan), plan.provenance
    sources = source_figures(plan, counts)

    def total(figure: str) -> int | None:
        return None if sources[0][figure] is None else sum(source[figure] for source in sources)

    report = {
        "version": VERSION,
        "fingerprint": plan.fingerprint,
        "split": known.split,
        "tokenizer": known.tokenizer,
        "refusal": known.refusal,
        "continues": [{"fingerprint": each.fingerprint, "packs": each.packs} for each in known.ancestors],
        "settings": {name: getattr(plan.settings, name) for name in SETTINGS},
        "packs": len(plan),
        "lower_bound": plan.lower_bound,
        "fill": plan.fill,
        **{name: total(name) for name in ("samples", "tokens", SUPERVISED, "dropped", "dropped_tokens", "extended")},
        "oversize": {limit: count for limit, count in counts.oversize.items() if count},
        "lengths": counts.lengths.figures(),
        "samples_per_pack": counts.samples_per_pack.figures(),
        "stages": np.diff(plan.totals.stage_offsets).tolist(),
        "drift": counts.drift["tokens"],
        "sample_drift": counts.drift["samples"],
        "trained_held_out": known.trained_held_out,
        "steps": step_figures(plan, shape),
        "asked_unit": (known.asked or {}).get("unit", "samples"),
        "sources": sources,
        "comparison": None,
    }
    return report | {"warnings": advise(plan, report)}


def source_figures(plan: PackPlan, counts: Counts) -> list[dict[str, Any]]:
    counted, known, rows = counts.of_sources, plan.provenance, np.array(plan.settings.source_sizes)
    drawn = counted["samples"] + counted["dropped"]
    unknown: list[Any] = [None] * len(rows)
    has_loss = SUPERVISED in plan.samples(0, 0).costs
    asked = (known.asked or {}).get("shares") or np.sum(plan.settings.epochs, axis=0) * rows
    longest = longest_allowed(plan.settings)
    enough = counts.length_for_99 + -counts.length_for_99 % plan.settings.align
    columns = {
        "name": known.names,
        "rows": rows.tolist(),
        "samples": counted["samples"].tolist(),
        "tokens": counted["tokens"].tolist(),
        SUPERVISED: counted[SUPERVISED].tolist() if has_loss else unknown,
        "asked_share": _shares(np.array(asked)),
        "sample_share": _shares(counted["samples"]),
        "token_share": _shares(counted["tokens"]),
        "supervised_share": _shares(counted[SUPERVISED]) if has_loss else unknown,
        "epochs": (drawn / rows).tolist(),
        # Every pass draws each row once, so only draws past the first pass repeat one.
        "repeats": np.maximum(drawn - rows, 0).tolist(),
        "dropped": counted["dropped"].tolist(),
        "dropped_tokens": counted["dropped_tokens"].tolist(),
        "extended": counted["extended"].tolist(),
        "max_length_for_99": [length if length > longest else None for length in enough.tolist()],
        "without_loss": counted["without_loss"].tolist() if has_loss else unknown,
        "skipped_rows": [each.rows and each.rows["skipped"] for each in known.sources],
        "row_notes": [each.rows and each.rows["warnings"] for each in known.sources],
        "dropped_document_tokens": [each.rows and each.rows.get("documents_dropped") for each in known.sources],
        "ops": [[_op(step) for step in each.ops["steps"]] if each.ops else [] for each in known.sources],
        **{name: [getattr(each, name) for each in known.sources] for name in _SOURCE_FACTS},
    }
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _shares(amounts: np.ndarray) -> list[float]:
    return list((amounts / (amounts.sum() or 1)).tolist())


def _op(step: dict[str, Any]) -> dict[str, Any]:
    shifts = [{name: shift.get(name) for name in _SHIFT_FIELDS} for shift in step["shifts"]]
    fields = [*_STEP_FIELDS, *(name for name in _FIELDS_OF_SOME_STEPS if name in step)]
    return {name: step[name] for name in fields} | {"examples": step["examples"], "shifts": shifts}
