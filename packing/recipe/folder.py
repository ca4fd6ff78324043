"""A built recipe: the training plan, with its other splits and its token stores in the same folder."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from packing import migrate
from packing.core import paths
from packing.core.cache import cache_folder, writing_to_cache
from packing.core.checks import check_choice
from packing.core.digests import digest
from packing.core.files import locked, remove, remove_partials, scratch_folder, writing_to
from packing.core.published import COPIES, local_folder, publish
from packing.plan import Json, PackPlan, check_destination
from packing.prepare import TokenStore, current_key, prepare_source
from packing.recipe.document import InMemory
from packing.recipe.schema import Recipe
from packing.select import HELD_OUT
from packing.store.folder import STORES
from packing.store.subsets import subset
from packing.store.views import Dataset, StoreView, as_view, open_view, store_of, view_part
from packing.store.writing import copy_store, name_of_copy

TRUST_VARIABLE = "PACKPLAN_TRUST_REMOTE_CODE"
_LOCK = ".build.lock"
_KEY_PARTS = {"data": "files or reading options", "options": "options", "ops": "operators"}

Place = str | os.PathLike[str]
ImageRoot = Place | Mapping[str, Place] | None  # Where images have moved to: one folder, or one for each source.


class Planned(NamedTuple):
    datasets: list[Dataset]
    plan: PackPlan


Run = dict[str, Planned]  # By split.


def check_target(recipe: Recipe, folder: Place) -> None:
    target = paths.absolute(folder)
    check_destination(target)
    for source in recipe.sources:
        if any(f"{paths.resolved(target)}/".startswith(f"{paths.resolved(path)}/") for path in source.paths):
            raise ValueError(f"{folder} lies in source {source.name!r} and would be read as data; build elsewhere.")
    if recipe.continue_from and paths.resolved(recipe.continue_from.plan) == paths.resolved(target):
        raise ValueError(f"{folder} is the plan that the recipe continues, and has to stay; build into a new folder.")


def write_folder(run: Run, folder: Place, *, ray: bool | str = False) -> PackPlan:
    """Gives the training plan, as it is stored."""
    target = paths.absolute(folder)
    if paths.is_url(target):
        from packing.prepare.build.laying_out import lay_out

        with writing_to_cache(cache_folder()), scratch_folder(cache_folder() / COPIES) as staged:
            _write(run, staged, fetch=False)
            for split, (datasets, plan) in run.items():
                inner = "" if split == "train" else f"/{split}"
                lay_out(datasets, plan, Path(f"{staged}{inner}"), target + inner, ray=ray)
            return PackPlan.load(publish(staged, target))
    with writing_to(Path(target), "the plan", "build into another folder"):
        Path(target).mkdir(parents=True, exist_ok=True)
        with locked(Path(target, _LOCK)):  # Of two builds into one folder, the later replaces the earlier whole.
            _write(run, Path(target))
            return PackPlan.load(target)


def _write(run: Run, folder: Path, *, fetch: bool = True) -> None:
    from packing.prepare.ops import write_insights

    home, plans, copied = folder / STORES, {}, set()
    in_use = {
        name_of_copy(store_of(dataset).manifest)
        for datasets, plan in run.values()
        for facts, dataset in zip(plan.provenance.sources, datasets, strict=True)
        if not facts.earlier_rows_of
    }
    for split, (datasets, plan) in run.items():
        entries = []
        for facts, dataset in zip(plan.provenance.sources, datasets, strict=True):
            name = name_of_copy((store := store_of(dataset)).manifest)
            if facts.earlier_rows_of and name not in in_use:
                entries.append(_write_needed_rows(as_view(dataset), home))
            else:
                if name not in copied:
                    copy_store(store.stored, store.manifest, home / name, fetch=fetch)
                entries.append({"folder": name, "part": view_part(dataset, home / name)})
            copied.add(entries[-1]["folder"])
        plans[split] = plan.with_source_facts(store=entries)
    train = plans.pop("train")
    for split, plan in plans.items():
        plan.save(folder / split)
    write_insights(folder, {facts.name: facts.ops for facts in train.provenance.sources if facts.name and facts.ops})
    # The training plan goes last and names the others, so the splits of two builds are never served together.
    train.with_provenance(splits={split: _identity(plan) for split, plan in plans.items()}).save(folder)
    for path in home.iterdir():
        if re.fullmatch("[0-9a-f]{20}", path.name) and path.name not in copied:
            remove(path)
    remove_partials(home)


def _write_needed_rows(view: StoreView, home: Path) -> Json:
    """Or each continuation would keep one more whole store. The rows go on being known by the view's fingerprint."""
    needed = np.union1d(view.rows, view.withheld)
    name = digest(name_of_copy(view.store.manifest), needed)[:20]
    store = TokenStore(home / name) if (home / name).exists() else subset(view.store, needed, home / name)
    rows, withheld = map(needed.searchsorted, (view.rows, view.withheld))
    part = view_part(StoreView(store, rows, view.starts, view.stops, withheld), home / name)
    return {"folder": name, "part": part, "fingerprint": view.fingerprint}


