"""The plan: which sample of which source goes into which pack. `__all__` is public; the rest is for packplan."""

from packing.plan.balance import balanced_order as balanced_order
from packing.plan.budget import fitted_to as fitted_to
from packing.plan.build import announced as announced
from packing.plan.build import build_plan, pack
from packing.plan.build import cached_plan as cached_plan
from packing.plan.build import make_plan as make_plan
from packing.plan.build import replan as replan
from packing.plan.cost import HIDDEN_SIZE as HIDDEN_SIZE
from packing.plan.cost import StepShape as StepShape
from packing.plan.cost import by_pack as by_pack
from packing.plan.cost import pack_costs as pack_costs
from packing.plan.cost import pack_images as pack_images
from packing.plan.options import MIXINGS as MIXINGS
from packing.plan.options import OPTIONS as OPTIONS
from packing.plan.options import PEAK_BYTES_PER_DRAW as PEAK_BYTES_PER_DRAW
from packing.plan.options import POLICIES as POLICIES
from packing.plan.options import SAMPLINGS as SAMPLINGS
from packing.plan.options import SHUFFLES as SHUFFLES
from packing.plan.options import Costs as Costs
from packing.plan.options import PlanOptions as PlanOptions
from packing.plan.options import Settings as Settings
from packing.plan.options import check_sampling as check_sampling
from packing.plan.options import split_limits as split_limits
from packing.plan.past import Past as Past
from packing.plan.past import past_of as past_of
from packing.plan.plan import PackPlan
from packing.plan.plan import fingerprint_before_balancing as fingerprint_before_balancing
from packing.plan.prefixes import TREE_COMMON as TREE_COMMON
from packing.plan.prefixes import TREE_COSTS as TREE_COSTS
from packing.plan.prefixes import TREE_SIZE as TREE_SIZE
from packing.plan.prefixes import Branches as Branches
from packing.plan.prefixes import Prefixes as Prefixes
from packing.plan.prefixes import branches_of as branches_of
from packing.plan.prefixes import measure_prefixes as measure_prefixes
from packing.plan.provenance import Json as Json
from packing.plan.rollouts import RankPacks, pack_for_ranks
from packing.plan.storage import MANIFEST as MANIFEST
from packing.plan.storage import check_destination as check_destination
from packing.plan.storage import is_plan as is_plan
from packing.plan.views import PackingResult
from packing.plan.views import Samples as Samples
from packing.plan.views import position as position
from packing.plan.walk import Chunk as Chunk
from packing.plan.walk import Draws as Draws
from packing.plan.walk import all_draws as all_draws
from packing.plan.walk import chunks as chunks
from packing.plan.walk import dropped_draws as dropped_draws

__all__ = ["PackPlan", "PackingResult", "RankPacks", "build_plan", "pack", "pack_for_ranks"]
