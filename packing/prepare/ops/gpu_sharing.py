"""Which GPU mappers may share one GPU."""

import logging
import math
from collections.abc import Sequence
from typing import Any

from packing.core.checks import as_number, shown
from packing.prepare.ops.base import Mapper, Operator
from packing.prepare.ops.composites import FusedSequentialBatchOp

_TOLERANCE = 1e-9  # 0.1 + 0.2 fits in 0.3.


def fuse_mapper_group(mapper_group: Sequence[Any], vram_limit: float = 0.9) -> list[Operator]:
    """One operator for the whole group; or, where that is not safe, the group as it is and the reason in the log."""
    _check_fraction("vram_limit", vram_limit)
    if not mapper_group:
        return []
    if obstacle := _obstacle(mapper_group, vram_limit):
        logging.getLogger("packplan").info("Not fusing %s: %s.", ", ".join(op.name for op in mapper_group), obstacle)
        return list(mapper_group)
    return [FusedSequentialBatchOp(mapper_group)]


def fuse_consecutive_mappers(ops: Sequence[Operator], vram_limit: float = 0.9) -> list[Operator]:
    """From left to right, each group takes in mappers for as long as that is safe. The order never changes."""
    _check_fraction("vram_limit", vram_limit)
    groups: list[list[Any]] = []
    for op in ops:
        if not _obstacle([op], vram_limit) and groups and not _obstacle([*groups[-1], op], vram_limit):
            groups[-1].append(op)
        else:
            groups.append([op])
    return [FusedSequentialBatchOp(group) if len(group) > 1 else group[0] for group in groups]


def _check_fraction(name: str, value: Any) -> float:
    if not 0 < as_number(value) <= 1:
        raise ValueError(f"{name} is {shown(value)}; give a share of the GPU's memory above 0 and at most 1.")
    return float(value)


def _obstacle(group: Sequence[Any], vram_limit: float) -> str | None:
    for op in group:
        if not (isinstance(op, Mapper) and (op.num_gpus or 0) > 0 and op._fused_sequential_batch_op_safe):
            return f"{op.name} is not a GPU mapper that sets _fused_sequential_batch_op_safe"
    fractions = [
        _check_fraction(f"{op.name}.estimated_vram_fraction", op.estimated_vram_fraction)
        for op in group
        if op.estimated_vram_fraction is not None
    ]
    written: set[str] = set()
    for op in group:
        reads, writes = getattr(op, "_input_columns", op.reads), getattr(op, "_output_columns", op.writes)
        if not writes:
            return f"{op.name} does not declare the columns that it writes"
        if written and reads is None:
            return f"{op.name} does not declare the columns that it reads"
        if clash := written & {*writes, *(reads or ())}:
            return f"{op.name} uses {min(clash)!r}, which an earlier mapper writes"
        written.update(writes)
    if any(op.runtime_env != group[0].runtime_env for op in group):
        return "their runtime_env values differ"
    if len(fractions) < len(group):
        return "not all of them set estimated_vram_fraction"
    if math.fsum(fractions) > vram_limit + _TOLERANCE:
        return f"they need {math.fsum(fractions):g} of the GPU's memory and the limit is {vram_limit:g}"
    return None
