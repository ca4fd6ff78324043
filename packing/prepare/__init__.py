"""Files in, token store out."""

from typing import TYPE_CHECKING

from packing.core.imports import lazy_names

if TYPE_CHECKING:
    from packing.prepare.build.preparing import current_key as current_key
    from packing.prepare.build.preparing import prepare_source as prepare_source
    from packing.prepare.ops import Adapter as Adapter
    from packing.prepare.ops import Filter as Filter
    from packing.prepare.ops import FusedFilter as FusedFilter
    from packing.prepare.ops import FusedSequentialBatchOp as FusedSequentialBatchOp
    from packing.prepare.ops import GeneralFusedOP as GeneralFusedOP
    from packing.prepare.ops import Mapper as Mapper
    from packing.prepare.ops import fuse_consecutive_mappers as fuse_consecutive_mappers
    from packing.prepare.ops import fuse_filter_group as fuse_filter_group
    from packing.prepare.ops import fuse_mapper_group as fuse_mapper_group
    from packing.prepare.ops import fuse_operators as fuse_operators
    from packing.prepare.ops import load_ops as load_ops
    from packing.prepare.options import SourceOptions as SourceOptions
    from packing.store.token_store import TokenStore as TokenStore

# Names load on first use, so that a DataLoader worker imports the store and nothing else.
_HOMES = {
    "Adapter": ".ops",
    "Filter": ".ops",
    "FusedFilter": ".ops",
    "FusedSequentialBatchOp": ".ops",
    "GeneralFusedOP": ".ops",
    "Mapper": ".ops",
    "SourceOptions": ".options",
    "TokenStore": "packing.store.token_store",
    "current_key": ".build.preparing",
    "fuse_consecutive_mappers": ".ops",
    "fuse_filter_group": ".ops",
    "fuse_mapper_group": ".ops",
    "fuse_operators": ".ops",
    "load_ops": ".ops",
    "prepare_source": ".build.preparing",
}
__all__ = sorted(_HOMES)
__getattr__, __dir__ = lazy_names(__name__, _HOMES)
