"""The recipe: YAML that names sources and settings. `plan_recipe` takes it through every stage."""

from packing.recipe.folder import changed_sources, comparable, load_split, splits_of
from packing.recipe.pipeline import build_folder, datasets_of, earlier_datasets, open_split, plan_recipe, plan_split
from packing.recipe.schema import Recipe
from packing.store.views import store_of

__all__ = [
    "Recipe",
    "build_folder",
    "changed_sources",
    "comparable",
    "datasets_of",
    "earlier_datasets",
    "load_split",
    "open_split",
    "plan_recipe",
    "plan_split",
    "splits_of",
    "store_of",
]
