"""Lengths in, groups out: the packing strategies and their lower bounds."""

from packing.algorithms.problem import Groups, Problem
from packing.algorithms.spread import spread as spread
from packing.algorithms.strategies import STRATEGIES, check_strategy, pack_lengths, pack_problem

__all__ = ["STRATEGIES", "Groups", "Problem", "check_strategy", "pack_lengths", "pack_problem"]
