"""Lengths in, groups out: the packing strategies and their lower bounds."""

from packing.algorithms.problem import Groups, Problem, cut_to_multiple, in_units
from packing.algorithms.rank_shares import rank_loads, shared_out
from packing.algorithms.strategies import STRATEGIES, check_strategy, checked_problem, pack_lengths, pack_problem
from packing.algorithms.trees import Trees, gathered

__all__ = [
    "STRATEGIES",
    "Groups",
    "Problem",
    "Trees",
    "check_strategy",
    "checked_problem",
    "cut_to_multiple",
    "gathered",
    "in_units",
    "pack_lengths",
    "pack_problem",
    "rank_loads",
    "shared_out",
]
