from packing.train.collator import check_data, has_single_samples, unchecked_collator  # noqa: F401  # MOVED
