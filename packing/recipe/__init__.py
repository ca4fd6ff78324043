"""The recipe: YAML that names sources and settings. It joins preparing and planning."""

from packing.recipe.folder import build_folder, changed_sources, datasets_of, open_split, splits_of
from packing.recipe.planning import plan_split
from packing.recipe.schema import Recipe
from packing.store.views import store_of

__all__ = [
    "Recipe",
    "build_folder",
    "changed_sources",
    "datasets_of",
    "open_split",
    "plan_split",
    "splits_of",
    "store_of",
]
