"""Files in, rows out: `find_files`, then `plan_shards`, then `read_shard` in any process."""

from packing.prepare.readers.megatron import MegatronDataset, is_megatron
from packing.prepare.readers.options import ReadOptions
from packing.prepare.readers.paths import find_files
from packing.prepare.readers.reading import READER_VERSION, plan_shards, read_rows, read_shard
from packing.prepare.readers.shard import Shard
from packing.prepare.rows import AbsolutePath

__all__ = [
    "READER_VERSION",
    "AbsolutePath",
    "MegatronDataset",
    "ReadOptions",
    "Shard",
    "find_files",
    "is_megatron",
    "plan_shards",
    "read_rows",
    "read_shard",
]
