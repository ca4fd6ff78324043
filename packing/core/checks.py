"""Argument checks. `samplers` needs the same rules and imports nothing from `packing`, so they are written there."""

from samplers.checks import (
    MAX_COUNT,
    as_number,
    check_choice,
    check_costs,
    check_counts,
    check_lengths,
    check_per_source,
    check_positive,
    check_size,
    check_whole,
    nearest,
    shown,
)

__all__ = [
    "MAX_COUNT",
    "as_number",
    "check_choice",
    "check_costs",
    "check_counts",
    "check_lengths",
    "check_per_source",
    "check_positive",
    "check_size",
    "check_whole",
    "nearest",
    "shown",
]