def splits_of(plan: PackPlan) -> list[str]:
    return ["train", *(plan.provenance.splits or ())]


def comparable(a: PackPlan, b: PackPlan) -> list[PackPlan]:
    """The two, so that a source which is the same in both has one key and one fingerprint."""

    def stored(plan: PackPlan) -> Iterator[tuple[str, Dataset]]:
        with contextlib.suppress(OSError, ValueError):
            yield from zip(plan.provenance.names, stored_datasets(plan), strict=False)

    return migrate.plans_alike((a, stored(b)), (b, stored(a)))


def changed_sources(plan: PackPlan) -> list[str]:
    """In words, how the sources differ from what the plan was built on. With stores in its folder, builds nothing."""
    recipe, changes = recipe_of(plan), []
    stored = stored_datasets(plan)
    sources = dict(zip(recipe.names, recipe.sources, strict=True))
    for number, facts in enumerate(plan.provenance.sources):
        if facts.earlier_rows_of:
            continue
        source = sources[str(facts.name)]
        given, options = source.data_of(plan.provenance.split or "train")
        if isinstance(given, InMemory):  # Nothing is left to compare with.
            continue
        try:
            store = store_of(stored[number]) if stored else prepare_source(given, options, cache_dir=recipe.cache_dir)
            now = current_key(given, options, store=store, cache_dir=recipe.cache_dir)
        except (OSError, ValueError) as error:
            changes.append(f"source {source.name!r} cannot be read: {error}")
            continue
        then = migrate.key_for(facts.key or now, store)
        if parts := [_KEY_PARTS.get(part, part) for part in then if now[part] != then[part]]:
            changes.append(f"source {source.name!r} has changed: its {' and '.join(parts)}")
    return changes


def stored_datasets(plan: PackPlan, image_root: ImageRoot = None) -> list[Dataset]:
    provenance = plan.provenance
    recorded = [facts.store for facts in provenance.sources if facts.store]
    if not recorded or plan.folder is None:
        return []
    home = (plan.folder if provenance.split == "train" else plan.folder.parent) / STORES
    if not all((home / entry["folder"]).is_dir() for entry in recorded):
        return []
    names = [facts.earlier_rows_of or name for facts, name in zip(provenance.sources, provenance.names, strict=True)]
    roots = image_root if isinstance(image_root, Mapping) else dict.fromkeys(names, image_root)
    if provenance.split == "train":  # A held-out split may lack some of the sources.
        for name in roots.keys() - set(names):
            check_choice("a source in image_root", name, names)
    trust = _trusts_remote_code(plan)
    datasets = []
    for name, entry in zip(names, recorded, strict=True):
        store = TokenStore(home / entry["folder"], trust_remote_code=trust, image_root=roots.get(name))
        datasets.append(open_view(store, entry["part"]))
        datasets[-1].fingerprint = entry.get("fingerprint") or datasets[-1].fingerprint
    return datasets


def _trusts_remote_code(plan: PackPlan) -> bool:
    """A plan may come from a stranger, so its own word is not enough."""
    return bool((plan.provenance.recipe or {}).get("trust_remote_code")) and os.environ.get(TRUST_VARIABLE) == "1"


def recipe_of(plan: PackPlan) -> Recipe:
    if plan.provenance.recipe is None:
        raise ValueError(
            "this plan was made from lengths, not from a recipe, so it does not know where its samples are; "
            "serve it with MixedPackedDataloader.from_plan(datasets, plan)."
        )
    return Recipe.load(plan.provenance.recipe, trust_remote_code=_trusts_remote_code(plan))


def _identity(plan: PackPlan) -> str:
    return digest([plan.fingerprint, [facts.fingerprint for facts in plan.provenance.sources]])


def load_split(place: Place, split: str) -> PackPlan:
    folder = local_folder(place)
    plan = PackPlan.load(folder)
    if check_choice("split", split, ("train", *HELD_OUT)) == (plan.provenance.split or "train"):
        return plan
    splits = plan.provenance.splits or {}
    if split not in splits:
        raise ValueError(
            f"the plan in {place} has no {split} split; give the top folder that `packplan build` wrote, "
            "from a recipe that has this split."
        )
    other = PackPlan.load(folder / split)
    if _identity(other) != splits[split]:
        raise ValueError(f"the {split} plan in {place} is from another build, which was cut short; build it again.")
    return other
