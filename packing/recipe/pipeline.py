"""From a recipe to its plans, stage by stage; and back to the datasets of a plan that was made before."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from packing import migrate
from packing.continuation import Continuation, EarlierRun
from packing.core import paths
from packing.core.checks import check_choice
from packing.core.published import PARTS
from packing.core.validation import located
from packing.plan import PackPlan
from packing.recipe.facts import with_facts
from packing.recipe.folder import (
    ImageRoot,
    Place,
    Planned,
    Run,
    check_target,
    load_split,
    recipe_of,
    stored_datasets,
    write_folder,
)
from packing.recipe.planning import Samples, plan_held_out, plan_training, refusal_of_idle_sources, refusal_of_losses
from packing.recipe.preparing import prepare_sources
from packing.recipe.schema import Recipe
from packing.select import HELD_OUT, Selection, select
from packing.store.views import Dataset, as_planned

_CHANGED = "source {!r} has changed since the plan was built; restore it, or build a new plan. " + migrate.UPGRADE_STEP


def plan_recipe(
    recipe: Recipe,
    splits: Sequence[str] | None = None,
    *,
    cache_plan: bool = True,
    insights: bool = False,
    for_training: bool = True,
    ray: bool | str = False,
    check: bool = False,
    parts_at: str | None = None,
) -> Run:
    """The datasets and plan of these splits, or of all. Every rank may call it at once; they share the work.

    `insights` records what each operator and the oversize drop removed, and how many held-out rows are also trained on.
    Unless a plan is `for_training`, it records why training would be refused, in place of raising that.
    `ray`, `check` and `parts_at` are `prepare_source`'s.
    """
    earlier = open_earlier_run(recipe)
    sources, refusals = prepare_sources(recipe, for_training=for_training, ray=ray, check=check, parts_at=parts_at)
    selection = select(sources, recipe.split_seed, earlier.histories(sources) if earlier else None)
    continuation = earlier.continued(selection) if earlier else None

    run = {}
    for split in splits or recipe.splits:
        samples = Samples(_datasets(split, selection, continuation), recipe.options, recipe.cache_dir)
        if split == "train":
            reasons = refusals + _refusals(recipe, samples, for_training)
            plan = plan_training(recipe, samples, continuation, cache_plan)
        else:
            reasons, plan = refusals, plan_held_out(recipe, split, samples, cache_plan)
        plan = with_facts(plan, recipe, split, samples, selection, continuation, insights)
        run[split] = Planned(samples.datasets, plan.with_provenance(refusal="\n".join(reasons)) if reasons else plan)
    return run


def plan_split(
    recipe: Recipe, split: str = "train", *, cache_plan: bool = True, insights: bool = False, for_training: bool = True
) -> Planned:
    check_choice("split", split, ("train", *HELD_OUT))
    return plan_recipe(recipe, [split], cache_plan=cache_plan, insights=insights, for_training=for_training)[split]


def build_folder(recipe: Recipe, folder: Place, *, ray: bool | str = False) -> PackPlan:
    """Writes all that training needs, images aside, into a folder that can move to another machine, or to a URL.

    `ray` is True or a cluster's address, to tokenize there.
    """
    check_target(recipe, folder)
    parts_at = paths.join(paths.absolute(folder), PARTS) if paths.is_url(paths.absolute(folder)) else None
    run = plan_recipe(recipe, cache_plan=False, insights=True, ray=ray, check=True, parts_at=parts_at)
    return write_folder(run, folder, ray=ray)


def _datasets(split: str, selection: Selection, continuation: Continuation | None) -> dict[str, Dataset]:
    earlier_rows = continuation.earlier_rows if continuation and split == "train" else {}
    return selection.datasets(split) | {name: each.view for name, each in earlier_rows.items()}


def _refusals(recipe: Recipe, samples: Samples, for_training: bool) -> list[str]:
    found = [each for each in (refusal_of_losses(recipe, samples), refusal_of_idle_sources(recipe, samples)) if each]
    if found and (for_training or not any(mask.any() for mask in samples.kept)):  # Or there is no plan to report on.
        raise ValueError("\n".join(found))
    return found


def open_earlier_run(recipe: Recipe) -> EarlierRun | None:
    """The run that the recipe continues: a built folder, or a recipe whose files are as they were."""
    if recipe.continue_from is None:
        return None
    path, packs, skip = recipe.continue_from
    with located("continue_from"):
        if Path(path).is_file():
            return EarlierRun(plan_recipe(_recipe_without_loop(path), for_training=False), packs, skip)
        if not (paths.is_url(path) or Path(path).is_dir()):
            raise ValueError(f"there is nothing at {path}; give the folder that `packplan build` wrote for the run.")
        train = open_split(path)
        if (held_out := train.plan.provenance.splits) is None:
            raise ValueError(f"{path} is not the top folder that `packplan build` wrote; give that, or its recipe.")
        return EarlierRun({"train": train} | {split: open_split(path, split) for split in held_out}, packs, skip)


def _recipe_without_loop(path: str) -> Recipe:
    first = recipe = Recipe.load(path)
    seen = {Path(path).resolve()}
    while recipe.continue_from and (further := Path(recipe.continue_from.plan)).is_file():
        if further.resolve() in seen:
            raise ValueError(f"{further} continues itself; give the folder that `packplan build` wrote for the run.")
        seen.add(further.resolve())
        recipe = Recipe.load(further)
    return first


def open_split(
    recipe_or_plan: Place | Mapping[str, object] | Recipe,
    split: str = "train",
    *,
    image_root: ImageRoot = None,
    changes: Mapping[str, object] | None = None,
) -> Planned:
    """`changes` are as for `Recipe.load`."""
    if isinstance(recipe_or_plan, str | os.PathLike) and _is_built(recipe_or_plan):
        if changes:
            raise ValueError(
                f"{recipe_or_plan} is a built plan, so `{next(iter(changes))}` cannot be changed; give its recipe."
            )
        return _with_datasets(load_split(recipe_or_plan, split), image_root)
    if image_root is not None:
        raise ValueError("image_root is for a built plan whose images have moved; a recipe's sources have their own.")
    return plan_split(Recipe.load(recipe_or_plan, **changes or {}), split)


def _is_built(place: Place) -> bool:
    where = paths.absolute(place)
    return not where.endswith((".yaml", ".yml", ".json")) if paths.is_url(where) else paths.is_dir(where)


def datasets_of(plan: PackPlan, *, image_root: ImageRoot = None) -> list[Dataset]:
    """The token stores in the plan's folder, or else those that its recipe gives if they are still the same."""
    return _with_datasets(plan, image_root)[0]


