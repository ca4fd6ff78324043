"""A user's module of factories."""

import sys

from packing import MixedPackedDataloader


class Counted(list):
    reads = 0

    def __getitem__(self, index):
        Counted.reads += 1
        return super().__getitem__(index)


def rows(count, length=None, **extra):
    return Counted({"input_ids": [i + 1] * (length or 3 + i * 7 % 18), **extra} for i in range(count))


def mixed(split, count=40, length=None, **options):
    if split == "train":
        return {"datasets": [rows(count, length)], **options}
    return [rows(3)] if split == "validation" else None


def finished(split):
    return MixedPackedDataloader([rows(8, 20)], [1], 40) if split == "train" else None


def pictured(split):
    return [rows(8, 40, pixel_values=[[0.0]])]


def nothing(split, value=None):
    return value


def check_no_megatron(worker):
    assert not any(name.startswith("megatron") for name in sys.modules)
