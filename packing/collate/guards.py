from packing.collate.plain_trainer import CONTEXT_PARALLEL, DATA_PARALLEL  # noqa: F401  # MOVED
