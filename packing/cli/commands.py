"""One function a command. Each gives the exit status."""

import json
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

from packing.cli.cache import cache as cache
from packing.cli.inputs import LENGTHS, PLAN, Inputs
from packing.cli.output import can_print, has_colour, tell, terminal_width, warn
from packing.core.checks import check_whole
from packing.core.files import atomic_file
from packing.core.paths import absolute, is_url
from packing.core.progress import printable
from packing.plan import PackPlan, StepShape, check_destination
from packing.report import describe
from packing.report import diff as diffs
from packing.report.compare import compare
from packing.report.fields import Report
from packing.report.figures import step_shape
from packing.report.sections import BYTES_COUNTED, as_text, warnings
from packing.report.show import ASCII_MARKS, MARKS, Viewer
from packing.report.text import counted, percent
from packing.report.verify import Outcome
from packing.report.verify import verify as run_checks
from packing.store.views import Dataset


def inspect(arguments: Namespace) -> int:
    page = arguments.html is not None and _page_path(arguments.html)
    lengths = [check_whole("--compare", length) for length in arguments.compare or ()]
    step_shape(None, **_steps(arguments))  # Mistakes come out before hours of tokenizing.
    inputs = Inputs(arguments.inputs, arguments)
    plan = inputs.plan(arguments.split, insights=True)
    report = describe(plan, **_steps(arguments))
    if arguments.compare is not None:
        report["comparison"] = compare(plan, lengths, report["steps"]["global_batch_size"])
    if page:
        from packing.report.page import as_page

        with atomic_file(page) as file:
            file.write(as_page(plan, report).encode())
    _print_report(report, arguments.json)
    if page:
        tell(f"Wrote {page}")
    missed = list(_missed_thresholds(report, arguments))
    for message in missed:
        tell(f"failed: {message}")
    return 1 if missed else 0


def build(arguments: Namespace) -> int:
    output, inputs = arguments.output, Inputs(arguments.inputs, arguments)
    if inputs.kind == PLAN:
        raise ValueError(f"{inputs.paths[0]} is built already; give its recipe, or copy the folder.")
    check_destination(absolute(output))
    step_shape(None, **_steps(arguments))  # Mistakes come out before hours of tokenizing.
    inputs.change_run(_continuation(arguments), arguments.exclude)
    if inputs.kind == LENGTHS:
        if arguments.ray or is_url(output):
            raise ValueError("a plan from files of lengths is built on this machine; give a folder, and no --ray.")
        plan = inputs.plan()
        if plan.provenance.refusal:
            raise ValueError(plan.provenance.refusal)
        plan.save(output)
    else:
        from packing.recipe import build_folder

        plan = build_folder(inputs.recipe(), output, ray=arguments.ray)
    _print_report(describe(plan, **_steps(arguments)), as_json=False)
    held_out = inputs.held_out(plan)
    for split in held_out:
        tell(f"{split}: {PackPlan.load(Path(plan.folder or output, split)).summary()}")
    tell(f"Wrote {output}" + f" (train, {', '.join(held_out)})" * bool(held_out))
    return 0


def _continuation(arguments: Namespace) -> dict[str, object] | None:
    """The recipe's `continue_from`, which counts packs, from the flags, which count steps."""
    if (arguments.continue_from, arguments.step, arguments.skip_steps) == (None, None, None):
        return None
    if None in (arguments.continue_from, arguments.step, arguments.global_batch_size):
        raise ValueError("to continue a run, give all three of --continue-from, --step and --global-batch-size.")
    size = check_whole("--global-batch-size", arguments.global_batch_size)
    steps = {"packs": check_whole("--step", arguments.step, low=0)}
    if arguments.skip_steps:
        steps["skip"] = check_whole("--skip-steps", arguments.skip_steps)
    return {"plan": absolute(arguments.continue_from), **{key: count * size for key, count in steps.items()}}


def show(arguments: Namespace) -> int:
    if arguments.rank is not None and arguments.step is None:
        raise ValueError("--rank picks a part of a step; give --step too, or leave it out.")
    plan = Inputs(arguments.inputs, arguments).plan(arguments.split)
    shape, marks = _shape(plan, arguments), MARKS if can_print("".join(MARKS)) else ASCII_MARKS
    if shape and arguments.global_batch_size is None and not plan.provenance.balanced:
        warn(
            f"A step is taken to be {counted(shape.global_batch_size, 'pack')}. "
            "If the run accumulates gradients, give --global-batch-size."
        )
    viewer = Viewer(plan, _datasets(plan), shape, None if arguments.no_text else marks, has_colour())
    if arguments.step is not None:
        lines = viewer.step(arguments.step, arguments.rank)
    else:
        lines = viewer.sample(arguments.sample) if arguments.pack is None else viewer.pack(arguments.pack)
    for line in lines:
        print(line)
    return 0


def diff(arguments: Namespace) -> int:
    sides = [Inputs([path], arguments) for path in (arguments.a, arguments.b)]
    if any(side.kind != PLAN for side in sides):
        for side in sides:  # The options describe what is planned now, not what it is compared with.
            side.options = {} if side.kind == PLAN else side.options
    a, b = _plans_to_compare(sides, arguments.split)
    found = diffs.difference(a, b, _shape(a, arguments) or _shape(b, arguments))
    if arguments.split == "train":
        found.data.extend(_held_out_differences(sides, (a, b)))
    print(diffs.as_text(found, terminal_width(), has_colour()))
    return 1 if found else 0


