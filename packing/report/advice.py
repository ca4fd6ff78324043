"""What in a plan deserves a second look, in plain words and each time with the fix."""

from collections.abc import Callable, Iterable, Iterator

from packing.plan import PackPlan
from packing.report.compare import packs_under, strategies_for
from packing.report.fields import Advice, Report, Source, Steps
from packing.report.figures import shape_of
from packing.report.text import counted, decimal, percent, quoted

MANY_EPOCHS = 4
MUCH_DRIFT, ENOUGH_SAMPLES = 0.1, 1000  # A smaller stretch is far off by chance alone.
MUCH_WAITING = 0.05
WORTH_SAVING, WORTH_UNEVEN_MIX = 0.005, 0.02  # Shares of the packs. "steady" spends a few on purpose.
TIGHTER = {
    "next_fit": ("lookahead", "best_fit", "optimal"),
    "lookahead": ("best_fit", "optimal"),
    "steady": ("best_fit", "optimal"),
    "best_fit": ("optimal",),
}
SOURCES_NAMED = 5


def advise(plan: PackPlan, report: Report) -> list[Advice]:
    found: dict[str, Iterable[str]] = {
        "refused": [f"Training and `build` would be refused: {report['refusal']}"] if report["refusal"] else [],
        "dropped": _by_source(report, _dropped),
        "extended": _extended(report),
        "repeats": _by_source(report, _repeats),
        "not_served": _by_source(report, _not_served),
        "contaminated": _by_source(report, _contaminated),
        "trained_held_out": _trained_held_out(report),
        "drift": _drift(report),
        "remainder": _remainder(report["steps"]),
        "uneven_images": _uneven_images(plan, report["steps"]),
        "waiting": _waiting(plan, report["steps"]),
        "strategy": _strategy(plan, report),
        "skipped_rows": _skipped(report),
        "without_loss": _without_loss(report),
        "data": _noted_while_reading(report),
    }
    return [{"kind": kind, "message": message} for kind, messages in found.items() for message in messages]


def _by_source(report: Report, check: Callable[[Source, Report], tuple[float, str] | None]) -> Iterator[str]:
    """The worst few. `check` gives how bad a source is and what to say of it, or None."""
    checked = ((source["name"], check(source, report)) for source in report["sources"])
    found = sorted(((name, *result) for name, result in checked if result), key=lambda each: -each[1])
    for place, (name, _, message) in enumerate(found[:SOURCES_NAMED], 1):
        more = len(found) - place if place == SOURCES_NAMED else 0
        yield f"{quoted(name)} {message}" + (f" {counted(more, 'more source')} like it: see --json." if more else "")


def _dropped(source: Source, report: Report) -> tuple[float, str] | None:
    drawn = source["samples"] + source["dropped"]
    tokens = source["dropped_tokens"] / max(source["tokens"] + source["dropped_tokens"], 1)
    can_split = bool(source["dropped_document_tokens"] and source["dropped"])
    if source["dropped"] <= drawn // 100 and not can_split:
        return None
    limits = " or ".join(quoted(name) for name in report["oversize"] if name in report["settings"]["limits"])
    if can_split:
        fix = "`oversize: split` on this source serves its long documents in pieces"
    elif length := source["max_length_for_99"]:
        fix = f"A max_length of {length:,} would keep 99% of them" + (f", but for the limit on {limits}" * bool(limits))
    else:
        fix = f"Raise the limit on {limits or 'max_length'} to keep them"
    lost = f"{source['dropped']:,} of its {counted(drawn, 'sample')} ({percent(source['dropped'] / drawn)})"
    return source["dropped"] / drawn, f"loses {lost} and {percent(tokens)} of its tokens. {fix}."


def _extended(report: Report) -> Iterator[str]:
    longest, max_length = report["lengths"]["max"], report["settings"]["max_length"]
    if report["extended"]:
        size = f"; the longest has {longest:,} positions, not {max_length:,}" * (longest > max_length)
        yield (
            f"Oversize samples break a limit in {counted(report['extended'], 'pack')}{size}. "
            'If the GPU has no room for that, set oversize_policy to "drop".'
        )


def _repeats(source: Source, report: Report) -> tuple[float, str] | None:
    if source["epochs"] <= MANY_EPOCHS:
        return None
    return source["epochs"], (
        f"is repeated {decimal(source['epochs'])} times over its {counted(source['rows'], 'row')}, so the model may "
        "learn them by heart. Lower its epochs or its weight, cap it with max_epochs, or add data."
    )


def _not_served(source: Source, report: Report) -> tuple[float, str] | None:
    if source["epochs"] or not source["asked_share"]:
        return None
    return 0, "gives no samples: its share rounds to none. Raise its epochs or its weight."


def _skipped(report: Report) -> Iterator[str]:
    for source in report["sources"]:
        if rows := source["skipped_rows"]:
            yield f"{quoted(source['name'])} had {counted(rows, 'row')} skipped. `on_error: stop` says which, and why."


def _without_loss(report: Report) -> Iterator[str]:
    for source in report["sources"]:
        if samples := source["without_loss"]:
            yield (
                f"{quoted(source['name'])} serves {counted(samples, 'sample')} ({percent(samples / source['samples'])})"
                " with no token under loss, which take room and teach nothing."
            )


def _noted_while_reading(report: Report) -> Iterator[str]:
    for source in report["sources"]:
        yield from (f"In {quoted(source['name'])}: {message}" for message in source["file_warnings"] or ())
        for note in source["row_notes"] or ():
            where = f"{counted(note['rows'], 'row')}, first at {note['file']}:{note['line']}"
            yield f"In {quoted(source['name'])} ({where}): {note['message']}"


