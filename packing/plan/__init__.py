"""The plan: which sample of which source goes into which pack."""

from packing.plan.build import build_plan
from packing.plan.plan import PackPlan
from packing.plan.result import PackingResult, pack

__all__ = ["PackPlan", "PackingResult", "build_plan", "pack"]
