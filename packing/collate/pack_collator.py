from packing.train.collator import PackCollator  # noqa: F401  # MOVED