def _contaminated(source: Source, report: Report) -> tuple[float, str] | None:
    if not (rows := sum(step["matched"] for step in source["ops"] if step.get("action") == "report")):
        return None
    return rows, f"trains on {counted(rows, 'row')} with text from a benchmark. `action: remove` leaves them out."


def _trained_held_out(report: Report) -> Iterator[str]:
    """Only a continued run or a stored plan can have any, so the training data is past changing."""
    for split, rows in (report["trained_held_out"] or {}).items():
        if rows:
            yield (
                f"Training has copies of {counted(rows, f'{split} row')}, so that loss will look too good. "
                "Remove them from the held-out files."
            )


def _drift(report: Report) -> Iterator[str]:
    for unit, drift in ("tokens", report["drift"]), ("samples", report["sample_drift"]):
        if drift is None or drift["gap"] < MUCH_DRIFT:
            continue
        # A gap in samples is reported only if it is beyond chance. One in tokens is not tested.
        if unit == "samples" or (drift["stop"] - drift["start"]) * report["samples_per_pack"]["mean"] >= ENOUGH_SAMPLES:
            steady = ' Strategy "steady" holds each source at its share.' * (report["settings"]["strategy"] != "steady")
            yield (
                f"The mix drifts: {quoted(drift['source'])} has {percent(drift['share'])} of the {unit} in packs "
                f"{drift['start']:,} to {drift['stop'] - 1:,}, against {percent(drift['stage_share'])} overall."
                f'{steady} If a source is sorted by length, set its sampling to "random".'
            )
            return


def _remainder(steps: Steps) -> Iterator[str]:
    if steps["remainder"] and not steps["assumed"]:
        size = steps["global_batch_size"]
        yield (
            f"PackTrainer and PackBatchSampler make a shorter step of the {counted(steps['remainder'], 'pack')} after "
            f"the last whole step of {size:,}; other loaders may not. Set multiple_of to {size} for whole steps."
        )


def _balancing(steps: Steps) -> str:
    return f"plan.balanced({', '.join(f'{name}={size}' for name, size in vars(shape_of(steps)).items())})"


def _balancing_helps(plan: PackPlan, steps: Steps) -> bool:
    """With one pack a rank, reordering inside a step changes nothing."""
    balanced = plan.provenance.balanced
    done = balanced is not None and balanced.shape == shape_of(steps)
    return steps["global_batch_size"] > steps["data_parallel_size"] and not done


def _uneven_images(plan: PackPlan, steps: Steps) -> Iterator[str]:
    if not steps["uneven_image_passes"]:
        return
    assumed = f" (assuming {steps['global_batch_size']} packs on {steps['data_parallel_size']} ranks)"
    named = ", ".join(map(str, steps["first_uneven_images"][:8])) + ", …" * (steps["uneven_images"] > 8)
    whole_steps = f" Some ranks see none for {counted(steps['uneven_images'], 'whole step')}: {named}." * bool(named)
    balanced = plan.provenance.balanced
    helps = _balancing_helps(plan, steps) or (balanced is not None and not balanced.by_forward_pass)
    balance = f" {_balancing(steps).removesuffix(')')}, by_forward_pass=True) makes it rarer." * (
        helps and steps["global_batch_size"] > steps["data_parallel_size"]
    )
    yield (
        f"In {steps['uneven_image_passes']:,} of {steps['passes']:,} forward passes{assumed * steps['assumed']} only "
        f"some ranks see images.{whole_steps} That stops FSDP and DDP, unless the batches come from PackTrainer or "
        f"PackCollator.for_model.{balance}"
    )


def _waiting(plan: PackPlan, steps: Steps) -> Iterator[str]:
    if steps["assumed"] or (waiting := steps["waiting"] or 0) < MUCH_WAITING:
        return
    movable = _balancing_helps(plan, steps)
    fix = f"{_balancing(steps)} evens out each step" if movable else "More packs a rank in each step would even it out"
    yield f"Ranks would wait for the slowest for {percent(waiting)} of the time (modelled). {fix}."


def _strategy(plan: PackPlan, report: Report) -> Iterator[str]:
    packs, steps, own = report["packs"], report["steps"], plan.settings.strategy
    worth = packs * (WORTH_UNEVEN_MIX if own == "steady" else WORTH_SAVING)
    if packs - report["lower_bound"] < worth:
        return
    for strategy in [each for each in strategies_for(plan) if each in TIGHTER.get(own, ())]:
        # The solver can take a minute, so it is only suggested.
        fewer, exact = (report["lower_bound"], False) if strategy == "optimal" else packs_under(plan, strategy)
        if packs - fewer < max(worth * (1 + (strategy == "optimal")), 2):
            continue
        saved = f"{counted(packs - fewer, 'pack')} ({percent(1 - fewer / packs)})"
        if steps_saved := steps["count"] - fewer // steps["global_batch_size"]:
            saved += f", or {counted(steps_saved, 'step')} of {steps['global_batch_size']:,}"
        verb = "may save up to" if strategy == "optimal" else "would save" if exact else "would save about"
        order = " It does not keep the order of samples inside a stage." * (
            own != "best_fit" and strategy != "lookahead"
        )
        yield f'Strategy "{strategy}" {verb} {saved}.{order} Set strategy to it, or see them all with --compare.'
        return
