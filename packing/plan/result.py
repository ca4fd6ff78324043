"""Megatron-Bridge's view of a packing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from packing.core.checks import check_choice, check_counts, check_whole
from packing.plan.options import POLICIES


@dataclass
class PackingResult:
    """`packed_sample_ranges` has a `(first draw, count)` for each pack. `num_droped` is Bridge's spelling."""

    num_packed_samples: int
    num_droped: int
    packed_sample_ranges: Sequence[tuple[int, int]]


def pack(sizes: Any, max_len: int, oversize_policy: str) -> PackingResult:
    """Next fit: each sample joins the open pack if it fits, and opens a new one if not."""
    from packing.algorithms import Problem, pack_problem

    policy = check_choice("oversize_policy", oversize_policy, POLICIES)
    problem = Problem(check_counts("sizes", sizes), check_whole("max_len", max_len), extend=policy == "extend")
    if policy == "error" and problem.oversize().any():
        first = int(problem.oversize().argmax())
        raise ValueError(
            f"sizes[{first}] is {problem.sizes[first]}, more than max_len={max_len}; "
            'raise max_len, or use the oversize_policy "drop" or "extend".'
        )
    groups = pack_problem(problem, "next_fit")
    ranges = zip(groups.order[groups.offsets[:-1]].tolist(), np.diff(groups.offsets).tolist(), strict=True)
    return PackingResult(len(groups), len(problem.sizes) - len(groups.order), list(ranges))
