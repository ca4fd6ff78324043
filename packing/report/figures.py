"""A plan's figures: its totals, each source's part, and its training steps."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from packing.core.checks import check_whole
from packing.plan import HIDDEN_SIZE, Chunk, PackPlan, PlanOptions, StepShape, chunks, pack_costs, pack_images
from packing.report.counts import SUPERVISED, Counts, longest_allowed
from packing.report.fields import Record, Report, Source, Steps

VERSION = 1
STEPS_NAMED = 20
_EXAMPLE = StepShape(global_batch_size=64, data_parallel_size=8, micro_batch_size=1)
_OP_FIELDS = "name", "kind", "rows_in", "rows_out", "estimated", "without_rows", "action", "matched", "benchmarks"
_SHIFT_FIELDS = "stat", "type", "category", "before", "after", "effect_size", "p_value"


def measure(plan: PackPlan, shape: StepShape | None) -> Report:
    """All but the warnings and the comparison."""
    counts, known = Counts(plan), plan.provenance
    return {
        "version": VERSION,
        "fingerprint": plan.fingerprint,
        "split": known.split,
        "tokenizer": known.tokenizer,
        "refusal": known.refusal,
        "continues": [{"fingerprint": each.fingerprint, "packs": each.packs} for each in known.ancestors],
        "settings": options_of(plan),
        "packs": len(plan),
        "lower_bound": plan.lower_bound,
        "fill": plan.fill,
        "samples": counts.total("samples"),
        "tokens": counts.total("tokens"),
        "supervised_tokens": counts.total(SUPERVISED) if counts.knows_loss else None,
        "shared_tokens": _shared_tokens(plan, counts),
        "media": dict(+counts.media),
        "dropped": counts.total("dropped"),
        "dropped_tokens": counts.total("dropped_tokens"),
        "extended": counts.total("extended"),
        "oversize": {limit: count for limit, count in counts.oversize.items() if count},
        "lengths": counts.lengths.spread(),
        "samples_per_pack": counts.samples_per_pack.spread(),
        "stages": np.diff(plan.totals.stage_offsets).tolist(),
        "drift": counts.drift["tokens"],
        "sample_drift": counts.drift["samples"],
        "trained_held_out": known.trained_held_out,
        "steps": _steps(plan, shape),
        "asked_unit": (known.asked or {}).get("unit", "samples"),
        "sources": list(source_figures(plan, counts)),
        "comparison": None,
        "warnings": [],
    }


def _shared_tokens(plan: PackPlan, counts: Counts) -> int | None:
    """Those that take no position of their own, or would not with share_prefixes."""
    if plan.settings.share_prefixes:
        return counts.total("tokens") - plan.totals.tokens
    sizes = [facts.prefixes for facts in plan.provenance.sources]
    saved = [1 - each["shared"] / each["flat"] if each and each["flat"] else 0 for each in sizes]
    return round(float(counts.of_sources["tokens"] @ saved)) if any(sizes) else None


def options_of(plan: PackPlan) -> Record:
    return {each.name: getattr(plan.settings, each.name) for each in dataclasses.fields(PlanOptions)}


def source_figures(plan: PackPlan, counts: Counts) -> Iterator[Source]:
    settings, known = plan.settings, plan.provenance
    asked = np.array((known.asked or {}).get("shares") or np.sum(settings.epochs, axis=0) * settings.source_sizes)
    names, asked_shares = known.names, (asked / (asked.sum() or 1)).tolist()
    totals = {name: counts.total(name) or 1 for name in ("samples", "tokens", SUPERVISED)}
    enough = (counts.length_for_99 + -counts.length_for_99 % settings.align).tolist()
    for number, (facts, rows) in enumerate(zip(known.sources, settings.source_sizes, strict=True)):
        own, read = counts.of_source(number), facts.rows or {}
        drawn = own["samples"] + own["dropped"]
        yield {
            "name": names[number],
            "rows": rows,
            "samples": own["samples"],
            "tokens": own["tokens"],
            "supervised_tokens": own[SUPERVISED] if counts.knows_loss else None,
            "asked_share": asked_shares[number],
            "sample_share": own["samples"] / totals["samples"],
            "token_share": own["tokens"] / totals["tokens"],
            "supervised_share": own[SUPERVISED] / totals[SUPERVISED] if counts.knows_loss else None,
            "epochs": drawn / rows,
            # Every pass draws each row once, so only draws past the first pass repeat one.
            "repeats": max(drawn - rows, 0),
            "dropped": own["dropped"],
            "dropped_tokens": own["dropped_tokens"],
            "extended": own["extended"],
            "max_length_for_99": enough[number] if enough[number] > longest_allowed(settings) else None,
            "without_loss": own["without_loss"] if counts.knows_loss else None,
            "skipped_rows": read.get("skipped"),
            "row_notes": read.get("warnings"),
            "dropped_document_tokens": read.get("documents_dropped"),
            "ops": [_op(step) for step in facts.ops["steps"]] if facts.ops else [],
            "unread_columns": facts.unread_columns,
            "file_warnings": facts.file_warnings,
            "left_out": facts.left_out,
            "origin": facts.origin,
        }


def _op(step: Record) -> Record:
    shifts = [{name: shift.get(name) for name in _SHIFT_FIELDS} for shift in step["shifts"]]
    return {name: step[name] for name in _OP_FIELDS if name in step} | {"examples": step["examples"], "shifts": shifts}


def step_shape(
    plan: PackPlan | None,
    global_batch_size: int | None,
    data_parallel_size: int | None,
    micro_batch_size: int | None,
) -> StepShape | None:
    """Fills in what was not given from what a plan was balanced for, or else with 1. None if nothing is known."""
    given = {
        "global_batch_size": global_batch_size,
        "data_parallel_size": data_parallel_size,
        "micro_batch_size": micro_batch_size,
    }
    balanced = None if plan is None else plan.provenance.balanced
    known = dataclasses.asdict(balanced.shape) if balanced else {}
    known |= {name: value for name, value in given.items() if value is not None}
    if not known:
        return None
    ranks, micro = (check_whole(name, known.get(name, 1)) for name in ("data_parallel_size", "micro_batch_size"))
    return StepShape.checked(known.get("global_batch_size", ranks * micro), ranks, micro)


def rank_costs(plan: PackPlan, shape: StepShape, first: int, last: int) -> Iterator[tuple[Chunk, NDArray[np.float64]]]:
    """The steps `[first, last)` in chunks, each with its modelled costs by `[step, rank]`."""
    batch, balanced = shape.global_batch_size, plan.provenance.balanced
    hidden_size, image_cost = (balanced.hidden_size, balanced.image_cost) if balanced else (HIDDEN_SIZE, 0)
    for chunk in chunks(plan, first * batch, last * batch, multiple=batch):
        yield (
            chunk,
            shape.by_rank(pack_costs(plan, chunk.start, chunk.stop, hidden_size=hidden_size, image_cost=image_cost)),
        )


def _steps(plan: PackPlan, given: StepShape | None) -> Steps:
    shape = given or assumed_shape(plan)
    count, remainder = divmod(len(plan), shape.global_batch_size)
    busy = elapsed = 0.0
    uneven, uneven_passes, named = 0, 0, list[int]()
    one_pass = dataclasses.replace(shape, global_batch_size=shape.data_parallel_size * shape.micro_batch_size)
    for chunk, costs in rank_costs(plan, shape, 0, count if shape.data_parallel_size > 1 else 0):
        busy += costs.sum() / shape.data_parallel_size
        elapsed += costs.max(axis=1).sum()
        if (images := pack_images(plan, chunk.start, chunk.stop)) is not None:
            steps = _on_some_ranks_only(images, shape) + chunk.start // shape.global_batch_size
            uneven_passes += len(_on_some_ranks_only(images, one_pass))
            uneven += len(steps)
            named += steps[: STEPS_NAMED - len(named)].tolist()
    return {
        "global_batch_size": shape.global_batch_size,
        "data_parallel_size": shape.data_parallel_size,
        "micro_batch_size": shape.micro_batch_size,
        "assumed": given is None,
        "count": count,
        "remainder": remainder,
        "waiting": max(float(1 - busy / elapsed), 0.0) if elapsed else None,
        "uneven_images": uneven,
        "first_uneven_images": named,
        "passes": count * shape.global_batch_size // one_pass.global_batch_size,
        "uneven_image_passes": uneven_passes,
    }


def shape_of(steps: Steps) -> StepShape:
    return StepShape(steps["global_batch_size"], steps["data_parallel_size"], steps["micro_batch_size"])


def assumed_shape(plan: PackPlan) -> StepShape:
    """A plan's `multiple_of` is most likely its global batch."""
    if (batch := plan.settings.multiple_of) == 1:
        return _EXAMPLE
    return StepShape.checked(batch, math.gcd(batch, _EXAMPLE.data_parallel_size), 1)


def _on_some_ranks_only(images: np.ndarray, shape: StepShape) -> NDArray[np.intp]:
    """The steps of this shape in which some ranks have an image and others none."""
    sees = shape.by_rank(images) > 0
    return np.flatnonzero(sees.any(axis=1) & ~sees.all(axis=1))
