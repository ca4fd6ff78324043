"""Operators that filter and rewrite rows before they are tokenized, and the report of what they changed."""

from packing.prepare.ops.adapter import Adapter
from packing.prepare.ops.fusion import (
    FusedFilter,
    FusedSequentialBatchOp,
    GeneralFusedOP,
    fuse_consecutive_mappers,
    fuse_filter_group,
    fuse_mapper_group,
    fuse_operators,
)
from packing.prepare.ops.loading import load_ops
from packing.prepare.ops.operators import Filter, Mapper
from packing.prepare.ops.pipeline import Pipeline
from packing.prepare.ops.report import with_oversize_step, write_insights
from packing.prepare.ops.shard import ShardSummary

__all__ = [
    "Adapter",
    "Filter",
    "FusedFilter",
    "FusedSequentialBatchOp",
    "GeneralFusedOP",
    "Mapper",
    "Pipeline",
    "ShardSummary",
    "fuse_consecutive_mappers",
    "fuse_filter_group",
    "fuse_mapper_group",
    "fuse_operators",
    "load_ops",
    "with_oversize_step",
    "write_insights",
]
