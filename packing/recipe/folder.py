"""A built recipe: the training plan, with its other splits and its token stores in the same folder."""

import dataclasses
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packing.core.checks import check_choice
from packing.core.digests import digest
from packing.plan import PackPlan, check_destination
from packing.prepare import SourceOptions, TokenStore, current_key, prepare_source
from packing.recipe.planning import plan_split
from packing.recipe.schema import HELD_OUT, Recipe
from packing.recipe.splits import Dataset, StoreRows, prepare_split, sources_in, store_of

TRUST_VARIABLE = "PACKPLAN_TRUST_REMOTE_CODE"
_STORES = "stores"
_PART_NAMES = {"data": "files or reading options", "options": "options", "ops": "operators"}


def build_folder(recipe: Recipe, folder: str | os.PathLike[str]) -> PackPlan:
    """Writes all that training needs, images aside, so the folder can move to another machine."""
    from packing.prepare.ops import write_insights

    folder = Path(folder).expanduser()
    check_destination(folder)
    for source in recipe.sources:
        if any(folder.resolve().is_relative_to(Path(path).resolve()) for path in source.paths):
            raise ValueError(f"{folder} lies in source {source.name!r} and would be read as data; build elsewhere.")
    plans, in_use = {}, set()
    for split in recipe.splits:
        datasets, plan = plan_split(recipe, split, cache_plan=False, insights=True)
        stores = [
            _add_store(d, s.options, folder / _STORES)
            for d, (s, _) in zip(datasets, sources_in(recipe, split), strict=True)
        ]
        in_use |= {store["folder"] for store in stores}
        plans[split] = plan.with_metadata(stores=stores)
    train = plans.pop("train")
    for split, plan in plans.items():
        plan.save(folder / split)
    write_insights(folder, dict(zip(recipe.names, train.metadata["ops"], strict=True)))
    # The training plan goes last and names the others, so the splits of two builds are never served together.
    train.with_metadata(splits={split: _identity(plan) for split, plan in plans.items()}).save(folder)
    for path in (folder / _STORES).iterdir():
        if re.fullmatch("[0-9a-f]{20}", path.name) and path.name not in in_use:
            shutil.rmtree(path)
    return PackPlan.load(folder)


def open_split(
    recipe_or_plan: str | os.PathLike[str] | Mapping[str, Any] | Recipe, split: str = "train"
) -> tuple[list[Dataset], PackPlan]:
    if isinstance(recipe_or_plan, str | os.PathLike) and Path(recipe_or_plan).expanduser().is_dir():
        plan = load_split(Path(recipe_or_plan), split)
        return datasets_of(plan), plan
    return plan_split(Recipe.load(recipe_or_plan), split)


def splits_of(plan: PackPlan) -> list[str]:
    return ["train", *plan.metadata.get("splits", ())]


def datasets_of(plan: PackPlan) -> list[Dataset]:
    """The token stores in the plan's folder, or else those that its recipe gives if they are still the same."""
    datasets = _stored_datasets(plan) or list(prepare_split(_recipe_of(plan), plan.metadata["split"]).values())
    for name, dataset, fingerprint in zip(plan.metadata["names"], datasets, plan.metadata["fingerprints"], strict=True):
        if dataset.fingerprint != fingerprint:
            raise ValueError(f"source {name!r} has changed since the plan was built; restore it, or build a new plan.")
    return datasets


def changed_sources(plan: PackPlan) -> list[str]:
    """In words, how the sources differ from what the plan was built on. With stores in its folder, builds nothing."""
    recipe, changes = _recipe_of(plan), []
    stored = _stored_datasets(plan)
    for number, (source, paths) in enumerate(sources_in(recipe, plan.metadata["split"])):
        try:
            if stored:
                now = current_key(paths, source.options, store=store_of(stored[number]), cache_dir=recipe.cache_dir)
            else:
                now = prepare_source(paths, source.options, cache_dir=recipe.cache_dir).key
        except (OSError, ValueError) as error:
            changes.append(f"source {source.name!r} cannot be read: {error}")
            continue
        key = plan.metadata["keys"][number]
        if parts := [_PART_NAMES.get(part, part) for part in key if now.get(part) != key[part]]:
            changes.append(f"source {source.name!r} has changed: its {' and '.join(parts)}")
    return changes


def _stored_datasets(plan: PackPlan) -> list[Dataset]:
    recorded = plan.metadata.get("stores")
    if not recorded or plan.folder is None:
        return []
    home = (plan.folder if plan.metadata["split"] == "train" else plan.folder.parent) / _STORES
    if not all((home / entry["folder"]).is_dir() for entry in recorded):
        return []
    stores = [TokenStore(home / entry["folder"], trust_remote_code=_trusts_remote_code(plan)) for entry in recorded]
    return [StoreRows(s, *entry["part"]) if entry["part"] else s for s, entry in zip(stores, recorded, strict=True)]


def _trusts_remote_code(plan: PackPlan) -> bool:
    """A plan may come from a stranger, so its own word is not enough."""
    return bool(plan.metadata["recipe"].get("trust_remote_code")) and os.environ.get(TRUST_VARIABLE) == "1"


def _recipe_of(plan: PackPlan) -> Recipe:
    if "recipe" not in plan.metadata:
        raise ValueError(
            "this plan was made from lengths, not from a recipe, so it does not know where its samples are; "
            "serve it with MixedPackedDataloader.from_plan(datasets, plan)."
        )
    return Recipe.load(plan.metadata["recipe"], trust_remote_code=_trusts_remote_code(plan))


def _identity(plan: PackPlan) -> str:
    return digest([plan.fingerprint, plan.metadata.get("fingerprints")])


def load_split(folder: Path, split: str) -> PackPlan:
    plan = PackPlan.load(folder)
    if check_choice("split", split, ("train", *HELD_OUT)) == plan.metadata.get("split", "train"):
        return plan
    if split not in plan.metadata.get("splits", ()):
        raise ValueError(
            f"the plan in {folder} has no {split} split; give the top folder that `packplan build` wrote, "
            "from a recipe that has this split."
        )
    other = PackPlan.load(folder / split)
    if _identity(other) != plan.metadata["splits"][split]:
        raise ValueError(f"the {split} plan in {folder} is from another build, which was cut short; build it again.")
    return other


def _add_store(dataset: Dataset, options: SourceOptions, home: Path) -> dict[str, Any]:
    store = store_of(dataset)
    name = digest([store.fingerprint, store.files, dataclasses.asdict(options)])[:20]
    store.copy_to(home / name)
    return {"folder": name, "part": dataset.part if isinstance(dataset, StoreRows) else None}
