from packing.train.data_checks import Positions  # noqa: F401  # MOVED
