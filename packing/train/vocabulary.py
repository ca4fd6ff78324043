from packing.train.data_checks import check_id, check_vocabulary  # noqa: F401  # MOVED
