"""Keeps plans under a key that covers everything they depend on."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from packing.core.cache import note_use, warn_unwritable
from packing.core.digests import digest
from packing.core.locks import locked
from packing.plan.build import make_plan, warn_of_undrawn_sources
from packing.plan.past import Past
from packing.plan.plan import PackPlan
from packing.plan.settings import Costs, Settings
from packing.plan.storage import VERSION


def cached_plan(
    folder: Path,
    lengths: Sequence[NDArray[np.int32]],
    settings: Settings,
    costs: Costs,
    names: Sequence[str] | None = None,
    past: Past | None = None,
) -> PackPlan:
    """The plan, mapped from the cache. The key is the content of the lengths and costs, and the settings."""
    inputs = [*lengths, *(array for arrays in costs.values() for array in arrays)]
    path = folder / "plans" / digest([VERSION, settings.as_json(), list(costs), names, past and past.digest()], *inputs)
    plan, built = _sound_plan(path), None
    try:
        if plan is None:
            path.parent.mkdir(parents=True, exist_ok=True)
            with locked(path.with_suffix(".lock")):  # Of ranks that start together, one builds and the rest map.
                if (plan := _sound_plan(path)) is None:
                    built = make_plan(lengths, settings, costs, names, past=past)
                    built.save(path)
                    return PackPlan.load(path)
    except OSError as error:
        warn_unwritable(folder, error)
        return make_plan(lengths, settings, costs, names, past=past) if built is None else built
    note_use(path)
    warn_of_undrawn_sources(settings, names)
    return plan


def _sound_plan(path: Path) -> PackPlan | None:
    try:
        plan = PackPlan.load(path)
        plan.read_through()
    except (OSError, ValueError):
        return None
    return plan