def _plans_to_compare(sides: Sequence[Inputs], split: str) -> list[PackPlan]:
    from packing.recipe import comparable

    return comparable(*(side.plan(split) for side in sides))


def _held_out_differences(sides: Sequence[Inputs], plans: Sequence[PackPlan]) -> Iterator[str]:
    if not all(map(Inputs.has_all_splits, sides, plans)):
        return
    of_a, of_b = map(Inputs.held_out, sides, plans)
    for split in dict.fromkeys(of_a + of_b):
        if split not in of_a or split not in of_b:
            yield f"the {split} split is only in {'A' if split in of_a else 'B'}"
            continue
        a, b = _plans_to_compare(sides, split)
        if diffs.difference(a, b, None).data:
            yield f"the {split} split differs: see --split {split}"


def verify(arguments: Namespace) -> int:
    failed = skipped = 0
    for split, outcome in _outcomes(Inputs(arguments.inputs, arguments), not arguments.skip_sources):
        word = "FAILED" if outcome.problems else "skipped" if outcome.skipped else "ok"
        print(f"{word:<8}{split}{outcome.claim}" + printable(f": {outcome.skipped}") * bool(outcome.skipped))
        for problem in outcome.problems:
            print(f"        - {printable(' '.join(problem.splitlines()))}")
        if outcome.problems:
            print(f"        {outcome.fix}")
        failed += bool(outcome.problems)
        skipped += bool(outcome.skipped)
    if failed:
        print(f"{counted(failed, 'check')} failed.")
    else:
        print(f"No check failed; {skipped} skipped." if skipped else "The plan is sound.")
    return 1 if failed else 0


def _outcomes(inputs: Inputs, check_sources: bool) -> Iterator[tuple[str, Outcome]]:
    if inputs.kind == PLAN and inputs.options:
        raise ValueError("a stored plan is verified as it is; leave the planning options out.")
    splits = ["train"]
    for split in splits:
        label = "" if split == "train" else f"{split}: "
        try:
            plan = inputs.plan(split)
        except (ValueError, FileNotFoundError) as error:
            if inputs.kind != PLAN:
                raise
            yield label, Outcome("the plan opens", [str(error)])
            continue
        if split == "train":
            splits += inputs.held_out(plan)
        yield from ((label, outcome) for outcome in run_checks(plan, check_sources))


def export(arguments: Namespace) -> int:
    inputs = Inputs(arguments.inputs, arguments)
    if inputs.kind == LENGTHS:
        raise ValueError("files of lengths have no tokens to export; give a recipe, or a plan that was built from one.")
    if inputs.kind == PLAN and inputs.options:
        raise ValueError("a stored plan is exported as it is; leave the planning options out, or give its recipe.")
    from packing.export import destination, write_export
    from packing.loader.dataset import MixedPackedDataloader
    from packing.recipe import splits_of

    folder = destination(arguments.output)
    recipe = None if inputs.kind == PLAN else inputs.recipe()
    names = recipe.splits if recipe else splits_of(inputs.plan())
    splits = {split: MixedPackedDataloader.from_recipe(recipe or inputs.paths[0], split) for split in names}
    print(write_export(splits, arguments.to, folder), end="")
    sizes = ", ".join(f"{split}: {counted(len(packs), 'pack')}" for split, packs in splits.items())
    tell(f"Wrote {folder} ({sizes})")
    return 0


def schema(arguments: Namespace) -> int:
    from packing.recipe.keys import RecipeKeys

    print(json.dumps(RecipeKeys.model_json_schema(), indent=2))
    return 0


def _steps(arguments: Namespace) -> dict[str, int | None]:
    return {name: getattr(arguments, name) for name in ("global_batch_size", "data_parallel_size", "micro_batch_size")}


def _shape(plan: PackPlan, arguments: Namespace) -> StepShape | None:
    return step_shape(plan, **_steps(arguments))


def _page_path(given: str) -> Path:
    path = Path(given).expanduser()
    if path.is_dir() or (path.exists() and path.suffix.lower() not in (".html", ".htm")):
        raise FileExistsError(f"--html would overwrite {path}, which is not a page; give a name such as report.html.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _print_report(report: Report, as_json: bool) -> None:
    print(json.dumps(report, indent=2) if as_json else as_text(report, terminal_width(), has_colour()), flush=True)
    if as_json and report["tokenizer"] == "bytes":
        warn(BYTES_COUNTED)
    for message in warnings(report):
        warn(message)


def _missed_thresholds(report: Report, arguments: Namespace) -> Iterator[str]:
    if arguments.min_fill is not None and report["fill"] < arguments.min_fill:
        yield f"fill is {percent(report['fill'], 3)}, below --min-fill {arguments.min_fill * 100:g}%."
    most, dropped = arguments.max_dropped, report["dropped"]
    share = dropped / (dropped + report["samples"])
    if most is not None and (dropped if isinstance(most, int) else share) > most:
        allowed = f"{most:,}" if isinstance(most, int) else f"{most * 100:g}%"
        yield f"{counted(dropped, 'sample')} dropped ({percent(share, 3)}), above --max-dropped {allowed}."


def _datasets(plan: PackPlan) -> Sequence[Dataset] | None:
    if plan.provenance.recipe is None:
        tell("This plan was made from lengths, so it knows neither files nor text.")
        return None
    from packing.recipe import datasets_of

    try:
        return datasets_of(plan)
    except (ValueError, OSError) as error:
        warn(f"Files and text cannot be shown: {error}")
        return None
