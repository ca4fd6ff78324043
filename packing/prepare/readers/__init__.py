"""Where rows come from.

A build uses `open_source` and the `RowSource` that it gives. To see how files are read, there is `read_rows`, or step
by step `find_files`, `plan_shards` and `read_shard`.
"""

from packing.prepare.readers.datasets import Hub
from packing.prepare.readers.file_formats import plan_shards, read_rows, read_shard
from packing.prepare.readers.finding import find_files
from packing.prepare.readers.megatron import MegatronDataset, is_megatron
from packing.prepare.readers.megatron import open_tokens as open_tokens
from packing.prepare.readers.opening import open_source as open_source
from packing.prepare.readers.options import ReadOptions
from packing.prepare.readers.source import RowSource as RowSource
from packing.prepare.readers.source import Shard
from packing.prepare.readers.source import SourceShard as SourceShard
from packing.prepare.rows import AbsolutePath

__all__ = [
    "AbsolutePath",
    "Hub",
    "MegatronDataset",
    "ReadOptions",
    "Shard",
    "find_files",
    "is_megatron",
    "plan_shards",
    "read_rows",
    "read_shard",
]