def _with_datasets(plan: PackPlan, image_root: ImageRoot) -> Planned:
    datasets = stored_datasets(plan, image_root)
    if not datasets and image_root is not None:
        raise ValueError("this plan has no token stores in its folder, so it takes no image_root; build it again.")
    datasets = datasets or _prepared_again(plan)
    plan = migrate.plan_for(plan, zip(plan.provenance.names, datasets, strict=True))
    for facts, size, dataset in zip(plan.provenance.sources, plan.settings.source_sizes, datasets, strict=True):
        if (dataset.fingerprint, len(dataset)) != (facts.fingerprint, size):
            raise ValueError(_CHANGED.format(facts.name))
    return Planned(datasets, plan)


def _prepared_again(plan: PackPlan) -> list[Dataset]:
    recipe = recipe_of(plan)
    earlier = open_earlier_run(recipe)
    sources = prepare_sources(recipe, for_training=False, every_row=migrate.is_earlier(plan)).sources
    selection = select(sources, recipe.split_seed, earlier.histories(sources) if earlier else None)
    continuation = earlier.continued(selection) if earlier else None
    by_name = _datasets(plan.provenance.split or "train", selection, continuation)
    if gone := [name for name in plan.provenance.names if name not in by_name]:
        raise ValueError(_CHANGED.format(gone[0]))
    datasets = [by_name[name] for name in plan.provenance.names]
    return [as_planned(plan, number, dataset) for number, dataset in enumerate(datasets)]


def earlier_datasets(plan: PackPlan) -> Iterator[tuple[str, Dataset]]:
    """By name, the training datasets of the plans that this one continues."""
    for _ in plan.provenance.ancestors:
        if earlier := recipe_of(plan).continue_from:
            datasets, plan = open_split(earlier.plan)
            yield from zip(plan.provenance.names, datasets, strict=True)
